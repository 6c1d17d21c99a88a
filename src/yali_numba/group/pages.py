"""Host memory that all ranks of a group see.

Between processes it is a memfd. That has no name for another user to open or for a crash to leave
behind, and a container's small /dev/shm does not limit it.
"""

import ctypes
import mmap
import os

from .base import Group, Note, is_local


class Pages:
    """Zeroed memory at a fixed address, released with the last reference to this or its `view`."""

    def __init__(self, nbytes: int, descriptor: int = -1) -> None:
        self.nbytes = nbytes
        self.view = memoryview(mmap.mmap(descriptor, nbytes))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.view))


def share_pages(group: Group, step: str, nbytes: int) -> Pages:
    """Collective: the same pages on every rank."""
    if is_local(group):
        return Pages(nbytes)
    descriptors: tuple[int, ...] = ()
    try:
        if group.ranks == (0,):
            descriptors = (os.memfd_create("yali", os.MFD_CLOEXEC),)
            os.ftruncate(descriptors[0], nbytes)
        descriptors = group.exchange(step, [Note(None, descriptors)])[0].descriptors
        return Pages(nbytes, descriptors[0])
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
