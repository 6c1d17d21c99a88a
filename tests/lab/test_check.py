"""What `check` and `launch` report, and the arguments that they refuse."""

import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numba import cuda

from yali_numba import lab

from support.gpu import needs_compiler
from support.lessons import LESSONS
from support.scripts import run_python


def on_the_emulator(kernel, *arguments, **options):
    lab.launch(kernel, *arguments, devices=["cpu"] * len(arguments[0]), **options)


both_ways = pytest.mark.parametrize("run", [lab.check, on_the_emulator])


def fault_of(run, kernel, threads=1, **options):
    with pytest.raises(lab.Fault) as caught:
        run(kernel, np.zeros((2, 3), np.int32), threads=threads, **options)
    return str(caught.value)


@cuda.jit
def count(rank, x):
    cuda.atomic.add(x, (0, 0), 1)


@pytest.fixture(scope="module")
def allreduce():
    return runpy.run_path(str(LESSONS[0]))["allreduce"]


@given(arrays(np.int32, st.tuples(st.just(2), st.integers(1, 5))), st.integers(0, 2**32))
def test_hypothesis_may_draw_the_data_and_the_schedule(allreduce, data, seed):
    results, before = [], data.copy()
    options = {"threads": data.shape[1], "seeds": [seed], "verify": lambda *a: results.append(a[0])}
    lab.check(allreduce, data, np.zeros_like(data), np.zeros(2, np.int32), **options)
    assert np.array_equal(results, [[before[0] + before[1]] * 2])
    assert np.array_equal(data, before)


def test_every_schedule_starts_afresh_and_a_wrong_result_names_its_seed():
    @cuda.jit
    def kernel(rank, tickets, counter):
        tickets[rank] = cuda.atomic.add(counter, 0, 1)

    def verify(tickets, counter):
        assert counter[0] == 2
        if tickets[0] != first.setdefault("ticket", tickets[0]):
            raise ArithmeticError

    first, given = {}, (np.zeros(2, np.int64), np.zeros(2, np.int64))
    with pytest.raises(ArithmeticError) as caught:
        lab.check(kernel, *given, threads=1, verify=verify)
    seed = int(caught.value.__notes__[0].removeprefix("after the schedule with seed "))
    lab.check(kernel, *given, threads=1, verify=verify, seeds=range(seed))
    with pytest.raises(ArithmeticError):
        lab.check(kernel, *given, threads=1, verify=verify, seeds=[seed])


@both_ways
@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_bounds_is_named_with_its_line(run, index):
    @cuda.jit
    def kernel(rank, x):
        x[rank, index if rank else 0] = 1

    report = fault_of(run, kernel)
    assert f"x[1, {index}] is out of bounds: x has shape (2, 3)" in report
    assert "rank 1, block 0, thread 0\n    lab/test_check.py:" in report


@both_ways
def test_waiting_for_a_flag_that_nobody_raises_is_a_deadlock(run):
    @cuda.jit
    def kernel(rank, x):
        while cuda.atomic.add(x, (rank, 0), 0) + cuda.atomic.cas(x, (rank, 2), 1, 2) == 0:
            cuda.nanosleep(100)

    report = fault_of(run, kernel)
    assert report.startswith("deadlock") and report.count("in kernel: while cuda.atomic") == 2


@both_ways
def test_a_deadlock_names_the_words_that_are_polled_and_their_values(run):
    @cuda.jit
    def kernel(rank, x):
        cuda.atomic.sub(x, (1 - rank, 2), 3 + rank)
        while cuda.atomic.add(x, (rank, 1), 0) + cuda.atomic.add(x, (rank, 2), 0) <= 0:
            pass

    report = fault_of(run, kernel)
    assert "polls x[0, 1], which holds 0\n    polls x[0, 2], which holds -4" in report
    assert "polls x[1, 2], which holds -3" in report


