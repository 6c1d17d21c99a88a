"""The process group behind `init_process_group("yali")`.

Behind it stands a plain group of torch's, with gloo for CPU tensors and NCCL for GPU tensors. Each
call goes to our kernels or to that. The choice rests only on what all ranks share.
"""

import itertools
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ...comm import Comm
from ...engine.engine import log_unseen
from ...engine.internals import Internals
from ...engine.options import Options
from ...errors import YaliError
from ...group.torch import StoreCarrier
from ...util import torch_private as private
from . import on_comm, on_gloo, operations, symmetric_memory
from .barriers import Barriers
from .batches import Block, PeerBatch
from .connecting import Connector, gpu_in_use
from .making import CPU, CUDA, Parts, split_parts
from .observers import hide_from_dynamo, is_profiling, is_watched, profiled, through_modes
from .operations import Call, Operation, c10d
from .premultiplied import PREMUL_SUM, as_plain_sum
from .side_stream import SideStream
from .tensors import are_plain, awaited, with_dense_tensors
from .work import Joined, SideWork, Work

_graphs_may_wait = private.allow_inflight_collective_as_graph_input
_timeout_of = private.timeout_of


def _method(operation: Operation) -> Callable[..., Any]:
    def method(self: "ProcessGroupYali", *given: Any, **keywords: Any) -> Any:
        if self._is_shut_down:
            raise _destroyed()
        call = operation.read(given, keywords)
        if call is None:  # torch says what is wrong with the arguments.
            return getattr(self._plain, operation.name)(*given, **keywords)
        if not are_plain(call.tensors):
            call = call.with_tensors(awaited)
            if not are_plain(call.tensors):
                return call.make_on(self._plain)
        serve = self._serve_for_graphs if _graphs_may_wait() else self._serve
        return through_modes(call, self._plain, serve) if is_watched(call) else serve(call)

    return hide_from_dynamo(method)


def _destroyed() -> ValueError:
    return ValueError("this process group has been destroyed; make a new one")


