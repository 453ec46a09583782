"""GGUF files of the true shapes, with random blocks in place of rounded weights."""

import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from launcher.spec import ModelSpec

Kind = gguf.GGMLQuantizationType
KINDS = {"int8": Kind.Q8_0, "int4": Kind.Q4_0}

_WEIGHT_STD = 0.02
_INTEGER_STDS = {Kind.Q8_0: 74, Kind.Q4_0: 4.6}
_POOL_BLOCKS = (1 << 18) + 1  # odd, so that the pool's repeats do not make equal pages


def tensors_of(spec: ModelSpec, precision: str) -> dict[str, tuple[tuple[int, ...], Kind]]:
    """Each tensor's shape and type, by llama.cpp's name. As in our own weights, the vocabulary takes 8 bits."""
    width = spec.width
    table = (spec.vocab_size, width), Kind.Q8_0
    found = {"token_embd.weight": table}
    if spec.positions == "learned":
        found["position_embd.weight"] = (spec.context, width), Kind.F32
    if not spec.tied_head:
        found["output.weight"] = table
    matrices = {
        "attn_qkv": (3 * width, width),
        "attn_output": (width, width),
        "ffn_up": (spec.mlp_width, width),
        "ffn_down": (width, spec.mlp_width),
    }
    norms = ["output_norm"]
    for layer in range(spec.layers):
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        for name, shape in matrices.items():
            found[f"blk.{layer}.{name}.weight"] = shape, KINDS[precision]
            found[f"blk.{layer}.{name}.bias"] = shape[:1], Kind.F32
    for norm in norms:
        found[f"{norm}.weight"] = found[f"{norm}.bias"] = (width,), Kind.F32
    return found


def decode_bytes(spec: ModelSpec, precision: str, length: int) -> int:
    """What llama.cpp must read for one token. Its cache is float16, and it has no local layers."""
    looked_up = {"position_embd.weight"} if spec.tied_head else {"position_embd.weight", "token_embd.weight"}
    tensors = tensors_of(spec, precision)
    weights = sum(_bytes_of(*tensors[name]) for name in tensors.keys() - looked_up)
    return weights + 2 * 2 * spec.width * spec.layers * length


def write(spec: ModelSpec, precision: str, path: Path) -> None:
    """Writes a rotary shape as a GPT-NeoX, and any other as a GPT-2."""
    writer = gguf.GGUFWriter(path, "gptneox" if spec.rotary_dims else "gpt2")
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(spec.layers)
    writer.add_context_length(spec.context)
    writer.add_embedding_length(spec.width)
    writer.add_feed_forward_length(spec.mlp_width)
    writer.add_head_count(spec.heads)
    writer.add_layer_norm_eps(spec.norm_epsilon)
    if spec.rotary_dims:
        writer.add_rope_dimension_count(spec.rotary_dims)
        writer.add_parallel_residual(spec.parallel_block)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(spec.vocab_size)
    tensors = tensors_of(spec, precision)
    for name, (shape, kind) in tensors.items():
        writer.add_tensor_info(name, shape, np.dtype(np.float32), _bytes_of(shape, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    chance = np.random.default_rng(0)
    pools = {kind: _random_blocks(kind, chance) for kind in KINDS.values()}
    with path.open("ab") as file:
        for name, (shape, kind) in tensors.items():
            file.write(bytes(-file.tell() % writer.data_alignment))
            if kind == Kind.F32:
                mean = 1 if name.endswith("norm.weight") else 0
                file.write(chance.normal(mean, _WEIGHT_STD, shape).astype(np.float32).data)
            else:
                file.writelines(_repeated(pools[kind], _bytes_of(shape, kind)))
        file.write(bytes(-file.tell() % writer.data_alignment))


def _bytes_of(shape: tuple[int, ...], kind: Kind) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(shape, kind))


def _random_blocks(kind: Kind, chance: np.random.Generator) -> memoryview:
    """Blocks of a float16 scale and random integers. The scales have both signs, so the weights' mean is 0."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = chance.integers(0, 256, (_POOL_BLOCKS, block_bytes), np.uint8)
    scales = chance.choice([-1, 1], (_POOL_BLOCKS, 1)) * _WEIGHT_STD / _INTEGER_STDS[kind]
    blocks[:, :2] = scales.astype(np.float16).view(np.uint8)
    return blocks.ravel().data


def _repeated(pool: memoryview, size: int) -> Iterator[memoryview]:
    for start in range(0, size, len(pool)):
        yield pool[: size - start]
