"""The host's logic for several GPUs in one process, against the strict stand-in for the driver."""

import gc
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import yali_numba as yali
from yali_numba.buffers.arrays import describe
from yali_numba.engine.internals import Internals

from support import reference
from support.internals import launch_of
from support.reference import KERNELS
from support.standin import Violation, stand_in


def inputs(world, count=200, seed=0):
    rng = np.random.default_rng(seed)
    return [reference.random_values(rng, count, "float32") for _ in range(world)]


def check_allreduce(comm, arrays, kernel="flash", **options):
    values = inputs(len(arrays), arrays[0].values.size)
    for array, ours in zip(arrays, values, strict=True):
        array.values[:] = ours
    plan = comm.plan(values[0].size, "float32", kernel=kernel, lanes=1, ctas_per_lane=1)
    comm.allreduce(arrays, plan=plan, **options)
    comm.sync()
    for array in arrays:
        reference.assert_same_bits(array.values, reference.reduce(values, "sum"))


def arrays_on(driver, devices, kind="plain"):
    return [driver.array(device, np.zeros(200, "float32"), kind) for device in devices]


def goes_direct(driver, comm, arrays):
    before = driver.hardware.foreign_reads
    check_allreduce(comm, arrays)
    return driver.hardware.foreign_reads > before


def launcher_for(comm, dtype, nbytes):
    inside = Internals(comm)
    return inside.runtime.prepare(launch_of(comm, "allreduce", dtype, nbytes, "sum"))


def transport_of(comm):
    return Internals(comm).transport


@pytest.mark.parametrize("transport", ["auto", "host"])
@pytest.mark.parametrize("devices", [[0, 1], [2, 0, 1], [0, 0, 1, 1], [1, 1], range(8)], ids=str)
def test_every_kernel_is_right_across_gpus(devices, transport):
    with stand_in(8) as driver, yali.Comm(devices, transport=transport) as comm:
        assert transport_of(comm) == transport.replace("auto", "peer")
        for kernel in KERNELS:
            check_allreduce(comm, arrays_on(driver, devices), kernel)
        assert driver.contexts == set(devices)


def test_the_callers_context_is_left_as_it_was():
    with stand_in(3) as driver:
        for context in (0, int(driver.cuDevicePrimaryCtxRetain(2))):
            driver.cuCtxSetCurrent(context)
            with yali.Comm([0, 1]) as comm:
                for _ in range(2):
                    check_allreduce(comm, arrays_on(driver, [0, 1]))
                comm.unregister(comm.empty(5, "int32"))
                assert int(driver.cuCtxGetCurrent()) == context
            assert int(driver.cuCtxGetCurrent()) == context


@pytest.mark.parametrize("devices", [[0, 1], [0, 0, 1]], ids=str)
def test_calls_keep_their_order_across_streams(devices):
    with stand_in(2) as driver, yali.Comm(devices) as comm:
        arrays = [driver.array(device, np.ones(8, "int32")) for device in devices]
        first, second = ([driver.stream(device) for device in devices] for _ in range(2))
        for streams in (first, first, None, second, [s.cuda_stream for s in first], second):
            comm.allreduce(arrays, stream=streams)
        comm.sync()
        assert all((array.values == len(devices) ** 6).all() for array in arrays)


@pytest.fixture
def two_gpus():
    """The driver, a Comm, arrays of ones, and two streams for each rank."""
    with stand_in(2) as driver, yali.Comm([0, 1]) as comm:
        arrays = [driver.array(gpu, np.ones(8, "int32")) for gpu in (0, 1)]
        yield driver, comm, arrays, *([driver.stream(gpu) for gpu in (0, 1)] for _ in range(2))


def test_a_call_that_a_capture_hides_is_never_overtaken(two_gpus, monkeypatch):
    driver, comm, arrays, first, second = two_gpus
    monkeypatch.setattr(Internals(comm).runtime.queues, "_row_length", 0)  # It marks no call.
    comm.allreduce(arrays, stream=first)
    driver.capturing.update(stream.cuda_stream for stream in first)
    for overtake in comm.sync, lambda: comm.allreduce(arrays, stream=second):
        with pytest.raises(ValueError, match="before the capture begins"):
            overtake()
    driver.capturing.clear()
    comm.sync()
    driver.capturing.update(stream.cuda_stream for stream in first)
    comm.allreduce(arrays, stream=second)
    comm.sync()
    assert arrays[0].values[0] == 4


