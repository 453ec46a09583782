"""The libtpu lock in each state, held by real processes."""

import fcntl
import os
import signal
import subprocess
import sys

import pytest

from launcher.devices import tpu_lock
from launcher.devices.processes import describe_process, find_openers
from tests.command import LAUNCH, environment, refusal
from tests.hosts import HOLD, holding

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="TPUs come only with Linux")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")

# A first run as root does the importing, since Python itself may lie in root's home.
_DROP_ROOT = """
import contextlib, io, os, sys
from launcher.cli.app import app, main
with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
    app([word for word in sys.argv[1:] if word != "--fix"])
os.setgroups([]); os.setgid(65534); os.setuid(65534)
main()
"""
AS_NOBODY = [sys.executable, "-c", _DROP_ROOT]


def lock_check(host, *arguments, **options):
    return host.doctor("tpu-lock", *arguments, **options)[1]["tpu-lock"]


def can_be_taken(path):
    return (
        subprocess.run(
            [sys.executable, "-c", HOLD, path, "lock"], input=b"", capture_output=True, check=False
        ).returncode
        == 0
    )


@pytest.fixture(autouse=True)
def tpus(host):
    host.add_tpus()


@pytest.mark.parametrize("with_proc", [True, False])
def test_free_then_held_then_stale_then_fixed(host, with_proc):
    if with_proc:
        host.use_real_processes()
    assert [lock_check(host)[key] for key in ("status", "state", "pid")] == ["ok", "free", None]
    assert not host.lock.exists()
    with holding(host.lock) as holder:
        check = lock_check(host, "--fix")
        assert [check[key] for key in ("status", "state", "pid")] == ["fail", "held", holder.pid]
        assert all(fact in check["summary"] for fact in (f"pid {holder.pid} (user ", " s ago", "import fcntl"))
        assert check["fix"].startswith(f"kill {holder.pid} ")
        assert holder.poll() is None
        assert not can_be_taken(host.lock)
    assert [lock_check(host)[key] for key in ("status", "state", "pid")] == ["warn", "stale", None]
    assert host.lock.exists()
    assert lock_check(host, "--fix")["state"] == "free"
    assert not host.lock.exists()


def test_a_stopped_holder(host):
    with holding(host.lock) as holder:
        holder.send_signal(signal.SIGSTOP)
        check = lock_check(host)
        assert "stopped" in check["summary"]
        subprocess.run(check["fix"], shell=True, check=True)
        assert holder.wait(30) == -signal.SIGTERM


def test_an_orphan_with_a_hostile_name(host):
    host.write("/proc/uptime", "10000.0 1.0")
    host.write("/proc/77/status", "Name:\tpython\nState:\tS (sleeping)\nPPid:\t1\nUid:\t4242\t4242")
    host.write("/proc/77/stat", "77 (a) b) S" + " 0" * 18 + f" {2800 * os.sysconf('SC_CLK_TCK')} 0")
    host.write("/proc/77/cmdline", "python\0a\nb $(x)\0")
    assert str(describe_process(77)) == "pid 77 (user 4242, started 2 h ago, orphaned): python 'a b $(x)'"


def test_looking_does_not_drop_our_own_lock(host):
    with host.lock.open("a") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        assert tpu_lock.inspect_lock().pid == os.getpid()
        assert not tpu_lock.remove_leftover()
        assert not can_be_taken(host.lock)


def test_fix_holds_the_lock_as_it_deletes_and_yields_to_a_newcomer(host, monkeypatch):
    monkeypatch.setattr(tpu_lock, "inspect_lock", lambda: tpu_lock.TpuLock("stale"))
    with holding(host.lock):  # it started just after we looked
        assert not tpu_lock.remove_leftover()
    with monkeypatch.context() as patch:
        takeable = []
        patch.setattr(type(host.lock), "unlink", lambda path: takeable.append(can_be_taken(path)))
        assert tpu_lock.remove_leftover()
    assert takeable == [False]


def test_fix_follows_no_link(host):
    host.lock.symlink_to(target := host.write("/precious"))
    assert lock_check(host, "--fix")["state"] == "unknown"
    assert target.exists()
    assert host.lock.is_symlink()


@pytest.mark.parametrize("how", ["open", "lock"])
def test_chips_open_with_the_lock_free_or_skipped(host, tiny, how):
    host.use_real_processes()
    settings = {"LAUNCH_SYSROOT": host.root, "TPU_LIBRARY_PATH": host.write("/libtpu.so"), "TPU_VISIBLE_CHIPS": "2"}
    with holding(host.root / "dev/accel2", how) as user:
        assert f"chips are open in pid {user.pid}" in refusal("predict", "--config", tiny, "a", status=3, **settings)
        other_chip = host.doctor("tpu-users", TPU_VISIBLE_CHIPS="1")[1]["tpu-users"]
        sees_every_process = find_openers([]).all_seen  # only root does
        assert other_chip["status"] == ("ok" if sees_every_process else "warn")
        assert "does not apply" not in other_chip["summary"]


def test_a_held_lock_does_not_block_a_runtime_that_skips_it(host):
    with holding(host.lock):
        assert lock_check(host, TPU_CHIPS_PER_PROCESS_BOUNDS="1,1,1")["status"] == "warn"


@needs_root
def test_as_an_unprivileged_user(host):
    host.lock.touch(0o600)
    host.write("/tmp/tpu_logs/log")
    assert lock_check(host, start=AS_NOBODY)["state"] == "unknown"  # /proc is hidden
    host.use_real_processes()
    with holding(host.lock) as holder:
        check = lock_check(host, start=AS_NOBODY)
        assert (check["state"], check["pid"]) == ("held", holder.pid)
        assert check["fix"].startswith("sudo kill")
    check = lock_check(host, "--fix", start=AS_NOBODY)
    assert (check["status"], check["state"], check["fix"][:5]) == ("fail", "unwritable", "sudo ")
    assert host.lock.exists()
    _, checks = host.doctor("tpu-users", "tpu-logs", start=AS_NOBODY)
    assert [check["status"] for check in checks.values()] == ["warn", "warn"]


@needs_root
def test_protected_regular_blocks_even_root(host):
    host.lock.touch()
    os.chown(host.lock, 4242, 4242)
    assert lock_check(host)["state"] == "stale"
    host.write("/proc/sys/fs/protected_regular", 2)
    assert lock_check(host)["state"] == "unwritable"
    assert lock_check(host, "--fix")["state"] == "free"


def test_waiting(host, tiny):
    settings = {"LAUNCH_SYSROOT": host.root, "TPU_LIBRARY_PATH": host.write("/libtpu.so")}
    arguments = ["predict", "--config", os.fspath(tiny), "a", "--wait"]
    with holding(host.lock) as holder:
        assert f"error: the TPU is held by pid {holder.pid}" in refusal(*arguments, 0.3, status=3, **settings)
        with subprocess.Popen([*LAUNCH, *arguments, "60"], env=environment(**settings), stderr=-1, text=True) as run:
            assert "waiting up to 60 s" in run.stderr.readline()
            holder.kill()
            rest = run.stderr.read()
    assert "devices: tpu (" in rest  # it went on, as far as a mock host may
    assert "never started" in rest
