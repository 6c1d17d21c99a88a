"""A call follows the streams of all its arrays, and of the call before it, on the stand-in."""

from types import SimpleNamespace

import numpy as np
import pytest

import yali_numba as yali
from yali_numba.buffers.exported import GpuArray
from yali_numba.engine.internals import Internals
from yali_numba.protocol.dtypes import as_dtype

from support.producers import Named, slow_copier
from support.standin import stand_in

pytest.importorskip("cuda.core.utils")

VALUES = [np.arange(8, dtype="int32") * 10**rank + 1 for rank in range(2)]
TOTAL = sum(VALUES)
# What each rank's recv holds afterwards.
RESULTS = {
    "allreduce": [TOTAL, TOTAL],
    "reduce_scatter": np.split(TOTAL, 2),
    "allgather": [np.concatenate(VALUES)] * 2,
    "alltoall": [np.concatenate([each[start:][:4] for each in VALUES]) for start in (0, 4)],
}


@pytest.fixture
def rig():
    """Two ranks on one GPU, with streams for their calls and a producer with its own."""
    with stand_in(1) as driver, yali.Comm([0, 0]) as comm, slow_copier(driver) as copy:
        comm.warmup("int32", collectives=[*RESULTS, "broadcast"])  # Loading runs queued kernels.
        yield SimpleNamespace(
            driver=driver,
            comm=comm,
            copy=copy,
            ours=[driver.stream(0), driver.stream(0)],
            theirs=driver.stream(0),
            filled=lambda values: [driver.array(0, each) for each in values],
            blank=lambda values: [driver.array(0, np.zeros_like(each)) for each in values],
        )


def finish(rig):
    rig.driver.hardware.run()
    rig.comm.sync()


def holds(arrays, wanted):
    return [array.values.tolist() for array in arrays] == [each.tolist() for each in wanted]


class Exported:
    """A DLPack producer: it makes the stream that it is told wait for its own."""

    def __init__(self, driver, array, stream):
        self._driver, self._stream = driver, stream.cuda_stream
        self._array = GpuArray(array.address, array.values.shape, as_dtype(array.dtype), 0)
        self.__dlpack_device__ = self._array.__dlpack_device__

    def __dlpack__(self, *, stream=None, **_):
        event = self._driver.cuEventCreate(0)
        self._driver.cuEventRecord(event, self._stream)
        self._driver.cuStreamWaitEvent(stream, event, 0)
        self._driver.cuEventDestroy(event)
        return self._array.__dlpack__()


def speaking(protocol, rig, array):
    if protocol == "interface":
        return Named(array, rig.theirs)
    exported = Exported(rig.driver, array, rig.theirs)
    if protocol == "both":  # As JAX does: an interface from before streams were part of it.
        exported.__cuda_array_interface__ = array.__cuda_array_interface__ | {"version": 2}
    return exported


