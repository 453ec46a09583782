"""The processors that are emulated, as LLVM and as their emulators name them."""

import os
from dataclasses import dataclass

from llvmlite import binding

from tests.emulation.emulators import Bochs, Qemu


@dataclass(frozen=True)
class Processor:
    llvm_name: str
    features: str
    emulator: Bochs | Qemu

    def has(self, feature):
        return f"+{feature}" in self.features.split(",")


_AVX2 = "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
_AVX512 = f"{_AVX2},+avx512f,+avx512cd,+avx512dq,+avx512bw,+avx512vl"
_ZEN4 = f"{_AVX512},+avx512vnni,+avx512bf16,+avx512vbmi,+avx512vbmi2,+sse4a"
_ARM = "+neon,+fp-armv8,+crc"

# Bochs has no model of the last three x86 processors, so its nearest gains and loses the instructions that differ.
PROCESSORS = {
    "skylake": Processor("skylake-avx512", _AVX512, Bochs("corei7_skylake_x")),
    "cascadelake": Processor("cascadelake", f"{_AVX512},+avx512vnni", Bochs("corei7_skylake_x", added="avx512vnni")),
    "alderlake": Processor(
        "alderlake",
        f"{_AVX2},+avxvnni",
        Bochs("arrow_lake", removed="avx_vnni_int8 avx_vnni_int16 avx_ifma avx_ne_convert"),
    ),
    "zen4": Processor("znver4", _ZEN4, Bochs("sapphire_rapids", added="sse4a", removed="avx_vnni avx512fp16")),
    "neoverse-n1": Processor("neoverse-n1", f"{_ARM},+lse,+rdm,+fullfp16,+dotprod", Qemu("neoverse-n1")),
    "cortex-a72": Processor("cortex-a72", _ARM, Qemu("cortex-a72")),
}


def compile_for(processor):
    """Makes Numba and the kernels take this processor for the host's. It must come before either is imported."""
    os.environ["NUMBA_CPU_NAME"] = processor.llvm_name
    os.environ["NUMBA_CPU_FEATURES"] = processor.features
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.get_process_triple = lambda: processor.emulator.triple
    binding.targets.get_default_triple = binding.get_process_triple
