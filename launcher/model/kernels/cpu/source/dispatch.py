"""Takes calls from XLA and shares their items among threads.

Numba's own threading layers will not do: OpenMP and TBB are absent on many machines, and `workqueue` aborts
when two CPU devices call at once. Here the caller works too and waits only for items that a worker has
taken, so a sleeping or descheduled worker delays nothing.
"""

from numba import types

from launcher.model.kernels.cpu import control_block
from launcher.model.kernels.cpu.source.primitives import (
    atomic_add,
    atomic_exchange,
    atomic_load,
    call_kernel,
    compare_and_swap,
    ints,
    longs,
    native,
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
    """Its own share from the front, which streams well. Then the others' from the back, so all finish together."""
    threads = atomic_load(control_block.THREADS)
    for offset in range(threads):
        share, done = control_block.SHARES + control_block.APART * ((thread + offset) % threads), 0
        while True:
            unclaimed = atomic_load(share)
            first, end = unclaimed >> 32, unclaimed & 0xFFFFFFFF
            if first == end:
                break
            count = max(1, (end - first) // 3)
            if compare_and_swap(share, unclaimed, unclaimed - count if offset else unclaimed + (count << 32)):
                start = end - count if offset else first
                call_kernel(
                    atomic_load(control_block.KERNEL), atomic_load(control_block.JOB), start, start + count, thread
                )
                done += count
        if done:
            atomic_add(control_block.FINISHED, done)


@native()
def _has_items(thread: int) -> bool:
    unclaimed: int = atomic_load(control_block.SHARES + control_block.APART * thread)
    return unclaimed >> 32 != unclaimed & 0xFFFFFFFF


@native()
def _share(kernel_index: int, job: int, items: int) -> None:
    kernel = atomic_load(control_block.ADDRESSES + kernel_index)
    if items < 2 or not compare_and_swap(control_block.TAKEN, 0, 1):  # another device has the workers
        call_kernel(kernel, job, 0, items, 0)
        return
    atomic_exchange(control_block.KERNEL, kernel)
    atomic_exchange(control_block.JOB, job)
    atomic_exchange(control_block.FINISHED, 0)
    threads = atomic_load(control_block.THREADS)
    for thread in range(threads):
        atomic_exchange(
            control_block.SHARES + control_block.APART * thread,
            items * thread // threads << 32 | items * (thread + 1) // threads,
        )
    for _ in range(atomic_exchange(control_block.SLEEPERS, 0)):
        _write(atomic_load(control_block.PIPE_WRITE), job, 1)
    _take_items(0)
    spins = 0
    while atomic_load(control_block.FINISHED) < items:
        spins = _spin(spins)
    atomic_exchange(control_block.TAKEN, 0)


def run(kernel_index: int, job: int, items: int) -> int:
    _share(kernel_index, job, items)
    return 0


def work(thread: int) -> int:
    """A worker thread's whole life."""
    spins, byte = 0, stack_words()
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


def handle(frame: int) -> int:
    """XLA's entry. The first operand is the item count, and the second starts with the kernel's index."""
    extension = longs(frame + _FRAME_EXTENSION)[0]
    if extension and ints(extension + _EXTENSION_TYPE)[0] == _ASKS_FOR_METADATA:
        version = ints(longs(extension + _EXTENSION_METADATA)[0] + _METADATA_VERSION)
        version[0], version[1] = 0, 1
        return 0
    job, count = stack_words(), 0
    for buffers in (frame + _FRAME_ARGUMENTS, frame + _FRAME_RESULTS):
        for index in range(longs(buffers + _LIST_SIZE)[0]):
            longs(job)[count] = longs(longs(longs(buffers + _LIST_ITEMS)[0])[index] + _BUFFER_DATA)[0]
            count += 1
    _share(ints(longs(job)[1])[0], job, ints(longs(job)[0])[0])
    return 0