PROTOCOLS = ["interface", "dlpack", "both"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("collective", RESULTS)
def test_send_is_read_after_its_producer_has_written_it(rig, collective, protocol):
    sends, recvs = rig.blank(VALUES), rig.blank(RESULTS[collective])
    for source, send in zip(rig.filled(VALUES), sends, strict=True):
        rig.copy(source, send, rig.theirs)
    spoken = [speaking(protocol, rig, send) for send in sends]
    getattr(rig.comm, collective)(spoken, recvs, stream=rig.ours)
    finish(rig)
    assert holds(recvs, RESULTS[collective])


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("named_by", ["argument", "send"])
def test_recv_is_written_after_its_producer_is_done_with_it(rig, named_by, protocol):
    sends, recvs = rig.filled(VALUES), rig.blank(VALUES)
    for source, recv in zip(sends, recvs, strict=True):
        rig.copy(source, recv, rig.theirs)
    spoken = [speaking(protocol, rig, recv) for recv in recvs]
    if named_by == "send":
        rig.comm.allreduce(list(map(Named, sends, rig.ours)), spoken)
    else:
        rig.comm.allreduce(sends, spoken, stream=rig.ours)
    finish(rig)
    assert holds(recvs, [TOTAL, TOTAL])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_array_used_in_place_is_waited_for(rig, protocol):
    arrays = rig.blank(VALUES)
    rig.copy(rig.filled(VALUES)[1], arrays[1], rig.theirs)
    rig.comm.broadcast([speaking(protocol, rig, x) for x in arrays], root=1, stream=rig.ours)
    finish(rig)
    assert holds(arrays, [VALUES[1]] * 2)


@pytest.mark.parametrize("which", ["send", "recv"])
def test_the_stream_that_an_array_names_waits_for_the_call(rig, which):
    sends, recvs, (spare, seen) = rig.filled(VALUES), rig.blank(VALUES), rig.blank(VALUES)
    ours = rig.ours[0]
    with slow_copier(rig.driver) as delay:
        delay(sends[0], spare, ours)
        if which == "send":
            rig.comm.allreduce([Named(x, rig.theirs) for x in sends], recvs, stream=ours)
            rig.copy(seen, sends[0], rig.theirs, steps=1)
        else:
            rig.comm.allreduce(sends, [Named(x, rig.theirs) for x in recvs], stream=ours)
            rig.copy(recvs[0], seen, rig.theirs, steps=1)
        finish(rig)
    assert holds(recvs if which == "send" else [recvs[1], seen], [TOTAL, TOTAL])


def test_an_array_may_name_another_ranks_stream(rig):
    sends, recvs = rig.blank(VALUES), rig.blank(VALUES)
    for source, send, stream in zip(rig.filled(VALUES), sends, rig.ours[::-1], strict=True):
        rig.copy(source, send, stream)
    rig.comm.allreduce(list(map(Named, sends, rig.ours[::-1])), recvs, stream=rig.ours)
    finish(rig)
    assert holds(recvs, [TOTAL, TOTAL])


def test_a_capture_follows_only_the_streams_inside_it(rig):
    sends, recvs, outside = rig.blank(VALUES), rig.blank(VALUES), rig.driver.stream(0)
    for source, send in zip(rig.filled(VALUES), sends, strict=True):
        rig.copy(source, send, rig.theirs)
    rig.driver.capturing.update(stream.cuda_stream for stream in (*rig.ours, rig.theirs))
    named = [Named(x, rig.theirs) for x in sends], [Named(x, outside) for x in recvs]
    rig.comm.allreduce(*named, stream=rig.ours)
    rig.driver.capturing.clear()
    finish(rig)
    assert holds(recvs, [TOTAL, TOTAL])


def test_a_bad_stream_is_refused_before_anything_uses_it():
    with stand_in(2) as driver, yali.Comm([0]) as comm:
        array, foreign = driver.array(0, VALUES[0]), driver.stream(1)
        with pytest.raises(ValueError, match="stream of recv of rank 0 does not belong to GPU 0"):
            comm.allreduce(array, Named(array, foreign))
        with pytest.raises(ValueError, match=r"^stream of rank 0 does not belong to GPU 0"):
            comm.allreduce(Exported(driver, array, driver.stream(0)), stream=foreign)
        with pytest.raises(ValueError, match="send of rank 0 names the stream 7"):
            comm.allreduce(Named(array, SimpleNamespace(cuda_stream=7)))


def test_an_interface_that_says_read_only_counts_beside_dlpack(rig):
    arrays = [speaking("both", rig, array) for array in rig.filled(VALUES)]
    interface = arrays[1].__cuda_array_interface__
    interface["data"] = interface["data"][0], True
    with pytest.raises(ValueError, match="send of rank 1 is read-only"):
        rig.comm.allreduce(arrays)


@pytest.fixture
def handles(rig):
    return [stream.cuda_stream for stream in rig.ours]


def test_a_repeated_call_on_bare_handles_only_checks_launches_and_marks(rig, handles):
    arrays = rig.filled(VALUES)
    for _ in range(2):
        rig.comm.allreduce(arrays, stream=handles)
    before = rig.driver.calls.copy()
    rig.comm.allreduce(arrays, stream=handles)
    made = {name for name in rig.driver.calls - before if not name.startswith(("cuCtx", "cuPoi"))}
    assert made == {"cuStreamIsCapturing", "cuStreamGetId", "cuLaunchKernelEx", "cuEventRecord"}
    rig.comm.sync()
    assert holds(arrays, [4 * TOTAL] * 2)


@pytest.mark.parametrize("then", ["reused", "another", "sync"])
def test_a_bare_handle_may_be_destroyed_with_calls_queued(rig, handles, then):
    arrays = rig.filled(VALUES)
    for _ in range(4):
        rig.comm.allreduce(arrays, stream=handles)
    for handle in handles:
        rig.driver.replace_stream(handle, 0)
    if then != "sync":
        rig.comm.allreduce(arrays, stream=handles if then == "reused" else rig.theirs)
    rig.comm.sync()
    assert holds(arrays, [(8 if then == "sync" else 16) * TOTAL] * 2)


def test_a_bare_handle_that_comes_back_on_another_gpu_is_refused():
    with stand_in(2) as driver, yali.Comm([0]) as comm:
        array, handle = driver.array(0, VALUES[0]), driver.stream(0).cuda_stream
        for _ in range(3):
            comm.allreduce(array, stream=handle)
        driver.replace_stream(handle, 1)
        with pytest.raises(ValueError, match="does not belong to GPU 0"):
            comm.allreduce(array, stream=handle)


def test_a_capture_may_begin_on_a_bare_handle_between_calls(rig, handles):
    arrays = rig.filled(VALUES)
    for _ in range(3):
        rig.comm.allreduce(arrays, stream=handles)
    rig.driver.capturing.update(handles)
    rig.comm.allreduce(arrays, stream=handles)
    rig.driver.capturing.clear()
    finish(rig)
    assert holds(arrays, [8 * TOTAL] * 2)


def waits_for(rig, stream):
    """The kernels, of any Comm, that a stream's last one comes after."""
    found, left = set(), set(rig.driver._things[stream.cuda_stream].content)
    while left:
        found.add(kernel := left.pop())
        left |= kernel.after
    return found


def change_streams_after(rig, calls):
    """Whether a call on other streams waits for what was queued behind these calls."""
    arrays, (source, target), others = rig.filled(VALUES), rig.blank(VALUES), rig.ours
    rig.copy(source, target, rig.theirs)  # Loading its kernel would run what is queued.
    finish(rig)
    for _ in range(calls):
        rig.comm.allreduce([x.part(0, 0) for x in arrays], stream=rig.ours)
        rig.driver.hardware.run()
    rig.comm.allreduce(arrays, stream=rig.ours)
    last_call = rig.driver.hardware.pending[-2]
    rig.copy(source, target, rig.ours[0], steps=1)
    unrelated = rig.driver.hardware.pending[-1]
    rig.driver._things[rig.ours[1].cuda_stream].content |= {unrelated}  # Ranks run in one wave.
    rig.ours = others = [rig.driver.stream(0) for _ in others]
    rig.comm.allreduce(arrays, stream=others)
    awaited = waits_for(rig, others[0])
    finish(rig)
    assert last_call in awaited and holds(arrays, [2 * TOTAL] * 2)
    return unrelated in awaited


def test_a_call_on_another_stream_waits_for_the_last_call_alone(rig):
    assert not change_streams_after(rig, 0) and not change_streams_after(rig, 5)


def test_only_a_program_that_changes_streams_goes_on_paying_for_that(rig, monkeypatch):
    monkeypatch.setattr(Internals(rig.comm).runtime.queues, "_row_length", 2)
    arrays = rig.filled(VALUES)
    for _ in range(4):
        recorded = rig.driver.calls["cuEventRecord"]
        rig.comm.allreduce(arrays, stream=rig.ours)
    assert rig.driver.calls["cuEventRecord"] == recorded
    assert change_streams_after(rig, 4) and not change_streams_after(rig, 4)


def test_captured_launches_have_labels_of_their_own_and_plain_ones_share_one(rig):
    arrays = rig.filled(VALUES)
    for captured in False, True, True, False:
        rig.driver.capturing = {stream.cuda_stream for stream in rig.ours if captured}
        rig.comm.allreduce(arrays, stream=rig.ours)
    first, *replays, last = (kernel.call.label for kernel in rig.driver.hardware.pending[::2])
    assert first == last and len({first, *replays}) == 3
    finish(rig)


def test_a_green_contexts_stream_takes_the_calls_that_fit_in_it():
    with stand_in(2, card="H100") as driver, yali.Comm([0, 1]) as comm:
        arrays = [driver.array(gpu, np.full(1 << 12, 1 + gpu, "int32")) for gpu in (0, 1)]
        streams = [driver.stream(0), driver.stream(1, green=1)]
        small, large = (
            comm.plan(1 << 12, "int32", kernel="stream", lanes=lanes, slot_bytes=256)
            for lanes in (2, 16)
        )
        comm.allreduce([x.part(0, 8) for x in arrays], stream=streams, plan=small)
        with pytest.raises(ValueError, match=r"16 blocks .* of 1 multiprocessors holds 4 "):
            comm.allreduce(arrays, stream=streams, plan=large)
        with pytest.raises(ValueError, match="does not belong to GPU 0"):
            comm.allreduce(arrays, stream=streams[::-1])
        comm.sync()
        assert [x.values[7:9].tolist() for x in arrays] == [[3, 1], [3, 2]]


def test_a_green_contexts_default_stream_is_not_taken_for_the_primary_ones(rig):
    sends, (seen, _), default = rig.blank(VALUES), rig.blank(VALUES), rig.driver._get
    for _ in range(3):  # so that the call would otherwise take the short cut
        rig.comm.allreduce(rig.blank(VALUES))
    finish(rig)
    for source, send in zip(rig.filled(VALUES), sends, strict=True):
        rig.copy(source, send, rig.theirs)
    with rig.driver.in_green_context(0, 2):
        default(0, "stream").content = default(rig.theirs.cuda_stream, "stream").content
        rig.comm.allreduce(sends)
        default(rig.theirs.cuda_stream, "stream").content = default(0, "stream").content
    rig.copy(sends[0], seen, rig.theirs, steps=1)
    finish(rig)
    assert holds([seen], [TOTAL])
