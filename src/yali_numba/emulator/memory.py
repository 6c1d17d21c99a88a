"""The process's address space as arrays, since kernels work on bare addresses."""

import ctypes

_EVERYTHING = memoryview((ctypes.c_char * (1 << 57)).from_address(0))

BYTES = _EVERYTHING.cast("B")
# Each access to one of these is a single aligned load or store, which another process sees whole.
WORDS = BYTES.cast("Q")
WORD_MASK = (1 << 64) - 1
