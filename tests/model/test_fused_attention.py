"""What can be known of the call to cuDNN's attention without a card."""

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from jax.sharding import Mesh

import launcher
from benchmarks.common.absent import absent_executor, batch_of
from benchmarks.common.random_models import shape_of
from launcher.engine.model_runner import ModelRunner
from launcher.mesh.shapes import WorkShape
from launcher.runtime import kernels as kernel_choice
from tests.tiny import make_tiny, random_prompts


@pytest.mark.parametrize("kernels", ["jax"], indirect=True)
def test_its_arguments_give_our_own_numbers_in_jaxs_reference(tmp_path, kernels, monkeypatch):
    tiny, prompts = make_tiny(tmp_path, "gpt_neo", head_dim=8, context=256, window=70), random_prompts(0, [200, 9])
    attention, asked = jax.nn.dot_product_attention, []

    def reference(*arrays, implementation, **options):
        asked.append(implementation)
        return attention(*(array.astype(np.float32) for array in arrays), **options)

    def logprobs():
        completions = launcher.load(tiny, precision="float16").generate(prompts, max_new_tokens=0, logprobs=True)
        return np.concatenate([each.prompt_logprobs for each in completions])

    ours = logprobs()
    monkeypatch.setattr(kernel_choice, "_cudnn_head_dim", lambda _: 128)
    monkeypatch.setattr(jax.nn, "dot_product_attention", reference)
    monkeypatch.setenv("LAUNCH_CACHE_DIR", str(tmp_path / "cache"))  # so that it is traced, and never found again
    np.testing.assert_allclose(logprobs(), ours, atol=0.01, rtol=0)
    assert set(asked) == {"cudnn"}


@pytest.mark.bounds
@pytest.mark.parametrize(("precision", "is_fused"), [("bfloat16", True), ("auto", False)])
def test_it_lowers_on_a_mesh_and_never_at_auto(monkeypatch, precision, is_fused):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(fused_attention_stablehlo, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(fused_attention_stablehlo, "is_cuda_compute_capability_equal", lambda each: each == "9.0")

    def lower(jitted, shapes):
        return jitted.trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()

    spec = shape_of("gpt-j-6b")
    executor = absent_executor(spec, precision, Mesh([jax.devices()[:2]], ("data", "model")), lower, cudnn_head_dim=256)
    ModelRunner(executor, WorkShape.holding(4, 2048, 2048)).execute(batch_of(spec, [range(2047)]))
    (text,) = (text for key, text in executor.programs.compiled.items() if key[0] == "layers")
    assert ("__cudnn$fmhaScaleBiasSoftmax" in text) == is_fused
