"""Kernels loaded on a GPU. They stay loaded, and serve every Comm of the process."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import starmap
from typing import Any

from ..compile import cache
from ..errors import YaliError
from ..kernels import spec_of
from ..protocol.variant import Variant
from ..runtime.base import held_up
from ..util.log import logger
from ..util.waiting import ends_within
from .blocks import resident_blocks
from .device import Gpu
from .driver import LAUNCH_LOCK, DriverError, beside_any_capture, checked, cu

_ALL_SHARED = 100  # percent

_loaded: dict[tuple[Gpu, Variant], Any] = {}


def load(gpus: Sequence[Gpu], variants: Iterable[Variant], seconds: float | None = None) -> None:
    """Load on every GPU before anything is launched on any.

    The driver may first wait for the running kernels. `seconds` limits that, and not compiling.
    """

    def in_time(work: Callable[[], object]) -> None:
        if seconds is None:
            work()
        elif not ends_within(seconds, work):
            raise held_up(seconds)

    pairs = dict.fromkeys((gpu, variant) for variant in variants for gpu in gpus)
    if unloaded := [pair for pair in pairs if pair not in _loaded]:
        in_time(lambda: list(starmap(_load_shipped, unloaded)))
    missing = [pair for pair in unloaded if pair not in _loaded]
    if targets := dict.fromkeys((variant, gpu.arch) for gpu, variant in missing):
        cache.fill_in_parallel(targets, cache.usable_processors())
        cubins = {target: cache.cubin_for(*target) for target in targets}
        loads = [(gpu, variant, cubins[variant, gpu.arch]) for gpu, variant in missing]
        in_time(lambda: list(starmap(_load, loads)))


def function(gpu: Gpu, variant: Variant) -> Any:
    return _loaded[gpu, variant]


def _load_shipped(gpu: Gpu, variant: Variant) -> None:
    try:
        if cubin := cache.shipped(variant, gpu.arch, checked(cu.cuDriverGetVersion()) // 1000):
            _load(gpu, variant, cubin)
    except DriverError as error:
        logger.info("the shipped %s is refused, so it is compiled here: %s", variant, error)


def _load(gpu: Gpu, variant: Variant, cubin: bytes) -> None:
    spec = spec_of(variant)
    shared_bytes = spec.shared_bytes(variant)
    # A first call may come inside a graph capture.
    with LAUNCH_LOCK, gpu.current(), beside_any_capture(), ExitStack() as undo:
        if (gpu, variant) in _loaded:  # by another thread, while this one compiled
            return
        module = checked(cu.cuModuleLoadData(cubin), f"loading {variant} on GPU {gpu.index}")
        undo.callback(cu.cuModuleUnload, module)
        kernel = checked(cu.cuModuleGetFunction(module, variant.entry_name.encode()))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cu.cuFuncSetAttribute(kernel, limit, shared_bytes))
        # A multiprocessor splits its memory between L1 and shared only while it is idle. Waiting
        # blocks that chose a large L1 would keep another Comm's blocks off it, and so deadlock.
        split = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        checked(cu.cuFuncSetAttribute(kernel, split, _ALL_SHARED))
        occupancy = checked(
            cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(kernel, variant.threads, shared_bytes)
        )
        measured = occupancy * gpu.capacity.multiprocessors
        planned = resident_blocks(gpu.capacity, spec, variant.world)
        if measured < planned:
            raise YaliError(
                f"{gpu.name} holds {measured} blocks of {variant}, but plans count on {planned}; "
                "please report this with the output of `yali info`"
            )
        undo.pop_all()
        _loaded[gpu, variant] = kernel