def test_a_stream_may_be_destroyed_after_sync(two_gpus):
    driver, comm, arrays, first, second = two_gpus
    for _ in range(2):  # The second turn takes the short cut for unchanged streams.
        for _ in range(3):
            comm.allreduce(arrays, stream=first)
        comm.sync()
        assert not driver.hardware.pending
    for stream in first:
        del driver._things[stream.cuda_stream]
    comm.allreduce(arrays, stream=second)
    comm.sync()
    assert arrays[0].values[0] == 2**7


def test_a_remembered_call_follows_its_arrays_and_streams():
    """Torch has no tensors on the stand-in, so buffers go to the launcher as a Comm keeps them."""
    with stand_in(1) as driver, yali.Comm([0, 0]) as comm:
        pairs = [[driver.array(0, np.ones(8, "int32")) for _ in range(2)] for _ in range(2)]
        kept = [[[replace(describe(x), array=None) for x in pair]] * 2 for pair in pairs]
        launcher = launcher_for(comm, "int32", 32)
        apart, together = [driver.stream(0), driver.stream(0)], [driver.stream(0)] * 2
        for streams in apart, together, apart:
            for which in 0, 0, 1, 0:
                launcher(kept[which], streams)
                for stream, kernel in zip(streams, driver.hardware.pending[-2:], strict=True):
                    assert kernel in driver._things[stream.cuda_stream].content
        comm.sync()
        assert [array.values[0] for pair in pairs for array in pair] == [2**9] * 2 + [2**3] * 2


def test_a_launcher_refuses_once_its_comm_is_closed():
    with stand_in(1) as driver:
        with yali.Comm([0, 0]) as comm:
            arrays, streams = arrays_on(driver, [0, 0]), [driver.stream(0), driver.stream(0)]
            launcher, buffers = launcher_for(comm, "float32", 800), [[*map(describe, arrays)]] * 2
            for _ in range(3):
                launcher(buffers, streams)
        with pytest.raises(yali.CommClosed):
            launcher(buffers, streams)


def test_ctrl_c_just_after_a_launch_keeps_call_order(two_gpus):
    from yali_numba.gpu.launch import PackedLaunch

    _, comm, arrays, first, second = two_gpus
    run = PackedLaunch.run

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(PackedLaunch, "run", interrupted), pytest.raises(KeyboardInterrupt):
        comm.allreduce(arrays, stream=first)
    comm.allreduce(arrays, stream=second)
    comm.sync()
    assert arrays[0].values[0] == 4


def test_a_missing_compiler_is_not_taken_for_missing_peer_access():
    failure = yali.YaliError("the CUDA compiler is incomplete")
    with (
        stand_in(2),
        mock.patch("yali_numba.compile.cache.cubin_for", side_effect=failure),
        pytest.raises(yali.YaliError, match=r"compiler is incomplete$"),
    ):
        yali.Comm([0, 1])


def test_an_array_or_stream_of_the_wrong_gpu_is_refused():
    with stand_in(2) as driver, yali.Comm([0, 1]) as comm:
        arrays = arrays_on(driver, [0, 1])
        with pytest.raises(ValueError, match="send of rank 0 is on GPU 1, but the rank runs on"):
            comm.allreduce(arrays[::-1])
        with pytest.raises(ValueError, match="stream of rank 1 does not belong to GPU 1"):
            comm.allreduce(arrays, stream=driver.stream(0))
        check_allreduce(comm, arrays)


