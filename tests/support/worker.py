"""What each process of `support.launch` runs. Ranks meet through files, not through the library."""

import faulthandler
import gc
import json
import os
import reprlib
import runpy
import signal
import sys
import time
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path

import yali_numba as yali

_BRIEF = reprlib.Repr()
_BRIEF.maxdict, _BRIEF.maxstring, _BRIEF.maxother = 30, 300, 300


class Rank:
    """One process's side of a scenario."""

    def __init__(self, job, folder, step, rank):
        self.launcher, self.world, self.device = job["launcher"], job["world"], job["device"]
        self.rank, self.folder = rank, folder
        self.options = {"device": self.device, "timeout": 60, **job["options"]}
        self._step, self._turn, self._patience, self._comms = step, 0, job["timeout"], []

    @property
    def is_last(self):
        return self.rank == self.world - 1

    def comm(self, group=None, *, meet=True, **options):
        """A Comm that is closed with the scenario. Meeting first lets its timeout be short."""
        if meet:
            self.barrier()
        options = {**self.options, **options}
        if self.launcher == "mpiexec":
            from mpi4py import MPI

            comm = yali.Comm.from_mpi(MPI.COMM_WORLD if group is None else group, **options)
        else:
            comm = yali.Comm.from_torch(group, **options)
        self._comms.append(comm)
        return comm

    def subgroup(self, partition):
        """Collective: this rank's group of the launcher's, given lists of ranks that cover all."""
        ours = next(index for index, ranks in enumerate(partition) if self.rank in ranks)
        if self.launcher == "mpiexec":
            from mpi4py import MPI

            return MPI.COMM_WORLD.Split(ours, self.rank)
        import torch.distributed as dist

        return [dist.new_group(ranks) for ranks in partition][ours]

    def allgather(self, value):
        """Every rank's value. Raises if a rank has left the scenario instead."""
        self._turn += 1
        self._write(self._turn, value)
        return [self._read(self._turn, rank) for rank in range(self.world)]

    def barrier(self):
        self.allgather(None)

    def wait_for_others(self):
        """Stay until every other rank has left the scenario."""
        for rank in set(range(self.world)) - {self.rank}:
            self._read("result", rank)

    def die(self):
        """Pass the scenario, and be killed at once. For "bare" only."""
        self._write("result", {"value": "killed"})
        os.kill(os.getpid(), signal.SIGKILL)

    def leave(self):
        """Pass the scenario, and exit as a script does, closing nothing. For "bare" only."""
        self._write("result", {"value": "left"})
        sys.exit()

    def _path(self, kind, rank):
        return self.folder / f"{self._step}.{rank}.{kind}"

    def _write(self, kind, value):
        draft = self._path("draft", self.rank)
        draft.write_text(json.dumps(value))
        draft.replace(self._path(kind, self.rank))

    def _read(self, kind, rank):
        path, deadline = self._path(kind, rank), time.monotonic() + self._patience
        while not path.exists():
            if self._path("result", rank).exists() and not path.exists():
                raise RuntimeError(f"rank {rank} left the scenario before meeting {kind}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {rank} never reached meeting {kind}")
            time.sleep(0.005)
        return json.loads(path.read_text())

    def play(self, scenario, keywords):
        started = time.monotonic()
        try:
            result = {"value": scenario(self, **keywords)}
            json.dumps(result)
        except SystemExit:
            raise
        except BaseException as error:  # pytest's failures are not Exceptions.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            result = {"error": f"{traceback.format_exc()}with {_BRIEF.repr(frame.f_locals)}"}
        for comm in self._comms:
            if "error" in result:
                comm.abort()
            with suppress(yali.YaliError):  # Many scenarios leave a failure on some ranks.
                comm.close()
        self._write("result", {**result, "seconds": round(time.monotonic() - started, 1)})


@cache
def _load(path):
    return runpy.run_path(path, run_name=Path(path).stem)


def _dump_stacks_before_the_timeout(job, started):
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(1, 0.9 * job["timeout"] - time.monotonic() + started))


def _play_all(job, folder, rank, steps):
    for step, (scenario, keywords) in enumerate(steps):
        player = Rank(job, folder, step, rank)
        player.play(scenario, keywords)
        player.wait_for_others()


def _fork_for_each(job, folder, steps, started):
    import torch.distributed as dist

    gc.freeze()  # Or each child spends a second on torch's objects as it exits.
    failed = False
    for step, (scenario, keywords) in enumerate(steps):
        children = []
        for rank in range(job["world"]):
            if child := os.fork():
                children.append(child)
                continue
            _dump_stacks_before_the_timeout(job, started)
            store = dist.FileStore(str(folder / f"{step}.store"), -1)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=job["world"])
            player = Rank(job, folder, step, rank)
            player.barrier()
            player.play(scenario, keywords)
            sys.exit()
        for rank, child in enumerate(children):
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if status not in (0, -signal.SIGKILL):
                failed = True
                print(f"rank {rank} of {scenario.__name__} ended with {status}", file=sys.stderr)
    sys.exit(failed)


def main(folder):
    job, started = json.loads((folder / "job.json").read_text()), time.monotonic()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    steps = [(_load(path)[name], keywords) for path, name, keywords in job["steps"]]
    if job["launcher"] == "bare":
        _fork_for_each(job, folder, steps, started)
    _dump_stacks_before_the_timeout(job, started)
    if job["launcher"] == "mpiexec":
        from mpi4py import MPI

        _play_all(job, folder, MPI.COMM_WORLD.Get_rank(), steps)
    else:
        import torch.distributed as dist

        dist.init_process_group("gloo")
        _play_all(job, folder, dist.get_rank(), steps)
        dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
