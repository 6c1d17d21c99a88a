"""A strict stand-in for the CUDA driver, with several GPUs, for machines that have one or none.

Its GPU memory is host memory that processes can share, and its launches run the real kernels on the
emulator. What CUDA forbids or leaves undefined is a `Violation`, and leaks fail the test too:

    with stand_in(4) as driver, yali.Comm([0, 1, 2, 3]) as comm:
        comm.allreduce([driver.array(gpu, values) for gpu in range(4)])
"""

from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest

from yali_numba.compile import cache
from yali_numba.tuning import kept

from .hardware import Hardware, Violation
from .nvml import Nvml

__all__ = ["Violation", "stand_in"]


@contextmanager
def stand_in(gpus, *, links=None, **faults):
    """`links` has the arguments of `Nvml`, and the rest are those of `Hardware`."""
    pytest.importorskip("cuda.bindings")
    from yali_numba.gpu import peer_memory

    from .driver import Driver

    peer_memory.collect()
    driver = Driver(Hardware(gpus, **faults))
    nvml = Nvml(gpus, **(links or {}))
    with pytest.MonkeyPatch.context() as patch, TemporaryDirectory() as folder:
        driver.kept = Path(folder)  # What set-up keeps of these GPUs goes with them.
        own = SimpleNamespace(directory=lambda: driver.kept, source_digest=cache.source_digest)
        patch.setattr(kept, "cache", own)
        driver.install(patch)
        nvml.install(patch)
        try:
            yield driver
            driver.check()
            assert not nvml.users, "NVML was left running"
        finally:
            peer_memory.collect()
            driver.hardware.unmap_all()
