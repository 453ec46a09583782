"""Loads the kernels' machine code, and keeps the worker threads that run it.

Numba is imported only to fill the cache: importing it and reading its own cache would add about half a second
and 60 MB to every start.
"""

import atexit
import ctypes
import logging
import os
import threading
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from launcher.model.kernels.cpu import control_block, llvm, target
from launcher.model.kernels.cpu.signatures import Signature
from launcher.storage import STORAGES
from launcher.util.cache import cache_folder, fingerprint, read_cached, source_digest, write_cached

log = logging.getLogger(__name__)

_WORD = ctypes.c_int64


class NativeCode:
    """The machine code in this process. Each kernel is compiled, or read from the cache, on its first use."""

    def __init__(self) -> None:
        processor = target.CPU_NAME, target.CPU_FEATURES, target.LANES
        self._version = fingerprint(source_digest(Path(__file__).parent), STORAGES, llvm.VERSION, processor)
        self._linker = llvm.Linker(llvm.Compiler(target.CPU_NAME, target.CPU_FEATURES))
        self._lock = threading.Lock()
        self._link("dispatch")
        control_address = self._linker.variable_address(control_block.SYMBOL)
        self._control = (_WORD * control_block.WORDS).from_address(control_address)
        self._run = ctypes.CFUNCTYPE(_WORD, ctypes.c_void_p)(self._linker.function_address("run"))
        self.ffi_handler = ctypes.c_void_p(self._linker.function_address("ffi_handler"))
        self.threads = 0

    def load(self, signature: Signature) -> None:
        """Makes a kernel ready to call, with its prologue."""
        for name in signature.kernels:
            word = control_block.ADDRESSES + control_block.KERNELS.index(name)
            with self._lock:
                if not self._control[word]:
                    self._link(name)
                    self._control[word] = self._linker.function_address(name)

    def header(self, signature: Signature, sizes: Mapping[str, int]) -> np.ndarray:
        """The sizes of a job, after the indices of its kernel and its prologue."""
        self.load(signature)
        kernel = control_block.KERNELS.index(signature.name)
        prologue = control_block.KERNELS.index(signature.prologue) if signature.prologue else -1
        return np.array([kernel, prologue, *signature.ordered_sizes(sizes)], np.int32)

    def run(self, signature: Signature, items: int, sizes: Mapping[str, int], **arrays: np.ndarray) -> None:
        """Runs a kernel on arrays of the host, outside XLA."""
        header = self.header(signature, sizes)
        buffers = signature.ordered_arrays(signature.buffers, arrays, sizes)
        job = [np.array([items], np.int32), header, *buffers]
        self._run((_WORD * len(job))(*(array.ctypes.data for array in job)))

    def start_workers(self, threads: int) -> None:
        """Starts the worker threads, unless an earlier call did: the first decides how many there are."""
        with self._lock:
            if not self.threads:
                self.threads = min(threads, control_block.MOST_THREADS)
                self._start_workers()

    def _link(self, unit: str) -> None:
        folder = cache_folder("kernels")
        key = f"{unit}-{self._version}"
        code = read_cached(folder, key)
        if code is None:
            if unit == "dispatch":  # the first. Speculation's come later, where a line would cut into the answer.
                log.info("compiling the kernels for this processor, once")
            code = _compile(unit)
            write_cached(folder, key, code)
        self._linker.add(code)

    def _start_workers(self) -> None:
        self._control[control_block.THREADS] = self.threads
        self._control[control_block.PIPE_READ], self._control[control_block.PIPE_WRITE] = os.pipe()
        work = ctypes.CFUNCTYPE(_WORD, _WORD)(self._linker.function_address("work"))
        self._workers = [
            threading.Thread(target=work, args=(thread,), name=f"launch-kernels-{thread}", daemon=True)
            for thread in range(1, self.threads)
        ]
        for worker in self._workers:
            worker.start()
        atexit.register(self._stop_workers)

    def _stop_workers(self) -> None:
        """The workers must leave the machine code before Python frees it."""
        self._control[control_block.STOPPING] = 1
        os.write(self._control[control_block.PIPE_WRITE], bytes(self.threads))
        for worker in self._workers:
            worker.join()


def _compile(unit: str) -> bytes:
    from launcher.model.kernels.cpu.source.build import lower_unit

    return llvm.Compiler(target.CPU_NAME, target.CPU_FEATURES).object_code(lower_unit(unit))
