"""The Flax module: its logits and gradients against float64, and the recipe that trains it."""

import json
import re
import shlex
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax.serialization import to_bytes
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from typer.testing import CliRunner

import launcher
from launcher import InputError
from launcher.cli.app import app
from launcher.engine.numerics.tiny_models import tiny_spec, tiny_weights
from launcher.model.flax.module import CausalLM
from launcher.model.float64 import Float64Model
from launcher.model.kernels.xla.products import Arithmetic
from launcher.util.parameter_names import is_table, parameter_path
from tests.adapters import check_tensors, preflight_of
from tests.command import ROOT
from tests.opening import needs_orbax
from tests.tiny import TOKENS, make_tiny, random_prompts


def loss_of(module, variables, tokens):
    logprobs = jax.nn.log_softmax(module.apply(variables, tokens[:, :-1]))
    return -jax.numpy.take_along_axis(logprobs, tokens[:, 1:, None], -1).mean()


def as_variables(tensors):
    tree = {parameter_path(name): values.T if is_table(name) else values for name, values in tensors.items()}
    return {"params": unflatten_dict(tree)}


@pytest.mark.parametrize(
    ("family", "mesh"), [("gpt_neo", "data:2,model:3"), ("gptj", "model:5"), ("gpt_neox", None), ("codegen", None)]
)
def test_each_family(tmp_path, family, mesh):
    tiny = make_tiny(tmp_path, family, dtype="float16", layers=1 + (family == "gpt_neo"))
    module, variables = launcher.load_flax(tiny, devices="cpu:6", mesh=mesh)
    leaves = jax.tree.leaves(variables)
    assert {leaf.dtype.name for leaf in leaves} == {"float32"}
    assert sum(leaf.size for leaf in leaves) == sum(tensor.size for tensor in tiny.tensors.values())
    prompts = random_prompts(0, [20] * (3 if mesh else 1))  # XLA compiles a batch of one in another way
    logits = jax.jit(module.apply)(variables, np.array(prompts))
    np.testing.assert_allclose(logits, [tiny.logits(prompt) for prompt in prompts], atol=1e-4, rtol=0)

    saved = tmp_path / "saved/flax_model.msgpack"
    saved.parent.mkdir()
    saved.write_bytes(to_bytes(variables))
    check_tensors(preflight_of(tiny, checkpoint=saved), tiny, tolerance=0)


def test_every_gradient_on_a_padded_mesh():
    """Each is the float64 loss's slope, in a model with the rarer features. Heads, units and vocabulary are padded."""
    rare = {"rezero": True, "macaron": True, "embedding_bias": True, "virtual_tokens": 2}
    spec = replace(tiny_spec("gpt-neo", 1), windows=(0, 5), **rare)
    tensors = tiny_weights(spec, "auto")
    tokens = np.array(random_prompts(0, [9] * 3, spec.vocab_size))
    mesh = Mesh(np.reshape(jax.devices()[:6], (2, 3)), ("data", "model"))
    module = CausalLM(spec, mesh, Arithmetic(), spec.context)
    loss, gradient = jax.jit(jax.value_and_grad(lambda each: loss_of(module, each, tokens)))(as_variables(tensors))

    def exact_loss(changed):
        model = Float64Model(spec, tensors | changed)
        return -np.mean([model.logprobs(row[:-1])[range(8), row[1:]] for row in tokens])

    assert loss == pytest.approx(exact_loss({}), rel=1e-5)
    random = np.random.default_rng(0)
    for name, values in tensors.items():
        step = random.normal(0, 1e-7, values.shape)
        slope = (exact_loss({name: values + step}) - exact_loss({name: values - step})) / 2
        own = np.asarray(flatten_dict(gradient["params"])[parameter_path(name)])
        assert (own * (step.T if is_table(name) else step)).sum() == pytest.approx(slope, rel=1e-3, abs=1e-12), name


def test_a_head_that_repeats_the_embedding_is_tied_and_sharded(tmp_path):
    tiny = make_tiny(tmp_path, layers=1)
    tiny.tensors["lm_head.weight"] = tiny.tensors["transformer.wte.weight"]
    module, variables = launcher.load_flax(tiny.save(), devices="cpu:4", mesh="model:4")
    params = variables["params"]
    assert params.keys() == {"wte", "wpe", "layers_0", "final_norm"}
    arrays = params["wte"]["embedding"], params["layers_0"]["query"]["kernel"], params["layers_0"]["mlp_out"]["kernel"]
    assert [array.addressable_shards[0].data.shape for array in arrays] == [(TOKENS, 12), (48, 12), (48, 48)]
    fresh = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, 1), int))
    assert jax.tree.map(np.shape, fresh) == jax.tree.map(np.shape, variables)


def test_16_bit_products_and_wrong_input(tmp_path):
    tiny = make_tiny(tmp_path, layers=1)
    module, variables = launcher.load_flax(tiny, precision="bfloat16")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}
    logits = np.asarray(module.apply(variables, [[3, 9, 4], [3, 9, TOKENS], [-1, 9, 4]]))
    assert 1e-4 < np.abs(logits[0] - tiny.logits([3, 9, 4])).max() < 0.1
    assert np.isnan(logits[1:]).all()
    for wrong in ([3, 9], [[3.0]], [[0] * 97]):
        with pytest.raises(InputError, match="tokens"):
            module.apply(variables, wrong)
    for precision in ("float16", "int8"):
        with pytest.raises(InputError, match="gradients are lost"):
            launcher.load_flax(tiny, precision=precision)


@needs_orbax
def test_the_recipe_trains_saves_and_predicts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny = make_tiny(tmp_path / "gpt2", layers=1, heads=6, head_dim=8)  # a folder wins over the bundled name
    (tmp_path / "story.txt").write_text("the keeper lit the lamp")
    recipe = (ROOT / "docs/recipes.md").read_text("utf-8").partition("## Fine-tuning")[2]
    code, commands = re.findall(r"^```\w+\n(.*?)^```", recipe, re.MULTILINE | re.DOTALL)
    names = {}
    exec(code, names)
    losses = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 5 and losses[-1] < losses[0]
    trained = names["params"]["wte"]["embedding"]
    assert len(trained.devices()) == 8 and not trained.is_fully_replicated

    outputs = []
    for line in commands.splitlines():
        result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        outputs.append(result.stdout)
    model = launcher.load("tuned-for-transformers")
    (completion,) = model.generate("The keeper said", temperature=0, max_new_tokens=16)
    assert completion.text in outputs[0]
    tokens = completion.prompt_tokens + completion.tokens
    (result,) = model.forward([tokens])
    (expected,) = names["module"].apply({"params": names["params"]}, [tokens])
    np.testing.assert_allclose(result.logits, expected, atol=1e-4, rtol=0)
    assert np.abs(result.logits - tiny.logits(tokens)).max() > 0.01


@pytest.mark.hub
def test_gpt2s_loss_and_gradient_norm_are_transformers():
    case = json.loads((ROOT / "tests/reference/gpt2_inspection.json").read_text("utf-8"))["training"]
    module, variables = launcher.load_flax("gpt2")
    tokens = np.array(case["tokens"])
    loss, gradient = jax.jit(jax.value_and_grad(lambda each: loss_of(module, each, tokens)))(variables)
    norm = np.sqrt(sum(np.square(leaf).sum(dtype=float) for leaf in jax.tree.leaves(jax.device_get(gradient))))
    assert sum(leaf.size for leaf in jax.tree.leaves(variables)) == case["parameters"]
    assert (loss, norm) == (pytest.approx(case["loss"], rel=1e-5), pytest.approx(case["gradient_norm"], rel=1e-4))
