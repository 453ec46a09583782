"""The kernels of one emulated processor against float64 NumPy, and the harness itself. `__main__.py` runs them."""

import os
from dataclasses import replace

import jax
import numpy as np
import pytest

from launcher.loader.quantization import quantize_linear
from launcher.model.batch import Batch
from launcher.model.kernels.cpu.signatures import Buffer, Signature
from launcher.model.kernels.cpu.target import TILE_ROWS
from launcher.model.weights import LayerNorm, Linear
from launcher.storage import PRECISIONS, STORAGES
from tests.emulation.emulators import EmulationError
from tests.emulation.kernels import EmulatedCode, EmulatedKernels, compiler
from tests.emulation.processors import PROCESSORS
from tests.reference.numpy_model import log_softmax, round_to_int16

PROCESSOR = PROCESSORS[os.environ["TEST_PROCESSOR"]]
CODE = EmulatedCode(PROCESSOR.emulator)
NARROW_LIMIT = 0.5  # of an input's mean square
VNNI = "avx512vnni", "avxvnni"
ROWS = 2 * TILE_ROWS + 1


def as_linear(kernels, matrix, bias, storage):
    """The layer, and the float64 matrix that it holds."""
    inputs, outputs = matrix.shape
    matrix = matrix.astype("float32" if storage.group else storage.name)
    weight = kernels.pack([((0, 0), matrix)], inputs, outputs, matrix.dtype)
    padded = np.pad(bias, (0, kernels.padded_outputs(outputs) - outputs))
    layer = Linear(weight, padded, inputs, outputs, STORAGES[matrix.dtype.name])
    if not storage.group:
        return layer, matrix.astype(np.float64)
    layer = replace(quantize_linear(layer, storage, kernels), narrow_limit=np.float32([NARROW_LIMIT * inputs]))
    read = np.float64(jax.jit(kernels.look_up)(layer, np.arange(outputs))).T[:inputs]
    step = np.abs(matrix).max(0) / storage.highest
    assert (np.abs(read - matrix) <= step + np.abs(matrix) / 256).all()
    return layer, read


def activation_error(x, storage, precision):
    """How far a product may round an input, as a share of its row's largest."""
    if storage.group:
        is_wide = np.mean(x**2, 1, keepdims=True) > NARROW_LIMIT
        has_exact_sums = storage.bits == 4 or not PROCESSOR.has("avx2") or any(map(PROCESSOR.has, VNNI))
        return np.where(is_wide, 1 / 127 if has_exact_sums else 1 / 7, 1) / 127
    if precision == "bfloat16":
        return 2**-8
    return 2**-17  # for float32's sums of some hundred equal terms


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (37, 65), (801, 70)])
@pytest.mark.parametrize(
    ("storage", "precision"), [(name, "auto") for name in STORAGES] + [(name, name) for name in PRECISIONS[1:]]
)
def test_linear(storage, precision, inputs, outputs):
    random = np.random.default_rng(inputs)
    storage = STORAGES[storage]
    kernels = EmulatedKernels(CODE, precision)
    matrix = random.normal(0, inputs**-0.5, (inputs, outputs))
    x = np.float32(random.normal(size=(ROWS, inputs)) * 10.0 ** random.integers(-1, 2, (ROWS, 1)))
    # The largest sums of either sign, which would saturate narrow integers, and nothing at all.
    matrix[:, 0] = -3 / inputs
    matrix[:, 2:3] = 3 / inputs
    matrix[:, 3:4] = 0
    x[2] = 7
    x[3] = -7
    x[4] = 0
    bias = np.float32(random.normal(size=outputs))
    layer, read = as_linear(kernels, matrix, bias, storage)

    product = np.float64(x) @ read
    # Rounding errors add up as a random walk, or in proportion to the product where they all agree.
    walk = np.outer(np.abs(x).max(1), np.linalg.norm(read, axis=0))
    tolerance = activation_error(x, storage, precision) * (2 * walk + np.abs(product)) + 1e-6
    whole = kernels.linear(x, layer, np.int32([ROWS]))
    assert (np.abs(whole - (product + bias)) / tolerance).max() <= 1

    if inputs > 1:
        for rows in range(1, TILE_ROWS + 2):  # every height of tile gives the same bits
            np.testing.assert_array_equal(kernels.linear(x, layer, np.int32([rows]))[:rows], whole[:rows])

    residual = np.float32(random.normal(size=whole.shape))
    sums = np.float64(whole)
    gelu = sums * (1 + np.tanh(np.sqrt(2 / np.pi) * (sums + 0.044715 * sums**3))) / 2
    fused = kernels.linear(x, layer, np.int32([ROWS]), "gelu_tanh", residual)
    np.testing.assert_allclose(fused, gelu + residual, rtol=1e-6, atol=2e-6)


