"""The configs of GPT-NeoX and CodeGen, in each dialect."""

import json
from dataclasses import replace

import pytest

from launcher import InputError
from launcher.config.dialects import bundled_configs, read_config
from launcher.config.huggingface import huggingface_values

NATIVE = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "max_position_embeddings": 16}
NEOX_20B = """# as it was spelt before May 2023
{
  "pipe-parallel-size": 4, "model-parallel-size": 2,
  "num-layers": 44, "hidden-size": 6144, "num-attention-heads": 64, "max-position-embeddings": 2048,
  "pos-emb": "rotary", "rotary_pct": 0.25, "no-weight-tying": True, "gpt_j_residual": true,
  "bias-gelu-fusion": true,  # the tanh form
  "attention-config": [[["flash", "global"], "all"]],
  "log-interval": 2, "log-interval": 10,
  "layernorm-epsilon": 1e-5, "fp16": {"enabled": true,}, "tokenizer-type": "HFTokenizer",
}"""


def read(tmp_path, values, name="config.yml"):
    (tmp_path / name).write_text(values if isinstance(values, str) else json.dumps(values))
    return read_config(tmp_path / name)


def test_three_dialects_describe_the_same_20b(tmp_path):
    native = read(tmp_path, NEOX_20B)
    assert native.stored_bytes == 2
    assert native.spec == read_config(bundled_configs()["gpt-neox-20b"]).spec
    assert native.spec == read(tmp_path, {"model_type": "gpt_neox", "hidden_act": "gelu_fast"}, "config.json").spec


def test_gpt_neox_has_its_own_defaults(tmp_path):
    spec = read(tmp_path, NATIVE | {"gpt_j_tied": True}).spec
    assert (spec.positions, spec.tied_head, spec.parallel_block, spec.shared_norm) == ("learned", True, False, False)
    assert (spec.activation, spec.mlp_width, spec.vocab_size) == ("gelu_erf", 128, 50304)
    spec = read(tmp_path, NATIVE | {"pos_emb": "rotary", "expansion_factor": 2.5, "num_kv_heads": 2}).spec
    assert (spec.rotary_dims, spec.mlp_width) == (16, 80)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("pos_emb", kind) for kind in ("alibi", "rpe", "sinusoidal", "none")],
        *[("norm", kind) for kind in ("rmsnorm", "scalenorm")],
        *[("activation", kind) for kind in ("geglu", "swiglu", "mish")],
        *[("attention_config", kinds) for kinds in ([[["global", "local"], 1]], ["mamba", "mamba"], "flash")],
        *[(key, True) for key in ("use_qk_layernorm", "use_mup", "te_mha")],
        *[(key, False) for key in ("use_bias_in_norms", "use_bias_in_mlp")],
        *[(key, 8) for key in ("num_experts", "moe_num_experts", "sliding_window_width", "opt_pos_emb_offset")],
        *[(key, 1) for key in ("num_kv_heads", "num_unique_layers")],
        ("soft_prompt_tuning", {"enabled": True}),
        *[("rotary_pct", share) for share in (0.01, 0.2, 2)],
    ],
)
def test_what_is_not_computed_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(InputError, match=f"config.yml: {key} is "):
        read(tmp_path, NATIVE | {"pos-emb": "rotary"} | {key.replace("_", "-"): value})


def test_both_spellings_of_transformers_rotary_settings(tmp_path):
    def spec(**values):
        return read(tmp_path, {"model_type": "gpt_neox", **values}, "config.json").spec

    new = spec(rope_parameters={"partial_rotary_factor": 0.5, "rope_theta": 500.0, "rope_type": "default"})
    assert new == spec(rotary_pct=0.5, rotary_emb_base=500, rope_scaling=None)
    assert (new.rotary_dims, new.rotary_base) == (48, 500)
    for key, kind in (("rope_scaling", "type"), ("rope_parameters", "rope_type")):
        with pytest.raises(InputError, match=f"{key} is .*linear"):
            spec(**{key: {kind: "linear", "factor": 2}})


def test_a_written_share_of_rotary_features_reads_back(tmp_path):
    pythia = read_config(bundled_configs()["pythia-70m"]).spec
    for dims in range(2, 99, 2):
        spec = replace(pythia, width=8 * 98, rotary_dims=dims)
        assert read(tmp_path, huggingface_values(spec, (), "float32"), "config.json").spec == spec


def test_our_yaml_has_each_familys_keys_for_it_alone(tmp_path):
    sizes = "format: 1\nlayers: 2\nheads: 2\nwidth: 32\nvocab_size: 50304\ncontext: 16\nrotary_dims: 16\n"
    own = "rotary_base: 500\nshared_norm: true\nattention_bias: false\ntied_head: true\n"
    native = {"pos_emb": "rotary", "rotary_emb_base": 500, "gpt_j_residual": True, "gpt_j_tied": True}
    native["use_bias_in_attn_linear"] = False
    assert read(tmp_path, f"family: gpt-neox\n{sizes}{own}").spec == read(tmp_path, NATIVE | native).spec
    for family, line, message in [
        ("gpt-j", "rotary_base: 500", "rotary_base is for the family gpt-neox"),
        ("gpt-neox", "qkv_cores: 2", "qkv_cores is for the family codegen"),
        ("gpt-neox", "shared_norm: true\nparallel_block: false", "unless parallel_block"),
        ("codegen", "qkv_cores: 4", "2 heads do not divide among 4 cores"),
    ]:
        with pytest.raises(InputError, match=message):
            read(tmp_path, f"family: {family}\n{sizes}{line}")
