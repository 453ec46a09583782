"""What Numba compiles. Only a run that finds no machine code in the cache imports this package.

A kernel is `kernel(job, first, last, thread)`: it does items `first` to `last` of a job, whose sizes and buffers it
reads by the names of its signature. An item's result must not depend on the other rows or on the thread, so that
batching changes no bit.
"""
