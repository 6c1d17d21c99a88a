"""An allocator over one range of addresses, as two C functions for torch to call.

torch calls them under its allocator's lock, which other threads take while they hold the GIL. A
callback into Python would deadlock there, so Numba compiles them, and they never need the GIL.
"""

import ctypes
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from ...util.sizes import MiB

PAGE_BYTES = 2 * MiB  # torch asks for multiples of this

# A page's state is one of these, or else the handle of the stream that has freed it.
_FRESH, _TAKEN, _RETIRED = -1, -2, -3

# Python's own locks, which work without the GIL.
_new_lock = ctypes.CFUNCTYPE(ctypes.c_ssize_t)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_release = ctypes.CFUNCTYPE(None, ctypes.c_ssize_t)(("PyThread_release_lock", ctypes.pythonapi))


@intrinsic  # type: ignore[untyped-decorator]
def _as_pointer(typing_context: Any, address: Any) -> Any:
    """Numba would freeze an array that a function closes over, so the pages go by address."""
    pointer = types.CPointer(types.int64)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.intp), generate


def keep_forever(thing: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class Slab:
    """`allocate(nbytes, device, stream)` gives an address, or 0 if there is no room.

    `free(address, nbytes, device, stream)` takes it back. Kernels on that stream may still be using
    the memory, so another stream gets it only once there is no other room, and after `wait`. That
    is the address of a C function, which waits for the GPU and gives 0.
    """

    def __init__(self, address: int, nbytes: int, wait: int) -> None:
        self._pages = np.full(nbytes // PAGE_BYTES, _FRESH, np.int64)
        self._lock: int = _new_lock()
        self.allocate, self.free = _compile(
            address, self._pages.ctypes.data, len(self._pages), self._lock, wait
        )
        # torch may call `free` at any time, even while the interpreter clears its modules.
        keep_forever(self)

    def retire(self) -> bool:
        """If nothing is allocated, refuse all later requests. Returns whether that is so."""
        _acquire(self._lock, 1)
        try:
            unused = not (self._pages == _TAKEN).any()
            if unused:
                self._pages[:] = _RETIRED
            return unused
        finally:
            _release(self._lock)


def _compile(base: int, table: int, count: int, lock: int, wait: int) -> tuple[Any, Any]:
    wait_for_gpu = ctypes.CFUNCTYPE(ctypes.c_int)(wait)

    def allocate(nbytes: int, device: int, stream: int) -> int:
        pages, wanted = _as_pointer(table), (nbytes - 1) // PAGE_BYTES + 1
        last = -1
        _acquire(lock, 1)
        for may_wait in False, True:
            run = 0
            for page in range(count if last < 0 else 0):
                state = pages[page]
                fits = state >= _FRESH if may_wait else state in (_FRESH, stream)
                run = run + 1 if fits else 0
                if run and run == wanted:
                    last = -1 if may_wait and wait_for_gpu() else page
                    break
        first = last + 1 - wanted
        if last >= 0:
            for page in range(first, last + 1):
                pages[page] = _TAKEN
        _release(lock)
        return base + first * PAGE_BYTES if last >= 0 else 0

    def free(address: int, nbytes: int, device: int, stream: int) -> None:
        pages, first = _as_pointer(table), (address - base) // PAGE_BYTES
        _acquire(lock, 1)
        for page in range(first, first + (nbytes - 1) // PAGE_BYTES + 1):
            pages[page] = stream
        _release(lock)

    word = types.intp
    return (
        numba.cfunc(word(word, types.intc, word))(allocate),
        numba.cfunc(types.void(word, word, types.intc, word))(free),
    )
