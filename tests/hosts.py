"""Mock hosts for LAUNCH_SYSROOT, and a stand-in for NVML."""

import contextlib
import json
import subprocess
import sys
from dataclasses import dataclass, field
from importlib import metadata
from types import SimpleNamespace

import pynvml

from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.doctor.examine import examine
from launcher.doctor.gate import admit
from tests.command import launch

GIB = 1 << 30
TPU_IDS = {
    "v2": ("0x0027", "0x004e"),
    "v3": ("0x0027", "0x004f"),
    "v4": ("0x005e", "0x0050"),
    "v5e": ("0x0063", "0x0000"),
    "v5p": ("0x0062", "0x0000"),
    "v6e": ("0x006f", "0x0000"),
    "7x": ("0x0076", "0x0000"),
    "8t": ("0x007c", "0x0000"),
}
HOLD = """
import fcntl, sys
file = open(sys.argv[1], "a")
if sys.argv[2] == "lock":
    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
print(flush=True)
sys.stdin.read()
"""


class MockHost:
    def __init__(self, root):
        self.root, self.lock = root, root / "tmp/libtpu_lockfile"
        self.lock.parent.mkdir(parents=True)
        self.lock.parent.chmod(0o1777)

    def write(self, path, content=""):
        (file := self.root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{content}\n")
        return file

    def use_real_processes(self):
        (self.root / "proc").symlink_to("/proc")

    def add_pci(self, address, **files):
        for name, content in files.items():
            entry = self.write(f"/sys/bus/pci/devices/0000:00:{address}/{name}", content).parent
        return entry

    def add_tpus(self, generation="v3", chips=4, nodes=True):
        device, subsystem = TPU_IDS[generation]
        self.add_pci("03.0", vendor="0x1ae0", device="0x0042")  # Google's network card
        for chip in range(chips):
            for function in (1, 0):
                entry = self.add_pci(
                    f"{chip + 4:02x}.{function}", vendor="0x1ae0", device=device, subsystem_device=subsystem
                )
            (entry / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{chip + 10}")
            if nodes:
                node = f"/dev/accel{chip}" if generation in ("v2", "v3", "v4") else f"/dev/vfio/{chip + 10}"
                self.write(node).chmod(0o666)

    def add_nvidia(self, nodes=True):
        self.add_pci("1e.0", **{"vendor": "0x10de", "class": "0x030200"})
        if nodes:
            self.write("/dev/nvidiactl")

    def add_amd(self, cards=2):
        nodes = "/sys/class/kfd/kfd/topology/nodes"
        self.write(f"{nodes}/0/properties", "simd_count 0")
        for card in range(1, cards + 1):
            self.write(f"{nodes}/{card}/properties", f"simd_count 440\ngfx_target_version 90010\nunique_id {card}")
            self.write(f"{nodes}/{card}/mem_banks/0/properties", f"size_in_bytes {card * GIB}")

    def add_process(self, pid, command, uid=0):
        self.write(f"/proc/{pid}/status", f"Uid:\t{uid}")
        self.write(f"/proc/{pid}/cmdline", command)

    def add_packages(self, **versions):
        """Makes packages look installed to whoever has the returned folder on the path."""
        for name, version in versions.items():
            self.write(
                f"/site/{name}-{version}.dist-info/METADATA", f"Name: {name.replace('_', '-')}\nVersion: {version}"
            )
        return self.root / "site"

    def doctor(self, *arguments, **options):
        result = launch("doctor", "--json", *arguments, **{"status": None, "LAUNCH_SYSROOT": self.root, **options})
        report = json.loads(result.stdout)
        checks = {check["name"]: check for check in report["checks"]}
        assert result.returncode == any(check["status"] == "fail" for check in checks.values())
        assert all(check["fix"] for check in checks.values() if check["status"] != "ok")
        return report["devices"], checks


@contextlib.contextmanager
def holding(path, how="lock"):
    """A real process that has the file open, and by default locked as libtpu does."""
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, path, how], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout.readline()
            yield child
        finally:
            child.kill()


@dataclass
class FakeCard:
    uuid: str
    name: str = "NVIDIA H100"
    total: int = 80 * GIB
    capability: tuple = (9, 0)
    cores: int = 1000
    users: dict = field(default_factory=dict)  # pid to bytes
    mode: int = pynvml.NVML_COMPUTEMODE_DEFAULT
    instances: list | None = None
    mps_clients: dict = field(default_factory=dict)
    error: int | None = None  # of asking for its handle


def fake_nvml(monkeypatch, cards, driver="580.65.06", init_error=None, cuda=None):
    """`cuda` is the version of libcuda, where that is not the driver's own. A name may be bytes, as from C."""

    def fail(code):
        raise pynvml.NVMLError(code)

    def memory(card):
        if card.instances is not None:
            fail(pynvml.NVML_ERROR_NO_PERMISSION)
        return SimpleNamespace(total=card.total, free=card.total - sum(card.users.values()))

    def running(users):
        return [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in users.items()]

    functions = {
        "Init": lambda: init_error and fail(init_error),
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: driver,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": lambda index: fail(cards[index].error) if cards[index].error else cards[index],
        "SystemGetCudaDriverVersion_v2": lambda: cuda or fail(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND),
        "DeviceGetName": lambda card: card.name.decode() if isinstance(card.name, bytes) else card.name,
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetMemoryInfo": memory,
        "DeviceGetCudaComputeCapability": lambda card: card.capability,
        "DeviceGetComputeMode": lambda card: card.mode,
        "DeviceGetNumGpuCores": lambda card: card.cores,
        "DeviceGetMaxClockInfo": lambda card, clock: 1500,
        "DeviceGetComputeRunningProcesses": lambda card: running(card.users),
        "DeviceGetMPSComputeRunningProcesses": lambda card: running(card.mps_clients),
        "DeviceGetMigMode": lambda card: fail(pynvml.NVML_ERROR_NOT_SUPPORTED) if card.instances is None else [1, 1],
        "DeviceGetMaxMigDeviceCount": lambda card: 7,
        "DeviceGetMigDeviceHandleByIndex": lambda card, index: (
            card.instances[index] if index < len(card.instances) else fail(pynvml.NVML_ERROR_NOT_FOUND)
        ),
        "DeviceGetGpuInstanceId": lambda part: int(part.uuid[-1]),
        "DeviceGetComputeInstanceId": lambda part: 0,
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)


def add_gpus(host, monkeypatch, *cards, plugin="cuda13", plugin_version=None, **options):
    """Gives a mock host these cards, and a plugin for them."""
    host.add_nvidia()
    fake_nvml(monkeypatch, cards, **options)
    plugins = {f"jax-{plugin}-plugin": plugin_version or metadata.version("jaxlib")} if plugin else {}
    monkeypatch.setattr("launcher.doctor.checks.gpu_plugin.cuda_plugins", lambda: plugins)


def admitted(devices="auto"):
    return admit(Host(), DeviceRequest.parse(devices))


def checked(name):
    return dict(examine(Host(), None, [name]))[name]
