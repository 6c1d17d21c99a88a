"""From a call's arguments to its launch, remembering what need not be redone."""

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from ..buffers.arguments import check_buffers, read_arrays
from ..buffers.arrays import ABSENT, Arrays, Buffer
from ..buffers.autograd import Autograd
from ..buffers.tensor_keys import SameTensors, follow_from_key, tensor_key
from ..collectives import COLLECTIVES, Message
from ..dispatch.overrides import from_arguments
from ..dispatch.plan import NCCL, Plan
from ..dispatch.routes import Routes
from ..nccl.route import NcclRoute
from ..protocol.layout import SETTINGS
from ..runtime.base import Runtime
from ..runtime.launch import Launch, Launcher, Scalars
from ..util.log import logger, switched_on

MOST_REMEMBERED = 4096
# How often in a row a remembered call comes before it is worth watching its tensors.
_STREAK = 8

# Last, for a remembered call: what takes its recv's tensors, if autograd needs to hear no more.
Resolved = tuple[Launcher, Arrays, Callable[[Sequence[Any]], None] | None]


class Calls:
    def __init__(
        self, ranks: tuple[int, ...], runtime: Runtime, routes: Routes, nccl: NcclRoute
    ) -> None:
        self.ranks, self.world = ranks, sum(map(len, routes.hosts))
        self.runtime, self.routes, self._nccl = runtime, routes, nccl
        self._launchers: dict[Hashable, Launcher] = {}
        self._loaded: set[Hashable] = set()  # the kinds of call whose kernels are all loaded
        # Checking four tensors takes as long as launching twice, and most programs repeat their
        # calls. The checks depend on nothing but the key. Whether peers can address an array does,
        # so that is still asked at every launch.
        self._checked: dict[Hashable, Resolved] = {}
        # A call is remembered the second time, since keeping every one would busy the collector.
        self._seen_once: dict[Hashable, None] = {}
        self._last: Resolved | None = None
        self._streak = 0
        # A call that keeps coming: its other arguments, its tensors, and what it resolved to.
        self._repeated: tuple[Hashable, SameTensors, Resolved] | None = None
        self._logged: set[Hashable] | None = set() if switched_on("YALI_DEBUG") else None
        self._autograd: Autograd | None = None  # until a call finds torch imported
        self._handover = None
        if not runtime.synchronous:  # Imported here, as it needs the CUDA bindings.
            from ..gpu.handover import Handover

            on_gpus: Any = runtime
            self._handover = Handover(ranks, on_gpus.queues)

    def make(
        self,
        collective: str,
        given: Sequence[Any],
        op: Any,
        root: Any,
        stream: Any,
        plan: Any,
        scalars: Scalars = (),
    ) -> None:
        """The hot path. `given` has each of the collective's arrays; in place, recv is send."""
        settings, repeated = (collective, op, root, plan, scalars), self._repeated
        same: SameTensors | None = None
        remembered: Resolved | None
        key: Hashable
        try:
            if repeated and repeated[0] == settings and repeated[1].are(given):
                _, same, remembered = repeated
            else:
                self._repeated, key = None, (settings, tensor_key(given))
                remembered = self._checked.get(key)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            key = remembered = None
        launcher, arrays, bump = remembered or self.resolve(
            collective, given, op, root, plan, stream, scalars
        )
        if self._handover is None:
            launcher(arrays, stream)
        elif remembered:
            self._handover.run_on_tensors(launcher, arrays, stream, given, same)
        else:
            self._handover.run(COLLECTIVES[collective], launcher, arrays, stream)
        if bump:
            bump(given[1] if type(given[1]) is list else (given[1],))
        elif autograd := self._autograd or self._find_autograd():
            spec = COLLECTIVES[collective]
            if autograd.after_call(spec, given, root) and spec.writes_recv_alone:
                bump = autograd.bump_versions
        if same is not None:
            return

        self._streak = self._streak + 1 if remembered is self._last else 1
        self._last = remembered
        if remembered:
            if self._streak == _STREAK:
                self._repeated, self._streak = (settings, SameTensors(given), remembered), 0
        elif key is not None and self._comes_again(key):
            buffers = [buffer for buffers in arrays for buffer in buffers]
            if follow_from_key(given, buffers):
                for buffer in buffers:
                    buffer.array = None  # Remembering a tensor must not keep it alive.
                _remember(self._checked, key, (launcher, arrays, bump))

    def _find_autograd(self) -> Autograd | None:
        if hasattr(sys.modules.get("torch"), "is_grad_enabled"):
            self._autograd = Autograd(self.ranks)
        return self._autograd

    def resolve(
        self,
        collective: str,
        given: Sequence[Any],
        op: Any,
        root: Any,
        plan: Any,
        stream: Any = None,
        scalars: Scalars = (),
    ) -> Resolved:
        """Raises for any bad argument but the stream, which only a DLPack producer is told here."""
        spec, ranks, runtime = COLLECTIVES[collective], self.ranks, self.runtime
        arrays: list[list[Buffer]] = []
        consumer_at = partial(self._handover.consumer, stream, arrays) if self._handover else None
        for array, argument in zip(spec.arrays, given):  # noqa: B905 - strict= costs 0.2 us
            if array.in_place and argument is given[len(arrays) - 1]:
                arrays.append(arrays[-1])
            elif argument is None and (array.optional or array.nullable):
                arrays.append([ABSENT] * len(ranks))
            else:
                where = runtime.devices, runtime.locate
                arrays.append(read_arrays(str(array), argument, ranks, *where, consumer_at))
        message = check_buffers(spec, arrays, ranks, self.world, root)
        return self.launcher(message, op, root, plan, scalars), arrays, None

    def launcher(
        self, message: Message, op: Any, root: Any, plan: Any, scalars: Scalars = ()
    ) -> Launcher:
        shape, kind = (message, op, root, plan, scalars), (message.collective, message.dtype, op)
        try:
            return self._launchers[shape]
        except (KeyError, TypeError):
            pass
        launch = self.launch_for(message, op, root, plan)._replace(scalars=scalars)
        if plan is None and kind not in self._loaded:
            # Otherwise a server would stall to compile at its first message of another size.
            self.runtime.load(self.routes.variants(message, op))
            self._loaded.add(kind)
        uses_nccl = launch.plan.kernel == NCCL or len(self.routes.hosts) > 1
        launcher = (self._nccl if uses_nccl else self.runtime).prepare(launch)
        _remember(self._launchers, shape, launcher)
        return launcher

    def _comes_again(self, key: Hashable) -> bool:
        mark = hash(key)
        if mark in self._seen_once:
            return True
        _remember(self._seen_once, mark, None)
        return False

    def launch_for(self, message: Message, op: Any, root: Any, plan: Any) -> Launch:
        if not 0 <= root < self.world:
            raise ValueError(f"root is {root}, but the ranks are 0 to {self.world - 1}")
        if plan is not None and not isinstance(plan, Plan):
            raise TypeError(f"plan must come from comm.plan(...), not be a {type(plan).__name__}")
        # A plan may come from another message or Comm, so see that it fits this one.
        fixed = {name: getattr(plan, name) or None for name in ("kernel", *SETTINGS) if plan}
        launch = Launch(message, op, root, self.routes.plan(message, from_arguments(**fixed), op))
        path = message.collective, message.dtype, launch.plan
        if self._logged is not None and path not in self._logged:
            self._logged.add(path)
            who = f"rank {', '.join(map(str, self.ranks))} of {self.world}"
            logger.info(
                "%s, transport %s: %s: %s", who, self.runtime.transport, launch, launch.plan
            )
        return launch

    def leave_tensors_to_caller(self) -> None:
        """For a caller that passes only torch tensors, and itself keeps each until it is safe.

        It also sees to their gradients. Their versions still go up here.
        """
        self._handover, self._autograd = None, Autograd(self.ranks, refuses_gradients=False)

    def forget(self) -> None:
        self._launchers.clear()
        self._checked.clear()
        self._last = self._repeated = None


def _remember(memory: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(memory) >= MOST_REMEMBERED:
        memory.clear()
    memory[key] = value
