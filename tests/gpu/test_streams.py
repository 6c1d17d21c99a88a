"""Calls keep stream order, on any streams, and replay from CUDA graphs."""

import random

import pytest

import yali_numba as yali
from benchmarks.per_rank import CommPerRank

from support.delays import delay
from support.reference import KERNELS

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

DELAY = 20_000_000  # clock cycles, about 10 ms


def whole_numbers(world, count):
    """Their sums are exact, so torch's own sum is a reference."""
    return list(torch.randint(-999, 999, (world, count), device=0).float())


@pytest.fixture
def comm():
    with yali.Comm([0, 0], timeout=10) as comm:
        comm.warmup()
        torch.cuda._sleep(1)
        yield comm


def test_a_call_runs_on_the_current_stream_without_waiting_on_the_host(comm):
    inputs = whole_numbers(2, 4096)
    arrays = [torch.zeros_like(values) for values in inputs]
    torch.cuda.synchronize()
    for stream in torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(30 * DELAY)
            for array, values in zip(arrays, inputs, strict=True):
                array.copy_(values)
            comm.allreduce(arrays)
            assert not stream.query()
            assert torch.equal(arrays[1].clone(), sum(inputs))


@pytest.mark.parametrize("captured", [False, True])
def test_a_barrier_holds_each_stream_until_the_slowest_has_come(comm, captured):
    slow, quick = torch.cuda.Stream(), torch.cuda.Stream()
    flag, seen = torch.zeros(2, device=0)

    def step():
        for stream in slow, quick:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(slow):
            torch.cuda._sleep(10 * DELAY)
            flag.add_(1)
        comm.barrier(stream=[slow, quick])
        with torch.cuda.stream(quick):
            seen.copy_(flag)
        for stream in slow, quick:
            torch.cuda.current_stream().wait_stream(stream)

    step()  # Loading a kernel of torch's would wait for the delay.
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
            comm.barrier()
    graph.replay() if captured else step()
    assert seen.item() == 2


