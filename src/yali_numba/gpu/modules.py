"""Kernels loaded on a GPU. They stay loaded, and serve every Comm of the process."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..compile import cache
from ..errors import YaliError
from ..protocol.kernels import KERNELS
from ..protocol.variant import Variant
from .blocks import resident_blocks
from .device import Gpu
from .driver import LAUNCH_LOCK, beside_any_capture, checked, cu

_ALL_SHARED = 100  # percent

_loaded: dict[tuple[Gpu, Variant], Any] = {}


def load(gpus: Sequence[Gpu], variants: Iterable[Variant]) -> None:
    """Load on every GPU before anything is launched on any."""
    pairs = [(gpu, variant) for variant in variants for gpu in gpus]
    missing = [pair for pair in dict.fromkeys(pairs) if pair not in _loaded]
    targets = dict.fromkeys((variant, gpu.arch) for gpu, variant in missing)
    if targets:
        cache.fill_in_parallel(targets, cache.usable_processors())
    cubins = {target: cache.cubin_for(*target) for target in targets}
    for gpu, variant in missing:
        with LAUNCH_LOCK, gpu.current():
            if (gpu, variant) not in _loaded:
                _loaded[gpu, variant] = _load(gpu, variant, cubins[variant, gpu.arch])


def function(gpu: Gpu, variant: Variant) -> Any:
    return _loaded[gpu, variant]


def _load(gpu: Gpu, variant: Variant, cubin: bytes) -> Any:
    spec = KERNELS[variant.kernel]
    shared_bytes = spec.shared_bytes(variant)
    with beside_any_capture():  # A first call may come inside one.
        module = checked(cu.cuModuleLoadData(cubin), f"loading {variant} on GPU {gpu.index}")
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
    return kernel
