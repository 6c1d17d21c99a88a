"""Making torch's compiler run each collective once, in the order in which the program made them.

Inductor schedules by what each step reads and writes. An op with an effect should also follow the
last such op, but up to torch 2.14 that is filed under a name that the scheduler never looks up.
"""

import operator
import weakref
from functools import cache
from typing import Any

import torch

# By graph being compiled: the buffer of its last collective so far.
_last: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


@cache
def keep_in_order(op: Any) -> None:
    """This imports the compiler, so call it only once an op is being traced."""
    from torch._higher_order_ops.effects import with_effects
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    as_it_is = lowering.fallback_handler(op, add_to_fallback_set=False)  # type: ignore[no-untyped-call]

    def lower(*arguments: Any, **keywords: Any) -> Any:
        graph: Any = V.graph
        before = len(graph.operations)
        results = as_it_is(*arguments, **keywords)
        *_, call = (
            step for step in graph.operations[before:] if isinstance(step, ir.FallbackKernel)
        )
        call.has_side_effects = lambda: True  # type: ignore[method-assign]
        if graph in _last:
            graph.additional_buffer_deps[call.get_operation_name()].add(_last[graph])
        _last[graph] = call.get_name()
        return results

    lowering.register_lowering(op, type_promotion_kind=None)(lower)
    # Otherwise no graph that holds an op with an effect is cached, and each process compiles anew.
    with_effects._cacheable = True
    _never_recompute(op)


def _never_recompute(op: Any) -> None:
    """The compiler would repeat a checkpointed block's op in the backward pass, and fail at it."""
    from torch._functorch import partitioners

    save_results = partitioners.force_save_effectful_ops  # of those not marked to be recomputed

    def unmark(node: Any) -> None:
        node.meta.pop("recompute", None)
        for user in node.users:
            if user.target is operator.getitem:
                unmark(user)

    def save_ours_too(module: Any) -> None:
        with_effects = torch.ops.higher_order.with_effects
        for node in module.graph.find_nodes(op="call_function", target=with_effects):
            if node.args[1] is op:
                unmark(node)
        save_results(module)

    partitioners.force_save_effectful_ops = save_ours_too  # type: ignore[assignment]
