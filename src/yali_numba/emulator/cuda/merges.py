"""The types that values take where paths meet.

In Numba, `x = array[i] if i < n else 0` has one type on both paths, which holds the values of
either: float64 if the array is float32, and int64 if it is uint32. Running the kernel shows only
one path. So this walks all of them beforehand, with a sample for each value, until no type widens.
Numba's own inference would need CUDA's compiler.
"""

import ast
import builtins
import inspect
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from itertools import repeat
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from .binding import Binding, Recast
from .library import Range
from .samples import Samples
from .scalars import Number, cast, scalar, typed
from .source import site_of, spelt_out, tree_of, with_casts

# Samples by name, with None for one whose type is not known. No path reaches a point that has none.
Variables = dict[str, Any] | None
Walks = dict[tuple[FunctionType, Any], "_Walk"]  # by function, and the types of its arguments

_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.Pow: operator.pow, ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert},
    ast.Not: operator.not_,
}
_PURE = abs, divmod, pow, sum, enumerate, zip, np.ndindex, np.iinfo, np.finfo
_OURS = __name__.rpartition(".")[0]


def unify(value: Any, other: Any) -> Any:
    """The value, in the type that also holds the other."""
    if isinstance(value, Number) and isinstance(other, Number):
        kind = np.promote_types(value.value.dtype, other.value.dtype).type
        return Number(cast(value.value, kind))
    if isinstance(value, tuple) and isinstance(other, tuple) and len(value) == len(other):
        return getattr(value, "_make", tuple)(map(unify, value, other))
    return other if value is None else value


def type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(type_of, value))
    if isinstance(value, Number):
        return value.value.dtype.name
    return (value.dtype.name, int(value.ndim)) if hasattr(value, "ndim") else None


def find_casts(kernel: FunctionType, arguments: list[Any]) -> dict[CodeType, Recast]:
    """For the kernel, and each function that it calls, in which two types meet."""
    binding, walks = Binding(Samples(), {}), Walks()
    with np.errstate(all="ignore"):
        _call(binding, walks, binding.function(kernel), typed(tuple(arguments)), {})
    recasts = {}
    for function in {function for (function, _), walk in walks.items() if walk.casts}:
        tables = {types: walk.casts for (each, types), walk in walks.items() if each is function}
        code, tree = function.__code__, tree_of(function)
        assert tree is not None
        sites = {site for table in tables.values() for site in table}
        recasts[code] = Recast(with_casts(code, tree, sites), partial(_cast_for, tables))
    return recasts


def _cast_for(tables: dict[Any, dict[str, Any]], *arguments: Any) -> Callable[[str, Any], Any]:
    table = tables.get(type_of(typed(arguments)), {})
    return lambda site, value: value if value is None else unify(typed(value), table.get(site))


def _call(binding: Binding, walks: Walks, callee: Any, given: Any, named: Any) -> Any:
    """A sample of the result. Whatever might have an effect, as `print` has, is not called."""
    if callee is Range:
        return [Number(Range(*(type(scalar(bound))(1) for bound in given)).kind(1))]
    original = binding.original_of(callee)
    if original is None:
        is_record = isinstance(callee, type) and issubclass(callee, tuple)
        home = getattr(callee.func if isinstance(callee, partial) else callee, "__module__", None)
        is_pure = is_record or any(callee is each for each in _PURE) or str(home).startswith(_OURS)
        return callee(*given, **named) if is_pure else None
    bound = inspect.signature(callee).bind(*given, **named)
    bound.apply_defaults()
    key = original, type_of(tuple(bound.arguments.values()))
    if key not in walks:
        walks[key] = _Walk(callee, partial(_call, binding, walks))
        if tree := tree_of(original):
            walks[key].block(tree.body, dict(bound.arguments))
    return walks[key].result


