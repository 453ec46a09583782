"""Links a kernel into a program, and runs that on a block of memory: Bochs for x86, and QEMU for Arm."""

import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

MEMORY_ADDRESS = 0x1000000  # also in runtime.ll and in both start files
_SECONDS = 60
_LOG_CHARACTERS = 5000
_HERE = Path(__file__).parent
_VARIABLES = {
    "bochs": "TEST_BOCHS",
    "qemu-aarch64": "TEST_QEMU_AARCH64",
    "ld.lld": "TEST_LLD",
    "llvm-mc": "TEST_LLVM_MC",
}
_LINKER_SCRIPT = """
SECTIONS {{
  . = {address};
  .program : {{ *(.boot) *(.text* .ltext* .rodata* .lrodata* .data* .ldata* .bss* .lbss*) }}
  /DISCARD/ : {{ *(.eh_frame) }}
}}
"""

_PAGE_BYTES = 4096
_BOOT_ADDRESS = 0x8000
_BIOS = bytes(0xFFF0) + bytes.fromhex("ea00800000").ljust(16, b"\0")  # at the reset vector, a jump to 0:8000
_VIDEO_BIOS = bytes.fromhex("55aa01").ljust(512, b"\0")  # an empty option ROM, since Bochs insists on one
_BOCHS_SETTINGS = """
memory: guest=64, host=64
romimage: file=bios
vgaromimage: file=video_bios
display_library: term
magic_break: enabled=1
sound: driver=dummy
speaker: enabled=0
panic: action=fatal
info: action=ignore
"""


class EmulationError(Exception):
    """A kernel could not be linked, did not return, or wrote where it must not."""


def find_tool(name):
    """The path of a program, from its environment variable or else from PATH, or None if it is absent."""
    return shutil.which(os.environ.get(_VARIABLES[name], name))


def missing_tools(emulator):
    names = (emulator.tool, "ld.lld", "llvm-mc")
    return [f"{name} (on PATH, or named by {_VARIABLES[name]})" for name in names if not find_tool(name)]


@dataclass(frozen=True)
class Bochs:
    """A bare x86 machine. Bochs's debugger moves the memory in and out."""

    model: str
    added: str = ""
    removed: str = ""

    tool = "bochs"
    triple = "x86_64-unknown-linux-gnu"

    def link(self, objects, symbol):
        return _link(self.triple, "boot.s", _BOOT_ADDRESS, objects, symbol, "--oformat=binary")

    def run(self, program, memory):
        cpu = f"cpu: model={self.model}, reset_on_triple_fault=0"
        if self.added:
            cpu += f', add_features="{self.added}"'
        if self.removed:
            cpu += f', exclude_features="{self.removed}"'
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            commands = [
                *_load_commands(folder, program, _BOOT_ADDRESS),
                *_load_commands(folder, memory, MEMORY_ADDRESS),
                "continue",
                f'writemem "result" {MEMORY_ADDRESS:#x} {len(memory)}',
                "quit\n",
            ]
            (folder / "settings").write_text(cpu + _BOCHS_SETTINGS)
            (folder / "commands").write_text("\n".join(commands))
            (folder / "bios").write_bytes(_BIOS)
            (folder / "video_bios").write_bytes(_VIDEO_BIOS)
            log = _run(folder, self.tool, "-q", "-f", "settings", "-debugger", "-rc", "commands")
            if "Magic breakpoint" not in log:
                raise EmulationError(f"the kernel did not return:\n{log[-_LOG_CHARACTERS:]}")
            return (folder / "result").read_bytes()


@dataclass(frozen=True)
class Qemu:
    """An Arm Linux process."""

    model: str

    tool = "qemu-aarch64"
    triple = "aarch64-unknown-linux-gnu"

    def link(self, objects, symbol):
        return _link(self.triple, "arm_start.s", 0x400000, objects, symbol)

    def run(self, program, memory):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "program").write_bytes(program)
            (folder / "program").chmod(0o700)
            (folder / "memory").write_bytes(memory)
            with open(folder / "memory", "r+b") as file:
                _run(folder, self.tool, "-cpu", self.model, "program", stdin=file)
            return (folder / "memory").read_bytes()


def _load_commands(folder, content, address):
    """The debugger's commands that put bytes in memory. Bochs 3.1 loads all the pages of one file at one address."""
    for offset in range(0, len(content), _PAGE_BYTES):
        name = f"page-{address + offset:x}"
        (folder / name).write_bytes(content[offset : offset + _PAGE_BYTES])
        yield f'loadmem "{name}" {address + offset:#x}'


def _link(triple, start_file, address, objects, symbol, *options):
    """The program that starts with `start_file`, and has `symbol` as its kernel."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for index, code in enumerate(objects):
            (folder / f"{index}.o").write_bytes(code)
        (folder / "script").write_text(_LINKER_SCRIPT.format(address=address))
        _run(folder, "llvm-mc", f"-triple={triple}", "-filetype=obj", _HERE / start_file, "-o", "start.o")
        files = sorted(folder.glob("*.o"))
        _run(folder, "ld.lld", "-T", "script", f"--defsym=kernel={symbol}", *options, *files, "-o", "program")
        return (folder / "program").read_bytes()


def _run(folder, tool, *arguments, stdin=subprocess.DEVNULL):
    """What a program printed. Raises EmulationError if it fails."""
    result = subprocess.run(
        [find_tool(tool), *arguments],
        cwd=folder,
        env=os.environ | {"TERM": "dumb"},
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=_SECONDS,
        check=False,
    )
    if result.returncode:
        raise EmulationError(f"{tool} ended with status {result.returncode}:\n{result.stdout[-_LOG_CHARACTERS:]}")
    return result.stdout
