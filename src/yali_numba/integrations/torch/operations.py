"""A process group's operations, and every way in which torch lets a caller spell them.

All spellings become one `Call`. Ranks may spell the same call differently, as DDP's `join()` does,
and must still come to the same route.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from ...util import torch_private as private

c10d: Any = torch.distributed.distributed_c10d

_OPTIONS_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}
_OPTIONAL: dict[str, Any] = {
    "op": (c10d.ReduceOp, c10d.ReduceOp.RedOpType),
    "timeout": (timedelta, float, type(None)),
}
_OP_NAMES = {  # by number. All but one of torch's names are ours, in capitals.
    int(kind): name.lower().replace("product", "prod")
    for name, kind in c10d.ReduceOp.RedOpType.__members__.items()
}


class Operation:
    """`forms` give torch's parameters, the long form first. Brackets show lists of tensors.

    The first `arrays` parameters hold tensors, and results go to the first of those.
    """

    def __init__(self, name: str, arrays: int, options: Any, *forms: str, writes: bool = True):
        self.name, self.options, self.writes = name, options, writes
        self._forms = [
            ([word.strip("[]") for word in words], [word.count("[") for word in words[:arrays]])
            for words in map(str.split, forms)
        ]
        self._names, self.depths = self._forms[0]
        self.reduces = hasattr(options, "reduceOp")

    def read(self, given: tuple[Any, ...], keywords: dict[str, Any]) -> "Call | None":
        """None if these arguments fit no form."""
        if (
            not keywords
            and len(given) == len(self._names)
            and type(given[-1]) is self.options
            and (not self.depths or (type(given[0]) is list) == (self.depths[0] > 0))
        ):  # As torch's own functions call it.
            return Call(self, given[:-1], given[-1])
        for names, depths in self._forms:
            if len(given) <= len(names) and keywords.keys() <= set(names[len(given) :]):
                bound = dict(zip(names, given, strict=False)) | keywords
                if self._fits(bound, names, depths):
                    return self._call(bound, names, depths)
        return None

    def _fits(self, bound: dict[str, Any], names: list[str], depths: list[int]) -> bool:
        optional = _OPTIONAL | {"opts": self.options}
        return (
            all(name in bound for name in names if name not in optional)
            and all(isinstance(bound[name], optional[name]) for name in bound.keys() & optional)
            and all(map(_has_depth, map(bound.get, names), depths))
        )

    def _call(self, bound: dict[str, Any], names: list[str], depths: list[int]) -> "Call":
        arguments = []
        for name, depth, wanted in zip(names, depths, self.depths, strict=False):
            value = _mapped(lambda tensor: tensor, bound.pop(name), depth)
            # In gather and scatter, a rank that is not the root has no list.
            arguments.append(value if depth == wanted or (depth and not value) else [value])
        opts = bound.pop("opts", None) or (self.options and self.options())
        for name, field in _OPTIONS_FIELDS.items():
            if (value := bound.pop(name, None)) is not None:
                setattr(opts, field, value)
        return Call(self, (*arguments, *(bound[name] for name in names if name in bound)), opts)


class Call:
    """`arguments` are those of the long form, less `opts`. In place, `inputs` is `outputs`."""

    __slots__ = ("arguments", "inputs", "operation", "opts", "outputs", "tensors")

    def __init__(self, operation: Operation, arguments: Sequence[Any], opts: Any) -> None:
        self.operation, self.arguments, self.opts = operation, arguments, opts
        depths = operation.depths
        self.outputs = self.inputs = self.tensors = _flat(arguments[0], depths[0]) if depths else []
        if len(depths) > 1:
            self.inputs = _flat(arguments[1], depths[1])
            self.tensors = self.outputs + self.inputs
        elif not operation.writes:
            self.outputs = []

    @property
    def op(self) -> str | None:
        """Our name for the op of a call that reduces, if we have one."""
        return _OP_NAMES.get(int(self.opts.reduceOp.op))

    def with_tensors(self, change: Callable[[Tensor], Tensor], first: int = 0) -> "Call":
        """Changes the tensors of the arguments from `first` on."""
        arguments = list(self.arguments)
        for index, depth in enumerate(self.operation.depths[first:], first):
            arguments[index] = _mapped(change, arguments[index], depth)
        return Call(self.operation, arguments, self.opts)

    def make_on(self, group: Any) -> Any:
        method = getattr(group, self.operation.name)
        return method(*self.arguments) if self.opts is None else method(*self.arguments, self.opts)


def _has_depth(value: Any, depth: int) -> bool:
    if not depth:
        return isinstance(value, Tensor)
    return isinstance(value, Sequence) and all(_has_depth(each, depth - 1) for each in value)


def _flat(value: Any, depth: int) -> list[Tensor]:
    if depth == 2:
        return [tensor for tensors in value for tensor in tensors]
    return list(value) if depth else [value]


def _mapped(change: Callable[[Tensor], Tensor], value: Any, depth: int) -> Any:
    return [_mapped(change, each, depth - 1) for each in value] if depth else change(value)


ALLREDUCE = Operation(
    "allreduce", 1, c10d.AllreduceOptions,
    "[tensors] opts", "[tensors] op timeout", "tensor op timeout", "tensor opts",
)  # fmt: skip
ALLREDUCE_COALESCED = Operation(
    "allreduce_coalesced", 1, c10d.AllreduceCoalescedOptions, "[tensors] opts"
)
BROADCAST = Operation(
    "broadcast", 1, c10d.BroadcastOptions, "[tensors] opts", "tensor root timeout"
)
ALLGATHER = Operation(
    "allgather", 2, c10d.AllgatherOptions,
    "[[output_tensors]] [input_tensors] opts", "[output_tensors] input_tensor timeout",
)  # fmt: skip
ALLGATHER_SINGLE = Operation(
    private.allgather_base.__name__, 2, c10d.AllgatherOptions, "output input opts"
)
ALLGATHER_COALESCED = Operation(
    "allgather_into_tensor_coalesced", 2, c10d.AllgatherOptions, "[outputs] [inputs] opts"
)
REDUCE_SCATTER = Operation(
    "reduce_scatter", 2, c10d.ReduceScatterOptions,
    "[output_tensors] [[input_tensors]] opts", "output [input] op timeout",
)  # fmt: skip
REDUCE_SCATTER_SINGLE = Operation(
    private.reduce_scatter_base.__name__, 2, c10d.ReduceScatterOptions,
    "outputTensor inputTensor opts",
)  # fmt: skip
REDUCE_SCATTER_COALESCED = Operation(
    "reduce_scatter_tensor_coalesced", 2, c10d.ReduceScatterOptions, "[outputs] [inputs] opts"
)
REDUCE = Operation("reduce", 1, c10d.ReduceOptions, "[tensors] opts", "tensor root op timeout")
ALLGATHER_LISTS = Operation(
    "allgather_coalesced", 2, c10d.AllgatherOptions, "[[output_lists]] [input_list] opts"
)
GATHER = Operation(
    "gather", 2, c10d.GatherOptions,
    "[[output_tensors]] [input_tensors] opts", "[output_tensors] input_tensor root timeout",
)  # fmt: skip
GATHER_SINGLE = Operation("gather_single", 2, c10d.GatherOptions, "output input opts")
SCATTER = Operation(
    "scatter", 2, c10d.ScatterOptions,
    "[output_tensors] [[input_tensors]] opts", "output_tensor [input_tensors] root timeout",
)  # fmt: skip
ALLTOALL = Operation("alltoall", 2, c10d.AllToAllOptions, "[output_tensors] [input_tensors] opts")
ALLTOALL_SINGLE = Operation(
    "alltoall_base", 2, c10d.AllToAllOptions,
    "output input output_split_sizes input_split_sizes opts",
    "output input output_split_sizes input_split_sizes timeout",
)  # fmt: skip
SEND = Operation("send", 1, None, "[tensors] dstRank tag", writes=False)
RECV = Operation("recv", 1, None, "[tensors] srcRank tag")
RECV_ANYSOURCE = Operation("recv_anysource", 1, None, "[tensors] tag")
BARRIER = Operation("barrier", 0, c10d.BarrierOptions, "opts", "timeout")

BY_NAME = {each.name: each for each in list(globals().values()) if isinstance(each, Operation)} | {
    "all_gather_single": ALLGATHER_SINGLE,  # Newer releases of torch use these names too.
    "all_gather_single_coalesced": ALLGATHER_COALESCED,
    "reduce_scatter_single": REDUCE_SCATTER_SINGLE,
    "reduce_scatter_single_coalesced": REDUCE_SCATTER_COALESCED,
    "all_to_all_single": ALLTOALL_SINGLE,
    "gather_into_tensor": GATHER_SINGLE,
}
