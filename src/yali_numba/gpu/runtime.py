"""The runtime behind GPU devices: one code path, whether ranks share a GPU or not."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

from ..arrays import Buffer
from ..board import Board
from ..errors import YaliError
from ..group.base import Group, is_local
from ..group.pages import share_pages
from ..kernels.layout import EVERYWHERE, PRIVATE, RINGS, STATE_BYTES, WORKSPACE_BYTES
from ..kernels.variant import Variant
from ..log import switched_on
from ..runtime import Launch, Launcher
from . import memory, modules
from .blocks import block_threads
from .device import open_gpu
from .driver import LAUNCH_LOCK, cu
from .launch import PackedLaunch, Queues
from .profile import Profiler
from .topology import enable_peer_access, pair_without_peer_access, survey


class GpuRuntime:
    synchronous = False

    def __init__(
        self, group: Group, devices: Sequence[int], transport: str, timeout: float
    ) -> None:
        self.devices = tuple(devices)
        self.gpus = [open_gpu(device) for device in devices]
        self._group = group
        if len(devices) > 1 and os.environ.get("CUDA_LAUNCH_BLOCKING", "0").strip() not in (
            "",
            "0",
        ):
            raise YaliError(
                "with CUDA_LAUNCH_BLOCKING set, the first rank's launch would wait for a rank that "
                "this process has yet to launch; unset it, or run one process per rank"
            )
        self.topology = survey(group, self.gpus)
        self.most_blocks = self.topology.most_blocks()
        self.transport = self._choose_transport(transport)
        self.default_table = self.topology.default_table(self.transport)
        self.board = Board(group, timeout)
        self._undo = ExitStack()
        try:
            self._allocate()
        except BaseException:
            with LAUNCH_LOCK:
                self._undo.close()
            raise

    def _choose_transport(self, wanted: str) -> str:
        pair = None if wanted == "host" else pair_without_peer_access(self.gpus)
        if pair and wanted == "peer":
            raise YaliError(
                f"GPU {pair[0].index} has no peer access to GPU {pair[1].index}; "
                'use transport="auto" or "host"'
            )
        return "host" if pair or wanted == "host" else "peer"

    def _allocate(self) -> None:
        group, gpus, undo = self._group, self.gpus, self._undo
        self.queues = Queues(group.ranks, gpus, self.board, undo)
        if switched_on("YALI_PROFILE_KERNELS"):
            self.queues.profiler = Profiler(group.ranks, gpus)
        self._boards = memory.map_pages(self.board.pages, gpus, undo)
        self.states = [memory.allocate(gpu, STATE_BYTES, undo) for gpu in gpus]
        if self.transport == "host":
            pages = share_pages(group, "workspace", group.world_size * WORKSPACE_BYTES)
            self._workspaces = memory.map_pages(pages, gpus, undo)
        else:
            enable_peer_access(gpus)
            base = memory.side_by_side(group, "workspace", gpus, WORKSPACE_BYTES, undo)
            self._workspaces = [base] * len(gpus)
        # Set-up ends with a barrier, so no peer writes a flag before its owner has zeroed it.
        for index, order in enumerate(self.queues.orders):
            memory.zero(order.gpu, self.states[index], STATE_BYTES, order.private)
            if self.transport == "peer":
                ours = self._workspaces[index] + group.ranks[index] * WORKSPACE_BYTES
                memory.zero(order.gpu, ours, RINGS, order.private)

    def locate(self, buffer: Buffer) -> int:
        with self.gpus[0].current():
            device = memory.device_of(buffer.address)
        if device is None:
            raise ValueError("is not in memory that CUDA knows; pass an array on the rank's GPU")
        return device

    def load(self, launches: Iterable[Launch]) -> None:
        # Each process of the group may be compiling too.
        share = len(self._group.ranks) / self._group.world_size
        processors = int(share * (os.cpu_count() or 1))
        modules.load(self.gpus, map(_variant, launches), processors)

    def prepare(self, launch: Launch) -> Launcher:
        self.load([launch])
        region, region_of = self._regions(launch)
        packed = []
        for index, gpu in enumerate(self.gpus):
            call = launch.call(
                rank=self._group.ranks[index],
                workspaces=self._workspaces[index],
                state=self.states[index],
                board=self._boards[index],
                timeout_ns=self.board.timeout_ns,
            )._replace(send_region=region, recv_region=region)
            packed.append(PackedLaunch(gpu, _variant(launch), launch.blocks, call))
        return partial(self.queues.launch, packed, region_of, launch)

    def _regions(self, launch: Launch) -> tuple[int, Callable[[Buffer], int] | None]:
        """How peers address this launch's arrays: one answer for all, or a function to ask."""
        if launch.plan.kernel != "flash" or self.transport == "host" or not is_local(self._group):
            return PRIVATE, None
        if self.topology.one_gpu:
            return EVERYWHERE, None
        return PRIVATE, _region_across_gpus

    def sync(self) -> None:
        self.queues.wait()

    def close(self) -> None:
        try:
            self.queues.wait()
        except BaseException as error:
            self.board.abort()
            if not isinstance(
                error, YaliError
            ):  # A broken context must not keep close() from ending.
                raise
        finally:
            with LAUNCH_LOCK:
                self.queues.closed = True
                for gpu in dict.fromkeys(self.gpus):
                    # Graph replays use the workspace too, on streams that we never saw.
                    memory.in_context(gpu, cu.cuCtxSynchronize)
                with self.gpus[0].current():
                    self._undo.close()


def _variant(launch: Launch) -> Variant:
    return launch.variant(block_threads(launch.plan.kernel, launch.message.world))


def _region_across_gpus(buffer: Buffer) -> int:
    # Asked at every call, because an address may be freed and come back from another allocator.
    return EVERYWHERE if memory.is_plain_allocation(buffer.address) else PRIVATE
