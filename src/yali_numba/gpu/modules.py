"""Kernels loaded on a GPU. They stay loaded, and serve every Comm of the process."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from ..compile import cache
from ..errors import YaliError
from ..kernels import KERNELS
from ..protocol.variant import Variant
from ..util.log import logger
from .blocks import resident_blocks
from .device import Gpu
from .driver import LAUNCH_LOCK, DriverError, beside_any_capture, checked, cu

_ALL_SHARED = 100  # percent

_loaded: dict[tuple[Gpu, Variant], Any] = {}


def load(gpus: Sequence[Gpu], variants: Iterable[Variant]) -> None:
    """Load on every GPU before anything is launched on any."""
    pairs = dict.fromkeys((gpu, variant) for variant in variants for gpu in gpus)
    missing = [pair for pair in pairs if not (pair in _loaded or _load_shipped(*pair))]
    targets = dict.fromkeys((variant, gpu.arch) for gpu, variant in missing)
    if targets:
        cache.fill_in_parallel(targets, cache.usable_processors())
    cubins = {target: cache.cubin_for(*target) for target in targets}
    for gpu, variant in missing:
        _load(gpu, variant, cubins[variant, gpu.arch])


def function(gpu: Gpu, variant: Variant) -> Any:
    return _loaded[gpu, variant]


def _load_shipped(gpu: Gpu, variant: Variant) -> bool:
    try:
        if cubin := cache.shipped(variant, gpu.arch, checked(cu.cuDriverGetVersion()) // 1000):
            _load(gpu, variant, cubin)
    except DriverError as error:
        logger.info("the shipped %s is refused, so it is compiled here: %s", variant, error)
    return (gpu, variant) in _loaded


def _load(gpu: Gpu, variant: Variant, cubin: bytes) -> None:
    spec = KERNELS[variant.kernel]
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
