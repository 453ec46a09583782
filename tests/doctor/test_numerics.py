"""`launch doctor numerics`: when it runs, and what it reports."""

import pytest

from launcher.devices.host import Host
from launcher.doctor.checks import numerics
from launcher.doctor.table import CHECKS
from tests.hosts import FakeCard, add_gpus, checked

(NUMERICS,) = (check for check in CHECKS if check.name == "numerics")


def test_it_runs_on_the_cpu_only_when_named(host):
    assert not NUMERICS.runs_unasked(Host())
    check = host.doctor("numerics")[1]["numerics"]
    assert check["status"] == "ok", check
    assert 0 < check["largest_errors"]["auto"] < 1e-4


@pytest.mark.parametrize(("users", "runs"), [({}, True), ({123: 20 << 30}, False)])
def test_it_runs_unasked_on_a_free_card(host, monkeypatch, users, runs):
    add_gpus(host, monkeypatch, FakeCard("GPU-a", users=users))
    assert NUMERICS.runs_unasked(Host()) == runs


def test_another_hosts_tpu_is_never_started(host):
    host.add_tpus()
    assert not NUMERICS.runs_unasked(Host())
    assert checked("numerics").summary.startswith("nothing was run")


@pytest.mark.parametrize(
    ("child", "seconds", "summary"),
    [
        ("import time; time.sleep(600)", "0.2", "did not finish within 0.2 s"),
        ("import os; os.abort()", "60", "could not run\nAbort"),
        ("""print('{"devices": "2 x T4", "faults": ["one", "two"]}')""", "60", "wrong on 2 x T4\none\ntwo"),
    ],
    ids=["hang", "crash", "wrong"],
)
def test_what_the_child_finds(host, monkeypatch, child, seconds, summary):
    monkeypatch.setattr(numerics, "_CHILD", child)
    monkeypatch.setenv("LAUNCH_NUMERICS_SECONDS", seconds)
    result = checked("numerics")
    assert result.status == "fail"
    assert summary in result.summary
