"""The CPU kernels against the XLA kernels, on odd sizes and on other processors' code."""

import math
import platform
import re
import sys
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import launcher
from launcher.devices.cpu import usable_cores
from launcher.loader.quantization import quantize_linear
from launcher.mesh.shapes import StepShape, WorkShape
from launcher.model.batch import Batch
from launcher.model.kernels.cpu.calls import CpuKernels
from launcher.model.kernels.cpu.target import TILE_ROWS
from launcher.model.kernels.xla.calls import XlaKernels
from launcher.model.kernels.xla.products import Arithmetic
from launcher.model.rounding import round_matrix
from launcher.model.weights import LayerNorm, Linear
from launcher.storage import PRECISIONS, STORAGES
from tests.command import ROOT, launch
from tests.reference.numpy_model import log_softmax, round_to_int16
from tests.tiny import DTYPES, random_prompts

BOTH = (lambda: CpuKernels(usable_cores()), XlaKernels)


def as_linear(kernels, matrix, bias):
    inputs, outputs = matrix.shape
    padded = np.pad(bias, (0, kernels.padded_outputs(outputs) - outputs))
    weight = kernels.pack([((0, 0), matrix)], inputs, outputs, matrix.dtype)
    return Linear(weight, padded, inputs, outputs, STORAGES[matrix.dtype.name])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (37, 65), (801, 200)])
def test_linear_and_look_up(dtype, inputs, outputs):
    random = np.random.default_rng(inputs)
    matrix = random.normal(0, inputs**-0.5, (inputs, outputs)).astype(DTYPES[dtype])
    x, residual, bias = (random.normal(0, 3, s).astype(np.float32) for s in ((99, inputs), (99, outputs), outputs))
    fast, xla = (
        (kernels, as_linear(kernels, matrix, bias), jax.jit(kernels.linear, static_argnums=3))
        for kernels in (kind() for kind in BOTH)
    )
    for extras in [(None, None), ("gelu_tanh", residual)]:
        whole = np.asarray(fast[2](x, fast[1], np.int32([99]), *extras))
        np.testing.assert_allclose(whole, xla[2](x, xla[1], None, *extras), atol=2e-5)
        for num_tokens in range(14):  # every height of tile gives the same bits, as does a widened slab
            np.testing.assert_array_equal(
                np.asarray(fast[2](x, fast[1], np.int32([num_tokens]), *extras))[:num_tokens], whole[:num_tokens]
            )
    np.testing.assert_array_equal(jax.jit(fast[0].look_up)(fast[1], np.arange(outputs)), matrix.T.astype(np.float32))


def test_the_fused_exact_gelu_is_accurate_to_float32():
    kernels = CpuKernels(usable_cores())
    x = np.float32([*np.linspace(-12, 12, 4001), 1e-20, -1e-20, 3e38, -3e38, np.inf, np.nan])
    layer = as_linear(kernels, np.zeros((1, len(x)), np.float16), x)  # its bias is the activation's input
    linear = jax.jit(kernels.linear, static_argnums=3)
    arguments = (np.zeros((1, 1), np.float32), layer, np.int32([1]), "gelu_erf")
    assert "erf" not in linear.lower(*arguments).as_text()
    exact = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(linear(*arguments)[0], exact, rtol=4e-7, atol=1e-8)


def input_steps(x, group):
    """The size of a step of each input in 8 bits: a group's largest input, or sum of a pair, is 127 of them."""
    padded = np.pad(np.float64(x), ((0, 0), (0, -x.shape[1] % group))).reshape(len(x), -1, group)
    pairs = padded[..., ::2] + padded[..., 1::2]
    peaks = np.maximum(np.abs(padded).max(2), np.abs(pairs).max(2))
    return np.repeat(peaks / 127, group, 1)[:, : x.shape[1]]