@private.overrides
class ProcessGroupYali(dist.ProcessGroup):
    def __init__(self, parts: Parts) -> None:
        rank, size = parts.gloo.rank(), parts.gloo.size()
        super().__init__(rank, size)  # torch lets no subclass have a store: see get_group_store.
        parts.register_with(self)
        self._parts, self._rank = parts, rank
        # Calls for gloo and NCCL go to a second group. Our base class would hold the GIL while it
        # takes gloo's lock, under which gloo's workers take the GIL to free tensors: a deadlock.
        self._plain = parts.register_with(c10d.ProcessGroup(parts.store, rank, size))
        self._on_gpus = "cuda" in parts.ours
        self._on_emulator = "cpu" in parts.ours
        # However a group's timeout is changed, the new one ends up in these.
        self._options = {"cpu": parts.gloo.options, "cuda": (parts.nccl or parts.gloo).options}
        self._comms: dict[str, Comm] = {}  # by kind of device, made at first use
        self._timeouts: dict[str, timedelta] = {}  # what those Comms were last told
        self._sides: dict[int, SideStream] = {}  # by GPU
        self._barriers = Barriers(parts)
        self._block: Block | None = None
        self._peer_batch = PeerBatch()
        self._connector = Connector(parts, self._barriers)
        self._splits = itertools.count()
        self._is_shut_down = False
        symmetric_memory.refuse(ProcessGroupYali)

    def getBackendName(self) -> str:
        return "yali"

    @property
    def group_name(self) -> Any:
        """Every functional collective reads this, and our base class's way is slower."""
        return self._plain.group_name

    @property
    def watched_gloo(self) -> Any:
        """The barriers' gloo, which shows that a rank has destroyed the group: it disconnects."""
        return self._barriers.gloo

    def get_group_store(self) -> Any:
        return self._parts.store

    def _comm_for(self, device: torch.device) -> Comm:
        if self._is_shut_down:
            raise _destroyed()
        kind = device.type
        timeout = _timeout_of(self._options[kind])
        if timeout != self._timeouts.get(kind):
            seconds = timeout.total_seconds()
            if kind in self._comms:
                Internals(self._comms[kind]).set_timeout(seconds)
            else:
                self._comms[kind] = self._new_comm(device, seconds)
            self._timeouts[kind] = timeout
        return self._comms[kind]

    def _new_comm(self, device: torch.device, timeout: float) -> Comm:
        """`Comm.from_torch` would refuse a group that torch has not registered, like a split."""
        if device.type == "cuda":
            self._connector.move_to(device.index)
        store = c10d.PrefixStore(device.type, self._parts.store)
        carrier = StoreCarrier(store, self._rank, self.size(), self.watched_gloo)
        comm = Comm._join(carrier, device, Options(timeout, "auto", None, None))
        internals: Any = Internals(comm)
        # A SideWork holds the tensors, as NCCL's work does.
        internals.calls.leave_tensors_to_caller()
        if device.type == "cuda":
            # A replay is not on the side stream, where async calls wait.
            internals.runtime.queues.order_replays()
            self._connector.try_at_first("collective", device.index)
        return comm

    def _serve(self, call: Call) -> Any:
        if not call.tensors:
            is_barrier = call.operation is operations.BARRIER
            return self._barrier(call.opts) if is_barrier else call.make_on(self._plain)
        first = call.tensors[0]
        on_gpu, op, body = first.is_cuda, None, None
        if self._on_gpus if on_gpu else self._on_emulator and first.is_cpu:
            op = call.op if call.operation.reduces else None
            body = on_comm.body_for(call, op)
        if body is None:
            if on_gpu:
                return self._on_nccl(call, first.get_device())
            work = self._on_gloo(call) if first.is_cpu else call.make_on(self._plain)
        elif is_profiling():
            with profiled(call):
                work = self._on_comm(body, call, op, first.device)
        else:
            work = self._on_comm(body, call, op, first.device)
        if self._block is not None:
            self._block.add(call, work)
        return work

    def _on_gloo(self, call: Call) -> Any:
        work = on_gloo.run(self._plain, as_plain_sum(call, self._rank))
        if call.opts is not None:  # A barrier does not wait for sends and receives.
            self._barriers.follow(work if call.opts.asyncOp else None)
        return work

    def _serve_for_graphs(self, call: Call) -> Any:
        """Registers the work under its outputs, so that a compiled graph can wait for it."""
        private.set_allow_inflight_collective_as_graph_input(False)  # Not for our inner calls.
        try:
            work = self._serve(call)
        finally:
            private.set_allow_inflight_collective_as_graph_input(True)
        if work is None:
            return None

        def unregister() -> None:
            for tensor in call.outputs:
                private.wait_tensor(tensor)

        work = Joined([work], call.outputs, unregister)
        for tensor in call.outputs:
            private.register_work(tensor, work)
        return work

    def _on_comm(self, body: on_comm.Body, call: Call, op: Any, device: torch.device) -> Any:
        comm, index = self._comm_for(device), device.index
        if op == PREMUL_SUM:
            body = partial(self._premultiplied, body)
        if index is not None and call.opts.asyncOp:
            side = self._side(index)
            done = side.run(body, comm, call, op)
            return SideWork(comm, call.outputs, call.tensors, side, done)
        if index in self._sides:
            self._sides[index].before_other_call()
        body(comm, call, op)
        return Work(comm, call.outputs)

    def _premultiplied(self, body: on_comm.Body, comm: Comm, call: Call, op: str) -> None:
        body(comm, as_plain_sum(call, self._rank), "sum")

    def _side(self, index: int) -> SideStream:
        return self._sides.get(index) or self._sides.setdefault(index, SideStream(index))

    def _on_nccl(self, call: Call, index: int) -> Any:
        if self._connector.guess:
            self._connector.move_to(index)
        if self._block is not None:
            if index in self._sides:
                self._sides[index].before_other_call()
            call = as_plain_sum(call, self._rank)
            return self._block.add_to_nccl(call, self._rank, self._side(index))
        if call.opts is None:
            return self._between_peers(call, index)
        if call.opts.asyncOp:
            side = self._side(index)
            call.opts.asyncOp = False  # So that NCCL runs on the stream that is then current.
            try:
                done = side.run(self._on_nccl_in_stream, call)
            finally:
                call.opts.asyncOp = True
            return SideWork(None, call.outputs, call.tensors, side, done)
        if index in self._sides:
            self._sides[index].before_other_call()
        self._on_nccl_in_stream(call)
        return Work(None, call.outputs)

    def _on_nccl_in_stream(self, call: Call) -> None:
        dense, copy_back = with_dense_tensors(as_plain_sum(call, self._rank), self._rank)
        if work := dense.make_on(self._plain):
            work.wait()
        if copy_back:
            copy_back()

    def _between_peers(self, call: Call, index: int) -> Any:
        batch = self._peer_batch.collect(call)
        if batch is None:
            dense, copy_back = with_dense_tensors(call, self._rank)
            work = dense.make_on(self._plain)
            return Joined([work], call.outputs, copy_back) if copy_back else work
        if not batch:
            return None  # The batch's last call returns the one Work for all, as with NCCL.
        self.start_coalescing(torch.device("cuda", index))
        try:
            for each in batch:
                self._on_nccl(each, index)
        finally:
            work = self.end_coalescing(torch.device("cuda", index))
        return work

    def start_coalescing(self, device_type: torch.device) -> None:
        self._block = Block(self._plain, device_type)

    def end_coalescing(self, device_type: torch.device) -> Any:
        block, self._block = self._block, None
        if block is None:
            raise ValueError("no calls are being coalesced; start coalescing first")
        return block.end()

    def _barrier(self, given: Any) -> Any:
        """As with NCCL, a rank arrives once its earlier calls and its current streams are done."""
        if self._connector.untried:
            named = given.device_ids
            self._connector.try_at_first("barrier", named[0] if named else gpu_in_use(None))
        for comm in self._comms.values():
            comm.sync()
        for side in self._sides.values():
            side.stream.synchronize()
        if torch.cuda.is_initialized():
            # Not the current GPU: that is 0 until the user sets it, and waiting makes a context.
            for index in filter(private.cuda_hasPrimaryContext, range(torch.cuda.device_count())):
                torch.cuda.current_stream(index).synchronize()
        return self._barriers.enter(given.timeout)

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: list[torch.device] | None = None,
    ) -> "ProcessGroupYali | None":
        number = next(self._splits)
        name: Any = group_name or f"{self.group_name}:split:{number}:{sorted(ranks)}"
        desc = group_desc or f"{self.group_desc}:split:{number}"
        options = {"timeout": timeout, "opts": opts, "group_name": name, "group_desc": desc}
        parts = split_parts(self._parts, number, ranks, **options)
        if parts is None:
            return None
        if device_types:
            parts = parts._replace(ours=parts.ours & {device.type for device in device_types})
        group = ProcessGroupYali(parts)
        private.set_group_name(group, name)
        private.set_group_desc(group, desc)
        return group

    def merge_remote_group(self, *given: Any, **keywords: Any) -> "ProcessGroupYali":
        plain = self._plain.merge_remote_group(*given, **keywords)
        nccl = self._parts.nccl and private.get_backend(plain, CUDA)
        store, gloo = plain.get_group_store(), private.get_backend(plain, CPU)
        return ProcessGroupYali(self._parts._replace(store=store, gloo=gloo, nccl=nccl))

    def shutdown(self) -> None:
        """Once all is released, raises if a call of this rank has failed and nobody has seen that.

        Another rank's failure is only logged: it must not keep a job from making a new group.
        """
        self._is_shut_down, failure = True, None
        while self._comms:
            comm = self._comms.popitem()[1]
            try:
                comm.close()
            except YaliError as error:
                if Internals(comm).runtime.board.failed_here:
                    failure = error
                else:
                    log_unseen(error)
        self._barriers.close()
        self._plain.shutdown()
        if failure:
            # If we raise, torch keeps the group registered, and refuses to make it again.
            if self in private.world.pg_map:  # So we finish its job, for one group or for all.
                dist.destroy_process_group(private.group_being_destroyed(self))
            raise failure

    def abort(self) -> None:
        """Closing a Comm would wait for the whole GPU, and so for other groups' stuck calls.

        Its memory is released when the next Comm is made, or at exit.
        """
        self._is_shut_down = True
        while self._comms:
            self._comms.popitem()[1].abort()
        self._barriers.close()
        self._plain.abort()


for _name, _operation in operations.BY_NAME.items():
    setattr(ProcessGroupYali, _name, _method(_operation))
