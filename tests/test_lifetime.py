"""An array's memory is kept until its call is done, and not for ever, on the stand-in."""

import weakref

import numpy as np
import pytest

import yali_numba as yali

from support.producers import Named
from support.standin import stand_in

keeper = pytest.importorskip("yali_numba.gpu.keeper", reason="needs cuda-bindings")
queues = pytest.importorskip("yali_numba.gpu.queues")

NBYTES = 32


@pytest.fixture
def driver():
    with stand_in(1) as driver:
        yield driver
        driver.busy = False


@pytest.fixture
def comm(driver):
    """While the driver is busy, no kernel runs unless the host waits."""
    with yali.Comm([0]) as comm:
        comm.warmup("int32", collectives=["allreduce", "allgather", "reduce_scatter", "broadcast"])
        driver.busy = True
        yield comm
        driver.busy = False


@pytest.fixture
def every_array_is_large(monkeypatch):
    monkeypatch.setattr(keeper, "MOST_UNMARKED_BYTES", NBYTES - 1)


class Arrays:
    """Makes arrays over one piece of memory, and counts those that are still alive."""

    def __init__(self, driver):
        self._memory, self.alive = driver.array(0, np.ones(16, "int32")), weakref.WeakSet()

    def new(self, half=0):
        array = self._memory.part(8 * half, 8 * half + 8)
        self.alive.add(array)
        return array


def sync(driver, comm):
    driver.busy = False
    comm.sync()
    driver.busy = True


@pytest.mark.parametrize("collective", ["allreduce", "allgather", "reduce_scatter", "broadcast"])
@pytest.mark.parametrize("ending", ["sync", "close"])
def test_dropped_arrays_live_until_the_call_is_done(driver, comm, collective, ending):
    arrays, halves = Arrays(driver), [0] if collective == "broadcast" else [0, 1]
    getattr(comm, collective)(*map(arrays.new, halves), stream=driver.stream(0))
    assert len(arrays.alive) == len(halves) and driver.hardware.pending
    driver.busy = False
    getattr(comm, ending)()
    assert not arrays.alive


def test_an_array_that_names_the_calls_stream_goes_at_sync_too(driver, comm):
    arrays = Arrays(driver)
    comm.allreduce(Named(arrays.new(), driver.stream(0)))
    sync(driver, comm)
    assert not arrays.alive


def test_later_calls_let_go_of_just_the_arrays_that_are_done(driver, comm, every_array_is_large):
    done, queued, stream = Arrays(driver), Arrays(driver), driver.stream(0)
    for _ in range(3):
        comm.allreduce(done.new(), stream=stream)
    assert len(done.alive) == 3
    driver.hardware.run()
    for _ in range(3):
        comm.allreduce(queued.new(), stream=stream)
    assert (len(done.alive), len(queued.alive), len(driver.hardware.pending)) == (0, 3, 3)


def test_small_arrays_and_events_do_not_pile_up_without_a_sync(driver, comm, monkeypatch):
    monkeypatch.setattr(keeper, "MOST_UNMARKED_ARRAYS", 4)
    arrays, stream, events = Arrays(driver), driver.stream(0), driver.held()["event"]
    for _ in range(40):
        comm.allreduce(arrays.new(), stream=stream)
        driver.hardware.run()
        assert len(arrays.alive) <= 5
    assert driver.held()["event"] <= events + 1


def test_a_repeated_array_needs_no_events_and_goes_once_others_come(
    driver, comm, every_array_is_large
):
    first, stream = Arrays(driver), driver.stream(0)
    array, other = first.new(), Arrays(driver).new()
    for _ in range(1 + queues.MARKED_CALLS):  # These are marked for the sake of other streams.
        comm.allreduce(array, stream=stream)
    recorded = driver.calls["cuEventRecord"]
    for _ in range(3):
        driver.hardware.run()
        comm.allreduce(array, stream=stream)
    assert driver.calls["cuEventRecord"] == recorded
    del array
    assert first.alive
    for _ in range(2):
        comm.allreduce(other, stream=stream)
        driver.hardware.run()
    assert not first.alive


def test_nothing_is_let_go_in_a_capture_or_ends_one(driver, comm, every_array_is_large):
    arrays, stream = Arrays(driver), driver.stream(0)
    comm.allreduce(arrays.new(), stream=stream)
    driver.capturing.add(driver.stream(0).cuda_stream)  # some other thread's
    comm.allreduce(arrays.new(), stream=stream)
    driver.capturing.add(stream.cuda_stream)
    for _ in range(3):
        driver.hardware.run()
        comm.allreduce(arrays.new(), stream=stream)
    assert len(arrays.alive) == 5
    driver.capturing.clear()
    sync(driver, comm)
    assert not arrays.alive


@pytest.mark.parametrize("repeats", [0, 3, 12])
@pytest.mark.parametrize("between", ["nothing", "sync"])
def test_a_tensors_memory_is_kept_however_often_its_call_came_before(
    driver, comm, between, repeats
):
    torch = pytest.importorskip("torch")

    class OnTheGpu(torch.Tensor):
        """Torch cannot tell that the stand-in's memory is a GPU's."""

        def get_device(self):
            return 0

    values, handle = driver.array(0, np.ones(8, "int32")).values, driver.stream(0).cuda_stream
    tensor = torch.Tensor._make_subclass(OnTheGpu, torch.from_numpy(values))
    watcher = weakref.ref(values)
    del values
    for _ in range(repeats):
        comm.allreduce(tensor, stream=handle)
    if between == "sync":
        sync(driver, comm)
    comm.allreduce(tensor, stream=handle)
    tensor.data = torch.empty(0, dtype=torch.int32)
    assert watcher() is not None
    sync(driver, comm)
    assert watcher() is None
