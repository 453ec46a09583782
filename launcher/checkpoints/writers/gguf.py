"""GGUF, for llama.cpp, which runs GPT-2 and GPT-NeoX. A GPT-Neo is written as the GPT-2 that equals it."""

import logging
import math
from pathlib import Path

import numpy as np

from launcher.checkpoints.tensor import Tensor, joined, rounded, sliceable
from launcher.checkpoints.writers import gguf_metadata
from launcher.checkpoints.writers.export import Export
from launcher.errors import InputError

log = logging.getLogger(__name__)

_TYPES = {"float32": ("F32", "ALL_F32"), "float16": ("F16", "MOSTLY_F16"), "q8_0": ("Q8_0", "MOSTLY_Q8_0")}
_Q8_BLOCK = 32
_MODULES = {
    "attn_norm": "attention_norm",
    "attn_output": "attention_out",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp_in",
    "ffn_down": "mlp_out",
}


def check(export: Export) -> None:
    spec = export.spec
    is_neox = spec.family == "gpt-neox"
    lacks = {
        "GPT-J's architecture": spec.family == "gpt-j",
        "CodeGen's architecture": spec.family == "codegen",
        "learnt positions in GPT-NeoX": is_neox and not spec.rotary_dims,
        f"{spec.activation} in {'GPT-NeoX' if is_neox else 'GPT-2'}": "gelu" not in spec.activation,
    }
    export.require("llama.cpp", tuple(_TYPES), lacks)
    if export.dtype == "q8_0" and (spec.width % _Q8_BLOCK or spec.mlp_width % _Q8_BLOCK):
        raise InputError(
            f"q8_0 needs widths that divide by {_Q8_BLOCK}, but this model's is {spec.width}. Use float16."
        )
    gguf_metadata.check(export)
    if spec.activation == "gelu_erf":
        log.warning("llama.cpp uses the tanh form of GELU, not this model's exact one. That is within its own error")
    if _context(export) < spec.context:
        log.warning(
            "llama.cpp has no local layers, so the context is limited to %d, where that is exact. Give it no larger "
            "one: it aborts on the first token past that",
            _context(export),
        )


def write(export: Export, path: Path) -> None:
    import gguf

    spec = export.spec
    matrix_type, file_type = _TYPES[export.dtype or "float32"]
    is_neox = spec.family == "gpt-neox"
    writer = gguf.GGUFWriter(path, "gptneox" if is_neox else "gpt2")
    writer.add_file_type(gguf.LlamaFileType[file_type])
    if export.dtype == "q8_0":
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(spec.layers)
    writer.add_context_length(_context(export))
    writer.add_embedding_length(spec.width)
    writer.add_feed_forward_length(spec.mlp_width)
    writer.add_head_count(spec.heads)
    writer.add_layer_norm_eps(spec.norm_epsilon)
    if is_neox:
        writer.add_rope_dimension_count(spec.rotary_dims)
        writer.add_rope_freq_base(spec.rotary_base)
        writer.add_parallel_residual(spec.parallel_block)
    gguf_metadata.add(writer, export)
    tensors = _tensors(export.with_two_norms())
    kinds = {}
    for name, tensor in tensors.items():
        is_matrix = len(tensor.shape) == 2 and "position" not in name
        kinds[name] = gguf.GGMLQuantizationType[matrix_type if is_matrix else "F32"]
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kinds[name]))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=kinds[name])

    def encode(name: str, values: np.ndarray) -> np.ndarray:
        floats = rounded(values, "float16" if kinds[name].name == "F16" else "float32", name)
        return np.asarray(gguf.quantize(floats, kinds[name]))

    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The library would write with NumPy's `tofile`, which drops the error when the disk fills in its last few KB.
    with path.open("ab") as file:
        for chunks in export.chunks(tensors, encode):
            file.write(bytes(-file.tell() % writer.data_alignment))
            file.writelines(chunk.view(np.uint8).data for chunk in chunks)
        file.write(bytes(-file.tell() % writer.data_alignment))


def _context(export: Export) -> int:
    """The longest context in which every local layer sees all positions."""
    return min(filter(None, (export.spec.context, *export.spec.windows)))


def _tensors(export: Export) -> dict[str, Tensor]:
    """The tensors by llama.cpp's names. Matrices are [outputs, inputs]."""
    spec = export.spec
    own = export.tensors
    found = {"token_embd.weight": own["embedding.weight"]}
    if spec.positions == "learned":
        # With no row past the window, llama.cpp cannot go on there, whatever context it is given.
        found["position_embd.weight"] = own["positions.weight"][:, : _context(export)]
    found |= {f"output_norm.{leaf}": own[f"final_norm.{leaf}"] for leaf in ("weight", "bias")}
    if not spec.tied_head:
        found["output.weight"] = own["head.weight"]
    elif spec.family == "gpt-neox":  # llama.cpp ties only GPT-2's head
        found["output.weight"] = own["embedding.weight"]
    zeros = sliceable(
        own["embedding.weight"].file, (spec.width,), np.float32, np.zeros(spec.width, np.float32).__getitem__
    )
    for layer in range(spec.layers):
        for leaf, axis in (("weight", 1), ("bias", 0)):
            parts = [own.get(f"layers.{layer}.{part}.{leaf}", zeros) for part in ("query", "key", "value")]
            # llama.cpp always divides scores by the root of the head size.
            factors = (1 if spec.scaled_attention else math.sqrt(spec.head_dim), 1, 1)
            scaled = [_scaled(part, factor) for part, factor in zip(parts, factors, strict=True)]
            found[f"blk.{layer}.attn_qkv.{leaf}"] = joined(scaled, axis)
            for new, old in _MODULES.items():
                found[f"blk.{layer}.{new}.{leaf}"] = own.get(f"layers.{layer}.{old}.{leaf}", zeros)
    return {name: tensor.transposed() for name, tensor in found.items()}


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return sliceable(tensor.file, tensor.shape, np.float32, lambda box: tensor[box].read().astype(np.float32) * factor)
