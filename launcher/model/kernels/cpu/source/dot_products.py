"""The processor's instructions that multiply several narrow numbers in each word of a vector, and add them up."""

from llvmlite import ir

from launcher.model.kernels.cpu import target
from launcher.model.kernels.cpu.source.numba_internals import declare
from launcher.model.kernels.cpu.source.primitives import I8, I32
from launcher.model.kernels.cpu.source.vectors import BYTES, FLOATS, SHORTS, WORDS, splat
from launcher.model.kernels.cpu.target import LANES
from launcher.storage import Storage


def _three_operands(b: ir.IRBuilder, instruction: str, total: ir.Value, first: ir.Value, second: ir.Value) -> ir.Value:
    """An x86 instruction as assembly, because the types of its intrinsic differ between LLVM's versions."""
    kind = ir.FunctionType(total.type, [total.type, WORDS, WORDS])
    return b.asm(kind, f"{instruction} $3, $2, $0", "=v,0,v,v,~{memory}", [total, first, second], side_effect=True)


def add_bfloat16_products(b: ir.IRBuilder, x: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    """Each word of `x` and `weights` holds two bfloat16. Adds both products to that float of `total`."""
    assert total.type == FLOATS
    return _three_operands(b, "vdpbf16ps", total, weights, x)


class ByteDot:
    """Sums a group's products of signed inputs and unsigned weights, four bytes to a word, on any processor.

    What `finish` gives, plus what `shortfall` finds from the inputs alone, is the true sum with its sign turned.
    """

    dropped_bits = 0  # of each product. Inputs with as many low bits of zero are summed exactly.

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def operand(self, b: ir.IRBuilder, weights: ir.Value) -> ir.Value:
        """The weights as `add` takes them."""
        return weights

    def add(self, b: ir.IRBuilder, x: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
        for shift in range(0, 32, 8):
            signed = b.ashr(b.shl(x, splat(24 - shift)), splat(24))
            unsigned = b.and_(b.lshr(weights, splat(shift)), splat(0xFF))
            total = b.add(total, b.mul(signed, unsigned))
        return total

    def finish(self, b: ir.IRBuilder, total: ir.Value) -> ir.Value:
        return total

    def shortfall(self, b: ir.IRBuilder, inputs: ir.Value) -> ir.Value:
        """From a vector of a group's inputs, an int32 that takes the weights' offset out of the sum."""
        return b.mul(_lane_sum(b, inputs), I32(-self.storage.highest))


class _Vnni(ByteDot):
    def add(self, b: ir.IRBuilder, x: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
        # Without {vex} it would be encoded for AVX-512, which processors with only AVX-VNNI cannot run.
        instruction = "vpdpbusd" if LANES == 16 else "{vex} vpdpbusd"
        return _three_operands(b, instruction, total, weights, x)


class _PairSums(ByteDot):
    """AVX2 and AVX-512BW sum two products into 16 bits, and the group's sums stay there.

    Widening them at each step would be a second multiplication. To make room, sums of 8-bit weights drop their four
    lowest bits, which is a twentieth of the variance that rounding the operands brings.
    """

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self.dropped_bits = storage.bits - 4
        assert storage.group <= 64  # or the sums could overflow

    def add(self, b: ir.IRBuilder, x: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
        name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        pairs = b.call(declare(b, name, SHORTS, BYTES, BYTES), [b.bitcast(weights, BYTES), b.bitcast(x, BYTES)])
        pairs = b.ashr(pairs, splat(self.dropped_bits, SHORTS))
        total = b.bitcast(b.add(b.bitcast(total, SHORTS), pairs), WORDS)
        # An empty instruction that LLVM cannot see through. It would regroup the sums, and run out of registers.
        return b.asm(ir.FunctionType(WORDS, [WORDS]), "", "=v,0,~{memory}", [total], side_effect=True)

    def finish(self, b: ir.IRBuilder, total: ir.Value) -> ir.Value:
        name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        factors = splat(1 << self.dropped_bits, SHORTS)
        return b.call(declare(b, name, WORDS, SHORTS, SHORTS), [b.bitcast(total, SHORTS), factors])

    def shortfall(self, b: ir.IRBuilder, inputs: ir.Value) -> ir.Value:
        """With the mean of the dropped bits, for each pair of inputs whose sum can have any."""
        most_dropped = (1 << self.dropped_bits) - 1
        low_bits = b.and_(inputs, splat(most_dropped, inputs.type))
        pairs = b.bitcast(b.trunc(low_bits, ir.VectorType(I8, inputs.type.count)), _pairs_of(inputs))
        is_inexact = b.icmp_unsigned("!=", pairs, pairs.type(None))
        inexact = _lane_sum(b, b.zext(is_inexact, ir.VectorType(I32, pairs.type.count)))
        dropped = b.lshr(b.mul(inexact, I32(most_dropped)), I32(1))
        return b.add(super().shortfall(b, inputs), dropped)


class _ArmDot(ByteDot):
    """`sdot` takes both operands signed. Weights of 4 bits pass as they are, and those of 8 less 128."""

    def operand(self, b: ir.IRBuilder, weights: ir.Value) -> ir.Value:
        if self.storage.bits < 8:
            return weights
        return b.bitcast(b.xor(b.bitcast(weights, BYTES), splat(-0x80, BYTES)), WORDS)

    def add(self, b: ir.IRBuilder, x: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
        words = ir.VectorType(I32, 4)
        signed = ir.VectorType(I8, 16)
        dot = declare(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", words, words, signed, signed)

        def half(vector: ir.Value, first: int) -> ir.Value:
            return b.shuffle_vector(vector, vector, words(list(range(first, first + 4))))

        spread = b.bitcast(half(x, 0), signed)  # its words are all alike
        sums = [b.call(dot, [half(total, first), b.bitcast(half(weights, first), signed), spread]) for first in (0, 4)]
        return b.shuffle_vector(*sums, WORDS(list(range(LANES))))

    def shortfall(self, b: ir.IRBuilder, inputs: ir.Value) -> ir.Value:
        return super().shortfall(b, inputs) if self.storage.bits < 8 else _lane_sum(b, inputs)


# By the vectors' lanes, the features that each needs, best first.
_BYTE_DOTS: dict[int, dict[str, type[ByteDot]]] = {
    16: {"+avx512vnni": _Vnni, "+avx512bw": _PairSums},
    8: {"+avxvnni": _Vnni, "+avx2": _PairSums, "+dotprod": _ArmDot},
}


def byte_dot(storage: Storage) -> ByteDot:
    """The best that this processor has."""
    usable = (kind for feature, kind in _BYTE_DOTS[LANES].items() if target.has_feature(feature))
    return next(usable, ByteDot)(storage)


def _pairs_of(inputs: ir.Value) -> ir.VectorType:
    return ir.VectorType(SHORTS.element, inputs.type.count // 2)


def _lane_sum(b: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return b.call(declare(b, f"llvm.vector.reduce.add.v{vector.type.count}i32", I32, vector.type), [vector])
