"""Making torch's compiler run each collective once, in the order in which the program made them.

Inductor schedules by what each step reads and writes. An op with an effect should also follow the
last such op, but up to torch 2.14 the scheduler misses that dependency, so we add it ourselves.
"""

import inspect
import operator
import weakref
from functools import cache
from typing import Any

from ...util import torch_private as private

# By graph being compiled: the buffer of its last collective so far.
_last: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


@cache
def keep_in_order(op: Any) -> None:
    """This imports the compiler, so call it only once an op is being traced."""
    as_it_is = private.fallback_handler(op, add_to_fallback_set=False)

    def lower(*arguments: Any, **keywords: Any) -> Any:
        graph = private.V.graph
        before = len(graph.operations)
        results = as_it_is(*arguments, **keywords)
        added = graph.operations[before:]
        *_, call = (step for step in added if isinstance(step, private.FallbackKernel))
        call.has_side_effects = lambda: True
        if graph in _last:
            graph.additional_buffer_deps[call.get_operation_name()].add(_last[graph])
        _last[graph] = call.get_name()
        return results

    private.register_lowering(op, type_promotion_kind=None)(lower)
    private.cache_graphs_with_effects()
    _never_recompute(op)


def _never_recompute(op: Any) -> None:
    """Save the op's result in a checkpointed block. The compiler fails if it must repeat it."""
    partitioners: Any = inspect.getmodule(private.force_save_effectful_ops)
    save_results = partitioners.force_save_effectful_ops  # It skips ops marked to be recomputed.

    def unmark(node: Any) -> None:
        node.meta.pop("recompute", None)
        for user in node.users:
            if user.target is operator.getitem:
                unmark(user)

    def save_ours_too(module: Any) -> None:
        for node in module.graph.find_nodes(op="call_function", target=private.with_effects):
            if node.args[1] is op:
                unmark(node)
        save_results(module)

    partitioners.force_save_effectful_ops = save_ours_too
