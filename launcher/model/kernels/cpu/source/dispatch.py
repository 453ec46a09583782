"""Takes calls from XLA and shares their items among threads.

Numba's own threading layers will not do: OpenMP and TBB are absent on many machines, and `workqueue` aborts
when two CPU devices call at once. Here the caller works too and waits only for items that a worker has
taken, so a sleeping or descheduled worker delays nothing.
"""

from numba import types

from launcher.model.kernels.cpu import control_block
from launcher.model.kernels.cpu.signatures import FIRST_BUFFER_WORD, ITEMS_WORD, SIZES_WORD
from launcher.model.kernels.cpu.source.numba_internals import native
from launcher.model.kernels.cpu.source.primitives import (
    atomic_add,
    atomic_exchange,
    atomic_load,
    call_kernel,
    compare_and_swap,
    ints,
    longs,
    pause,
    stack_words,
)

_read = types.ExternalFunction("read", types.int64(types.int32, types.int64, types.int64))
_write = types.ExternalFunction("write", types.int64(types.int32, types.int64, types.int64))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())

# A few milliseconds: long enough to stay awake while Python prepares the next step.
_SPINS_BEFORE_SLEEP = 100_000

# Byte offsets in xla/ffi/api/c_api.h, which is a stable ABI.
_FRAME_EXTENSION, _FRAME_ARGUMENTS, _FRAME_RESULTS = 8, 40, 80
_LIST_SIZE, _LIST_ITEMS, _BUFFER_DATA = 16, 32, 24
_EXTENSION_TYPE, _EXTENSION_METADATA, _METADATA_VERSION = 8, 24, 24
_ASKS_FOR_METADATA = 1


@native()
def _spin(count: int) -> int:
    pause()
    if count % 128 == 127:
        _sched_yield()
    return count + 1


@native()
def _take_items(thread: int) -> None:
    """Empties the thread's own queue from the front, which streams well. Then it steals from the back of the others."""
    threads = atomic_load(control_block.THREADS)
    for offset in range(threads):
        queue = control_block.QUEUES + control_block.APART * ((thread + offset) % threads)
        done = 0
        while True:
            unclaimed = atomic_load(queue)
            first, end = unclaimed >> 32, unclaimed & 0xFFFFFFFF
            if first == end:
                break
            count = max(1, (end - first) // 3)
            left = unclaimed - count if offset else unclaimed + (count << 32)
            if compare_and_swap(queue, unclaimed, left):
                start = end - count if offset else first
                kernel = atomic_load(control_block.KERNEL)
                call_kernel(kernel, atomic_load(control_block.JOB), start, start + count, thread)
                done += count
        if done:
            atomic_add(control_block.FINISHED, done)


@native()
def _has_items(thread: int) -> bool:
    unclaimed: int = atomic_load(control_block.QUEUES + control_block.APART * thread)
    return unclaimed >> 32 != unclaimed & 0xFFFFFFFF


@native()
def _run_job(job: int) -> None:
    indices = ints(longs(job)[SIZES_WORD])
    if indices[1] >= 0:
        _run_kernel(job, indices[1], ints(longs(job)[FIRST_BUFFER_WORD])[0])
    _run_kernel(job, indices[0], ints(longs(job)[ITEMS_WORD])[0])


@native()
def _run_kernel(job: int, kernel_index: int, items: int) -> None:
    kernel = atomic_load(control_block.ADDRESSES + kernel_index)
    if items < 2 or not compare_and_swap(control_block.TAKEN, 0, 1):  # another device has the workers
        call_kernel(kernel, job, 0, items, 0)
        return
    atomic_exchange(control_block.KERNEL, kernel)
    atomic_exchange(control_block.JOB, job)
    atomic_exchange(control_block.FINISHED, 0)
    threads = atomic_load(control_block.THREADS)
    for thread in range(threads):
        first = items * thread // threads
        end = items * (thread + 1) // threads
        atomic_exchange(control_block.QUEUES + control_block.APART * thread, first << 32 | end)
    for _ in range(atomic_exchange(control_block.SLEEPERS, 0)):
        _write(atomic_load(control_block.PIPE_WRITE), job, 1)
    _take_items(0)
    spins = 0
    while atomic_load(control_block.FINISHED) < items:
        spins = _spin(spins)
    atomic_exchange(control_block.TAKEN, 0)


def run(job: int) -> int:
    """Python's entry."""
    _run_job(job)
    return 0


def work(thread: int) -> int:
    """A worker thread's whole life."""
    spins = 0
    byte = stack_words()
    while not atomic_load(control_block.STOPPING):
        if _has_items(thread):
            _take_items(thread)
            spins = 0
        elif spins < _SPINS_BEFORE_SLEEP:
            spins = _spin(spins)
        else:
            atomic_add(control_block.SLEEPERS, 1)
            _read(atomic_load(control_block.PIPE_READ), byte, 1)
            spins = 0
    return 0


def ffi_handler(frame: int) -> int:
    """XLA's entry. It lists the addresses of the call's operands and results, which are the job."""
    extension = longs(frame + _FRAME_EXTENSION)[0]
    if extension and ints(extension + _EXTENSION_TYPE)[0] == _ASKS_FOR_METADATA:
        version = ints(longs(extension + _EXTENSION_METADATA)[0] + _METADATA_VERSION)
        version[0], version[1] = 0, 1
        return 0
    job = stack_words()
    count = 0
    for buffer_list in (frame + _FRAME_ARGUMENTS, frame + _FRAME_RESULTS):
        buffers = longs(longs(buffer_list + _LIST_ITEMS)[0])
        for index in range(longs(buffer_list + _LIST_SIZE)[0]):
            longs(job)[count] = longs(buffers[index] + _BUFFER_DATA)[0]
            count += 1
    _run_job(job)
    return 0
