"""LLVM instructions on whole vectors, and the reading of a packed matrix's weights."""

from llvmlite import ir

from launcher.model.kernels.cpu.source.numba_internals import declare
from launcher.model.kernels.cpu.source.primitives import I8, I16, I32, I64
from launcher.model.kernels.cpu.target import CONVERTS_FLOAT16, LANES

FLOAT = ir.FloatType()
FLOATS = ir.VectorType(FLOAT, LANES)
WORDS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)
BYTES = ir.VectorType(I8, 4 * LANES)
HIGH_HALF = -0x10000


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


def spread(b: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> ir.Value:
    """A vector with the scalar in every lane."""
    kind = ir.VectorType(scalar.type, lanes)
    first = b.insert_element(kind(None), scalar, I32(0))
    return b.shuffle_vector(first, kind(None), ir.VectorType(I32, lanes)(None))


def broadcast(b: ir.IRBuilder, address: ir.Value, kind: ir.VectorType) -> ir.Value:
    return spread(b, load(b, address, kind.element), kind.count)


def multiply_add(b: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
    return b.call(declare(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, FLOATS, FLOATS, FLOATS), operands)


def forget_loads(b: ir.IRBuilder) -> None:
    """An empty instruction, after which LLVM reads memory again."""
    b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def to_bfloat16(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Rounds floats to the nearest even, in the high half of each word."""
    words = ir.VectorType(I32, value.type.count)
    bits = b.bitcast(value, words)
    nudge = b.add(b.and_(b.lshr(bits, splat(16, words)), splat(1, words)), splat(0x7FFF, words))
    rounded = b.select(b.fcmp_ordered("ord", value, value), b.add(bits, nudge), bits)
    return b.and_(rounded, splat(HIGH_HALF, words))


def widen_bfloat16(b: ir.IRBuilder, words: ir.Value, half: int) -> ir.Value:
    """The low or the high bfloat16 of each word, as float32."""
    return b.bitcast(b.and_(words, splat(HIGH_HALF)) if half else b.shl(words, splat(16)), FLOATS)


def load_scales(b: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    """A panel's scales for one group, as two float32 vectors. Columns j and j + LANES share a word."""
    words = load(b, address, WORDS)
    return [widen_bfloat16(b, words, half) for half in range(2)]


def load_floats(b: ir.IRBuilder, dtype: str, address: ir.Value, place: int = 0) -> ir.Value:
    """LANES weights of a floating type or of the cache's int16, as float32. `place` picks one of a step's inputs."""
    if dtype == "bfloat16":
        return widen_bfloat16(b, load(b, address, WORDS), place)
    if dtype == "float32":
        return load(b, address, FLOATS)
    if dtype == "float16" and CONVERTS_FLOAT16:
        return b.fpext(load(b, address, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    shorts = load(b, address, ir.VectorType(I16, LANES))
    return b.sitofp(shorts, FLOATS) if dtype == "int16" else _widen_float16(b, b.zext(shorts, WORDS))


def _widen_float16(b: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """For x86 without F16C, where LLVM would call a C library that may be absent."""
    size = b.and_(bits, splat(0x7FFF))
    exponent_gap = b.select(b.icmp_signed(">=", size, splat(0x7C00)), splat(224 << 23), splat(112 << 23))
    normal = b.add(b.shl(size, splat(13)), exponent_gap)
    subnormal = b.bitcast(b.fmul(b.sitofp(size, FLOATS), splat(2.0**-24, FLOATS)), WORDS)
    magnitude = b.select(b.icmp_signed("<", size, splat(0x400)), subnormal, normal)
    return b.bitcast(b.or_(magnitude, b.shl(b.xor(bits, size), splat(16))), FLOATS)
