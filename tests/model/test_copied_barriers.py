"""No barrier of ours is where Python 3.12 and later would copy it.

The checker finds threads at different copies, but only in the bytecode of the Python that runs it.
This reads the source, so it fails on Python 3.11 too. docs/numba.md has the rule.
"""

import ast
from pathlib import Path

import pytest

import yali_numba

from support.lessons import LESSONS

SOURCE = Path(yali_numba.__file__).parent
BARRIERS = {"syncthreads", "syncthreads_and", "syncthreads_or"}


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def calls_of(names, tree):
    return [c for c in nodes(tree, ast.Call) if ast.unparse(c.func).rpartition(".")[2] in names]


def copied_barriers(text):
    """The calls that lead to a barrier and have a conditional expression among their arguments."""
    tree = ast.parse(text)
    # A function that was passed as an argument may be any function.
    names = BARRIERS | {argument.arg for argument in nodes(tree, ast.arg)}
    functions = nodes(tree, ast.FunctionDef)
    while more := {f.name for f in functions if f.name not in names and calls_of(names, f)}:
        names |= more
    return [ast.unparse(call) for call in calls_of(names, tree) if nodes(call, ast.IfExp)]


@pytest.mark.parametrize(
    ("body", "copied"),
    [
        ("return meet(1 if ok else 0)", ["meet(1 if ok else 0)"]),
        ("return step(1 if ok else 0)", ["step(1 if ok else 0)"]),
        ("vote = 1 if ok else 0; return meet(vote), abs(1 if ok else 0)", []),
    ],
)
def test_the_rule_follows_a_barrier_through_helpers(body, copied):
    helpers = "def meet(x): return wait(x)\ndef wait(x): return cuda.syncthreads_and(x)"
    assert copied_barriers(f"def kernel(ok, step): {body}\n{helpers}") == copied


def test_the_shipped_kernels_keep_the_rule():
    paths = [
        *SOURCE.glob("kernels/*.py"),
        *SOURCE.glob("device/*.py"),
        *SOURCE.glob("device/epilogues/*.py"),
    ]
    assert copied_barriers("\n".join(path.read_text() for path in paths)) == []


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_the_lessons_keep_the_rule(path):
    assert copied_barriers(path.read_text()) == []
