"""Python's built-in functions, `math` and NumPy, as Numba compiles them for a GPU."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from .scalars import NUMBERS, Cast, Number, cast, scalar, signature, typed

# The functions of `math` that NumPy has under another name. Unlike Python's, NumPy's never raise.
_IN_NUMPY = {"pow": "power"} | {
    f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
}
_IN_FLOAT16 = "sin cos ceil floor sqrt log log2 log10 exp exp2 fabs trunc".split()  # noqa: SIM905


class Range:
    def __init__(self, *bounds: Any) -> None:
        kinds = [type(scalar(bound)) for bound in bounds]
        self.kind = signature(range, *kinds)[0]
        self._range = whole = range(*(cast(scalar(bound), self.kind) for bound in bounds))
        self.start, self.stop, self.step = typed((whole.start, whole.stop, whole.step))

    def __len__(self) -> int:
        return len(self._range)

    def __iter__(self) -> Iterator[Number]:
        return map(Number, map(self.kind, self._range))


def _int(number: Any) -> Number:
    value = scalar(number)
    return Number(value if isinstance(value, np.integer) else cast(value, np.int64))


def _float(number: Any) -> Number:
    value = float(number) if isinstance(number, str) else scalar(number)
    return Number(value if isinstance(value, np.floating) else np.float64(value))


def _round(number: Any, digits: Any = None) -> Number:
    value = _float(number).value
    if digits is None:
        return Number(cast(np.rint(value), np.int64))
    return Number(type(value)(np.round(np.float64(value), int(digits))))


def _extreme(beats: Callable[..., Any], ignoring_nan: np.ufunc, *numbers: Any) -> Number:
    values = list(map(scalar, numbers if numbers[1:] else numbers[0]))
    if len(numbers) == 2 and {type(value) for value in values} <= {np.float32, np.float64}:
        return Number(ignoring_nan(*values))

    def better(best: Any, other: Any) -> Any:
        kind = np.promote_types(best.dtype, other.dtype).type
        return kind(other) if beats(kind(other), kind(best)) else kind(best)

    return Number(reduce(better, values))


def _math(name: str, *numbers: Any) -> Any:
    """In float32 if that is what the arguments are. Even `floor` gives a float."""
    values = list(map(scalar, numbers))
    if name == "gcd":
        return typed(math.gcd(*values))
    if name == "log" and values[1:]:
        return _math(name, values[0]) / _math(name, values[1])
    # The second argument of these stays an integer.
    scales = name == "ldexp" or (name == "pow" and isinstance(values[1], np.int32))
    kind = signature(operator.truediv, type(values[0]), type(values[0 if scales else -1]))[-1]
    if kind is np.float16 and name not in _IN_FLOAT16:
        kind = np.float32
    wide = kind if name == "nextafter" else np.float64
    values = [each if scales and at else wide(kind(each)) for at, each in enumerate(values)]
    if name != "remainder" and hasattr(np, _IN_NUMPY.get(name, name)):  # NumPy's remainder is %.
        result = getattr(np, _IN_NUMPY.get(name, name))(*values)
    else:
        result = _without_raising(name, values)

    def narrow(part: Any) -> Number:
        return Number(kind(part) if isinstance(part, float) else part)

    return tuple(map(narrow, result)) if isinstance(result, tuple) else narrow(result)


def _without_raising(name: str, values: list[Any]) -> Any:
    try:
        return getattr(math, name)(*values)
    except OverflowError:
        return math.inf
    except ValueError:  # A pole, or no value at all.
        if name == "gamma" and values[0] == 0:
            return math.copysign(math.inf, values[0])
        return math.inf if name == "lgamma" else math.nan


def _ufunc(function: np.ufunc, *numbers: Any) -> Any:
    values = list(map(scalar, numbers))
    result = signature(function, *map(type, values))[-1]
    return typed(function(*(each if result is np.bool_ else cast(each, result) for each in values)))


def _type(value: Any) -> Any:
    return Cast(scalar(value).dtype) if isinstance(value, NUMBERS) else type(value)


def _isinstance(value: Any, kinds: Any) -> bool:
    aliases: dict[Any, Any] = {_int: _type(0), _float: _type(0.0)}
    listed = kinds if isinstance(kinds, tuple) else [kinds]
    return any(aliases.get(kind, kind) == _type(value) for kind in listed)


_BUILT_IN: dict[Any, Any] = {
    bool: Cast(np.dtype(bool)),
    int: _int,
    float: _float,
    round: _round,
    type: _type,
    isinstance: _isinstance,
    range: Range,
    len: lambda sized: typed(len(sized)),
    max: partial(_extreme, operator.gt, np.fmax),
    min: partial(_extreme, operator.lt, np.fmin),
}


def twin_of(value: Any) -> Any:
    """What a constant, a scalar type or a function is to a kernel. Anything else is itself."""
    from numba.core import types

    if isinstance(value, np.ufunc):
        return partial(_ufunc, value)
    if isinstance(value, type) and issubclass(value, np.number | np.bool_):
        return Cast(np.dtype(value))
    if isinstance(value, types.Number | types.Boolean):
        return Cast(np.dtype(value.name))
    if isinstance(value, type | type(len)):
        if value.__module__ == "math":
            return partial(_math, value.__name__)
        return _BUILT_IN.get(value, value)
    return typed(value)
