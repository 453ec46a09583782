"""Full-size programs for accelerators that are not here."""

import re
from importlib.util import find_spec

import jax
import pytest
from jax.sharding import AbstractMesh

from benchmarks.common.absent import EVERY_OPTION, absent_executor, batch_of
from benchmarks.common.random_models import shape_of
from launcher.engine.model_runner import ModelRunner
from launcher.mesh.shapes import WorkShape
from launcher.tokenizer.token_rules import TokenRules
from tests.command import SHARED

H100 = SHARED / "data/h100_sxm.txtpb"


@pytest.mark.parametrize(
    ("name", "platform", "data", "shards"),
    [
        ("gpt-j-6b", "tpu", 1, 8),
        ("gpt-j-6b", "tpu", 4, 8),
        ("gpt-j-6b", "tpu", 1, 32),
        ("gpt-j-6b", "cuda", 1, 1),
        *[("gpt-neox-20b", "cuda", 1, cards) for cards in (2, 3, 8)],
    ],
)
def test_the_steps_lower_for_accelerators(name, platform, data, shards):
    def export(jitted, shapes):
        return jax.export.export(jitted, platforms=[platform])(*shapes)

    spec = shape_of(name)
    executor = absent_executor(spec, "auto", AbstractMesh((data, shards), ("data", "model")), export)
    runner = ModelRunner(executor, WorkShape.holding(4, 2048, 2048))
    for chunks in ([range(2047)], [range(100, 101)] * 4):
        runner.execute(batch_of(spec, chunks, EVERY_OPTION))
    if shards == 3:  # once, with beams and every control
        batch = batch_of(spec, chunks, EVERY_OPTION._replace(min_p=0.1, processed=1, candidates=8))
        rules = TokenRules(*[[]] * 5)
        runner.execute(batch._replace(entries=[each._replace(rules=rules, copy_from=[1]) for each in batch.entries]))
    assert [key[0] for key in executor.programs.compiled].count("layers") == 2
    for (program, *_), module in executor.programs.compiled.items():
        text = module.mlir_module()
        assert (module.platforms, module.nr_devices) == ((platform,), data * shards)
        assert not re.search(r"stablehlo\.(case|if)\b|launch_cpu", text)
        assert program == "sample" or "stablehlo.while" not in text
        if program in ("layers", "logits"):
            # No matrix is widened, and no float32 product is left to TensorFloat.
            assert not re.search(rf"stablehlo\.convert.*<{spec.width}x\d{{3,}}xbf16>\) ->", text)
            products = re.findall(r"stablehlo\.dot_general.*", text)
            assert products and all("HIGHEST" in line or line.count("xbf16>") == 2 for line in products)


@pytest.mark.bounds
@pytest.mark.skipif(not (find_spec("jax_plugins") and H100.exists()), reason="it needs JAX's CUDA plugin and ../shared")
@pytest.mark.parametrize(("sequences", "position"), [(1, 1023), (64, 255)])
def test_gpt_j_6b_decodes_on_an_h100_with_no_branch_and_no_copy(sequences, position):
    from benchmarks.gpu.hlo import DecodeStep, executor_for_card

    executor = executor_for_card(H100, shape_of("gpt-j-6b"), "bfloat16")
    step = DecodeStep.of(executor, ModelRunner(executor, WorkShape.holding(64, 2048, 2048)), sequences, position)
    assert not step.waits_for_the_host
    assert step.largest_write < step.smallest_matrix / 2
    assert step.scratch_bytes < step.smallest_matrix
    assert 1 <= step.read_bytes / step.needed_bytes < 1.1
