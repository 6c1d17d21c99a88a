"""Host memory that all ranks of a group see.

Between processes it is a memfd. That has no name for another user to open or for a crash to leave
behind, and a container's small /dev/shm does not limit it.
"""

import ctypes
import mmap
import os
from contextlib import ExitStack

from ..errors import YaliError
from .base import Group, Note, is_local, together

_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1


class Pages:
    """Zeroed memory at a fixed address, released with the last reference to this or its `view`."""

    def __init__(self, nbytes: int, descriptor: int = -1) -> None:
        self.nbytes = nbytes
        try:
            self.view = memoryview(mmap.mmap(-1, nbytes))
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.view))
            if descriptor >= 0:
                _map_over(self.address, nbytes, descriptor)
        except OSError as error:
            raise YaliError(f"cannot map {nbytes} bytes of host memory: {error.strerror}") from None


def _map_over(address: int, nbytes: int, descriptor: int) -> None:
    """Put a file in the place of a mapping.

    Before 3.13, Python's own mapping of a file keeps a descriptor open, and a process often has
    only 1024 of those.
    """
    arguments = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    prototype = ctypes.CFUNCTYPE(ctypes.c_void_p, *arguments, use_errno=True)
    map_file = prototype(("mmap", ctypes.CDLL(None)))
    rights, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if map_file(address, nbytes, rights, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def create_memfd(name: str) -> int:
    """By the C library, since some Pythons, such as conda-forge's, lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def share_pages(group: Group, step: str, nbytes: int) -> Pages:
    """Collective: the same pages on every rank."""
    if is_local(group):
        return Pages(nbytes)

    def create() -> tuple[int, ...]:
        if group.local_ranks != (0,):
            return ()
        descriptor = create_memfd("yali")
        undo.callback(os.close, descriptor)
        os.ftruncate(descriptor, nbytes)
        return (descriptor,)

    with ExitStack() as undo:
        ours = together(group, f"{step}: create", create)
        (descriptor,) = group.exchange(step, [Note(None, ours)])[0].descriptors
        if not ours:
            undo.callback(os.close, descriptor)
        return together(group, f"{step}: map", lambda: Pages(nbytes, descriptor))
