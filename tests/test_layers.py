"""Imports run downward only."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import yali_numba

PACKAGE = Path(yali_numba.__file__).parent
LAYERS = [
    "__main__",
    "cli",
    "measure",
    "torch",
    "integrations",
    "__init__",
    "comm",
    "hybrid",
    "engine",
    "caller startup",
    "gpu emulator",
    "sharing",
    "arguments",
    "runtime",
    "regions exported board",
    "group",
    "dispatch",
    "kernels",
    "arrays",
    "dtypes sizes errors log _version",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imported_parts(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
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