def test_waits_that_give_up_by_themselves_are_no_deadlock():
    @cuda.jit
    def kernel(rank, x):
        for _ in range(3):
            for _ in range(150):
                cuda.atomic.add(x, (rank, 0), 0)
            x[rank, 1] += 1

    x = np.zeros((1, 2), np.int32)
    on_the_emulator(kernel, x, threads=1)
    assert x[0, 1] == 3


def test_a_loop_that_reads_between_its_polls_is_at_work_and_a_write_wakes_who_waits():
    @cuda.jit
    def kernel(rank, x):
        if rank == 0:
            for _ in range(300):
                cuda.atomic.add(x, (0, 0), x[0, 1])
            cuda.atomic.exch(x, (1, 0), 1)
            while cuda.atomic.add(x, (0, 0), 0) == x[0, 1]:
                pass
        else:
            while cuda.atomic.add(x, (1, 0), 0) == 0:
                pass
            cuda.atomic.exch(x, (0, 0), 2)

    x = np.zeros((2, 2), np.int32)
    on_the_emulator(kernel, x, threads=1, timeout=5)
    assert x.tolist() == [[2, 0], [1, 0]]


@pytest.mark.parametrize("reads", [False, True])
def test_an_endless_loop_ends_at_the_timeout_even_off_the_main_thread(reads):
    @cuda.jit
    def kernel(rank, x):
        while rank == 1 and not (reads and x[0, 0]):
            pass

    with ThreadPoolExecutor() as pool:
        report = pool.submit(fault_of, lab.check, kernel, timeout=0.1).result()
    assert report.startswith("timeout with seed 0: the kernel still runs after 0.1 s")
    assert "rank 1, block 0, thread 0\n    lab/test_check.py:" in report
    assert not any(isinstance(thread, threading.Timer) for thread in threading.enumerate())


def test_a_timeout_inside_a_library_that_the_emulator_called_shows_only_the_kernel(monkeypatch):
    started = []

    def stall_once_started(self, rate):
        while started:
            pass
        return 1.0

    @cuda.jit
    def kernel(rank, x):
        started.append(rank)
        while not x[0, 0]:
            pass

    monkeypatch.setattr("random.Random.expovariate", stall_once_started)
    report = fault_of(lab.check, kernel, timeout=0.5)
    assert "in kernel: while not x[0, 0]" in report and "stall_once_started" not in report


@pytest.mark.parametrize("events", ["atomic writes", "fences"])
def test_an_endless_loop_of_atomics_or_fences_ends_before_it_fills_memory(events, monkeypatch):
    @cuda.jit
    def kernel(rank, x):
        while True:
            cuda.atomic.add(x, (rank, 0), 1)
            cuda.threadfence()

    limit = f"_MOST_{events.upper().replace(' ', '_')}"
    monkeypatch.setattr(f"yali_numba.emulator.cuda.memory.{limit}", 50)
    assert f"has made 50 {events}" in fault_of(lab.check, kernel, timeout=2)


@both_ways
def test_a_barrier_that_some_threads_skip_is_reported(run):
    @cuda.jit
    def kernel(rank, x):
        if cuda.threadIdx.x:
            cuda.syncthreads()

    assert fault_of(run, kernel, threads=2).startswith("divergent barrier")


def test_shared_memory_holds_garbage_until_it_is_written():
    @cuda.jit
    def kernel(rank, x):
        tile = cuda.shared.array((2, 2), np.int32)
        tile[0, 0] = 1
        x[rank, 0] = tile[0, 0] + 10 * tile[1, 0]

    assert "tile[1, 0] is read before anything has written it" in fault_of(lab.check, kernel)
    x = np.zeros((1, 1), np.int32)
    on_the_emulator(kernel, x, threads=1)
    assert x[0, 0] == -9


