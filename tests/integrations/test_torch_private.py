"""One file knows torch's private names, and says so when a release lacks one."""

import ast
import re
import sys
from pathlib import Path

import pytest

import yali_numba
from yali_numba.util import torch_private

torch = pytest.importorskip("torch")

PACKAGE, PRIVATE = Path(yali_numba.__file__).parent, Path(torch_private.__file__)
USES_TORCH = re.compile(r"""import torch|from torch|["']torch[."']|torch_private""")
FRAMES = {"_getframe", "currentframe", "f_back", "f_locals"}


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "id", None) or getattr(node, "attr", None)


def spelled_in(tree):
    """Attributes, the parts of what is imported from torch, and strings, as for `getattr`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                yield from parts if parts[0] == "torch" else ()
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_no_other_file_spells_a_private_name_of_torchs_or_reads_its_frames():
    """A private name is taken for torch's if a class of torch's has it, or none of ours does."""
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py") if path != PRIVATE}
    trees = {path: ast.parse(source) for path, source in sources.items()}
    ours = {name for tree in trees.values() for name in defined_in(tree)} | {"_fields", "_replace"}
    dist, mode = torch.distributed, torch_private.TorchDispatchMode
    overridable = {name for kind in (dist.ProcessGroup, dist.Work, mode) for name in dir(kind)}
    theirs = overridable | {"_base", "_timeout", "_schema", "_C"}
    found = set()
    for path, tree in trees.items():
        if "integrations" in path.parts or USES_TORCH.search(sources[path]):
            names = {*spelled_in(tree), *overridable.intersection(defined_in(tree))}
            names = {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)} | names & FRAMES
            found |= {f"{path.name}: {name}" for name in names - (ours - theirs)}
    assert not found


def test_every_name_that_is_asked_for_is_in_a_table():
    """No test without a GPU would notice a misspelt name of a CUDA build."""
    tables = torch_private._IN_EVERY_BUILD, torch_private._IN_CUDA_BUILDS
    listed = " ".join(" ".join(t.values()) for t in (*tables, torch_private._IN_THE_COMPILER))
    known = {name.removeprefix("_") for name in listed.split()} | set(vars(torch_private))
    sources = [path.read_text() for path in PACKAGE.rglob("*.py")]
    users = " ".join(source for source in sources if "import torch_private" in source)
    assert not set(re.findall(r"private\.(\w+)", users)) - known


def test_a_missing_name_is_reported_at_import_with_the_releases_that_work(monkeypatch):
    package = "yali_numba.integrations.torch"
    monkeypatch.delitem(sys.modules, package, raising=False)
    monkeypatch.delattr(torch._C._distributed_c10d, "_register_work")
    lacks = rf"c10d\._register_work, which torch {re.escape(torch.__version__)} lacks"
    with pytest.raises(
        ImportError, match=rf"{lacks}; install a release of torch from 2\.11 to 2\."
    ):
        __import__(package)
