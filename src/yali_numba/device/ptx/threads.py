"""Votes, time, the overlap of one launch with the next, and values that LLVM cannot see through."""

from typing import Any

from numba import cuda
from numba.cuda import types

from .intrinsics import I32, I64, VariantType, asm, device, primitive

# Reading the alarm crosses PCIe and slows the blocks at work, so that more waits get as far as
# reading it. A wait does it only this often, which takes longer than a step of a ring.
POLLS_PER_CHECK = 4096
# Kernels branch on these once, and what that tells the compiler must last.
_CHOOSE_A_PATH = "aligned", "spread", "packed"


def _reread_index(builder: Any, name: str) -> Any:
    # A new value at each use. Otherwise every address made from it is worked out ahead of the
    # outermost loop and held in registers, until they spill.
    return builder.zext(asm(builder, f"mov.u32 $0, %{name}.x;", [I32]), I64)


@primitive(types.int64)
def reread_thread(builder: Any) -> Any:
    """`cuda.threadIdx.x`, for code inside long loops."""
    return _reread_index(builder, "tid")


@primitive(types.int64)
def reread_block(builder: Any) -> Any:
    """The same for `cuda.blockIdx.x`."""
    return _reread_index(builder, "ctaid")


@primitive(types.int64)
def reread_grid(builder: Any) -> Any:
    """The same for `cuda.gridDim.x`."""
    return _reread_index(builder, "nctaid")


@primitive(lambda call_type: call_type)
def reread(builder: Any, call: Any) -> Any:
    """The same arguments, as new values: so nothing made from them is hoisted out of a loop."""
    return [
        field
        if name in _CHOOSE_A_PATH
        else asm(builder, f"mov.u{field.type.width} $0, $1;", [field.type], field)
        for name, field in call.items()
    ]


@primitive(lambda call_type: call_type)
def replace(builder: Any, call: Any, name: str, value: Any) -> Any:
    """The same arguments but for one. If that is a constant, other cases fold away."""
    return list((call | {name: builder.trunc(value, call[name].type)}).values())


@primitive(types.int64)
def opaque(builder: Any, word: Any) -> Any:
    """The same word. A loop that counts with it is not unrolled, which would spill registers."""
    return asm(builder, "mov.u64 $0, $1;", [I64], word)


@device
def syncthreads_and(vote: bool) -> bool:
    """A barrier that also tells every thread whether all voted True. Numba's takes no bool."""
    return bool(cuda.syncthreads_and(types.int32(vote)))


@primitive(types.int64)
def clock_ns(builder: Any) -> Any:
    return asm(builder, "mov.u64 $0, %globaltimer;", [I64])


@primitive(types.void)
def sleep_ns(builder: Any, duration: Any) -> None:
    asm(builder, "nanosleep.u32 $0;", [], builder.trunc(duration, I32))


@primitive(types.void)
def wait_for_last_kernel(builder: Any, of: VariantType) -> None:
    """From sm_90 a launch may overlap the end of the one before. Touch no memory until this."""
    if of.arch >= 90:
        asm(builder, "griddepcontrol.wait;", [])


@primitive(types.void)
def admit_next_kernel(builder: Any, of: VariantType) -> None:
    """Once a thread of every block has said so, the next launch may start, and wait."""
    if of.arch >= 90:
        asm(builder, "griddepcontrol.launch_dependents;", [])
