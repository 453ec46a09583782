"""Config dialects."""

import json
import math

import pytest

from launcher import InputError
from launcher.config.dialects import bundled_configs, read_config

YAML = "family: gpt-neo\nlayers: 4\nheads: 2\nwidth: 8\nvocab_size: 10\ncontext: 16\nwindow: 5\n"
# The sizes of the released models, with a tied head counted once.
PARAMETERS = {
    "gpt-neo-125m": 125_198_592,
    "gpt-neo-1.3b": 1_315_575_808,
    "gpt-neo-2.7b": 2_651_307_520,
    "gpt-j-6b": 6_050_882_784,
    "gpt2": 124_439_808,
    "gpt2-medium": 354_823_168,
    "gpt2-large": 774_030_080,
    "gpt2-xl": 1_557_611_200,
    "pythia-70m": 70_426_624,
    "pythia-160m": 162_322_944,
    "pythia-410m": 405_334_016,
    "pythia-1b": 1_011_781_632,
    "pythia-1.4b": 1_414_647_808,
    "pythia-2.8b": 2_775_208_960,
    "pythia-6.9b": 6_857_302_016,
    "pythia-12b": 11_846_072_320,
    "gpt-neox-20b": 20_554_567_680,
}
# As transformers counts them for the published shapes.
CODEGEN = {"350m": 356_712_448, "2b": 2_779_356_160, "6b": 7_064_213_504, "16b": 16_032_155_648}
PARAMETERS |= {f"codegen-{size}-{data}": count for size, count in CODEGEN.items() for data in ("nl", "multi", "mono")}


def read(tmp_path, content, name="config.yaml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_config(tmp_path / name)


def test_bundled_configs_have_the_released_sizes():
    specs = {name: read_config(path).spec for name, path in bundled_configs().items()}
    sizes = {name: sum(math.prod(tensor.shape) for tensor in spec.tensors().values()) for name, spec in specs.items()}
    assert sizes == PARAMETERS


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + YAML.encode(),
        YAML.replace("\n", "\r\n\r\n").strip(),
        YAML.encode("utf-16"),
        YAML.replace("4", '"4"').replace("gpt-neo", "GPT-Neo") + "norm_epsilon: 1e-5\ntied_head: 'True'\n",
    ],
)
def test_yaml_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, YAML)


def test_both_dialects_describe_the_same_model(tmp_path):
    hugging_face = {"model_type": "gpt_neo", "num_layers": 4, "num_heads": 2, "hidden_size": 8, "vocab_size": 10}
    hugging_face |= {"max_position_embeddings": 16, "window_size": 5, "attention_types": [[["global", "local"], 2]]}
    spec = read(tmp_path, json.dumps(hugging_face), "config.json").spec
    assert spec == read(tmp_path, YAML).spec
    assert (spec.windows, spec.attention_scale) == ((None, 5, None, 5), 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (YAML + "tokeniser: gpt2", "unknown key 'tokeniser'. Did you mean 'tokenizer'"),
        (YAML.replace("family", "famly"), "Did you mean 'family'"),
        (YAML.replace("heads: 2\n", ""), "heads is missing"),
        (YAML.replace("heads: 2", "heads: 3"), "does not divide into 3 heads"),
        (YAML.replace("layers: 4", "layers: 1e9"), "from 1 to 4,096"),
        (YAML.replace("layers: 4", "layers: yes"), "layers is True"),
        (YAML + "layers: 5", "line 8.*'layers' is given twice"),
        (YAML + "attention: [linear]", "global and local"),
        (YAML + "format: 2", "upgrade"),
        (YAML.replace("layers: ", "layers:\xa0"), "no-break spaces"),
        ("a: &x [1]\nb: *x", "line 2.*alias"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        pytest.param("a: " + "[" * 5000, "nested too deeply", id="nesting"),
        pytest.param("#" * (2**20 + 1), "over the limit", id="size"),
        (b"# caf\xe9\n", "not UTF-8"),
        ("", "is empty"),
        ("- a", "must hold keys"),
    ],
)
def test_bad_yaml_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"config.yaml.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"model_type": "gpt2",\n}', "line [12]"),
        ('{"model_type": "llama"}', "'llama', which is not supported"),
        ('{"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": true}', "does not compute that variant"),
        ('{"model_type": "gpt_neo", "attention_types": [[["local"], 1000000000000]]}', "pairs of kinds and repeats"),
        ('{"model_type": "gpt_neo", "attention_types": [[["local"], 3]]}', "covers 3 layers"),
    ],
)
def test_bad_json_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"config.json.*{message}"):
        read(tmp_path, content, "config.json")
