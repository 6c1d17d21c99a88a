"""Imports run downward only."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import yali_numba
from yali_numba.collectives import COLLECTIVES
from yali_numba.kernels import KERNELS

PACKAGE = Path(yali_numba.__file__).parent
LAYERS = [
    "__main__",
    "cli",
    "lab",
    "user_kernels",
    "measure",
    "torch",
    "integrations",
    "__init__",
    "comm",
    "engine",
    "tuning",
    "nccl",
    "gpu emulator",
    "runtime compile",
    "group",
    "buffers dispatch",
    "kernels",
    "collectives device",
    "protocol",
    "util errors _version",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imported_parts(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.level or "yali_numba" in node.module):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{module}.{alias.name}".split(".")[1]


def test_no_module_imports_from_its_own_level_or_above():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for other in set(imported_parts(path)) - {part}:
            if DEPTH.get(other, DEPTH["__init__"]) <= DEPTH[part]:
                upward.append(f"{path.relative_to(PACKAGE)} imports {other}")
    assert not upward


def test_only_the_public_names_lie_at_the_top():
    names = {path.stem for path in PACKAGE.glob("[!_]*.py")}
    assert names == {"comm", "errors", "lab", "torch"}


def test_tools_and_tests_look_into_a_comm_through_its_internals_alone():
    root = Path(__file__).parent.parent
    paths = [*PACKAGE.rglob("*.py"), *root.glob("tests/**/*.py"), *root.glob("benchmarks/*.py")]
    found = {path.name for path in paths if re.search(r"[.]_engine\b", path.read_text())}
    assert found == {"comm.py", "internals.py"}


def test_the_host_asks_a_spec_and_compares_no_name():
    names, found = {*KERNELS, *COLLECTIVES}, []
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            parts = ast.walk(node) if isinstance(node, ast.Compare) else ()
            if any(isinstance(part, ast.Constant) and part.value in names for part in parts):
                found.append(f"{path.relative_to(PACKAGE)}:{node.lineno}")
    assert not found