@pytest.mark.parametrize("kind", BOTH, ids=["numba", "jax"])
@pytest.mark.parametrize(
    ("storage", "dtype"),
    [("int8", "float32"), pytest.param("int8", "bfloat16", marks=pytest.mark.bounds), ("int4", "float16")],
)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (801, 70)])
def test_integer_weights_are_the_nearest_and_multiply_as_they_read(kind, storage, dtype, inputs, outputs):
    random, kernels, storage = np.random.default_rng(inputs), kind(), STORAGES[storage]
    matrix, x = random.normal(size=(inputs, outputs)), random.normal(size=(20, inputs)).astype(np.float32)
    # The largest sums of either sign, nothing, and an outlier.
    matrix[:, 0], matrix[:, 1:2], matrix[:, 2:3], matrix[::32, 2:3] = -3, 0, 3, -3
    x[0], x[1], x[2, 0], x[3] = 7, 0, 1e4, -7
    matrix, bias = matrix.astype(DTYPES[dtype]), random.normal(size=outputs).astype(np.float32)
    layer = quantize_linear(as_linear(kernels, matrix, bias), storage, kernels)

    read = np.asarray(jax.jit(kernels.look_up)(layer, np.arange(outputs)), np.float64).T
    integers, scales = round_matrix(matrix, storage, np.zeros(inputs, "f"), np.ones(inputs, "f"), threads=1)
    np.testing.assert_array_equal(read, (integers * scales.astype(np.float64)[:, None]).reshape(-1, outputs)[:inputs])
    repacked = replace(layer, weight=kernels.pack_integers(integers, scales, storage))
    np.testing.assert_array_equal(jax.jit(kernels.look_up)(repacked, np.arange(outputs)), read.T)
    weight_steps = np.repeat(np.abs(scales.astype(np.float64)), storage.group, 0)[:inputs]
    exact = matrix.astype(np.float64)
    is_clipped = (integers == storage.highest).reshape(-1, outputs)[:inputs]
    assert (np.abs(read - exact) <= np.where(is_clipped, 1, 0.501) * weight_steps + np.abs(exact) / 256).all()

    linear = jax.jit(kernels.linear)
    mean, factor = np.float32(random.normal(0, 0.1, inputs)), np.float32(random.uniform(0.5, 2, inputs))
    limit = np.float32([1.75 * inputs])  # about half of the scaled rows are over it
    for own in (layer, replace(layer, input_mean=mean, input_scale=factor, narrow_limit=limit)):
        seen = x if own.input_mean is None else (x - mean) * factor
        steps = input_steps(seen, storage.group)
        is_wide = np.sum(np.float64(seen) ** 2, 1, keepdims=True) > (own.narrow_limit or 0)
        steps = np.where(is_wide, steps / 7, steps)  # at worst, the first of two terms has 7 steps each way
        rounding = steps @ np.abs(read) / 2
        dropped_bits = 8 * steps @ weight_steps * (storage.bits == 8)  # with AVX2, up to 8 for each pair
        whole = np.asarray(linear(x, own, np.int32([20])))
        errors = whole - (seen @ read + bias)
        float32_sums = 1e-6 * (np.abs(seen) @ np.abs(read) + np.abs(bias))
        assert (np.abs(errors) <= rounding + dropped_bits + float32_sums).all()
        random_walk = np.sqrt(steps**2 @ read**2 / 12)
        assert np.sum(errors[4:, 3:] ** 2) <= 1.2 * np.sum(random_walk[4:, 3:] ** 2)
        for num_tokens in range(14):
            np.testing.assert_array_equal(
                np.asarray(linear(x, own, np.int32([num_tokens])))[:num_tokens], whole[:num_tokens]
            )


@pytest.mark.parametrize("native_types", [("bfloat16", "float16"), ("float16",), ("bfloat16",)])
@pytest.mark.parametrize("storage", STORAGES)
def test_xla_products_on_every_kind_of_device(native_types, storage):
    """Exact types keep float32's accuracy, and lossy ones round each operand once. Rows lie outside float16's range."""
    random, storage = np.random.default_rng(0), STORAGES[storage]
    matrix = random.normal(size=(200, 9)).astype(DTYPES.get(storage.name, "f"))
    x = np.float32(random.normal(size=(40, 200)) * 10.0 ** random.integers(-9, 9, (40, 1)))
    for precision in {"auto", storage.name} & set(PRECISIONS):
        kernels = XlaKernels(Arithmetic(native_types, precision))
        layer = as_linear(kernels, matrix, np.zeros(9, "f"))
        layer = quantize_linear(layer, storage, kernels) if storage.group else layer
        read = np.float64(kernels.look_up(layer, np.arange(9))).T[:200]
        for rows in (x[:3], x):
            errors = np.abs(jax.jit(kernels.linear)(rows, layer, None) - rows @ read) / (np.abs(rows) @ np.abs(read))
            assert errors.max() < max(2**-21, jax.numpy.finfo(kernels.cache_type).eps / 4)


@pytest.mark.bounds
def test_every_float16_widens_exactly():
    kernels, values = BOTH[0](), np.arange(1 << 16, dtype=np.uint16).view(np.float16)[None]
    layer = as_linear(kernels, values, np.zeros(1 << 16, np.float32))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            kernels.linear(np.float32([[1]]), layer, np.int32([1])), values.astype(np.float32)
        )


@pytest.mark.parametrize("width", [1, 13, 768])
def test_normalize(width):
    random = np.random.default_rng(width)
    x, (scale, bias) = random.normal(5, 30, (7, width)).astype(np.float32), random.normal(size=(2, width)).astype("f")
    fast, xla = (kind().normalize(x, LayerNorm(scale, bias), 1e-5, np.int32([7])) for kind in BOTH)
    np.testing.assert_allclose(fast, xla, atol=1e-5)


