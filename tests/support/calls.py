"""One checked collective call, and Hypothesis strategies for them."""

from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as st

from . import reference
from .memory import Arena


@dataclass
class Case:
    count: int  # of one part, or of an array that has none
    collective: str = "allreduce"
    dtype: str = "float32"
    op: str | None = "sum"
    root: int = 0
    plan: dict = field(default_factory=dict)  # overrides for comm.plan
    # By rank, repeated as needed: the offsets of send and recv in elements, and whether in place.
    places: tuple = ((0, 0, False),)
    seed: int = 0


class Prepared:
    """A case's arrays for the ranks that a Comm drives. Each process makes the same inputs."""

    def __init__(self, comm, device, case):
        self.comm, self.case = comm, case
        rng, world, count = np.random.default_rng(case.seed), comm.world_size, case.count
        send_count = count * world if case.collective in ("reduce_scatter", "alltoall") else count
        self.recv_count = count * world if case.collective in ("allgather", "alltoall") else count
        self.whole = max(send_count, self.recv_count)
        inputs = [reference.random_values(rng, send_count, case.dtype) for _ in range(world)]
        self.results = reference.expected(case.collective, inputs, case.op, case.root)
        self.sends, self.recvs, self._arenas = [], [], []
        for rank in comm.ranks:
            send_at, recv_at, in_place = case.places[rank % len(case.places)]
            nbytes = (self.whole + max(send_at, recv_at)) * np.dtype(case.dtype).itemsize
            source = target = Arena(device, nbytes, rng)
            if (in_place and case.collective != "alltoall") or case.collective == "broadcast":
                recv_at = send_at + rank * count * (send_count > count)
                send_at += rank * count * (self.recv_count > count)
            else:
                target = Arena(device, nbytes, rng)
                target.upload()
            source.expect(send_at, inputs[rank])
            source.upload()
            self.sends.append(source.array(send_at, send_count, case.dtype))
            self.recvs.append(target.array(recv_at, self.recv_count, case.dtype))
            self._arenas.append((source, target, recv_at))

    def plan(self):
        case = self.case
        return self.comm.plan(self.whole, case.dtype, collective=case.collective, **case.plan)

    def call(self, **options):
        case, options = self.case, {"plan": self.plan(), **options}
        if case.collective == "broadcast":
            self.comm.broadcast(self.sends, root=case.root, **options)
        elif case.collective in ("allgather", "alltoall"):
            getattr(self.comm, case.collective)(self.sends, self.recvs, **options)
        else:
            getattr(self.comm, case.collective)(self.sends, self.recvs, op=case.op, **options)

    def outputs(self):
        """Each driven rank's recv, after checking that nothing else was written."""
        found = []
        for source, target, recv_at in self._arenas:
            values, intact = target.split(recv_at, self.recv_count, self.case.dtype)
            assert intact, "bytes outside recv were written"
            assert source is target or source.split(0, 0, "uint8")[1], "send was written"
            found.append(values)
        return found

    def verify(self):
        for rank, values in zip(self.comm.ranks, self.outputs(), strict=True):
            reference.assert_same_bits(values, self.results[rank], any_nan=bool(self.case.op))


def run_cases(comm, device, cases):
    """Make the calls with no wait between them, then check them all."""
    prepared = [Prepared(comm, device, case) for case in cases]
    for one in prepared:
        one.call()
    comm.sync()
    for one in prepared:
        one.verify()


def run_case(comm, device, count, **fields):
    run_cases(comm, device, [Case(count, **fields)])


@st.composite
def cases(draw, *, collective, dtype, op, world, kernel, most_bytes, most_lanes=3):
    """Calls on one variant. Slots are small, so that rings wrap."""
    most = most_bytes // np.dtype(dtype).itemsize
    count = draw(
        st.integers(0, min(most, 40)) | st.integers(0, most) | st.integers(most // 2, most)
    )
    plan = {"kernel": kernel, "lanes": draw(st.integers(1, most_lanes))}
    if kernel in reference.WITH_CTAS:
        plan["ctas_per_lane"] = draw(st.integers(1, 2))
    if kernel in reference.WITH_SLOTS:
        large = [16384, 65536] if most_bytes > 65536 else []
        plan["slot_bytes"] = draw(st.sampled_from([256, 512, 768, *large]))
    offset = st.just(0) if draw(st.booleans()) else st.integers(0, 9)
    in_place = draw(st.sampled_from([st.just(False), st.just(True), st.booleans()]))
    places = draw(st.lists(st.tuples(offset, offset, in_place), min_size=world, max_size=world))
    root = draw(st.integers(0, world - 1)) if collective == "broadcast" else 0
    seed = draw(st.integers(0, 2**32))
    return Case(count, collective, dtype, op, root, plan, tuple(places), seed)
