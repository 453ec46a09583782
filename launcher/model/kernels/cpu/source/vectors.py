"""LLVM instructions on whole vectors: reading a panel of weights, and multiplying integers."""

from llvmlite import ir

from launcher.model.kernels.cpu.source.numba_internals import declare
from launcher.model.kernels.cpu.source.primitives import I8, I16, I32, I64
from launcher.model.kernels.cpu.target import CONVERTS_FLOAT16, CPU_FEATURES, LANES

FLOAT = ir.FloatType()
FLOATS, WORDS, SHORTS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES), ir.VectorType(I16, 2 * LANES)
_PAIR_PRODUCTS = {8: ("+avx2", "llvm.x86.avx2.pmadd.wd"), 16: ("+avx512bw", "llvm.x86.avx512.pmaddw.d.512")}
# VNNI multiplies and adds in one instruction. It is written as assembly because the intrinsic's types differ between
# LLVM's versions. Without {vex} it would be encoded for AVX-512, which processors with only AVX-VNNI cannot run.
_VNNI = {8: ("+avxvnni", "{vex} vpdpwssd $3, $2, $0"), 16: ("+avx512vnni", "vpdpwssd $3, $2, $0")}
_FEATURES = CPU_FEATURES.split(",")


def pointer(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return b.inttoptr(address, I8.as_pointer())


def at(b: ir.IRBuilder, base: ir.Value, index: ir.Value | int, item_bytes: int) -> ir.Value:
    return b.gep(base, [b.mul(I64(index) if isinstance(index, int) else index, I64(item_bytes))])


def load(b: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return b.load(b.bitcast(address, kind.as_pointer()), align=1)


def store(b: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    b.store(value, b.bitcast(address, value.type.as_pointer()), align=1)


def splat(value: float, kind: ir.VectorType = WORDS) -> ir.Constant:
    return kind([value] * kind.count)


def broadcast(b: ir.IRBuilder, address: ir.Value, kind: ir.VectorType) -> ir.Value:
    first = b.insert_element(kind(None), load(b, address, kind.element), I32(0))
    return b.shuffle_vector(first, kind(None), WORDS(None))


def multiply_add(b: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
    return b.call(declare(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, FLOATS, FLOATS, FLOATS), operands)


def add_pair_products(b: ir.IRBuilder, first: ir.Value, second: ir.Value, total: ir.Value) -> ir.Value:
    """Each word of `first` and `second` holds two 16-bit integers. Adds both products to that word of `total`."""
    feature, instruction = _VNNI[LANES]
    if feature in _FEATURES:
        kind = ir.FunctionType(WORDS, [WORDS] * 3)
        return b.asm(kind, instruction, "=v,0,v,v,~{memory}", [total, first, second], side_effect=True)
    feature, instruction = _PAIR_PRODUCTS[LANES]
    if feature in _FEATURES:
        function = declare(b, instruction, WORDS, SHORTS, SHORTS)
        total = b.add(total, b.call(function, [b.bitcast(first, SHORTS), b.bitcast(second, SHORTS)]))
        # An empty instruction that LLVM cannot see through. It would regroup the sums, and run out of registers.
        return b.asm(ir.FunctionType(WORDS, [WORDS]), "", "=v,0,~{memory}", [total], side_effect=True)
    low, high = (
        b.mul(*(b.ashr(b.shl(words, splat(shift)), splat(16)) for words in (first, second))) for shift in (16, 0)
    )
    return b.add(total, b.add(low, high))


def integer_pair(b: ir.IRBuilder, words: ir.Value, bits: int, pair: int) -> ir.Value:
    """The weights of inputs 2 * pair and 2 * pair + 1, as `quantize.py` packs them."""
    return b.bitcast(b.shl(b.bitcast(words, SHORTS), splat(16 - bits * (pair + 1), SHORTS)), WORDS)


def load_panel(b: ir.IRBuilder, dtype: str, address: ir.Value) -> list[ir.Value]:
    """One input's PANEL weights of a floating type, or of the cache's int16, as two float32 vectors."""
    if dtype == "bfloat16":  # columns j and j + LANES share a word, so widening is one shift or one mask
        words = load(b, address, WORDS)
        return [b.bitcast(b.shl(words, splat(16)), FLOATS), b.bitcast(b.and_(words, splat(-0x10000)), FLOATS)]
    if dtype == "float32":
        return [load(b, at(b, address, half, 4 * LANES), FLOATS) for half in range(2)]
    halves = [address, at(b, address, LANES, 2)]
    if dtype == "int16":
        return [b.sitofp(load(b, half, ir.VectorType(I16, LANES)), FLOATS) for half in halves]
    if CONVERTS_FLOAT16:
        return [b.fpext(load(b, half, ir.VectorType(ir.HalfType(), LANES)), FLOATS) for half in halves]
    return [_widen_float16(b, b.zext(load(b, half, ir.VectorType(I16, LANES)), WORDS)) for half in halves]


def _widen_float16(b: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """For x86 without F16C, where LLVM would call a C library that may be absent."""
    size = b.and_(bits, splat(0x7FFF))
    exponent_gap = b.select(b.icmp_signed(">=", size, splat(0x7C00)), splat(224 << 23), splat(112 << 23))
    normal = b.add(b.shl(size, splat(13)), exponent_gap)
    subnormal = b.bitcast(b.fmul(b.sitofp(size, FLOATS), splat(2.0**-24, FLOATS)), WORDS)
    magnitude = b.select(b.icmp_signed("<", size, splat(0x400)), subnormal, normal)
    return b.bitcast(b.or_(magnitude, b.shl(b.xor(bits, size), splat(16))), FLOATS)