def test_dynamic_shared_memory_is_checked_whatever_the_types_that_it_is_seen_as():
    @cuda.jit
    def kernel(rank, x, halves):
        narrow = cuda.shared.array(0, np.int32)
        wide = cuda.shared.array(0, np.int64)
        if cuda.threadIdx.x < halves:
            narrow[cuda.threadIdx.x] = 1
        if halves != 3:
            cuda.syncthreads()
        x[rank, cuda.threadIdx.x] = wide[0]

    check = partial(lab.check, kernel, np.zeros((1, 2)), threads=2, shared_bytes=8)
    check(2)
    for halves, told in (1, "read before anything has written it"), (3, "are unordered"):
        with pytest.raises(lab.Fault, match=told):
            check(halves)


@cuda.jit
def sized_at_run_time(rank, x):
    cuda.shared.array(cuda.blockDim.x, np.float32)[0] = x[rank]


@needs_compiler
def test_check_raises_what_numba_raises_for_a_kernel_that_it_refuses():
    with pytest.raises(Exception, match="No implementation of function") as caught:
        lab.check(sized_at_run_time, np.zeros(2), threads=1)
    assert type(caught.value).__name__ == "TypingError"
    assert "sized_at_run_time runs on the emulator, but does not compile" in caught.value.__notes__


