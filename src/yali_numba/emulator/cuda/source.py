"""A device function's syntax tree, and its code with a cast around some of its expressions."""

import ast
import copy
import dis
import linecache
from collections.abc import Container
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

CASTS = "__casts__"  # a global of the new code, which gives the cast for a call's arguments


def site_of(node: ast.expr) -> str:
    return f"{node.lineno}:{node.col_offset}-{node.end_lineno}:{node.end_col_offset}"


def tree_of(function: FunctionType) -> ast.FunctionDef | None:
    """None for a lambda, and where the source is not to be had or has been edited since."""
    code = function.__code__
    return _tree(code, "".join(linecache.getlines(code.co_filename, function.__globals__)))


def with_casts(code: CodeType, tree: ast.FunctionDef, sites: Container[str]) -> CodeType:
    class Wrap(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            node = self.generic_visit(node)
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                return node
            if not (isinstance(node, ast.expr) and site_of(node) in sites):
                return node
            call = ast.Call(ast.Name("__cast", ast.Load()), [ast.Constant(site_of(node)), node], [])
            return ast.copy_location(call, node)

    tree = Wrap().visit(_spell_out(copy.deepcopy(tree)))
    first = ast.parse(f"__cast = {CASTS}({', '.join(code.co_varnames[: code.co_argcount])})")
    tree.body.insert(0, ast.increment_lineno(first, tree.lineno - 1).body[0])
    return _compile(tree, code)


def spelt_out(node: ast.AugAssign) -> ast.stmt:
    """`x += y` as `x = x + y`, in which the reading of x is an expression."""
    if not isinstance(node.target, ast.Name):
        return node
    read = ast.copy_location(ast.Name(node.target.id, ast.Load()), node.target)
    value = ast.copy_location(ast.BinOp(read, node.op, node.value), node)
    return ast.copy_location(ast.Assign([node.target], value), node)


def _spell_out(tree: ast.FunctionDef) -> Any:
    class SpellOut(ast.NodeTransformer):
        visit_AugAssign = staticmethod(spelt_out)

    return SpellOut().visit(tree)


@lru_cache(maxsize=256)
def _tree(code: CodeType, text: str) -> ast.FunctionDef | None:
    tree = _functions(text).get((code.co_name, code.co_firstlineno))
    try:
        return tree if tree and _operands(_compile(tree, code)) == _operands(code) else None
    except SyntaxError:
        return None


@lru_cache(maxsize=16)
def _functions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    try:
        found = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)]
    except SyntaxError:
        return {}
    return {(each.name, _first_line(each)): each for each in found}


def _first_line(tree: ast.FunctionDef) -> int:
    return tree.decorator_list[0].lineno if tree.decorator_list else tree.lineno


def _compile(tree: ast.FunctionDef, like: CodeType) -> CodeType:
    """Inside another function, so that it has the free variables of the code that it is like."""
    module: Any = ast.parse(f"def outer({', '.join(like.co_freevars)}): global {tree.name}")
    outer = module.body[0]
    outer.body = [tree] if tree.name in like.co_freevars else [*outer.body, tree]
    code = compile(ast.fix_missing_locations(module), like.co_filename, "exec")
    for name in "outer", tree.name:
        code = next(each for each in code.co_consts if getattr(each, "co_name", None) == name)
    return code


def _operands(code: CodeType) -> list[str]:
    """Its names, constants and operators. How a method is loaded depends on the file's imports."""
    kinds = "LOAD_", "STORE_", "BINARY_OP", "COMPARE_OP"
    steps = (each for each in dis.get_instructions(code) if each.opname.startswith(kinds))
    return [repr(each.argval) for each in steps if not isinstance(each.argval, CodeType)]
