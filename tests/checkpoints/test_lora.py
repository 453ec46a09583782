"""What a LoRA makes of its base, and which ones are refused."""

import json
import random
from importlib.util import find_spec

import numpy as np
import pytest

import launcher
from launcher import InputError
from launcher.checkpoints.computed import plus_product
from launcher.checkpoints.identity import files_digest, values_digest
from launcher.checkpoints.pinned import PinnedFile
from launcher.checkpoints.tensor import joined, sliceable
from launcher.checkpoints.writers.huggingface import huggingface_tensors
from tests.adapters import PREFIX, check_tensors, preflight_of, random_lora, save_adapter, saved_as
from tests.model_settings import in_transformers
from tests.opening import converted
from tests.reference import numpy_model
from tests.tiny import TOKENS, Tiny, make_tiny
from tests.torch_files import save_torch

WTE = "transformer.wte"
C_ATTN = "transformer.h.0.attn.c_attn"


@pytest.fixture
def base(tmp_path):
    return make_tiny(tmp_path / "base")


def check(base, tensors, merged, **config):
    adapter = save_adapter(base.folder.with_name("adapter"), tensors, **config)
    preflight = preflight_of(base, adapter=adapter)
    check_tensors(preflight, saved_as(base, merged, base.folder.with_name("merged")))
    return preflight


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neo", "gptj", "gpt_neox", "codegen"])
def test_every_matrix_of_every_family(tmp_path, family, dora):
    base = make_tiny(tmp_path / "base", family, dtype="bfloat16")
    check(base, *random_lora(base, ".*", dora=dora), use_dora=dora)


@pytest.mark.parametrize("targets", [WTE, "lm_head"])
def test_a_tied_head_comes_apart(base, targets):
    assert not check(base, *random_lora(base, targets)).spec.tied_head


def test_scalings(base):
    def scale(module):
        return {"transformer.h.1.mlp.c_proj": 20, "transformer.h.0.mlp.c_proj": 1}.get(module, 6) / 3**0.5

    patterns = {r"h\.1\.mlp\.c_(proj|none)": 20, "mlp.c_proj": 1, "proj": 50, "c_att": 50}  # whole words only
    check(base, *random_lora(base, scale=scale), use_rslora=True, alpha_pattern=patterns, r=99)


def test_saved_modules_biases_and_a_grown_vocabulary(base):
    noise = np.random.default_rng(2)
    base_layer = noise.normal(size=(48, 144)).astype(np.float32)
    tensors, merged = random_lora(Tiny(base.folder, base.config, base.tensors | {f"{C_ATTN}.weight": base_layer}))
    tensors[f"{PREFIX}{C_ATTN}.base_layer.weight"] = base_layer
    shapes = {f"{WTE}.weight": (TOKENS + 2, 48), "lm_head.weight": (TOKENS + 2, 48), "transformer.ln_f.bias": (48,)}
    for name, shape in {**shapes, f"{C_ATTN}.base_layer.bias": (144,)}.items():
        tensors[PREFIX + name] = merged[name.replace(".base_layer", "")] = noise.normal(size=shape).astype(np.float32)
    assert check(base, tensors, merged).vocabulary.size == TOKENS + 2
    del tensors[f"{PREFIX}lm_head.weight"]
    with pytest.raises(InputError, match="must save both"):
        check(base, tensors, merged)


@pytest.mark.parametrize("form", [("orbax",), ("mtj", "--shards", "2")])
def test_a_base_in_another_format(tmp_path, form):
    base = make_tiny(tmp_path / "base", "gptj", dtype="bfloat16")
    tensors, merged = random_lora(base, ".*")
    adapter = save_adapter(tmp_path / "adapter", tensors)
    preflight = preflight_of(converted(base, tmp_path / "other", *form), adapter=adapter)
    check_tensors(preflight, saved_as(base, merged, tmp_path / "merged"))


def test_a_whole_peft_model(base, tmp_path):
    tensors, merged = random_lora(base, f"{WTE}|{C_ATTN}")
    state = {PREFIX + name: values for name, values in base.tensors.items()}
    for module in (WTE, C_ATTN):
        state[f"{PREFIX}{module}.base_layer.weight"] = state.pop(f"{PREFIX}{module}.weight")
    for name, values in tensors.items():
        state[name.replace(".weight", ".default.weight") if "weight" in name else f"{name}.default"] = values
    state[f"{PREFIX}lm_head.original_module.weight"] = base.tensors[f"{WTE}.weight"]
    merged["lm_head.weight"] = state[f"{PREFIX}lm_head.modules_to_save.default.weight"] = -base.tensors[f"{WTE}.weight"]
    whole = saved_as(base, base.tensors, tmp_path / "whole").folder
    (whole / "model.safetensors").unlink()
    save_torch(state, whole / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"no adapter_config\.json"):
        assert preflight_of(whole).tensors
    check_tensors(preflight_of(whole, adapter="none"), base)
    (whole / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 6}')
    check_tensors(preflight_of(whole), saved_as(base, merged, tmp_path / "merged"))
    save_torch(state | {f"{PREFIX}{C_ATTN}.lora_A.other.weight": np.ones((3, 48), "f4")}, whole / "pytorch_model.bin")
    with pytest.raises(InputError, match="several adapters"):
        assert preflight_of(whole).tensors


