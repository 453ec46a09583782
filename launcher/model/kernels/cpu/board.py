"""The words of memory that Python, XLA's threads and the worker threads share."""

from launcher.storage import STORAGES

SYMBOL = "launch_board"

ROUNDINGS = {
    f"{source.name}_to_{result.name}": (source, result)
    for source in STORAGES.values()
    for result in STORAGES.values()
    if result.group and not source.group
}
KERNELS = ("attend", "normalize", "pack", "narrow", *(f"linear_{name}" for name in STORAGES), *ROUNDINGS)

# Indices of 64-bit words. Those that threads contend for lie on cache lines of their own.
UNCLAIMED = 0  # items of the posted job that no thread has taken
FINISHED = 16  # items of the posted job that are done
TAKEN = 32  # 1 while a job is posted
SLEEPERS = 48  # workers that wait on the pipe
KERNEL, JOB, ITEMS = range(64, 67)
THREADS, STOPPING, PIPE_READ, PIPE_WRITE = range(80, 84)
ADDRESSES = 96  # of each of KERNELS
WORDS = ADDRESSES + len(KERNELS)