class _Walk:
    """Through one function, for one set of types of its arguments."""

    def __init__(self, function: Any, call: Callable[..., Any]) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        free = zip(code.co_freevars, (cell.cell_contents for cell in cells), strict=True)
        self.result: Any = None
        self._call, self._locals = call, {*code.co_varnames, *code.co_cellvars}
        self._constants = vars(builtins) | function.__globals__ | dict(free)
        self._samples: dict[ast.expr, Any] = {}
        self._mixed: set[Any] = set()  # the variables and expressions in which two types have met
        self._returns: set[ast.expr] = set()
        self._spelt_out: dict[ast.AugAssign, ast.stmt] = {}
        self._loops: list[dict[type, Variables]] = []  # what reaches their breaks and continues

    @property
    def casts(self) -> dict[str, Any]:
        """A sample of the type that an expression's value is to be given, by its site."""
        names = (each for each in self._samples if getattr(each, "id", None) in self._mixed)
        mixed = *names, *(self._mixed & self._samples.keys())
        results = dict.fromkeys(self._returns if "return" in self._mixed else (), self.result)
        samples = {each: self._samples[each] for each in mixed} | results
        return {site_of(each): sample for each, sample in samples.items()}

    def block(self, statements: list[ast.stmt], variables: Variables) -> Variables:
        for statement in statements:
            if variables is not None:
                variables = self._statement(statement, variables)
        return variables

    def _statement(self, node: ast.stmt, variables: dict[str, Any]) -> Variables:
        match node:
            case ast.AugAssign(target=ast.Name()):
                return self._statement(self._spelt_out.setdefault(node, spelt_out(node)), variables)
            case ast.Assign(targets, value):
                return self._assign(targets, self._value(value, variables), variables)
            case ast.AnnAssign(target, value=ast.expr() as value):
                return self._assign([target], self._value(value, variables), variables)
            case ast.If(test, body, orelse):
                paths = self._taken(test, body, orelse, variables)
                return reduce(self._join, [self.block(path, variables) for path in paths])
            case ast.For() | ast.While():
                return self._loop(node, variables)
            case ast.Break() | ast.Continue():
                exits = self._loops[-1]
                exits[type(node)] = self._join(exits.get(type(node)), variables)
                return None
            case ast.Return(ast.expr() as value):
                self._returns.add(value)
                self.result = self._merge("return", self._value(value, variables), self.result)
                return None
            case ast.Return() | ast.Raise():
                return None
            case ast.Expr() | ast.AugAssign():
                self._parts(node, variables)
        return variables

    def _loop(self, node: ast.For | ast.While, start: Any) -> Variables:
        exits: dict[type, Variables] = {}
        self._loops.append(exits)
        types, ends = None, True
        if isinstance(node, ast.For):
            element = _element(self._value(node.iter, start))
        while types != (types := {name: type_of(each) for name, each in start.items()}):
            if isinstance(node, ast.For):
                inside = self._assign([node.target], element, start)
            else:
                inside, ends = start, False in self._taken(node.test, True, False, start)
            end = self._join(self.block(node.body, inside), exits.get(ast.Continue))
            start = self._join(start, end)
        self._loops.pop()
        return self._join(self.block(node.orelse, start if ends else None), exits.get(ast.Break))

    def _taken(self, test: ast.expr, yes: Any, no: Any, variables: dict[str, Any]) -> list[Any]:
        """Numba drops the branch that a constant, or a comparison of two, rules out."""
        sample = self._value(test, variables)
        parts = [test.left, *test.comparators] if isinstance(test, ast.Compare) else [test]
        for part in parts:
            is_global = isinstance(part, ast.Name) and part.id not in self._locals
            if sample is None or not (is_global or isinstance(part, ast.Constant)):
                return [yes, no]
        code = compile(ast.Expression(test), "<a constant condition>", "eval")
        return [yes if eval(code, self._constants) else no]

    def _assign(
        self, targets: list[ast.expr], sample: Any, variables: dict[str, Any]
    ) -> dict[str, Any]:
        for target in targets:
            if isinstance(target, ast.Name):
                variables = variables | {target.id: sample}
            elif isinstance(target, ast.Tuple):
                parts = iter(sample) if isinstance(sample, tuple) else repeat(_element(sample))
                for part in target.elts:
                    variables = self._assign([part], next(parts, None), variables)
            else:
                self._parts(target, variables)
        return variables

    def _join(self, one: Variables, other: Variables) -> Variables:
        if one is None or other is None:
            return other if one is None else one
        return {name: self._merge(name, one.get(name), other.get(name)) for name in one | other}

    def _merge(self, key: Any, one: Any, other: Any) -> Any:
        if one is not None and other is not None and type_of(one) != type_of(other):
            self._mixed.add(key)
        return unify(one, other)

    def _parts(self, node: ast.AST, variables: dict[str, Any]) -> list[Any]:
        children = ast.iter_child_nodes(node)
        return [self._value(each, variables) for each in children if isinstance(each, ast.expr)]

    def _value(self, node: ast.expr, variables: dict[str, Any]) -> Any:
        try:
            sample = typed(self._evaluate(node, variables))
        except Exception:  # If the kernel really gets here, it will say what is wrong.
            sample = None
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return sample
        # In Numba an expression has one type too, on every turn of a loop.
        self._samples[node] = self._merge(node, sample, self._samples.get(node))
        return self._samples[node]

    def _evaluate(self, node: ast.expr, variables: dict[str, Any]) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return variables.get(name) if name in self._locals else self._constants[name]
            case ast.IfExp(test, body, orelse):
                paths = self._taken(test, body, orelse, variables)
                samples = [self._value(path, variables) for path in paths]
                return reduce(partial(self._merge, node), samples)
            case ast.Lambda() | ast.ListComp() | ast.GeneratorExp() | ast.JoinedStr():
                return None
        parts = self._parts(node, variables)
        match node:
            case ast.BoolOp():
                return reduce(partial(self._merge, node), parts)
            case ast.BinOp() | ast.UnaryOp():
                return _OPERATORS[type(node.op)](*parts)
            case ast.Compare():
                return True
            case ast.Tuple():
                return tuple(parts)
            case ast.Slice():
                return slice(None)
            case ast.Attribute():
                return getattr(parts[0], node.attr)
            case ast.Subscript():
                return _select(*parts)
            case ast.Call():
                named = {each.arg: self._value(each.value, variables) for each in node.keywords}
                return self._call(parts[0], parts[1:], named)
        return None


def _element(sample: Any) -> Any:
    return typed(next(iter(sample), None)) if isinstance(sample, Iterable) else None


def _select(whole: Any, key: Any) -> Any:
    if isinstance(whole, tuple):  # A tuple of mixed types takes only a constant, which is in range.
        return None if isinstance(key, slice) else whole[int(key) % len(whole)]
    indices = key if isinstance(key, tuple) else (key,)
    return whole[tuple(each if isinstance(each, slice) else 0 for each in indices)]
