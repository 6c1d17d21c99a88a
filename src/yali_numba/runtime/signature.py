"""The two words in a header that describe a call, so that ranks can compare calls in one step."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from ..collectives import COLLECTIVES
from ..kernels import KERNELS
from ..protocol.dtypes import OPS, REDUCIBLE
from ..protocol.layout import HEADER_WORD_BITS, MAX_BYTES, MAX_HIDDEN, MAX_RANKS, SETTINGS

_CHOICES = {"op": OPS, "root": range(MAX_RANKS), "hidden": range(MAX_HIDDEN + 1), **SETTINGS}
# Any other dtype is only ever copied, and is compared by its size in bytes alone.
NAMED_DTYPES = (
    *(dtype.name for dtype in REDUCIBLE),
    *("int16", "uint16", "float8_e4m3fn", "float8_e5m2"),
)


class Signature(NamedTuple):
    collective: str
    kernel: str
    dtype: str | None
    nbytes: int
    op: str | None = None
    root: int = 0
    lanes: int = 1
    ctas_per_lane: int = 1
    slot_bytes: int = 0
    hidden: int = 0

    def pack(self) -> tuple[int, int]:
        number, values = 0, self._asdict()
        for name, choices in reversed(list(_fields(values))):
            number = number * len(choices) + choices.index(values[name])
        high, low = divmod(number, 1 << HEADER_WORD_BITS)
        return low, high

    @classmethod
    def unpack(cls, low: int, high: int) -> Self:
        number, values = high << HEADER_WORD_BITS | low, dict[str, Any]()
        for name, choices in _fields(values):
            number, index = divmod(number, len(choices))
            values[name] = choices[index]
        return cls(**values)


def _fields(known: Mapping[str, Any]) -> Iterator[tuple[str, Sequence[Any]]]:
    """The digits of a signature, lowest first. The first two say which others it has."""
    yield "collective", list(COLLECTIVES)
    yield "kernel", list(KERNELS)
    yield "dtype", (None, *NAMED_DTYPES)
    for name in COLLECTIVES[known["collective"]].parameters + KERNELS[known["kernel"]].settings:
        yield name, _CHOICES[name]
    yield "nbytes", range(MAX_BYTES + 1)
