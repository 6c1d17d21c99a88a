"""The word in a header that describes a call, so that ranks can compare calls in one step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..dtypes import OPS, REDUCIBLE, Dtype
from .layout import MAX_BLOCKS, MAX_LANES, MAX_RANKS, RING_BYTES, RING_SLOTS, SLOT_UNIT
from .variant import COLLECTIVES, KERNELS

# Any other dtype is only ever copied, and is compared by its size in bytes alone.
_NAMED_DTYPES = (
    *(dtype.name for dtype in REDUCIBLE),
    *("bool", "int8", "uint8", "int16", "uint16", "uint32", "uint64"),
    *("complex64", "complex128", "float8_e4m3fn", "float8_e5m2"),
)


class Signature(NamedTuple):
    collective: str
    dtype: str | None
    op: str | None
    root: int
    kernel: str
    lanes: int
    ctas_per_lane: int
    slot_bytes: int

    def pack(self) -> int:
        word = 0
        for value, choices in zip(reversed(self), reversed(_CHOICES), strict=True):
            word = word * len(choices) + choices.index(value)
        return word

    @classmethod
    def unpack(cls, word: int) -> "Signature":
        values = []
        for choices in _CHOICES:
            word, index = divmod(word, len(choices))
            values.append(choices[index])
        return cls._make(values)


# The product of these lengths stays below 2**56, which is what a header's word can carry.
_CHOICES: tuple[Sequence[Any], ...] = (
    COLLECTIVES,
    (None, *_NAMED_DTYPES),
    (None, *OPS),
    range(MAX_RANKS),
    KERNELS,
    range(MAX_LANES + 1),
    range(MAX_BLOCKS + 1),
    range(0, RING_BYTES // RING_SLOTS + 1, SLOT_UNIT),
)


def signed_name(dtype: Dtype) -> str | None:
    """The dtype as a signature gives it."""
    return dtype.name if dtype.name in _NAMED_DTYPES else None
