"""All that the host knows of each collective. Other modules ask a spec, and test no name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from ..util.sizes import divide_up, round_up
from .dtypes import Dtype, check_reducible, pairs_among, takes
from .layout import LINE, VECTOR


class Array(NamedTuple):
    """One array of a call. Its address goes into the kernel's argument of the same name."""

    name: str
    written: bool = False
    shard: bool = False  # whether it is a rank's 1/N of the whole array
    in_place: bool = False  # whether it may be written over the array before it
    optional: bool = False  # if it is left out, its address is 0
    alias: str = ""  # what the caller knows it as, where that is not `name`

    def __str__(self) -> str:
        return self.alias or self.name


@dataclass(frozen=True)
class CollectiveSpec:
    name: str
    arrays: tuple[Array, ...]  # send and recv come first
    # From the world size: what a rank must send over its link, for each byte of the whole array.
    bus_factor: Callable[[int], float]
    reduces: bool = False  # so it takes an op
    rooted: bool = False  # so it takes a root, and one array, which the root only reads
    # Across machines, the collectives that run inside each before and after NCCL's part.
    stages: tuple[str, ...] = ()
    # Whether it goes on to normalise the rows of a sum. It then takes no op, and only NORM_DTYPES.
    normalises: bool = False

    @property
    def epilogues(self) -> dict[str, Any]:
        names = {"norm": "norm", "quantiser": "fp8"} if self.normalises else {}
        return {role: f"yali_numba.device.epilogues.{name}" for role, name in names.items()}

    @property
    def gathers(self) -> bool:
        return self.arrays[0].shard

    @property
    def scatters(self) -> bool:
        return self.arrays[1].shard

    @property
    def sharded(self) -> bool:
        return self.gathers or self.scatters

    @cached_property
    def writes_recv_alone(self) -> bool:
        """On every rank."""
        return not self.rooted and not any(array.written for array in self.arrays[2:])

    def sizes(self, whole: int, world: int) -> list[int]:
        """Of each array, given that of the whole array in bytes or elements."""
        return [whole // world if array.shard else whole for array in self.arrays]

    def takes(self, dtype: Dtype, op: Any = "sum") -> bool:
        if self.normalises:
            return dtype.name in NORM_DTYPES and op == "sum"
        return takes(dtype, op) or not self.reduces

    def check(self, dtype: Dtype, op: str | None = None) -> None:
        if self.normalises and not self.takes(dtype):
            raise TypeError(f"{self.name} takes {', '.join(NORM_DTYPES)}, and not {dtype}")
        if self.reduces:
            check_reducible(dtype, op)

    def pairs(self, dtypes: Sequence[Dtype], ops: Sequence[str]) -> list[tuple[Dtype, str | None]]:
        """The dtypes and ops of its calls among these. Raises where that is surely a mistake."""
        if self.normalises:
            taken = list(filter(self.takes, dtypes))
            for dtype in () if taken else dtypes:
                self.check(dtype)
            return list(product(taken, ["sum"]))
        return pairs_among(dtypes, ops) if self.reduces else list(product(dtypes, [None]))


class Message(NamedTuple):
    """What a plan is made for."""

    collective: str
    dtype: Dtype
    nbytes: int  # of the whole array: the larger of send and recv
    world: int
    hidden: int = 0  # elements in a row, if it has rows and they are known

    @property
    def spec(self) -> CollectiveSpec:
        return COLLECTIVES[self.collective]

    @property
    def rank_bytes(self) -> int:
        """The size of the smaller of send and recv."""
        return self.nbytes // self.world if self.spec.sharded else self.nbytes

    @property
    def row_bytes(self) -> int:
        """Rows of unknown length are taken to be whole vectors."""
        return self.hidden * self.dtype.itemsize or VECTOR

    @property
    def tokens(self) -> int:
        return divide_up(self.nbytes, self.row_bytes)

    @property
    def share_bytes(self) -> int:
        """A rank's 1/N: in whole lines where we may choose, to be as well aligned as the array."""
        share = divide_up(self.nbytes, self.world)
        if self.spec.sharded:
            return share
        return round_up(share, self.row_bytes if self.hidden else LINE)


def _one_hop(world: int) -> float:
    return (world - 1) / world


def _two_hops(world: int) -> float:
    return 2 * _one_hop(world)


SEND, RECV = Array("send"), Array("recv", written=True, in_place=True)
_HALVES = "reduce_scatter", "allgather"
_ONE_ARRAY = SEND._replace(alias="array"), RECV._replace(alias="array")
NORM_DTYPES = "float16", "bfloat16", "float32"
_NORM_ARRAYS = (
    SEND,
    RECV._replace(alias="out"),
    Array("residual"),
    Array("new_residual", written=True, alias="residual", in_place=True),
    Array("weight"),
    Array("scale", optional=True),
    Array("token_scales", written=True, optional=True),
)

COLLECTIVES = {
    spec.name: spec
    for spec in (
        CollectiveSpec("allreduce", (SEND, RECV), _two_hops, reduces=True, stages=_HALVES),
        CollectiveSpec("reduce_scatter", (SEND, RECV._replace(shard=True)), _one_hop, reduces=True),
        CollectiveSpec("allgather", (SEND._replace(shard=True), RECV), _one_hop),
        CollectiveSpec("broadcast", _ONE_ARRAY, lambda world: 1, rooted=True),
        CollectiveSpec("allreduce_rmsnorm", _NORM_ARRAYS, _two_hops, reduces=True, normalises=True),
    )
}


def collective_named(name: object) -> CollectiveSpec:
    if not isinstance(name, str) or name not in COLLECTIVES:
        raise ValueError(f"unknown collective {name!r}; use one of {', '.join(COLLECTIVES)}")
    return COLLECTIVES[name]
