"""Every private name of torch that we use, and every look into its stack frames.

A name in the tables is an attribute of this module, less its first underscore. Each is looked up
once, at first use, so importing this does not load torch.
"""

import sys
from operator import attrgetter, methodcaller
from pkgutil import resolve_name
from types import FrameType
from typing import Any, TypeVar

VERSIONS = "2.11 to 2.16"

# The names in each module, or in each "module:object".
_IN_EVERY_BUILD = {
    "torch:Tensor": "_base",
    "torch:ops._c10d_functional": "wait_tensor",
    "torch:_C": """_increment_version _TorchDispatchModeKey _get_dispatch_mode
        _len_torch_dispatch_stack _pop_torch_dispatch_stack _push_on_torch_dispatch_stack""",
    "torch:_C._autograd": "_profiler_enabled",
    "torch:_C._distributed_c10d": """_register_work _resolve_process_group _SymmetricMemory
        _allow_inflight_collective_as_graph_input _set_allow_inflight_collective_as_graph_input""",
    "torch:_C._distributed_c10d.Backend.Options": "_timeout",
    "torch:_C._dynamo.eval_frame": "set_code_exec_strategy _FrameAction _FrameExecStrategy",
    "torch:_C._profiler": "_RecordFunctionFast",
    "torch._library.effects": "EffectType",
    "torch._subclasses.functional_tensor": "FunctionalTensorMode",
    "torch.distributed:Backend": "_plugins",
    "torch.distributed:ProcessGroup": """_get_backend _register_backend _set_default_backend
        _device_types _set_group_name _set_group_desc _start_coalescing _end_coalescing
        _allgather_base _reduce_scatter_base""",
    "torch.distributed:Work": "_source_rank",
    "torch.distributed.distributed_c10d": """_world _get_process_group_store _process_group_color
        _new_process_group_helper batch_isend_irecv destroy_process_group""",
    "torch.utils._python_dispatch": "TorchDispatchMode",
}
_IN_CUDA_BUILDS = {
    "torch:_C": """_cuda_getCurrentRawStream _cuda_setStream _CudaEventBase _cuda_exchangeDevice
        _cuda_maybeExchangeDevice _cuda_hasPrimaryContext _cuda_customAllocator""",
}
_IN_THE_COMPILER = {  # Importing it takes seconds, so `check` leaves these to their first use.
    "torch._functorch.partitioners": "force_save_effectful_ops",
    "torch._higher_order_ops.effects": "with_effects",
    "torch._inductor.ir": "FallbackKernel",
    "torch._inductor.lowering": "fallback_handler register_lowering",
    "torch._inductor.pattern_matcher": "CallFunction KeywordArg Match",
    "torch._inductor.virtualized": "V",
}
_MOST_FRAMES = 16  # between one of torch's functions and us; each dispatch mode adds a few

Class = TypeVar("Class", bound=type)
_private: Any = sys.modules[__name__]  # A bare global name would not reach `__getattr__`.

timeout_of, schema_of = attrgetter("_timeout"), attrgetter("_schema")
source_rank_of = methodcaller("_source_rank")


def __getattr__(name: str) -> Any:
    for table in _IN_EVERY_BUILD, _IN_CUDA_BUILDS, _IN_THE_COMPILER:
        for owner, names in table.items():
            for theirs in {name, f"_{name}"}.intersection(names.split()):
                return globals().setdefault(name, _find(owner, theirs))
    raise AttributeError(f"{name} is not in the tables of {__name__}")


def _find(owner: str, name: str) -> Any:
    import torch

    try:
        return getattr(resolve_name(owner), name)
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"yali_numba needs {owner.replace(':', '.')}.{name}, which torch {torch.__version__} "
            f"lacks; install a release of torch from {VERSIONS}"
        ) from error


def check() -> None:
    """Raises ImportError for a missing name now, and not in the middle of a job."""
    import torch

    for table in _IN_EVERY_BUILD, _IN_CUDA_BUILDS if torch.version.cuda else {}:
        for name in " ".join(table.values()).split():
            __getattr__(name.removeprefix("_"))


def overrides(cls: Class) -> Class:
    """For a subclass of torch's: its method `name` also overrides a `_name` of the tables."""
    for name in " ".join(_IN_EVERY_BUILD.values()).split():
        if method := vars(cls).get(name.removeprefix("_")):
            setattr(cls, name, method)
    return cls


class WithoutDynamo:
    """A base for dispatch modes. Otherwise torch imports dynamo, to hide the mode from it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def base_of(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def cache_graphs_with_effects() -> None:
    """Otherwise each process compiles anew every graph that holds an op with an effect."""
    _private.with_effects._cacheable = True


def _variables_of(function: Any) -> Any:
    """The local variables of one of torch's functions if it is among our callers, or else {}."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MOST_FRAMES):
        if frame is None or frame.f_code is function.__code__:
            return frame.f_locals if frame else {}
        frame = frame.f_back
    return {}


def group_being_made(options: Any) -> tuple[Any, Any]:
    """The backends that the user named, and the group that torch began and will drop for ours.

    torch tells a backend of that group from 2.14, and never of the names.
    """
    known = _variables_of(_private.new_process_group_helper)
    return known["backend"], getattr(options, "process_group", None) or known["pg"]


def group_being_destroyed(default: Any) -> Any:
    """The argument of `destroy_process_group`, which calls `shutdown` alike for one or for all."""
    return _variables_of(_private.destroy_process_group).get("group", default)


def batch_being_made() -> tuple[object, int] | None:
    """Inside `batch_isend_irecv`: an object that is new for each batch, and its count of calls."""
    known = _variables_of(_private.batch_isend_irecv)
    return (known["reqs"], len(known["p2p_op_list"])) if known else None


def new_nccl(options: Any, nccl_options: Any) -> Any:
    """What the "nccl" backend makes of these. From torch 2.14, its factory can be called."""
    import torch.distributed as dist

    if hasattr(options, "process_group"):
        _find("torch.distributed:Backend", "_ensure_backend_registered")("nccl")
        return _private.plugins["NCCL"].creator_fn(options, nccl_options)
    nccl_options._timeout, nccl_options.group_name = options.timeout, options.group_id
    members = nccl_options.global_ranks_in_group = options.global_ranks_in_group
    if parent := _variables_of(_private.new_process_group_helper)["split_from"]:
        nccl_options.split_from = parent  # The ranks outside the group are splitting it too.
        nccl_options.split_color = _private.process_group_color(members)
    rank, size = options.group_rank, options.group_size
    return dist.ProcessGroupNCCL(options.store, rank, size, nccl_options)
