"""The check of a device's numbers, with the accelerators' kernels on virtual devices."""

import logging
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

import launcher
from launcher.config.families import FEATURES
from launcher.devices.cpu import cpu_devices
from launcher.engine import startup
from launcher.engine.numerics import comparison, first_use
from launcher.engine.numerics.comparison import Comparison, compare, tiny_demand
from launcher.engine.numerics.first_use import require_right_numbers
from launcher.engine.numerics.tiny_models import tiny_spec
from launcher.mesh.axes import MeshShape
from launcher.mesh.fit import fitting_plan
from launcher.model import transformer
from launcher.model.kernels.xla import products
from launcher.model.kernels.xla.calls import XlaKernels
from launcher.runtime.process_group import ProcessGroup


@pytest.fixture(autouse=True)
def xla_kernels(monkeypatch):
    monkeypatch.setenv("LAUNCH_KERNELS", "jax")


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    """Keeps a faulty program, or a pass, from any other test."""
    monkeypatch.setenv("LAUNCH_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def outcomes(own_cache, monkeypatch):
    """Stands in for the models: each check takes its error from this list."""
    errors = []
    monkeypatch.setattr(first_use, "compare_families", lambda *_: [Comparison("gpt2", "auto", errors.pop())])
    return errors


def on_mesh(data=1, model=2, precision="auto"):
    """A plan and its devices."""
    demand = replace(tiny_demand(tiny_spec("gpt2", model), precision), mesh=MeshShape(data, model))
    return fitting_plan(demand, cpu_devices(data * model)).plan, jax.devices("cpu")[: data * model]


@pytest.mark.parametrize(
    ("family", "precision", "data"),
    [*((family, "auto", 1) for family in FEATURES), ("gpt-neo", "bfloat16", 2), ("gpt-j", "int4", 1)],
)
def test_right_numbers_pass_with_room_to_spare(family, precision, data):
    found = compare(family, *on_mesh(data), precision, ProcessGroup())
    assert 0 < found.error < comparison.TOLERANCES[precision] / 2


def test_the_float64_pass_has_the_original_tools_options_too(monkeypatch):
    spec = replace(tiny_spec("gpt-neo", 1), windows=(0, 7), rezero=True, macaron=True, embedding_bias=True)
    monkeypatch.setattr(comparison, "tiny_spec", lambda *_: spec)
    assert compare("gpt-neo", *on_mesh(model=1), "auto", ProcessGroup()).error < 1e-4


def test_the_models_have_every_kind_of_attention():
    specs = [tiny_spec(family, 8) for family in FEATURES]
    assert {spec.positions for spec in specs} == {"learned", "rotary"}
    assert any(spec.windows[-1] for spec in specs)
    assert all(spec.head_dim % 8 == 0 for spec in specs)


def one_term(monkeypatch):
    """Products of bfloat16 accuracy, which a TPU gives by default."""
    right = products.Arithmetic._product_in_terms
    monkeypatch.setattr(products.Arithmetic, "_product_in_terms", lambda *arguments: right(*arguments[:-1], 1))


def no_rotation(monkeypatch):
    monkeypatch.setattr(transformer, "apply_rope", lambda qkv, *_: qkv)


def wrong_in_decode_steps(monkeypatch):
    right = XlaKernels.attend

    def attend(self, qkv, *rest):
        attended, cache = right(self, qkv, *rest)
        return (jnp.roll(attended, 1, 1) if len(qkv) < 64 else attended), cache

    monkeypatch.setattr(XlaKernels, "attend", attend)


def not_a_number(monkeypatch):
    monkeypatch.setattr(XlaKernels, "normalize", lambda self, x, *_: x * jnp.nan)


@pytest.mark.parametrize(
    ("fault", "family", "precision", "symptom"),
    [
        (one_term, "gpt2", "auto", "from float64"),
        (no_rotation, "gpt-j", "int4", "from float64"),
        (wrong_in_decode_steps, "gpt-neo", "bfloat16", "from float64"),
        (not_a_number, "gpt2", "auto", "not finite"),
    ],
)
def test_a_faulty_kernel_stops_the_run(own_cache, monkeypatch, fault, family, precision, symptom):
    fault(monkeypatch)
    monkeypatch.setattr(comparison, "FEATURES", [family])
    with pytest.raises(launcher.DeviceError, match=f"are wrong on .*{family} at precision {precision} .*{symptom}"):
        require_right_numbers(*on_mesh(model=1, precision=precision), ProcessGroup())


def test_only_a_pass_is_remembered(outcomes):
    outcomes += [0.0, 1.0]
    with pytest.raises(launcher.DeviceError):
        require_right_numbers(*on_mesh(), ProcessGroup())
    require_right_numbers(*on_mesh(), ProcessGroup())
    require_right_numbers(*on_mesh(data=2), ProcessGroup())
    assert not outcomes


def test_a_pass_does_not_outlive_what_it_checked(outcomes, monkeypatch):
    outcomes += [0.0] * 5
    require_right_numbers(*on_mesh(), ProcessGroup())
    require_right_numbers(*on_mesh(precision="int8"), ProcessGroup())
    require_right_numbers(*on_mesh(model=1), ProcessGroup())
    monkeypatch.setattr(first_use, "source_digest", lambda _: "newer")
    require_right_numbers(*on_mesh(), ProcessGroup())
    monkeypatch.setattr("launcher.runtime.jax_internals.platform_version", lambda _: "newer")
    require_right_numbers(*on_mesh(), ProcessGroup())
    assert not outcomes


def test_the_check_can_be_waived(outcomes, monkeypatch):
    monkeypatch.setenv("LAUNCH_SKIP_NUMERICS", "1")
    outcomes.append(1.0)
    require_right_numbers(*on_mesh(), ProcessGroup())
    assert outcomes


def test_a_process_that_has_passed_follows_one_that_has_not(outcomes, monkeypatch):
    outcomes += [0.0, 0.0]
    require_right_numbers(*on_mesh(), ProcessGroup())
    from_the_other = iter([False, ["its own fault"]])
    monkeypatch.setattr(ProcessGroup, "gather", lambda _, own: [own, next(from_the_other)])
    with pytest.raises(launcher.DeviceError, match="its own fault"):
        require_right_numbers(*on_mesh(), ProcessGroup())


def test_a_run_checks_an_accelerator_and_never_the_cpu(tiny, own_cache, monkeypatch, caplog):
    monkeypatch.setattr(first_use, "compare_families", lambda *_: [Comparison("gpt2", "auto", 1.0)])
    with caplog.at_level(logging.INFO):
        launcher.load(tiny)
    assert "float64" not in caplog.text
    plan_run = startup.plan_run
    monkeypatch.setattr(startup, "plan_run", lambda *arguments: replace(plan_run(*arguments), platform="gpu"))
    with pytest.raises(launcher.DeviceError, match=r"(?s)numbers are wrong.*devices='cpu'") as raised:
        launcher.load(tiny)
    assert raised.value.exit_status == 3
