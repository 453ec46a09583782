"""`CpuKernels` whose machine code runs under an emulator, eagerly and on NumPy arrays."""

from pathlib import Path
from unittest import mock

import numpy as np
from llvmlite import binding

from launcher.model.kernels.cpu import calls, llvm, native, target
from launcher.storage import STORAGES
from launcher.util.cache import cache_folder, fingerprint, read_cached, source_digest, write_cached
from tests.emulation.job import run_job


class EmulatedCode:
    """Stands in for `NativeCode`, with one thread. `compile_for` must have chosen the emulator's processor."""

    threads = 1

    def __init__(self, emulator):
        assert emulator.triple == llvm.TRIPLE
        self._emulator = emulator
        self._programs = {}

    def start_workers(self, threads):
        pass

    def load(self, signature):
        """A kernel is compiled only when it runs, since most of those that are loaded never do."""

    def run(self, signature, items, sizes, **arrays):
        header = np.int32([0, 0, *signature.ordered_sizes(sizes)])  # only `dispatch` reads the kernels' indices
        buffers = signature.ordered_arrays(signature.buffers, arrays, sizes)
        outputs = [arrays[name] for name in signature.outputs]
        for name in signature.kernels:
            if name not in self._programs:
                self.link(name, _object_code(name))
            count = buffers[0] if name == signature.prologue else items
            run_job(
                self._emulator, self._programs[name], [np.array(count, np.int32).reshape(1), header, *buffers], outputs
            )

    def link(self, name, object_code):
        """Makes this the code of a kernel."""
        runtime = binding.parse_assembly(Path(__file__).with_name("runtime.ll").read_text())
        objects = [object_code, compiler().machine.emit_object(runtime)]
        self._programs[name] = self._emulator.link(objects, f"launch_{name}")


class EmulatedKernels(calls.CpuKernels):
    def __init__(self, code, precision="auto"):
        with mock.patch.object(calls, "_start_native_code", return_value=code):
            super().__init__(code.threads, precision)

    def _call(self, signature, items, sizes, inputs, has_side_effect=False):
        arrays = {name: np.array(array, order="C") for name, array in inputs.items()}
        for name, buffer in signature.outputs.items():
            if name in signature.in_place:
                arrays[name] = arrays[signature.in_place[name]]
            else:
                arrays[name] = np.empty(buffer.shape_for(sizes), buffer.dtype)
                arrays[name].view(np.uint8).fill(0xFF)  # NaN, wherever the kernel fails to write
        self._code.run(signature, items, sizes, **arrays)
        return {name: arrays[name] for name in signature.outputs}


def compiler():
    return llvm.Compiler(target.CPU_NAME, target.CPU_FEATURES)


def _object_code(unit):
    """The object file that `NativeCode` would load on the emulated processor."""
    processor = llvm.TRIPLE, target.CPU_NAME, target.CPU_FEATURES
    version = fingerprint(source_digest(Path(native.__file__).parent), STORAGES, llvm.VERSION, processor)
    folder = cache_folder("emulated-kernels")
    key = f"{unit}-{version}"
    code = read_cached(folder, key)
    if code is None:
        code = native._compile(unit)
        write_cached(folder, key, code)
    return code
