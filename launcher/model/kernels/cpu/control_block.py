"""The words of memory that Python, XLA's threads and the worker threads share."""

from launcher.model.kernels.cpu.signatures import SIGNATURES

SYMBOL = "launch_control_block"
KERNELS = tuple(name for signature in SIGNATURES for name in signature.kernels)
MOST_THREADS = 256

# Indices of 64-bit words. Those that threads contend for lie on cache lines of their own.
APART = 16
FINISHED = 0  # items of the posted job that are done
TAKEN = 16  # 1 while a job is posted
SLEEPERS = 32  # workers that wait on the pipe
KERNEL, JOB = range(48, 50)
THREADS, STOPPING, PIPE_READ, PIPE_WRITE = range(64, 68)
QUEUES = 80  # each thread's unclaimed items, as first << 32 | end
ADDRESSES = QUEUES + APART * MOST_THREADS  # of each of KERNELS
WORDS = ADDRESSES + len(KERNELS)
