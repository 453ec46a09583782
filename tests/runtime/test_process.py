"""What a host program, a user or a limit does to the process: forks, threads, exits, Ctrl-C and caps on memory."""

import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest

import launcher
from launcher import InputError
from tests.command import LAUNCH, environment, launch, refusal
from tests.tiny import make_tiny


def program(script, *arguments, status=0):
    return launch(*arguments, start=[sys.executable, "-W", "ignore", "-c", script], status=status)


def test_version():
    assert launch("--version").stdout == f"launch {version('mesh-launcher')}\n"


def test_a_forked_child_is_refused_at_once_and_its_parent_goes_on(tiny):
    script = """
import os, sys, launcher
model = launcher.load(sys.argv[1])
before, stream = model.generate("a", seed=0), model.stream("a", ignore_eos=True)
next(stream)
if not os.fork():
    for call in (lambda: model.generate("a"), lambda: list(stream), lambda: launcher.load(sys.argv[1])):
        try:
            call()
        except launcher.LaunchError as error:
            print("spawn" in str(error), flush=True)
    os._exit(0)  # as multiprocessing's children end
assert os.wait()[1] == 0 and model.generate("a", seed=0) == before
"""
    assert program(script, tiny).stdout.split() == ["True"] * 3


def test_the_first_load_from_three_threads(tiny, model):
    script = """
import sys, launcher
from concurrent.futures import ThreadPoolExecutor
for tokens in ThreadPoolExecutor(3).map(lambda _: launcher.load(sys.argv[1]).generate("a", seed=0)[0].tokens, "abc"):
    print(tokens)
"""
    assert program(script, tiny).stdout.splitlines() == [str(model.generate("a", seed=0)[0].tokens)] * 3


def test_one_threads_compiling_does_not_turn_back_anothers_clock(tiny):
    model = launcher.load(tiny)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: model.generate("a") and model.executor.programs.compile_seconds).result() > 0
    assert model.executor.programs.compile_seconds == 0


def test_exiting_while_threads_generate(tiny):
    script = """
import sys, threading, launcher
model, going = launcher.load(sys.argv[1]), threading.Barrier(4)
def write():
    model.generate("a", samples=16)
    going.wait()
    model.generate("a", samples=10**6, ignore_eos=True)
for _ in range(3):
    threading.Thread(target=write, daemon=True).start()
going.wait()
model.generate("a", samples=16)
sys.exit(7)
"""
    assert [program(script, tiny, status=7).stderr for _ in range(3)] == [""] * 3


# Each sends Ctrl-C from a place where Python or a library would lose it.
INTERRUPTS = {
    "an import": """
class Finder:
    def find_spec(self, name, *_):
        if name == "jaxlib._jax":
            sys.meta_path.remove(self)
            try:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.05)
            except BaseException:
                os.abort()  # as an extension module does
sys.meta_path.insert(0, Finder())
""",
    "the garbage collector": """
def collecting(*_):
    if "launcher.engine.model" in sys.modules and gc.callbacks.remove(collecting) is None:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)
gc.callbacks.append(collecting)
""",
}


@pytest.mark.parametrize("place", INTERRUPTS)
def test_ctrl_c_is_never_lost(tiny, place):
    start = f"import gc, os, signal, sys, time\n{INTERRUPTS[place]}\n"
    command = start + "from launcher.cli.entry import main; main()"
    assert program(command, "predict", "--config", tiny, "a", "--samples", 10**4, status=130).stdout == ""
    library = start + "import launcher\ntry: launcher.load(sys.argv[1]); time.sleep(9)\n"
    library += "except KeyboardInterrupt: print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)"
    assert program(library, tiny).stdout == "True\n"


def test_an_interrupt_that_was_dropped_is_sent_again():
    script = """
import signal, time
from launcher.util.interrupts import orderly_interrupts
class Finalised:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
try:
    with orderly_interrupts():
        Finalised()
        time.sleep(60)
        print("slept")
except KeyboardInterrupt:
    print("interrupted")
"""
    assert program(script).stdout == "interrupted\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these caps")
@pytest.mark.parametrize(("kind", "megabytes"), [("AS", 700), ("DATA", 250)])
def test_a_cap_on_memory_is_named(tiny, kind, megabytes):
    def capped():
        resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (megabytes * 10**6,) * 2)

    command = [*LAUNCH, "predict", "--config", tiny, "a"]
    result = subprocess.run(command, env=environment(), preexec_fn=capped, capture_output=True, text=True, check=False)
    assert (result.returncode, "`ulimit -" in result.stderr) == (3, True), result.stderr


def test_a_read_that_runs_out_of_memory_does_not_blame_its_file(tiny, monkeypatch):
    def refuse(_size):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr("launcher.checkpoints.pinned.byte_buffer", refuse)
    with pytest.raises(launcher.DeviceError, match="ran out of memory"):
        launcher.load(tiny)


@pytest.mark.parametrize("option", ["ignore_eos", "truncate", "logprobs", "entmax"])
def test_a_switch_takes_only_true_or_false(model, option):
    for value in ("false", 5, []):
        with pytest.raises(InputError, match=f"{option} is .* true or false"):
            model.generate("a", **{option: value})


@pytest.mark.parametrize(
    ("start", "words"),
    [(b"tjggQ\xc4\0\0", "GGML model"), (b"\x80\2\x8a\nl\xfc", "binary file")],
)
def test_a_binary_file_as_the_config_is_called_what_it_is(tmp_path, start, words):
    (tmp_path / "model.bin").write_bytes(start)
    message = refusal("predict", "--config", tmp_path / "model.bin", "a")
    assert words in message and "UTF-8" not in message


@pytest.mark.parametrize(
    ("width", "words"), [(64, "n_embd is 64, but the weights are 48 wide"), (50, "n_embd or n_head")]
)
def test_a_wrong_width_is_named(tmp_path, width, words):
    assert words in refusal("predict", "--config", make_tiny(tmp_path, n_embd=width), "a")