def test_a_run_on_a_padded_mesh_and_its_converted_copy(base, tmp_path):
    tensors, merged = random_lora(base, ".*", dora=True)
    adapter = save_adapter(tmp_path / "adapter", tensors, use_dora=True, base_model_name_or_path="../base")
    plain = saved_as(base, merged, tmp_path / "merged")
    model = launcher.load(base, adapter=adapter, devices="cpu:3", mesh="model:3")
    plain.check(model.generate([[3, 0, 250, 7]], max_new_tokens=3, temperature=0, logprobs=True, ignore_eos=True)[0])
    check_tensors(preflight_of(converted(adapter, tmp_path / "out", "safetensors")), plain)


def test_a_slice_reads_only_its_own_rows(tmp_path, monkeypatch):
    base = make_tiny(tmp_path / "base", "gptj")
    adapter = save_adapter(tmp_path / "adapter", random_lora(base)[0])
    query = preflight_of(base, adapter=adapter).tensors["layers.0.query.weight"]
    sizes = []
    read = PinnedFile.read
    monkeypatch.setattr(PinnedFile, "read", lambda file, *span: sizes.append(span[1] - span[0]) or read(file, *span))
    query[:, :12].read()
    assert sum(sizes) == 4 * (12 * 48 + 3 * 48 + 12 * 3)


@pytest.mark.parametrize("order", "CF")
def test_a_product_of_many_runs_tiles_and_pieces(order):
    noise = np.random.default_rng(0)
    matrix, left, right = (noise.normal(size=shape).astype("f4") for shape in ((1100, 700), (1100, 5), (5, 700)))
    parts = (np.asarray(each, order=order) for each in (matrix[:, :30], matrix[:, 30:], left, right))
    first, second, *factors = (sliceable(None, each.shape, each.dtype, each.__getitem__) for each in parts)
    total = plus_product(joined([first, second], 1), *factors, 0.5)
    np.testing.assert_allclose(total[3:, 7:].read(), (matrix + 0.5 * left.astype("f8") @ right)[3:, 7:], atol=1e-5)


def test_the_estimate_counts_merged_matrices_as_float32(tmp_path):
    base = make_tiny(tmp_path / "base", "gptj", dtype="bfloat16")
    adapter = save_adapter(tmp_path / "adapter", random_lora(base, ".*q_proj")[0])
    plain, adapted = (preflight_of(base, adapter=each).footprint(fetch=False).weights(1) for each in ("none", adapter))
    assert adapted - plain == 2 * 3 * 48 * 48 * 2  # in both layers, the key and the value share the query's array


def test_the_digests_cover_the_adapter(base, tmp_path):
    def digests(name, seed=1, **config):
        adapter = name if name == "none" else save_adapter(tmp_path / name, random_lora(base, seed=seed)[0], **config)
        preflight = preflight_of(base, adapter=adapter)
        return files_digest(preflight.source), values_digest(*preflight.base, preflight.adapter)

    files, values = zip(digests("none"), digests("a"), digests("a", seed=2), digests("b", lora_alpha=7), strict=True)
    assert len(set(files)) == len(set(values)) == 4
    assert digests("copy")[1] == values[1]
    before = files_digest(preflight_of(base, adapter=tmp_path / "b").source)
    (tmp_path / "b/adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 8}')
    assert files_digest(preflight_of(base, adapter=tmp_path / "b").source) != before


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"enable_lora": [True, False, True]}, "enable_lora"),
        ({"use_something_new": True}, "use_something_new"),
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"ensure_weight_tying": True}, "ensure_weight_tying"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"alpha_pattern": {"c_(": 1}}, "no regular expression"),
        ({"alpha_pattern": {"(.*.*.*)*(.*)*!": 1}}, "takes over"),
        ({"alpha_pattern": {"(a?){4000000000}": 1}}, "takes over"),
    ],
)
def test_settings_that_are_not_computed_are_refused(base, tmp_path, config, words):
    tensors, _ = random_lora(base, f"{WTE}|{C_ATTN}")
    with pytest.raises(InputError, match=words):
        assert preflight_of(base, adapter=save_adapter(tmp_path / "adapter", tensors, **config)).tensors


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"layers": 3}, "no place for"), ({"family": "gptj"}, "no place for"), ({"heads": 2}, "the base needs")],
)
def test_an_adapter_of_another_model_is_refused(base, tmp_path, settings, words):
    adapter = save_adapter(tmp_path / "adapter", random_lora(make_tiny(tmp_path / "other", **settings))[0])
    with pytest.raises(InputError, match=words):
        assert preflight_of(base, adapter=adapter).tensors


