"""Loads the kernels' machine code, and keeps the worker threads that run it.

Numba is imported only to fill the cache: importing it and reading its own cache would add about half a second
and 60 MB to every start.
"""

import atexit
import ctypes
import logging
import os
import threading
from collections.abc import Sequence
from pathlib import Path

import llvmlite
from llvmlite import binding

from launcher.model.kernels.cpu import control_block, target
from launcher.storage import STORAGES
from launcher.util.cache import cache_folder, fingerprint, read_cached, source_digest, write_cached

log = logging.getLogger(__name__)

_WORD = ctypes.c_int64


def target_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    return binding.Target.from_triple(target.TRIPLE).create_target_machine(
        cpu=target.CPU_NAME, features=target.CPU_FEATURES, opt=3, jit=True
    )


def _compile(unit: str) -> bytes:
    from launcher.model.kernels.cpu.source.build import build_module

    machine = target_machine()
    code: bytes = machine.emit_object(build_module(unit, machine))
    return code


class NativeCode:
    def __init__(self) -> None:
        processor = target.CPU_NAME, target.CPU_FEATURES, target.LANES
        self._version = fingerprint(source_digest(Path(__file__).parent), STORAGES, llvmlite.__version__, processor)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
        self._lock = threading.Lock()
        self._link("dispatch")
        self._control_block = (_WORD * control_block.WORDS).from_address(
            self._engine.get_global_value_address(control_block.SYMBOL)
        )
        self._run = ctypes.CFUNCTYPE(_WORD, _WORD, ctypes.c_void_p, _WORD)(self._address("run"))
        self.handler = ctypes.c_void_p(self._address("handle"))
        self.threads = 0

    def kernel_index(self, name: str) -> int:
        """Loads a kernel on its first use."""
        index = control_block.KERNELS.index(name)
        with self._lock:
            if not self._control_block[control_block.ADDRESSES + index]:
                self._link(name)
                self._control_block[control_block.ADDRESSES + index] = self._address(name)
        return index

    def run(self, name: str, job: Sequence[int], items: int) -> None:
        """Runs a kernel outside XLA."""
        self._run(self.kernel_index(name), (_WORD * len(job))(*job), items)

    def _link(self, unit: str) -> None:
        folder, key = cache_folder("kernels"), f"{unit}-{self._version}"
        if (code := read_cached(folder, key)) is None:
            if unit == "dispatch":  # the first. Speculation's come later, where a line would cut into the answer.
                log.info("compiling the kernels for this processor, once")
            code = _compile(unit)
            write_cached(folder, key, code)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def _address(self, name: str) -> int:
        address: int = self._engine.get_function_address(f"launch_{name}")
        return address

    def start_workers(self, threads: int) -> None:
        """The process's first call decides how many there are."""
        with self._lock:
            if not self.threads:
                self.threads = min(threads, control_block.MOST_THREADS)
                self._start_workers()

    def _start_workers(self) -> None:
        self._control_block[control_block.THREADS] = self.threads
        self._control_block[control_block.PIPE_READ], self._control_block[control_block.PIPE_WRITE] = os.pipe()
        work = ctypes.CFUNCTYPE(_WORD, _WORD)(self._address("work"))
        self._workers = [
            threading.Thread(target=work, args=(thread,), name=f"launch-kernels-{thread}", daemon=True)
            for thread in range(1, self.threads)
        ]
        for worker in self._workers:
            worker.start()
        atexit.register(self._stop_workers)

    def _stop_workers(self) -> None:
        """They must leave the machine code before Python frees it."""
        self._control_block[control_block.STOPPING] = 1
        os.write(self._control_block[control_block.PIPE_WRITE], bytes(self.threads))
        for worker in self._workers:
            worker.join()
