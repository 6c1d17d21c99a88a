"""NCCL, through nccl4py's bindings, which take bare addresses as our kernels do."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..buffers.arrays import Buffer
from ..collectives.base import NcclCall
from ..errors import CommClosed, CommTimeout, YaliError
from ..gpu.device import Gpu
from ..gpu.driver import LAUNCH_LOCK, call_all
from ..gpu.runtime import GpuRuntime
from ..gpu.streams import read_streams
from ..group.base import Group, gather, together
from ..protocol.dtypes import reduced_as
from ..util.log import is_set
from ..util.waiting import in_thread
from .library import Team, TeamCall

_DTYPES = {
    "float32": "Float32", "float16": "Float16", "bfloat16": "Bfloat16",
    "float64": "Float64", "int32": "Int32", "int64": "Int64",
    "int8": "Int8", "uint8": "Uint8", "uint32": "Uint32", "uint64": "Uint64",
}  # fmt: skip
_SHARING = "NCCL_MULTI_RANK_GPU_ENABLE"
_WATCH_SECONDS = 0.1
# NCCL does not let go of a communicator while a CUDA graph that uses it lives.
_RELEASE_SECONDS = 5.0


def _import_bindings() -> Any:
    try:
        from nccl.bindings import nccl

        nccl.get_version()  # This loads the library itself.
    except (ImportError, OSError, RuntimeError) as error:
        raise YaliError(
            f"this needs NCCL, which did not load ({str(error).strip()}); in the project's folder, "
            'run: pip install ".[nccl]" nvidia-nccl-cu13 (or nvidia-nccl-cu12)'
        ) from error
    return nccl


def version() -> int:
    """0 if NCCL does not load."""
    try:
        return int(_import_bindings().get_version())
    except YaliError:
        return 0


def _in_thread(gpu: Gpu, work: Callable[[], Any]) -> Future[Any]:
    def on_gpu() -> Any:
        with gpu.current():
            return work()

    return in_thread(on_gpu)


class Nccl:
    def __init__(self, group: Group, teams: Sequence[Team], runtime: GpuRuntime) -> None:
        """Collective. If any rank fails, all raise, and no communicator stays open."""
        self._ranks, self._runtime = group.ranks, runtime
        self._comms: dict[str, list[Any]] = {}  # by team, one for each rank driven here
        self._lock = threading.Lock()  # No call may use a communicator while it is being ended.
        self._ended = threading.Event()
        ours = together(group, "nccl", partial(self._make_ids, teams))
        ids = gather(group, "nccl ids", [ours] * len(group.ranks))
        with ExitStack() as undo:
            undo.callback(self._end, self._nccl.comm_abort)
            for team in teams:
                unique = bytes.fromhex(ids[team.members[0]][team.name])
                together(group, f"nccl {team.name}", partial(self._join, team, unique))
            undo.pop_all()
        threading.Thread(target=self._watch, name="yali-nccl-watchdog", daemon=True).start()

    @property
    def _timeout(self) -> float:
        return self._runtime.board.timeout  # The backend may change it.

    def _make_ids(self, teams: Sequence[Team]) -> dict[str, str]:
        """A team's first rank names its meeting place."""
        gpus = self._runtime.gpus
        if len(set(gpus)) < len(gpus) and not is_set(_SHARING):
            raise ValueError(
                f"NCCL refuses ranks that share a GPU; set {_SHARING}=1, which needs NCCL 2.30, or "
                "keep nccl out of the plan, the tuning table and YALI_KERNEL_MODE"
            )
        self._nccl: Any = _import_bindings()
        with gpus[0].current():
            led = [team for team in teams if team.members[0] in self._ranks]
            try:
                return {team.name: bytes(self._nccl.get_unique_id()).hex() for team in led}
            except self._nccl.NCCLError as error:
                raise YaliError(
                    f"NCCL did not start ({error}); NCCL_DEBUG=WARN shows why"
                ) from error

    def _join(self, team: Team, unique: bytes) -> None:
        def join(rank: int, gpu: Gpu) -> Any:
            config = None
            if (sharing := self._runtime.gpus.count(gpu)) > 1:
                # Each of NCCL's blocks fills a multiprocessor, and waits for the other ranks'.
                config = self._nccl.Config()
                config.max_ctas = max(1, gpu.capacity.multiprocessors * 3 // (4 * sharing))
            place = len(team.members), team.members.index(rank)
            pointer = 0 if config is None else config.ptr
            return self._nccl.comm_init_rank_scalable(*place, 1, bytearray(unique), pointer)

        ranks = zip(self._ranks, self._runtime.gpus, strict=True)
        futures = [_in_thread(gpu, partial(join, rank, gpu)) for rank, gpu in ranks]
        done, late = wait(futures, min(self._timeout, threading.TIMEOUT_MAX))
        self._comms[team.name] = [
            future.result() if future in done and not future.exception() else None
            for future in futures
        ]
        for error in filter(None, (future.exception() for future in done)):
            raise YaliError(
                f"NCCL could not connect the ranks ({error}); NCCL_DEBUG=WARN shows why. "
                f"Ranks that share a GPU need {_SHARING}=1 and NCCL 2.30, or a process and an "
                "NCCL_HOSTID each"
            ) from error
        if late:
            raise CommTimeout(
                f"NCCL did not connect the ranks within {self._timeout:g} s; "
                "check NCCL_SOCKET_IFNAME, or pass a longer timeout"
            )

    def run(
        self, call: TeamCall, sends: Sequence[Buffer], recvs: Sequence[Buffer], stream: Any
    ) -> None:
        streams = read_streams(stream, sends, self._ranks)
        handles, queues = [handle for handle, _ in streams], self._runtime.queues
        with LAUNCH_LOCK, self._lock:
            if self._runtime.board.alarmed:
                return
            if self._ended.is_set():
                raise CommClosed
            with queues.in_order(streams):
                placement = queues.find_placement(handles)
                call_all(placement.forks)
                try:
                    self._enqueue_all(call, sends, recvs, placement.launch_on)
                except self._nccl.NCCLError as error:
                    cause = f"NCCL refused a call ({error}); NCCL_DEBUG=WARN shows why"
                    self._fail(YaliError(cause))
                finally:
                    call_all(placement.joins)

    def _enqueue_all(
        self,
        call: TeamCall,
        sends: Sequence[Buffer],
        recvs: Sequence[Buffer],
        handles: Sequence[int],
    ) -> None:
        gpus, comms = self._runtime.gpus, self._comms[call.team.name]
        with gpus[0].current():
            self._nccl.group_start()
            try:
                for gpu, *arguments in zip(gpus, sends, recvs, comms, handles, strict=True):
                    with gpu.current():
                        self._enqueue(call, *arguments)
            finally:
                self._nccl.group_end()

    def _enqueue(self, call: TeamCall, send: Any, recv: Any, comm: Any, handle: Any) -> None:
        nccl, world = self._nccl, len(call.team.members)
        count, kind, op = send.nbytes // call.collective.arrays[0].parts(world), "Uint8", None
        if call.op:  # Otherwise bytes serve for every dtype.
            dtype, name = reduced_as(send.dtype, call.op)
            count, kind = count // dtype.itemsize, _DTYPES[dtype.name]
            op = nccl.RedOp[name.capitalize()]
        data = send.address, recv.address, count, nccl.DataType[kind]
        call.collective.on_nccl(nccl, NcclCall(*data, op, call.root, world, comm, handle))

    def _fail(self, error: YaliError) -> None:
        """The alarm ends our kernels' waits, and has the watchdog end NCCL's."""
        board = self._runtime.board
        if not board.alarmed:
            board.fail(error)

    def _watch(self) -> None:
        """NCCL's kernels wait for ever unless the host ends them.

        This makes no CUDA call until something has failed, so it cannot upset a graph capture.
        """
        nccl = self._nccl
        while not self._ended.wait(_WATCH_SECONDS):
            with self._lock:
                for comm in (comm for comms in self._comms.values() for comm in comms):
                    if status := nccl.comm_get_async_error(comm):
                        cause = nccl.get_error_string(status)
                        self._fail(YaliError(f"NCCL failed ({cause}); check that all ranks live"))
            if self._runtime.board.alarmed:
                self._end(nccl.comm_abort)

    def wait(self) -> None:
        """Until the calls made so far are done or have failed, at most a timeout from now."""
        if not self._ended.is_set():
            self._runtime.queues.wait(self._gives_up)

    def _gives_up(self, waited: float) -> bool:
        # Our kernels' own deadline comes first, since it names the rank.
        if waited > 1.1 * self._timeout:
            self._fail(
                CommTimeout(
                    f"NCCL did not finish within {self._timeout:g} s; check that every "
                    "rank is alive and makes the same calls, or pass a longer timeout"
                )
            )
        return self._runtime.board.alarmed

    def _end(self, ending: Callable[[Any], None]) -> None:
        """End all communicators at once: ending one waits for the kernels of the others."""
        with self._lock:
            self._ended.set()
            teams, self._comms = self._comms, {}
            futures = [
                _in_thread(gpu, partial(ending, comm))
                for comms in teams.values()
                for gpu, comm in zip(self._runtime.gpus, comms, strict=True)
                if comm is not None
            ]
            wait(futures, _RELEASE_SECONDS)

    def close(self) -> None:
        try:
            self.wait()
        except KeyboardInterrupt:
            self._runtime.board.abort()
            raise
        finally:
            failed = self._runtime.board.alarmed
            self._end(self._nccl.comm_abort if failed else self._nccl.comm_destroy)
