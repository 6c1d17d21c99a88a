"""The runtime behind GPU devices: one code path, whether ranks share a GPU or not."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ..buffers.arrays import Buffer, describe
from ..buffers.regions import Regions
from ..errors import YaliError
from ..group.base import Group, is_local, together
from ..group.pages import share_pages
from ..protocol.call import EVERYWHERE, PRIVATE, Call
from ..protocol.dtypes import Dtype
from ..protocol.layout import RINGS, STATE_BYTES, WORKSPACE_BYTES
from ..protocol.variant import Variant
from ..runtime import registration
from ..runtime.base import Shifts
from ..runtime.board import Board
from ..runtime.launch import Launch, Launcher
from ..runtime.scratch import Scratch
from ..util.log import logger, switched_on
from . import memory, modules, peer_memory, probe, transport_timing
from .block_budget import DIVISORS, take_share
from .device import open_gpu
from .driver import LAUNCH_LOCK, OutOfMemory, beside_any_capture, refuse_blocking_launches
from .launch import PackedLaunch
from .profile import Profiler
from .queues import Queues
from .topology import check_peer_access, enable_peer_access, survey


class GpuRuntime:
    synchronous = False

    def __init__(
        self, group: Group, devices: Sequence[int], transport: str, timeout: float
    ) -> None:
        self.devices = tuple(devices)
        self.gpus = [open_gpu(device) for device in devices]
        self._group = group
        refuse_blocking_launches(len(devices))
        self.topology = survey(group, self.gpus)
        self.regions = Regions()
        self.links = self.topology.describe_links(group.members)
        self.why_not_peer = self.timings = ""
        peer_memory.collect()
        self.lone_blocks = self.topology.most_blocks(DIVISORS[0])
        with ExitStack() as share:
            self.most_blocks = self.topology.most_blocks(take_share(group, self.gpus, share))
            if transport == "host":
                self._start("host", timeout)
            else:
                self._start_peer_or_host(transport == "peer", timeout)
            self._share = share.pop_all()
        self.scratch = Scratch(self._allocate_scratch)
        self.default_table = self.topology.default_table(self.transport)
        if switched_on("YALI_PROFILE_KERNELS"):
            self.queues.profiler = Profiler(group.ranks, self.gpus)

    def _start_peer_or_host(self, demanded: bool, timeout: float) -> None:
        """Each step that can fail does so on every rank, so all come to the same answer."""
        claimed, compared = False, not (demanded or self.topology.all_nvlink)
        if not self.topology.one_gpu:  # Failing to compile the probe says nothing of peer access.
            world = self._group.world_size
            variants = [probe.probe_launch(world).variant]
            variants += [transport_timing.timed_launch(world).variant] if compared else []
            together(self._group, "compiled", lambda: self.load(variants))
        try:
            together(
                self._group, "peer access", lambda: check_peer_access(self.gpus, self.topology)
            )
            claimed = True
            self._start("peer", timeout)
        except YaliError as error:
            if self._group.broken or isinstance(error, OutOfMemory):
                raise
            if demanded:
                raise YaliError(f'{error}; use transport="auto" or "host"') from None
            self.why_not_peer = str(error)
            self._start("host", timeout)
            if claimed and 0 in self._group.local_ranks:
                logger.warning('%s; using the slower transport "host"', self.why_not_peer)
        else:
            if compared:
                self._keep_faster_transport(timeout)

    def _keep_faster_transport(self, timeout: float) -> None:
        """Peer access has started, and works. Only one workspace exists at a time."""
        peer = self._time_and_stop()
        try:
            self._start("host", timeout)
        except YaliError:
            if self._group.broken:
                raise
            host = math.inf
        else:
            host = self._time_and_stop()
        self.timings = transport_timing.describe_times(peer, host)
        if transport_timing.host_wins(peer, host):
            self.why_not_peer = self.timings
        self._start("host" if self.why_not_peer else "peer", timeout)

    def _time_and_stop(self) -> float:
        """Time this transport, then free it: after a failed call, its board could not be reused."""
        try:
            launch = transport_timing.timed_launch(
                self._group.world_size, min(self.most_blocks.values())
            )
            _, streams, call = self._trial(launch)
            queues = list(zip(self.gpus, streams, strict=True))
            return transport_timing.time_calls(self._group, self.board, queues, call)
        finally:
            self._free(self._undo)

    def _start(self, transport: str, timeout: float) -> None:
        """Allocate everything, or else nothing."""
        self.transport, self.board = transport, Board(self._group, timeout)
        self._undo = ExitStack()
        try:
            self._allocate()
            if transport == "peer" and not self.topology.one_gpu:
                self._probe()
        except BaseException:
            self._free(self._undo)
            raise

    def _allocate(self) -> None:
        group, gpus, undo = self._group, self.gpus, self._undo
        together(group, "state", self._allocate_own)
        if self.transport == "host":
            pages = share_pages(group, "workspace", group.world_size * WORKSPACE_BYTES)
            self._workspaces = together(
                group, "pinned", lambda: memory.map_pages(pages, gpus, undo)
            )
        else:
            enable_peer_access(gpus)
            base = peer_memory.workspaces(group, gpus, WORKSPACE_BYTES, undo)
            self._workspaces = [base] * len(gpus)
        # A barrier, so that no peer writes a flag before its owner has zeroed it.
        together(group, "zeroed", self._zero)

    def _allocate_own(self) -> None:
        gpus, undo = self.gpus, self._undo
        self.queues = Queues(self._group.ranks, gpus, undo)
        self._boards = memory.map_pages(self.board.pages, gpus, undo)
        self.states = [memory.allocate(gpu, STATE_BYTES, undo) for gpu in gpus]

    def _zero(self) -> None:
        for index, order in enumerate(self.queues.orders):
            memory.zero(order.gpu, self.states[index], STATE_BYTES, order.private)
            if self.transport == "peer":
                ours = self._workspaces[index] + self._group.local_ranks[index] * WORKSPACE_BYTES
                memory.zero(order.gpu, ours, RINGS, order.private)

    def _probe(self) -> None:
        buffers, streams, call = self._trial(probe.probe_launch(self._group.world_size))
        arrays = list(zip(self.gpus, buffers, streams, strict=True))
        probe.probe(self._group, self.board, arrays, call, self.sync)
        self._free(ExitStack())

    def _trial(self, launch: Launch) -> tuple[list[Buffer], list[int], Callable[[], None]]:
        """Arrays, streams, and a function that makes this call on them with a short timeout."""
        launcher = self.prepare(launch, int(probe.PROBE_SECONDS * 1e9))
        buffers = self._probe_buffers(launch.message.nbytes)
        streams = [order.private for order in self.queues.orders]
        return buffers, streams, lambda: launcher((buffers, buffers), streams)

    def _probe_buffers(self, nbytes: int) -> list[Buffer]:
        """Only `regions` holds these arrays, so that no traceback keeps them from being freed."""
        made = registration.empty(self._group, self, nbytes // probe.DTYPE.itemsize, probe.DTYPE)
        arrays = made if len(self.gpus) > 1 else [made]
        return [replace(describe(array), array=None) for array in arrays]

    def _allocate_scratch(self, nbytes: int) -> list[int]:
        with LAUNCH_LOCK, beside_any_capture():
            return [memory.allocate(gpu, nbytes, self._undo) for gpu in self.gpus]

    def locate(self, buffer: Buffer) -> int:
        with self.gpus[0].current():
            device = memory.device_of(buffer.address)
        if device is None:
            raise ValueError("is not in memory that CUDA knows; pass an array on the rank's GPU")
        return device

    def load(self, variants: Iterable[Variant]) -> None:
        modules.load(self.gpus, variants)

    def prepare(self, launch: Launch, timeout_ns: int | None = None) -> Launcher:
        if launch.fallback and self.transport == "host":
            launch = launch.fallback
        region, region_of = self._regions(launch)
        fallbacks = [launch.fallback.variant] if launch.fallback and region_of else []
        self.load([launch.variant, *fallbacks])

        def calls_for(one: Launch) -> list[Call]:
            return [
                one.call(
                    self.most_blocks,
                    one.variant.threads,
                    rank=local_rank,
                    workspaces=self._workspaces[index],
                    state=self.states[index],
                    board=self._boards[index],
                    timeout_ns=timeout_ns or self.board.timeout_ns,
                    send_region=region,
                    recv_region=region,
                )
                for index, local_rank in enumerate(self._group.local_ranks)
            ]

        packed = PackedLaunch(launch, self.gpus, calls_for, region_of, self.board)
        return self.queues.launcher(packed)

    def _regions(self, launch: Launch) -> tuple[int, Callable[[Buffer], int] | None]:
        """How peers address this launch's arrays: one answer for all, or a function to ask."""
        if not launch.kernel.direct or self.transport == "host":
            return PRIVATE, None
        if not is_local(self._group):
            return PRIVATE, self.regions.region_of
        if self.topology.one_gpu:
            return EVERYWHERE, None
        return PRIVATE, self._region_across_gpus

    def _region_across_gpus(self, buffer: Buffer) -> int:
        # Asked at every call: an address may be freed, and come back from another allocator.
        if self.regions.region_of(buffer) == EVERYWHERE or memory.is_plain_allocation(
            buffer.address
        ):
            return EVERYWHERE
        return PRIVATE

    def allocate(
        self, shape: tuple[int, ...], dtype: Dtype, undo: ExitStack
    ) -> tuple[list[Any], Shifts]:
        peer_memory.collect()
        return peer_memory.allocate(
            self._group, self.gpus, shape, dtype, self.transport == "peer", undo
        )

    def expose(self, buffers: Sequence[Buffer], undo: ExitStack) -> Shifts:
        if self.transport == "host":
            return None
        if not is_local(self._group):
            return peer_memory.expose(self._group, self.gpus[0], buffers[0], undo)
        if not self.topology.one_gpu:
            for rank, gpu, buffer in zip(self._group.ranks, self.gpus, buffers, strict=True):
                peer_memory.check_shareable(rank, gpu, buffer)
        return [0] * len(buffers)

    def write_state(self, offset: int, raw: bytes) -> None:
        memory.upload(self.gpus[0], self.states[0] + offset, raw, self.queues.orders[0].private)

    def release(self, undo: ExitStack) -> None:
        peer_memory.release(self.gpus, undo)

    def collect(self) -> None:
        peer_memory.collect()

    def sync(self) -> None:
        self.queues.wait()

    def close(self) -> None:
        try:
            self.queues.wait()
        except BaseException as error:
            self.board.abort()
            # A broken context must not keep close() from ending.
            if not isinstance(error, YaliError):
                raise
        finally:
            with LAUNCH_LOCK, self._share:
                self.queues.close()
                self._free(self._undo)

    def _free(self, undo: ExitStack) -> None:
        """Once the GPUs are idle, unshare every array and release what `undo` holds."""
        undo.callback(self.regions.close)
        self.release(undo)
        self.collect()
