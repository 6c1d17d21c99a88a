"""The standard litmus tests, in Numba's relaxed atomics, with a rank for each thread.

Each has one outcome that no interleaving of its threads gives. PTX forbids that outcome if `membar`
stands at each `;`, or if all accesses are to one word. Otherwise it allows it.
"""

import itertools
import re

import numpy as np
import pytest
from numba import cuda

from yali_numba import lab

pytestmark = pytest.mark.usefixtures("no_compiler")

# `x=1` writes, and `a=x` reads. An outcome names the values read, or those left in the words.
TWO_WORDS = {
    "MP": ("x=1; y=1 | a=y; b=x", "a=1 b=0"),
    "SB": ("x=1; a=y | y=1; b=x", "a=0 b=0"),
    "S": ("x=2; y=1 | a=y; x=1", "a=1 x=2"),
    "R": ("x=1; y=1 | y=2; a=x", "a=0 y=2"),
    "2+2W": ("x=2; y=1 | y=2; x=1", "x=2 y=2"),
    "WRC": ("x=1 | a=x; y=1 | b=y; c=x", "a=1 b=1 c=0"),
    "RWC": ("x=1 | a=x; b=y | y=1; c=x", "a=1 b=0 c=0"),
    "ISA2": ("x=1; y=1 | a=y; z=1 | b=z; c=x", "a=1 b=1 c=0"),
    "IRIW": ("x=1 | y=1 | a=x; b=y | c=y; d=x", "a=1 b=0 c=1 d=0"),
}
LOAD_BUFFERING = "a=x; y=1 | b=y; x=1", "a=1 b=1"
ONE_WORD = {
    "CoRR": ("x=1 | a=x; b=x", "a=1 b=0"),
    "CoWW": ("x=1; x=2 | a=x; b=x", "a=2 b=1"),
    "CoWR": ("x=1; a=x | x=2", "a=2 x=1"),
    "CoRW": ("a=x; x=1 | x=2", "a=2 x=2"),
}
NAMES = "xyzabcd"
WORDS = 3
COPIES = 8  # of the test in each schedule, each in a thread and on words of its own


@cuda.jit
def play(rank, steps, values, fenced):
    values = values[0, cuda.threadIdx.x]
    for target, source in steps[rank]:
        if target >= WORDS:
            values[target] = cuda.atomic.add(values, source, 0)
        elif source:
            cuda.atomic.exch(values, target, source)
        if fenced:
            cuda.threadfence_system()


def parse(program):
    """Each thread's two steps: a word and its new value, or a variable and the word it reads."""
    steps = np.zeros((program.count("|") + 1, 2, 2), np.int64)
    for thread, text in zip(steps, program.split("|"), strict=True):
        for step, (target, source) in zip(thread, re.findall(r"(\w)=(\w)", text), strict=False):
            step[:] = NAMES.index(target), int(source) if source.isdigit() else NAMES.index(source)
    return steps


def outcome_of(values, like):
    return " ".join(f"{name}={values[NAMES.index(name)]}" for name in re.findall(r"\w(?==)", like))


def interleaved(program, like):
    steps, found = parse(program), set()
    for order in set(itertools.permutations([*range(len(steps))] * 2)):
        values, threads = [0] * len(NAMES), list(map(iter, steps.tolist()))
        for target, source in (next(threads[rank]) for rank in order):
            values[target] = values[source] if target >= WORDS else source or values[target]
        found.add(outcome_of(values, like))
    return found


def checked(program, like, fenced, until=None):
    steps, found = parse(program), set()

    def note(steps, values, fenced):
        found.update(outcome_of(copy, like) for copy in values[0])

    values = np.zeros((len(steps), COPIES, len(NAMES)), np.int32)
    for seed in range(0, 200 if until else 20, 10):
        if found != until:
            seeds = range(seed, seed + 10)
            lab.check(play, steps, values, fenced, threads=COPIES, seeds=seeds, verify=note)
    return found


@pytest.mark.parametrize("name", TWO_WORDS)
def test_without_fences_the_weak_outcome_shows_beside_every_other(name):
    program, weak = TWO_WORDS[name]
    ordinary = interleaved(program, weak)
    assert weak not in ordinary
    assert checked(program, weak, False, until=ordinary | {weak}) == ordinary | {weak}


@pytest.mark.parametrize("name", [*TWO_WORDS, "LB", *ONE_WORD])
def test_fences_and_the_order_of_one_word_forbid_the_weak_outcome(name):
    program, weak = {**TWO_WORDS, "LB": LOAD_BUFFERING, **ONE_WORD}[name]
    found, ordinary = checked(program, weak, name not in ONE_WORD), interleaved(program, weak)
    assert weak not in ordinary and len(found) > 1 and found <= ordinary


@pytest.mark.xfail(
    strict=True, reason="a read never sees a write that the schedule has yet to make"
)
def test_ptx_allows_load_buffering():
    assert LOAD_BUFFERING[1] in checked(*LOAD_BUFFERING, False)
