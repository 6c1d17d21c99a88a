"""A torch.cuda.MemPool over an array of `Comm.empty`, so that peers can address its tensors."""

import operator
import weakref
from typing import Any

import torch

from ...buffers.arrays import CPU, describe
from ...comm import Comm
from ...engine.internals import Internals
from ...util import torch_private as private
from ...util.sizes import MiB, round_up
from .groups import comm_of

# torch takes 2 MiB at a time for tensors up to 1 MiB, and 20 MiB at a time for those up to 10 MiB.
# A pool without room for one of each could refuse a tensor far smaller than itself.
_SMALLEST_BYTES = 22 * MiB


def mem_pool(comm_or_group: Any, nbytes: int) -> Any:
    """Collective: a torch.cuda.MemPool of `nbytes` whose tensors peers can address.

    Takes a Comm, or a process group of the "yali" backend (None for the default one). Gives a list
    where the Comm drives several ranks. The pool and its tensors outlive the Comm.
    """
    if isinstance(nbytes, bool) or not hasattr(nbytes, "__index__"):
        raise TypeError(f"nbytes must be a whole number of bytes, not {nbytes!r}")
    if nbytes <= 0:
        raise ValueError(f"nbytes must be 1 or more, not {nbytes}")
    comm = comm_or_group if isinstance(comm_or_group, Comm) else comm_of(comm_or_group)
    if CPU in Internals(comm).runtime.devices:
        raise ValueError('a MemPool holds GPU memory, and the ranks are on "cpu"; use comm.empty')
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise ValueError(
            f"torch's {backend} allocator has no MemPool; "
            "take `backend` out of PYTORCH_CUDA_ALLOC_CONF, or use comm.empty"
        )
    from .slab import PAGE_BYTES  # Only now, because it loads Numba.

    made = comm.empty(max(round_up(operator.index(nbytes), PAGE_BYTES), _SMALLEST_BYTES), "uint8")
    return [_pool_over(array) for array in made] if isinstance(made, list) else _pool_over(made)


def _pool_over(array: Any) -> Any:
    from ...gpu import peer_memory
    from ...gpu.driver import function_address
    from .slab import Slab, keep_forever

    buffer = describe(array)
    slab = Slab(buffer.address, buffer.nbytes, function_address("cuCtxSynchronize"))
    allocator = private.cuda_customAllocator(slab.allocate.address, slab.free.address)
    keep_forever(allocator)  # Not every version of torch keeps it for as long as it calls it.
    with torch.cuda.device(buffer.device):
        pool = torch.cuda.MemPool(allocator)
    # Tensors and graphs can outlive the pool, and torch frees their memory only after them.
    alive = weakref.ref(pool)
    peer_memory.lend(array, lambda: alive() is None and slab.retire())
    return pool