@needs_compiler
def test_check_goes_without_a_compiler_that_lacks_a_part(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba.cuda.np.numpy_support", None)
    results = []
    lab.check(sized_at_run_time, np.ones(1), threads=1, seeds=[0], verify=results.append)
    assert len(results) == 1


@pytest.mark.slow
def test_check_works_where_numbas_simulator_has_replaced_its_compiler(monkeypatch):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    said = run_python(
        "import numpy\nfrom numba import cuda\nfrom yali_numba import lab\n"
        "@cuda.jit\ndef kernel(rank, x): x[rank] = numpy.uint32(3) << 32\n"
        "lab.check(kernel, numpy.zeros(1, int), threads=1, seeds=[0], verify=print)"
    )
    assert said.strip() == f"[{3 << 32}]"


def test_the_kernels_own_error_says_whose_it_is():
    @cuda.jit
    def kernel(rank, x):
        assert rank == 0

    with pytest.raises(AssertionError) as caught:
        lab.check(kernel, np.zeros(2), threads=1, seeds=[5])
    assert caught.value.__notes__ == ["in rank 1, block 0, thread 0, with seed 5"]


def test_a_users_text_stays_text_in_the_trace(tmp_path):
    line = "x[0] = rank  # </text><script>&amp; \x1b"
    source = tmp_path / "a<b>&.py"
    source.write_text(f"from numba import cuda\n@cuda.jit\ndef kernel(rank, x):\n    {line}\n")
    with pytest.raises(lab.Fault):
        kernel = runpy.run_path(str(source))["kernel"]
        lab.check(kernel, np.zeros(2), threads=1, trace=tmp_path / "trace.svg")
    root = ElementTree.parse(tmp_path / "trace.svg").getroot()
    assert f"a<b>&.py:4 in kernel: {line[:-1]}\ufffd" in "".join(root.itertext())
    assert not [each for each in root.iter() if "script" in each.tag]


def test_the_trace_has_an_arrow_from_each_release_to_its_wait(allreduce, tmp_path):
    given = np.zeros((2, 12)), np.zeros((2, 12)), np.zeros(2, np.int32)
    lab.check(allreduce, *given, threads=12, seeds=[0], trace=tmp_path / "trace.svg")
    root = ElementTree.parse(tmp_path / "trace.svg").getroot()
    arrows = [each for each in root.findall("{*}line") if len(each)]
    assert len(arrows) == 2 and not any(each.get("stroke-dasharray") for each in arrows)
    assert all(each[0].text.endswith("cuda.atomic.exch(flag, peer, 1)") for each in arrows)


def test_a_wait_that_ends_in_a_write_has_its_arrow_too(tmp_path):
    @cuda.jit
    def kernel(rank, x):
        if rank == 0:
            x[0, :] = 1
            cuda.atomic.exch(x, (1, 0), 1)
        while rank == 1 and cuda.atomic.exch(x, (1, 0), 0) == 0:
            pass

    lab.check(kernel, np.zeros((2, 20), np.int32), threads=1, seeds=[0], trace=tmp_path / "t.svg")
    lines = ElementTree.parse(tmp_path / "t.svg").getroot().findall("{*}line")
    assert [each.get("stroke-dasharray") for each in lines if len(each)] == ["4 3"]


X = np.zeros((2, 2), np.int32)
pair = cuda.jit(lambda rank, x, y: None)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "told"),
    [
        ((count.py_func, X), {}, TypeError, "must be a @cuda.jit function"),
        ((count, X, X), {}, TypeError, r"count\(rank, x\) is called with its rank and then the 2"),
        ((count, 1), {}, ValueError, "at least one array"),
        ((count, [X, X]), {}, TypeError, "x must be a NumPy array or a number, not list"),
        ((count, X.astype(np.complex64)), {}, TypeError, "x is complex64"),
        ((count, X.astype(">i4")), {}, TypeError, "x is >i4"),
        ((count, np.zeros(9)), {}, ValueError, "1 to 8 ranks"),
        ((count, np.zeros(())), {}, ValueError, "first axis"),
        ((count, np.broadcast_to(X, X.shape)), {}, ValueError, "read-only"),
        ((pair, X, np.zeros(3)), {}, ValueError, r"x has shape \(2, 2\) and y has \(3,\)"),
        ((pair, X, X[:, 1]), {}, ValueError, "x and y overlap"),
        ((pair, X, 2**63), {}, ValueError, "y is 9223372036854775808"),
        ((count, X), {"threads": 1025}, ValueError, "from 1 to 1024"),
        ((count, X), {"threads": 2.0}, TypeError, "threads must be one integer"),
        ((count, X), {"threads": (32, 33)}, ValueError, "threads in a block is 1056"),
        ((count, X), {"threads": (1, 1, 65)}, ValueError, r"threads\[2\] is 65"),
        ((count, X), {"blocks": (1, 1, 1, 1)}, ValueError, "1, 2 or 3 dimensions"),
        ((count, X), {"shared_bytes": -1}, ValueError, "shared_bytes is -1"),
        ((count, X), {"blocks": 0}, ValueError, "blocks is 0"),
        ((count, X), {"blocks": 10**6}, ValueError, "the emulator runs at most"),
        ((count, X), {"timeout": 0}, ValueError, "timeout must be a positive"),
        ((count, X), {"devices": ["cpu"]}, ValueError, "lists 1 ranks, but the arrays have 2"),
        ((count, X), {"devices": ["cpu", 0]}, ValueError, "mixes"),
        ((count, X), {"seeds": 5}, TypeError, "seeds must list integers"),
        ((count, X), {"seeds": []}, ValueError, "nothing would be checked"),
        ((count, X), {"seeds": [-1]}, ValueError, "a seed is -1"),
        ((count, X), {"atomic_scope": None}, ValueError, '"sys" or "gpu"'),
        ((count, X), {"verify": X}, TypeError, "verify must be a function"),
        ((count, X), {"verify": lambda x: False}, TypeError, "and not return False"),
        ((count, X), {"trace": "nowhere/trace.svg"}, ValueError, "its folder does not exist"),
    ],
)
def test_a_bad_argument_is_named(arguments, options, error, told):
    with pytest.raises(error, match=told):
        (lab.launch if "devices" in options else lab.check)(*arguments, **{"threads": 1} | options)


def test_importing_the_interface_loads_no_compiler_and_no_driver():
    loaded = run_python("import sys, yali_numba.lab; print(*sys.modules)").split()
    assert "yali_numba.lab" in loaded and not {"numba", "cuda", "torch", "mpi4py"} & set(loaded)