def spoiled_cache(kernels, pages, heads, head_dim):
    """A cache full of NaN. Two int16 of -1 are a scale of NaN."""
    filling = -1 if kernels.cache_type == "int16" else np.nan
    return jax.tree.map(
        lambda part: np.full(part.shape, filling, part.dtype), kernels.empty_cache(pages, heads, head_dim)
    )


@partial(jax.jit, static_argnums=(0, 1))
def attend(kernels, window, qkv, cache, batch):
    return kernels.attend(qkv, cache, kernels.attention_metadata(batch, batch.block_tables, window), 0.4)


@pytest.mark.bounds
@pytest.mark.parametrize(
    ("kind", "step"),
    [
        pytest.param(BOTH[0], None, id="float32"),
        pytest.param(lambda: CpuKernels(usable_cores(), "int8"), None, id="int16"),
        pytest.param(XlaKernels, StepShape(192, 5, is_prefill=True), id="xla-prefill"),
        pytest.param(XlaKernels, StepShape(192, 5 * 192, is_prefill=False), id="xla-decode"),
    ],
)
@pytest.mark.parametrize(("head_dim", "window"), [(5, 1000), (64, 1), (80, 70)])
def test_attend_over_random_schedules(head_dim, window, kind, step):
    """Against float64, in pages that are shuffled and start full of NaN."""
    random, seqs, heads, rows = np.random.default_rng(head_dim), 3, 2, 192
    block_table = np.int32(random.permutation(15).reshape(seqs, 5))
    kernels = kind()
    cache = spoiled_cache(kernels, 15, heads, head_dim)

    history = [np.zeros((0, 3, heads, head_dim))] * seqs
    for _ in range(30):
        order = random.permutation(seqs)[: random.integers(1, seqs + 1)]
        counts = [*random.choice([1, 1, 5, 13], len(order) - 1), random.choice([1, 13, 70, 90])]
        starts = np.cumsum([0, *counts])
        qkv = random.normal(0, 1.5, (rows, 3, heads, head_dim)).astype(np.float32)
        kept = np.float64(qkv)
        if kernels.cache_type == "int16":
            kept[:, 1:] = round_to_int16(qkv[:, 1:])
        positions, expected = [], []
        for seq, start, stop in zip(order, starts, starts[1:], strict=False):
            known = history[seq] if len(history[seq]) + stop - start <= 320 else history[seq][:0]
            history[seq] = np.concatenate([known, kept[start:stop]])
            for position in range(len(known), len(history[seq])):
                _, keys, values = history[seq][max(0, position + 1 - window) : position + 1].swapaxes(0, 1)
                weights = np.exp(log_softmax(0.4 * np.einsum("hd,khd->hk", history[seq][position, 0], keys)))
                expected.append(np.einsum("hk,khd->hd", weights, values).ravel())
                positions.append(position)
        batch = Batch(
            None, np.int32(np.pad(positions, (0, rows - len(positions)))),
            np.int32(np.pad(starts, (0, seqs - len(order)), "edge")), np.int32([len(order)]), None, None,
            np.pad(block_table[order], ((0, seqs - len(order)), (0, 0))),
        )  # fmt: skip
        attended, cache = attend(kernels, window, qkv, cache, replace(batch, shape=step))
        np.testing.assert_allclose(np.asarray(attended)[: len(expected)], expected, atol=5e-5)


def attend_in_chunks(kernels, qkv, chunk):
    """The attention of one sequence, with a window of 70, whose tokens come `chunk` at a time."""
    cache = spoiled_cache(kernels, 3, *qkv.shape[2:])
    parts = []
    for start in range(0, len(qkv), chunk):
        positions = np.arange(start, start + chunk, dtype=np.int32)
        batch = Batch(None, positions, np.int32([0, chunk]), np.int32([1]), None, None, np.int32([[2, 0, 1]]))
        attended, cache = attend(kernels, 70, qkv[positions], cache, batch)
        parts.append(np.asarray(attended))
    return np.concatenate(parts)


def test_the_int16_cache_has_float32s_range_and_no_bit_depends_on_the_chunks():
    kernels = CpuKernels(usable_cores(), "bfloat16")
    qkv = np.random.default_rng(0).normal(size=(150, 3, 2, 24)).astype(np.float32)
    qkv[7, 1:] = 0
    whole = attend_in_chunks(kernels, qkv, 150)
    assert np.isfinite(whole).all()
    np.testing.assert_array_equal(attend_in_chunks(kernels, qkv, 1), whole)
    for factor in np.float32([2**60, 2**-40]):  # far outside float16's range; the queries undo it in the scores
        scaled = qkv * np.float32([1 / factor, factor, factor])[:, None, None]
        np.testing.assert_array_equal(attend_in_chunks(kernels, scaled, 150), whole * factor)
    for part, broken in [(1, np.nan), (2, np.nan), (1, np.inf), (2, -np.inf)]:  # none may turn into a plausible number
        spoiled = qkv.copy()
        spoiled[20, part, :, 3] = broken
        attended = attend_in_chunks(kernels, spoiled, 150)
        assert not np.isfinite(attended[20:90]).any()
        np.testing.assert_array_equal(attended[90:], whole[90:])


