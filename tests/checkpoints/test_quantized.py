"""hivemind's and bitsandbytes' state dicts, written here from random codes and decoded one value at a time."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from launcher import InputError
from tests.adapters import check_tensors, preflight_of, random_lora, save_adapter, saved_as
from tests.command import launch
from tests.tiny import Tiny, make_tiny

STATE = "weight.quant_state.bitsandbytes__"


def floats(noise, *shape):
    return noise.uniform(-0.5, 0.5, shape).astype(np.float32)


def as_bytes(values):
    return np.frombuffer(json.dumps(values).encode(), np.uint8)


def hivemind(noise, shape, is_table=False, second=None):
    codes = noise.integers(0, 256, shape, np.uint8)
    parts = {"weight": codes, "code": floats(noise, 256), "absmax": floats(noise, -(-codes.size // 4096))}
    matrix = parts["code"][codes] * parts["absmax"][np.arange(codes.size) // 4096].reshape(shape)
    if second:
        first = parts["adapter.0.weight"] = floats(noise, *((shape[0], 4) if is_table else (4, shape[1])))
        last = parts[f"adapter.{second}.weight"] = floats(noise, shape[1] if is_table else shape[0], 4)
        matrix = matrix + (first @ last.T if is_table else last @ first)
    return parts, matrix


def int8(noise, shape):
    parts = {"weight": noise.integers(-127, 128, shape, np.int8), "SCB": floats(noise, shape[0])}
    return parts | {"weight_format": np.zeros((), np.uint8)}, parts["weight"] * parts["SCB"][:, None] / 127


def four_bits(noise, shape, kind="nf4", nested=False, storage=np.uint8):
    count = shape[0] * shape[1]
    nibbles = noise.integers(0, 16, count + count % 2, np.uint8)
    blocks = -(-count // 64)
    state = {"shape": shape, "blocksize": 64}
    scales = floats(noise, blocks)
    packed = (nibbles[::2] * 16 + nibbles[1::2]).view(storage)[:, None]
    parts = {"weight": packed, "weight.quant_map": floats(noise, 16), "weight.absmax": scales}
    if nested:
        state |= {"nested_blocksize": 32, "nested_offset": 0.25}
        codes = parts["weight.absmax"] = noise.integers(0, 256, blocks, np.uint8)
        table = parts["weight.nested_quant_map"] = floats(noise, 256)
        outer = parts["weight.nested_absmax"] = floats(noise, -(-blocks // 32))
        scales = table[codes] * outer[np.arange(blocks) // 32] + 0.25
    matrix = parts["weight.quant_map"][nibbles[:count]] * scales[np.arange(count) // 64]
    return parts | {STATE + kind: as_bytes(state)}, matrix.reshape(shape)


def quantized(tiny, scheme, **options):
    """Saves a tiny model with its matrices in a scheme, and gives it with its dequantised tensors."""
    noise = np.random.default_rng(0)
    stored, plain = dict(tiny.tensors), dict(tiny.tensors)
    is_conv1d = tiny.config["model_type"] == "gpt2"
    for name, values in tiny.tensors.items():
        if values.ndim == 2 and (".h." in name or scheme is hivemind):
            table = {"is_table": True} if "wte" in name else {}
            parts, matrix = scheme(noise, values.T.shape if is_conv1d else values.shape, **table, **options)
            stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
            plain[name] = matrix.T if is_conv1d else matrix
    return replace(tiny, tensors=stored).save(), plain


@pytest.mark.parametrize(
    ("family", "sizes", "scheme", "options"),
    [
        ("gptj", {"vocab": 6000}, hivemind, {}),
        ("gptj", {}, hivemind, {"second": 1}),
        ("gptj", {}, hivemind, {"second": 2}),
        ("gptj", {}, int8, {}),
        ("gpt2", {}, int8, {}),
        ("gpt2", {"heads": 3, "head_dim": 5}, four_bits, {}),
        ("gpt2", {}, four_bits, {"kind": "fp4", "storage": np.float16}),
        ("gpt_neo", {}, four_bits, {"nested": True}),
    ],
)
def test_each_scheme(tmp_path, family, sizes, scheme, options):
    tiny, plain = quantized(make_tiny(tmp_path / "stored", family, **sizes), scheme, **options)
    check_tensors(preflight_of(tiny), saved_as(tiny, plain, tmp_path / "plain"))


def test_a_lora_on_a_quantised_base(tmp_path):
    tiny, plain = quantized(make_tiny(tmp_path / "stored"), four_bits)
    tensors, merged = random_lora(Tiny(tiny.folder, tiny.config, plain))
    preflight = preflight_of(tiny, adapter=save_adapter(tmp_path / "adapter", tensors))
    check_tensors(preflight, saved_as(tiny, merged, tmp_path / "plain"))
    assert "precision='int4'" in str(preflight.precision_advice)


def test_the_commands_name_the_precision_that_keeps_it_small(tmp_path):
    tiny = make_tiny(tmp_path, "gptj", quantization_config={"load_in_8bit": True})
    size = 4 * sum(values.size for values in tiny.tensors.values())
    words = f"--precision auto dequantises them, which takes {size / 1e6:.1f} MB of memory; --precision int8"
    quantized(tiny, int8)
    assert (
        words in json.loads(launch("doctor", "checkpoint", "--json", "--config", tiny).stdout)["checks"][0]["summary"]
    )
    assert preflight_of(tiny, precision="int8").precision_advice is None
    (tmp_path / "model.safetensors").unlink()  # the config alone shows it
    assert words in launch("plan", "--config", tiny).stderr


def test_what_is_not_computed_is_refused(tmp_path):
    with pytest.raises(InputError, match="quant_method 'gptq'"):
        assert preflight_of(make_tiny(tmp_path, quantization_config={"quant_method": "gptq"})).tensors
    tiny, _ = quantized(make_tiny(tmp_path), int8)
    tiny.tensors["transformer.h.0.mlp.c_fc.weight_format"] = np.array(2, np.uint8)
    with pytest.raises(InputError, match="GPU's tiling"):
        assert preflight_of(tiny.save()).tensors


@pytest.mark.parametrize(("scheme", "options"), [(hivemind, {"second": 1}), (int8, {}), (four_bits, {"nested": True})])
def test_random_damage_is_read_or_refused(tmp_path, scheme, options):
    chance = random.Random(0)
    tiny, _ = quantized(make_tiny(tmp_path, "gptj", layers=1), scheme, **options)
    names = [name for name in tiny.tensors if "q_proj" in name]
    values = [None, 0, -1, 1, 48, 2**60, 0.5, "x", [], [48], [48, 2**40], [24, 96], [[], 1], {}]
    refused = 0
    for _ in range(60):
        tensors = dict(tiny.tensors)
        name = chance.choice(names)
        original = tensors.pop(name)
        if STATE in name:
            state = json.loads(original.tobytes())
            state[chance.choice(list(state))] = chance.choice(values)
            tensors[name] = chance.choice(
                [as_bytes(state), as_bytes(state), as_bytes(chance.choice(values)), original[1:]]
            )
        elif chance.random() < 0.8:
            shape = chance.choice([original.shape, chance.choices([0, 1, 16, 48, 256], k=chance.randrange(3))])
            tensors[name] = np.ones(shape, chance.choice([original.dtype, "f2", "i1", "u1", "i8"]))
        try:
            for tensor in preflight_of(replace(tiny, tensors=tensors).save()).tensors.values():
                assert tensor.read().shape == tensor.shape
        except InputError:
            refused += 1
    assert 0 < refused < 60
