"""A race's report names the link that is missing, and the line where the fix goes."""

import re

import numpy as np
import pytest
from numba import cuda

from yali_numba import lab

from support.fences import BLOCK, GPU, NONE, SYSTEM, fence


@cuda.jit
def message(rank, data, flag, release, acquire):
    fence(SYSTEM)  # It is too early to serve either side.
    if rank + cuda.grid(1) == 0:
        data[0] = 42
        fence(release)
        cuda.atomic.exch(flag, 0, 1)
    else:
        while cuda.atomic.add(flag, 0, 0) == 0:
            pass
        fence(acquire)
        data[0] += 1


def diagnoses(kernel, *arguments, ranks=2, threads=1, blocks=1):
    """Over several schedules: the cause, and each fix with the last line that it points at."""
    found = set()
    for seed in range(8):
        with pytest.raises(lab.Fault) as caught:
            arrays = np.zeros((2, ranks), np.int32)
            lab.check(kernel, *arrays, *arguments, threads=threads, blocks=blocks, seeds=[seed])
        report = str(caught.value)
        fixes = re.findall(r"fix: (.*)(?:(?:\n    .*)*\n    \S+:\d+ in \w+: (.*))?", report)
        found.add((report.splitlines()[0].partition("unordered: ")[2], *fixes))
    return found


RAISE, POLL = "cuda.atomic.exch(flag, 0, 1)", "while cuda.atomic.add(flag, 0, 0) == 0:"
ADD_RELEASE = "call cuda.threadfence_system() before flag[0] is raised", RAISE
ADD_ACQUIRE = "call cuda.threadfence_system() after the wait for flag[0]", POLL
WIDEN = "make this cuda.threadfence_system()"


@pytest.mark.parametrize(
    ("release", "acquire", "cause", "fixes"),
    [
        (NONE, SYSTEM, "the release fence is missing", [ADD_RELEASE]),
        (SYSTEM, NONE, "the acquire fence is missing", [ADD_ACQUIRE]),
        (GPU, SYSTEM, "the release fence reaches only its own GPU", [(WIDEN, "fence(release)")]),
        (
            SYSTEM,
            BLOCK,
            "the acquire fence reaches only its own block",
            [(WIDEN, "fence(acquire)")],
        ),
        (
            NONE,
            NONE,
            "the release fence is missing, and the acquire fence is missing",
            [ADD_RELEASE, ADD_ACQUIRE],
        ),
    ],
)
def test_each_fault_of_a_fence_has_its_own_words_and_line(release, acquire, cause, fixes):
    assert diagnoses(message, release, acquire) == {(cause, *fixes)}


@pytest.mark.parametrize(
    ("shape", "call"), [({"blocks": 2}, "threadfence"), ({"threads": 2}, "threadfence_block")]
)
def test_the_fix_is_the_narrowest_fence_that_will_do(shape, call):
    ((_, (fix, _)),) = diagnoses(message, NONE, SYSTEM, ranks=1, **shape)
    assert fix.startswith(f"call cuda.{call}() before")


def test_a_thread_that_neither_raises_nor_polls_the_flag_needs_a_barrier():
    @cuda.jit
    def kernel(rank, data, flag, writer, reader):
        i = cuda.threadIdx.x
        if rank == 0 and i == writer:
            data[0] = 42
        for _ in range(300 if rank == 0 and i == 0 else 900 if rank and i else 0):
            cuda.nanosleep(1)
        if rank == 0 and i == 0:
            fence(SYSTEM)
            cuda.atomic.exch(flag, 0, 1)
        if rank == 1 and i == 0:
            while cuda.atomic.add(flag, 0, 0) == 0:
                pass
            fence(SYSTEM)
        if rank == 1 and i == reader:
            data[1] = data[0]

    assert (
        "another thread raises flag[0], with no barrier after the first",
        ("call cuda.syncthreads() before this and its fence", RAISE),
    ) in diagnoses(kernel, 1, 0, threads=2)
    assert (
        "another thread waits for flag[0], with no barrier before the second",
        ("call cuda.syncthreads() after this wait and its fence", POLL),
    ) in diagnoses(kernel, 0, 1, threads=2)


def test_a_flag_that_is_raised_before_the_data_is_not_blamed_on_a_fence():
    @cuda.jit
    def kernel(rank, data, flag):
        if rank == 0:
            data[1] = 1
            cuda.atomic.exch(flag, 0, 1)
            data[0] = 42
        else:
            while cuda.atomic.add(flag, 0, 0) == 0:
                pass
            data[0] += 1

    causes = {cause for cause, *_ in diagnoses(kernel)}
    assert causes == {"the second has waited for no flag that was raised after the first"}


def test_a_flag_that_is_read_plainly_is_named_as_such():
    @cuda.jit
    def kernel(rank, data, flag):
        data[rank] = flag[0] if rank else cuda.atomic.exch(flag, 0, 1)

    assert {cause for cause, *_ in diagnoses(kernel)} == {"one is atomic and the other is plain"}