@pytest.mark.parametrize("spell", [lambda s: s, lambda s: s.cuda_stream], ids=["object", "handle"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_calls_run_in_call_order_across_streams(comm, kernel, spell):
    """The second call reads the first's result. If it overtook that slow call, it would read 0."""
    plan = comm.plan(4096, "fp32", kernel=kernel)
    pairs = [[torch.cuda.Stream(), torch.cuda.Stream()] for _ in range(2)]
    pairs.append([torch.cuda.default_stream(), pairs[0][0]])
    for earlier, later in (0, 1), (1, 0), (1, 2), (2, 1), (0, 2), (2, 0):
        sends = whole_numbers(2, 4096)
        middles, results = ([torch.zeros_like(send) for send in sends] for _ in range(2))
        torch.cuda.synchronize()
        for stream in pairs[earlier]:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(5 * DELAY)
        comm.allreduce(sends, middles, stream=list(map(spell, pairs[earlier])), plan=plan)
        comm.allreduce(middles, results, stream=list(map(spell, pairs[later])), plan=plan)
        comm.sync()
        assert all(torch.equal(result, 2 * sum(sends)) for result in results), (earlier, later)


def test_bare_handles_may_be_destroyed_and_reused_with_calls_queued(comm):
    """Each call reads the last one's result. One that overtook the slow first would read 0."""
    from yali_numba.gpu.driver import checked, cu

    chain = [whole_numbers(2, 4096)]
    chain += [[torch.zeros_like(array) for array in chain[0]] for _ in range(9)]
    torch.cuda.synchronize()
    for first in 0, 3, 6:
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        handles = [int(checked(cu.cuStreamCreate(flags))) for _ in range(2)]
        for step in range(first, first + 3):
            if step == 2:  # By now a call takes the short cut for unchanged streams.
                for handle in handles:
                    delay(handle)
            comm.allreduce(chain[step], chain[step + 1], stream=handles)
        for handle in handles:
            checked(cu.cuStreamDestroy(handle))
    comm.sync()
    assert all(torch.equal(array, 2**8 * sum(chain[0])) for array in chain[-1])


def test_a_capture_may_begin_on_a_bare_handle_between_calls(comm):
    arrays, stream, graph = whole_numbers(2, 4096), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    total = sum(arrays)
    torch.cuda.synchronize()
    for _ in range(3):
        comm.allreduce(arrays, stream=stream.cuda_stream)
    with torch.cuda.graph(graph, stream=stream):
        comm.allreduce(arrays, stream=stream.cuda_stream)
    comm.sync()
    graph.replay()
    assert torch.equal(arrays[1], 8 * total)


@pytest.mark.parametrize("count", [1024, 2**16, 2**22])
def test_eight_ranks_on_the_default_stream(count):
    with yali.Comm([0] * 8, timeout=10) as comm:
        for _ in range(20):
            arrays = whole_numbers(8, count)
            wanted = sum(arrays)
            comm.allreduce(arrays)
            assert all(torch.equal(array, wanted) for array in arrays)
        comm.sync()


def test_two_comms_fill_the_gpu_at_once(comm):
    with yali.Comm([0, 0], timeout=10) as other:
        jobs = []
        for each, kernel in (comm, "flash"), (other, "stream"):
            sends = whole_numbers(2, 2**24)
            recvs, streams = (
                [torch.empty_like(x) for x in sends],
                [torch.cuda.Stream() for _ in sends],
            )
            jobs.append((each, sends, recvs, streams, each.plan(2**24, "fp32", kernel=kernel)))
        torch.cuda.synchronize()
        # Each Comm's first rank takes its place on the GPU before either's second rank starts.
        for _, _, _, streams, _ in jobs:
            with torch.cuda.stream(streams[1]):
                torch.cuda._sleep(DELAY)
        for each, sends, recvs, streams, plan in jobs * 20:
            each.allreduce(sends, recvs, stream=streams, plan=plan)
        for each, sends, recvs, _, _ in jobs:
            each.sync()
            assert all(torch.equal(recv, sum(sends)) for recv in recvs)


@pytest.mark.parametrize("world", [2, 4, 8])
def test_graphs_replay_in_any_order_among_plain_calls(world):
    with yali.Comm([0] * world, timeout=10) as comm:
        graphs = []
        for count, kernel in (1000, "packet"), (300_000, "flash"), (2_000_000, "stream"):
            arrays, graph = whole_numbers(world, count), torch.cuda.CUDAGraph()
            plan = comm.plan(count, "fp32", kernel=kernel)
            with torch.cuda.graph(graph):
                comm.allreduce(arrays, plan=plan)
                comm.allreduce(arrays, plan=plan)
            graphs.append((graph, arrays))
        shuffled = random.Random(world)
        for _ in range(40):
            graph, arrays = shuffled.choice(graphs)
            for array, values in zip(arrays, whole_numbers(world, len(arrays[0])), strict=True):
                array.copy_(values)
            wanted = sum(arrays) * world
            graph.replay()
            if shuffled.random() < 0.5:
                comm.allreduce(arrays)
                wanted *= world
            assert all(torch.equal(array, wanted) for array in arrays)
        comm.sync()


def test_calls_on_different_streams_of_one_capture_keep_their_order(comm):
    """Each call reads the last one's result. One that overtook the slow first would read 0."""
    chain, graph = [whole_numbers(2, 4096)], torch.cuda.CUDAGraph()
    chain += [[torch.zeros_like(array) for array in chain[0]] for _ in range(3)]
    streams = [torch.cuda.Stream() for _ in range(4)]
    with torch.cuda.graph(graph):
        origin = torch.cuda.current_stream()
        for stream in streams:
            stream.wait_stream(origin)
        with torch.cuda.stream(streams[0]):
            torch.cuda._sleep(10 * DELAY)
        for step, pair in enumerate([streams[:2], streams[2:], streams[:2]]):
            comm.allreduce(chain[step], chain[step + 1], stream=pair)
        for stream in streams:
            origin.wait_stream(stream)
    graph.replay()
    assert all(torch.equal(array, 4 * sum(chain[0])) for array in chain[-1])
    comm.check()


def test_a_call_on_another_stream_does_not_wait_for_work_behind_the_last_call(comm):
    compute, side = ([torch.cuda.Stream() for _ in range(2)] for _ in range(2))
    arrays = whole_numbers(2, 1024)
    total = sum(arrays)
    torch.cuda.synchronize()
    comm.allreduce(arrays, stream=compute)
    delay(compute[0].cuda_stream, 10)
    comm.allreduce(arrays, stream=side)
    side[0].synchronize()
    assert not compute[0].query() and torch.equal(arrays[0], 2 * total)


@pytest.mark.parametrize("kernel", KERNELS)
def test_two_replays_that_overlap_end_in_an_error_that_says_so(kernel):
    """Rank 1 is late, so that neither of rank 0's calls can end before the other has begun."""
    with CommPerRank([0, 0], 20) as both:
        comm, graphs = both._comms[0], [torch.cuda.CUDAGraph() for _ in range(2)]
        arrays, plan = whole_numbers(2, 4096), comm.plan(4096, "fp32", kernel=kernel)
        for graph, array in zip(graphs, arrays, strict=True):
            with torch.cuda.graph(graph):
                comm.allreduce(array, plan=plan)
        for graph in graphs:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.replay()
        torch.cuda.synchronize()
        for each in both._comms:
            with pytest.raises(yali.YaliError, match="two calls of rank 0 ran at once"):
                each.check()
        assert all(array.isnan().all() for array in arrays)


@pytest.fixture
def green():
    from torch.cuda.green_contexts import GreenContext

    torch.cuda.init()
    # torch keeps this context's streams, so it must outlive every test.
    _GREEN_CONTEXTS.append(GreenContext.create(num_sms=16, device_id=0))
    return _GREEN_CONTEXTS[-1]


_GREEN_CONTEXTS = []


def test_a_green_contexts_streams_take_the_calls_that_fit_in_it(comm, green):
    streams, arrays = [green.Stream(), green.Stream()], whole_numbers(2, 1 << 24)
    total = sum(arrays)
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="green context of 16 multiprocessors"):
        comm.allreduce(arrays, stream=streams)
    small = comm.plan(1 << 24, "fp32", lanes=4, ctas_per_lane=8)
    for _ in range(3):
        comm.allreduce(arrays, stream=streams, plan=small)
    comm.sync()
    assert all(torch.equal(array, 4 * total) for array in arrays)


def test_a_call_follows_the_default_stream_of_a_green_context(comm, green):
    inputs = whole_numbers(2, 4096)
    arrays, total = [torch.zeros_like(values) for values in inputs], sum(inputs)
    for _ in range(3):
        comm.allreduce(arrays)
    torch.cuda.synchronize()
    green.set_context()
    try:
        torch.cuda._sleep(10 * DELAY)
        for array, values in zip(arrays, inputs, strict=True):
            array.copy_(values)
        comm.allreduce(arrays)
        seen = arrays[1].clone()
    finally:
        green.pop_context()
    assert torch.equal(seen, total)