def check_normalize(code):
    random = np.random.default_rng(0)
    x = np.float32(random.normal(5, 30, (7, 77)))
    scale, bias = np.float32(random.normal(size=(2, 77)))
    centered = x - np.float64(x).mean(1, keepdims=True)
    expected = centered / np.sqrt(centered.var(1, keepdims=True) + 1e-5) * scale + bias
    found = EmulatedKernels(code).normalize(x, LayerNorm(scale, bias), 1e-5, np.int32([7]))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_normalize():
    check_normalize(CODE)


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_attend(precision):
    """A prompt that crosses a page and outgrows its window, and then one more token."""
    heads, head_dim, window, tokens = 2, 80, 70, 91
    kernels = EmulatedKernels(CODE, precision)
    qkv = np.float32(np.random.default_rng(0).normal(size=(tokens, 3, heads, head_dim)))
    kept = np.float64(qkv)
    if kernels.cache_type == "int16":
        kept[:, 1:] = round_to_int16(qkv[:, 1:])
    expected = []
    for position in range(tokens):
        _, keys, values = kept[max(0, position + 1 - window) : position + 1].swapaxes(0, 1)
        weights = np.exp(log_softmax(0.4 * np.einsum("hd,khd->hk", kept[position, 0], keys)))
        expected.append(np.einsum("hk,khd->hd", weights, values).ravel())

    cache = kernels.empty_cache(3, heads, head_dim)
    for positions in np.split(np.arange(tokens, dtype=np.int32), [tokens - 1]):
        batch = Batch(None, positions, np.int32([0, len(positions)]), np.int32([1]), None, None, np.int32([[2, 0, 1]]))
        metadata = kernels.attention_metadata(batch, batch.block_tables, window)
        attended, cache = kernels.attend(qkv[positions], cache, metadata, 0.4)
        np.testing.assert_allclose(attended, np.array(expected)[positions], atol=5e-5)


def test_the_harness_notices_wrong_code():
    from launcher.model.kernels.cpu.source.build import lower_unit

    assembly, symbol = lower_unit("normalize")["normalize"]
    code = EmulatedCode(PROCESSOR.emulator)
    code.link("normalize", compiler().object_code({"normalize": (assembly.replace(" fsub ", " fadd "), symbol)}))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_normalize(code)


_ONE_INSTRUCTION = """
define i64 @one(ptr %job, i64 %first, i64 %last, i64 %thread) #0 {{
  %a_word = getelementptr ptr, ptr %job, i64 2
  %b_word = getelementptr ptr, ptr %job, i64 3
  %sums_word = getelementptr ptr, ptr %job, i64 4
  %a_address = load ptr, ptr %a_word
  %b_address = load ptr, ptr %b_word
  %sums_address = load ptr, ptr %sums_word
  %a = load {factors}, ptr %a_address
  %b = load {factors}, ptr %b_address
  %old = load {vector}, ptr %sums_address
  %new = call {vector} {callee}({vector} %old, {factors} %a, {factors} %b)
  store {vector} %new, ptr %sums_address
  ret i64 0
}}
attributes #0 = {{ "target-features"="+{feature}" "min-legal-vector-width"="512" }}
"""
# For each feature: its instruction, its lanes, and the types of its two factors and its sums.
_DOT_PRODUCTS = {
    "avx512vnni": ("vpdpbusd $3, $2, $0", 16, "uint8", "int8", "int32"),
    "avxvnni": ("{vex} vpdpbusd $3, $2, $0", 8, "uint8", "int8", "int32"),
    "avx512bf16": ("vdpbf16ps $3, $2, $0", 16, "bfloat16", "bfloat16", "float32"),
    "dotprod": ("@llvm.aarch64.neon.sdot.v4i32.v16i8", 4, "int8", "int8", "int32"),
}
_IS_ARM = PROCESSOR.has("neon")
_FEATURES = ["dotprod"] if _IS_ARM else ["avx512vnni", "avxvnni", "avx512bf16"]


def run_dot_product(feature, declared_lanes=None):
    """What the feature's instruction gives, and what it should. It is compiled whether the processor has it or not."""
    instruction, lanes, a_type, b_type, sums_type = _DOT_PRODUCTS[feature]
    vector = f"<{lanes} x i32>"
    if _IS_ARM:  # llvmlite reads only its own host's assembly
        assembly = _ONE_INSTRUCTION.format(vector=vector, factors="<16 x i8>", callee=instruction, feature=feature)
    else:
        callee = f'asm "{instruction}", "=v,0,v,v"'
        assembly = _ONE_INSTRUCTION.format(vector=vector, factors=vector, callee=callee, feature=feature)
    code = EmulatedCode(PROCESSOR.emulator)
    code.link("one", compiler().object_code({"one": (assembly, "one")}))

    random = np.random.default_rng(0)
    shape = (lanes, 4 // np.dtype(a_type).itemsize)
    a = random.integers(-128, 128, shape).astype(a_type)
    b = random.integers(-128, 128, shape).astype(b_type)
    expected = 5 + (a.astype(np.float64) * b.astype(np.float64)).sum(1)
    sums = np.full(declared_lanes or lanes, 5, sums_type)
    inputs = {"a": Buffer(a_type, shape), "b": Buffer(b_type, shape)}
    signature = Signature("one", (), inputs, {"sums": Buffer(sums_type, sums.shape)})
    code.run(signature, 1, {}, a=a, b=b, sums=sums)
    return sums, expected


@pytest.mark.parametrize("feature", _FEATURES)
def test_the_emulator_runs_a_dot_product_only_if_the_processor_has_it(feature):
    if PROCESSOR.has(feature):
        np.testing.assert_array_equal(*run_dot_product(feature))
        with pytest.raises(EmulationError, match="wrote outside"):
            run_dot_product(feature, declared_lanes=3)
    else:
        with pytest.raises(EmulationError, match=r"Illegal instruction|3rd \(\d+\) exception"):
            run_dot_product(feature)
