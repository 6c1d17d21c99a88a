"""Mutants: the kernels' own source, less one piece of its synchronisation.

They are found by walking the source, so a new barrier or flag gets its mutants unasked.
"""

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from types import CodeType

from ...kernels import KERNELS
from ...kernels.spec import source_of
from ..loader import DEVICE, shipped_code
from .access import short_path

_WEAKER = {"release": "relaxed", "acquire": "relaxed", "sys": "gpu", "gpu": "cta"}
_SIGNALS = ("ptx.store", "ptx.store_pair", "ptx.store_pair_if", "ptx.add")
_NEEDED = ("ptx.commit_copies", "ptx.wait_for_copies", "ptx.wait_for_last_kernel")
# What a wait gives when all is well, by its return type.
_SUCCESS = {"None": "None", "bool": "True", "Header": "Header(True, 0, 0)"}


@dataclass(frozen=True)
class Mutant:
    name: str
    module: str
    line: int
    before: str
    after: str
    _span: tuple[int, int, int | None, int | None] = field(repr=False)

    def __str__(self) -> str:
        return f"{short_path(source_of(self.module))}:{self.line}: {self.before}"

    def code(self, module: str) -> CodeType:
        """For `Kernels`. Every line keeps its number."""
        return _compile(self) if module == self.module else shipped_code(module)


@cache
def _compile(mutant: Mutant) -> CodeType:
    class Edit(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            if _span(node) != mutant._span:
                return self.generic_visit(node)
            edited = ast.parse(mutant.after, mode="eval").body
            for part in ast.walk(edited):
                ast.copy_location(part, node)
            return edited

    path = source_of(mutant.module)
    return compile(Edit().visit(ast.parse(path.read_text(encoding="utf-8"))), str(path), "exec")


def _span(node: ast.Call) -> tuple[int, int, int | None, int | None]:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def _calls(function: ast.FunctionDef) -> list[ast.Call]:
    return sorted((node for node in ast.walk(function) if isinstance(node, ast.Call)), key=_span)


def _edits(call: ast.Call, functions: dict[str, ast.FunctionDef]) -> Iterator[tuple[str, str]]:
    """Each way to weaken a call: a label, and the source that takes its place."""
    name, source = ast.unparse(call.func), ast.unparse(call)
    helper, label = functions.get(name), f"no-{name.removeprefix('ptx.')}"
    if name in ("cuda.syncthreads", "ptx.syncthreads_and"):
        yield "no-barrier", ast.unparse(call.args[0]) if call.args else "None"
    elif name in _SIGNALS + _NEEDED:
        yield label, "None"
    elif helper and helper.returns:
        returns = ast.unparse(helper.returns)
        if name.startswith("wait_for_"):
            yield label, _SUCCESS[returns]
        elif returns == "None" and any(ast.unparse(c.func) in _SIGNALS for c in _calls(helper)):
            yield label, "None"
    if name == "ptx.wait_for_copies":
        yield "one-group-early", f"{source[:-1]} + 1)"
    for argument in call.args:
        if isinstance(argument, ast.Constant) and argument.value in _WEAKER:
            strong = str(argument.value)
            weak = _WEAKER[strong]
            yield f"{strong}-to-{weak}", source.replace(repr(strong), repr(weak))


def all_mutants() -> dict[str, Mutant]:
    """By name: the function, the edit, and a number where the function has several such."""
    blocks = [
        f"{package}.{path.stem}"
        for package in (DEVICE, f"{DEVICE}.epilogues")
        for path in sorted(source_of(package).parent.glob("[!_]*.py"))
    ]
    return _mutants_in(*blocks, *dict.fromkeys(spec.module for spec in KERNELS.values()))


@cache
def _mutants_in(*modules: str) -> dict[str, Mutant]:
    found = [
        (module, node)
        for module in modules
        for node in ast.parse(source_of(module).read_text(encoding="utf-8")).body
        if isinstance(node, ast.FunctionDef)
    ]
    functions = {function.name: function for _, function in found}
    mutants = {}
    for module, function in found:
        edits = [(call, *edit) for call in _calls(function) for edit in _edits(call, functions)]
        totals, seen = Counter(label for _, label, _ in edits), Counter[str]()
        for call, label, after in edits:
            seen[label] += 1
            name = f"{function.name}.{label}" + (f".{seen[label]}" if totals[label] > 1 else "")
            mutants[name] = Mutant(name, module, call.lineno, ast.unparse(call), after, _span(call))
    return mutants