@pytest.mark.usefixtures("optimized")
def test_with_the_int16_cache_neither_a_batch_nor_speculation_changes_a_bit(tiny):
    model = launcher.load(tiny, precision="bfloat16", batch=4)
    prompts = [[5, 6, 7] * 22, *random_prompts(0, [1, 30])]
    options = {"max_new_tokens": 20, "temperature": 0, "ignore_eos": True, "logprobs": True}
    together = model.generate(prompts, no_speculation=True, **options)
    assert [model.generate([prompt], **options)[0] for prompt in prompts] == together
    shape = WorkShape.holding(4, 128)
    held = sum(array.nbytes for array in jax.tree.leaves(model.executor.empty_cache(shape)))
    assert model.plan.demand.footprint.memory(shape, 1, "cpu", scoring=False, runtime=0).cache == held


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 processors")
@pytest.mark.parametrize(
    ("setup", "settings"),
    [
        pytest.param("", {"NUMBA_CPU_NAME": "x86-64", "LAUNCH_THREADS": 5}, id="no AVX, and more threads than cores"),
        # AVX-512's layout and tiles, which LLVM cuts into whatever vectors this machine has.
        pytest.param("target.LANES, target.PANEL = 16, 32", {"LAUNCH_THREADS": 1}, id="16 lanes"),
    ],
)
def test_kernels_built_for_another_processor(setup, settings):
    script = f"from launcher.model.kernels.cpu import target\n{setup}\nimport pytest\nraise SystemExit(pytest.main())"
    start = [sys.executable, "-c", script]
    # Attention has the float32 tile too.
    chosen = (
        "not (another_processor or narrow_tile or speculation or jax or xla or int8-float32 or look_up and float32)"
    )
    if setup:  # only what the layout changes, since `test_emulated.py` runs AVX-512's own code
        chosen = "(look_up and bfloat16 or int8-bfloat16 and numba or random_schedules and int16) and not xla"
    arguments = [__file__, "-q", "--noconftest", "-p", "no:cacheprovider", "-k", chosen]
    result = launch(*arguments, start=start, cwd=ROOT, status=None, JAX_PLATFORMS="cpu", **settings)
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 processors")
@pytest.mark.parametrize(
    ("name", "features", "instruction"),
    [
        ("haswell", "+avx2,+fma", r"vpmaddubsw\s.*ymm"),
        ("skylake-avx512", "+avx512f,+avx512bw", r"vpmaddubsw\s.*zmm"),
        pytest.param("cascadelake", "+avx512f,+avx512bw,+avx512vnni", r"vpdpbusd\s.*zmm", marks=pytest.mark.bounds),
        pytest.param("alderlake", "+avx2,+avxvnni", r"\{vex\}\s+vpdpbusd\s.*ymm", marks=pytest.mark.bounds),
        pytest.param("znver4", "+avx512f,+avx512bw,+avx512bf16", r"vdpbf16ps\s.*zmm", marks=pytest.mark.bounds),
    ],
    ids=["AVX2", "AVX-512", "AVX-512 VNNI", "AVX-VNNI", "AVX-512 bfloat16"],
)
def test_the_narrow_tile_takes_the_processors_instruction_and_spills_nothing(name, features, instruction):
    """The code is only read, since this machine may lack the instructions. `test_emulated.py` runs it."""
    script = f"""
from launcher.model.kernels.cpu import llvm, signatures, target
from launcher.model.kernels.cpu.source.numba_internals import lower
from launcher.model.kernels.cpu.source.tile import tile_product
compiler = llvm.Compiler(target.CPU_NAME, target.CPU_FEATURES)
tile = tile_product(signatures.NARROW_PRODUCTS[{0 if "bf16" in features else 1}])
print(compiler.assembly(dict(tile=lower(lambda a, b, c, d, e, f, g, h, i, j: tile(a, b, c, d, e, f, g, h, i, j)))))
"""
    assembly = launch(start=[sys.executable, "-c", script], NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features).stdout
    products = "vpmaddubsw|vpdpbusd|vdpbf16ps"
    loops = [block for block in re.split(r"\n\.?LBB|\n\tj", assembly) if re.search(products, block)]
    assert len(loops) >= TILE_ROWS
    for loop in loops:
        assert len(re.findall(instruction, loop)) == len(re.findall(products, loop))
        assert not re.search(r"mm\d.*\(%rsp|\(%rsp.*mm\d", loop)