def test_random_damage_is_read_or_refused(base, tmp_path):
    chance = random.Random(0)
    whole, _ = random_lora(base, f"{WTE}|{C_ATTN}")
    keys = ["peft_type", "lora_alpha", "alpha_pattern", "use_dora", "revision", "init_lora_weights", "lora_bias"]
    values = [
        None,
        True,
        0,
        -1,
        1e300,
        "",
        "x",
        [],
        [1],
        {},
        {"a": None},
        {"a": [2]},
        "PROMPT_TUNING",
        "\0",
        "a" * 5000,
    ]
    symbols = [*"()[]*+?|.^$é\\\ud800", "{2}", "{9,1}", r"\1", "(?i)", "(?P<a>", "(?<=", "c_attn"]
    words = ["weight", "bias", "lora_A", "base_layer", "modules_to_save", "default", "ln_1", "lm_head", "wpe", "0", ""]
    outcomes = set()
    for _ in range(150):
        tensors, config = dict(whole), {"base_model_name_or_path": "../base"}
        name = chance.choice(list(tensors))
        match chance.randrange(5):
            case 0:
                config[chance.choice([*keys, *config])] = chance.choice(values)
            case 1:
                config["alpha_pattern"] = {"".join(chance.choices(symbols, k=chance.randint(1, 6))): 2}
            case 2:
                shape = chance.choices([0, 1, 3, 48, 144], k=chance.randrange(4))
                tensors[name] = np.ones(shape, chance.choice(["f4", "f2", "i1", "f8"]))
            case _:
                parts = name.split(".")
                place = chance.randrange(len(parts))
                parts[place : place + chance.randrange(3)] = chance.choices(words, k=chance.randrange(3))
                tensors[".".join(parts)] = tensors.pop(name) if chance.random() < 0.5 else tensors[name]
        try:
            for tensor in preflight_of(save_adapter(tmp_path / "adapter", tensors, **config)).tensors.values():
                assert tensor.read().shape == tensor.shape
            outcomes.add("read")
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


PEFT_VARIANTS = {
    "dora on tables": {"target_modules": ["wte", "wpe", "c_fc", "lm_head"], "use_dora": True},
    "lora_bias": {"target_modules": ["c_attn"], "lora_bias": True, "bias": "lora_only"},
    "saved embedding": {"target_modules": ["c_attn"], "modules_to_save": ["wte", "ln_f"]},
    "grown": {"target_modules": ["c_attn"]},
    "grown, lora on the head": {"target_modules": ["lm_head"]},
    "grown, lora on the embedding": {"target_modules": ["wte"]},
    "grown, saved head": {"target_modules": ["c_attn"], "modules_to_save": ["lm_head"]},
}
IN_PEFT = """
import peft
base, folder, variants = sys.argv[1:]
for name, settings in json.loads(variants).items():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if name.startswith("grown"):
        model.resize_token_embeddings(model.config.vocab_size + 2, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, task_type="CAUSAL_LM", **settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
        model.save_pretrained(f"{folder}/{name}", save_embedding_layers=name.startswith("grown"))
        print(json.dumps(model(torch.tensor([[3, 0, 250, 7]])).logits[0].tolist()))
"""


@pytest.mark.skipif(not find_spec("peft"), reason="peft is not installed")
def test_against_peft(base, tmp_path):
    results = in_transformers(IN_PEFT, base, tmp_path, json.dumps(PEFT_VARIANTS))
    for name, expected in zip(PEFT_VARIANTS, results, strict=True):
        preflight = preflight_of(tmp_path / name)
        stored = huggingface_tensors(preflight.tensors, preflight.spec, flax=False)
        logits = numpy_model.logits(base.config, {key: each.read() for key, each in stored.items()}, [3, 0, 250, 7])
        np.testing.assert_allclose(logits, expected, atol=2e-5, rtol=0, err_msg=name)
