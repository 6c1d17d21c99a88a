"""A fence whose scope is an argument, so that one kernel serves every scope."""

from numba import cuda

NONE, BLOCK, GPU, SYSTEM = range(4)


@cuda.jit(device=True)
def fence(scope):
    if scope == BLOCK:
        cuda.threadfence_block()
    elif scope == GPU:
        cuda.threadfence()
    elif scope == SYSTEM:
        cuda.threadfence_system()