def test_flash_reads_only_arrays_that_peers_can_reach():
    with stand_in(2) as driver, yali.Comm([0, 1]) as comm:
        plain, pooled = arrays_on(driver, [0, 1]), arrays_on(driver, [0, 1], "pool")
        assert goes_direct(driver, comm, plain)
        assert not goes_direct(driver, comm, [plain[0], pooled[1]])
        with pytest.raises(ValueError, match="array of rank 1 cannot be shared"):
            comm.register([plain[0], pooled[1]])
        comm.register(plain)
        views = [driver.adopt(array).part(3, 150) for array in comm.empty(200, "float32")]
        assert goes_direct(driver, comm, views)


FAULTS = {
    "no peer access": {"unlinked": [(1, 2)]},
    "did not arrive": {"lossy": [(2, 0)]},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_auto_moves_to_host_when_one_pair_fails(cause, caplog):
    with stand_in(3, **FAULTS[cause]) as driver:
        with yali.Comm([0, 1, 2]) as comm:
            assert transport_of(comm) == "host"
            assert cause in Internals(comm).why_transport
            assert "mapped" not in driver.held()
            assert not goes_direct(driver, comm, arrays_on(driver, [0, 1, 2]))
            assert not goes_direct(driver, comm, list(map(driver.adopt, comm.empty(99, "f32"))))
        with yali.Comm([0, 1]) as comm:
            assert transport_of(comm) == "peer"
    assert ("slower" in caplog.text) == (cause == "did not arrive")


@pytest.mark.parametrize("cause", FAULTS)
def test_demanding_peer_raises_when_one_pair_fails(cause):
    with stand_in(3, **FAULTS[cause]) as driver:
        with pytest.raises(yali.YaliError, match=f'{cause}.*use transport="auto" or "host"'):
            yali.Comm([0, 1, 2], transport="peer")
        assert not driver.held()


@pytest.mark.parametrize("transport", ["auto", "host"])
def test_running_out_of_memory_at_any_step_leaves_nothing(transport):
    with stand_in(2) as driver:
        yali.Comm([0, 1], transport=transport).close()
        steps = Counter(driver.calls)
        for name in (
            *("cuStreamCreate", "cuEventCreate", "cuMemHostRegister", "cuMemAlloc", "cuMemCreate"),
            *("cuMemAddressReserve", "cuMemMap", "cuMemSetAccess"),
        ):
            for skip in range(steps[name]):
                driver.fail_next(name, "OUT_OF_MEMORY", skip)
                with pytest.raises(yali.YaliError, match="OUT_OF_MEMORY"):
                    yali.Comm([0, 1], transport=transport)
                assert not driver.held(), (name, skip)


def test_grids_fit_the_smallest_gpu():
    lanes = []
    with stand_in(3, small=[2], card="T4"):
        for devices in [0, 1], [0, 2]:
            with yali.Comm(devices) as comm:
                lanes.append(comm.plan(1 << 28, "float32").lanes)
    assert lanes == [13, 6]


def test_an_empty_array_is_freed_only_once_nobody_holds_it():
    with stand_in(2) as driver, yali.Comm([0, 1]) as comm:
        before = driver.held()
        with pytest.raises(yali.YaliError, match="OUT_OF_MEMORY"):
            comm.empty(1 << 40, "float32")
        arrays = comm.empty(200, "float32")
        capsule, views = arrays[0].__dlpack__(), list(map(driver.adopt, arrays))
        comm.unregister(arrays)
        check_allreduce(comm, views)
        del arrays
        gc.collect()
        Internals(comm).runtime.collect()
        assert (driver.held() - before)["mapped"] == 1
        del capsule
        Internals(comm).runtime.collect()
        assert driver.held() == before


def test_the_stand_in_itself_objects_to_misuse():
    with pytest.raises(Violation, match="has no access"), stand_in(2) as driver:
        comm = yali.Comm([0, 1])
        driver.hardware.peer_access.clear()
        with comm:
            check_allreduce(comm, arrays_on(driver, [0, 1]))
    with pytest.raises(Violation, match="wrong context"), stand_in(2) as driver:
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0))
        driver.cuStreamSynchronize(driver.stream(1).cuda_stream)
    with pytest.raises(AssertionError, match="leaked"), stand_in(2) as driver:
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0))
        driver.cuMemAlloc(8)
