"""A number as a kernel sees it. It has a type, and computes by Numba's rules and not by NumPy's.

Numba's typing says which types an operator converts its operands to, and NumPy then computes in
those. As on a GPU, no value makes an operation fail.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
_BITWISE = "and", "or", "xor", "lshift", "rshift"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
# Numba's rules are those of the CPU, which takes float16 to float32. A GPU has these in float16.
_IN_FLOAT16 = ("add", "sub", "mul", "truediv", "neg", "pos", *_COMPARISONS)
_MOST_SQUARINGS = 0x10000  # the largest power that Numba takes by multiplying


class Number:
    __slots__ = ("value",)
    __array_ufunc__ = None  # A NumPy scalar on the left of an operator then leaves it to us.

    def __init__(self, value: Any) -> None:
        self.value = value  # a NumPy scalar

    def __repr__(self) -> str:
        return str(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __abs__(self) -> "Number":
        return Number(abs(self.value))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return Number(scalar(other)).__divmod__(self)

    @property
    def real(self) -> "Number":
        return Number(self.value.real)

    @property
    def imag(self) -> "Number":
        return Number(self.value.imag)

    def view(self, dtype: Any) -> "Number":
        return Number(self.value.view(dtype))

    def bit_count(self) -> "Number":
        return Number(type(self.value)(bits_of(self).bit_count()))


@dataclass(frozen=True)
class Cast:
    """A scalar type, or an array's dtype. NumPy takes it for a dtype too."""

    dtype: Any

    def __call__(self, number: Any) -> Number:
        return Number(cast(scalar(number), self.dtype.type))

    def __getattr__(self, name: str) -> Any:
        return self if name == "type" else getattr(self.dtype, name)


NUMBERS = (Number, np.number, np.bool_, int, float, complex)


def scalar(number: Any) -> Any:
    """As a NumPy scalar. A number of Python's has the type that Numba gives to a constant."""
    if type(number) is Number:
        return number.value
    if isinstance(number, np.number):
        return number
    if not isinstance(number, NUMBERS):
        raise TypeError(f"this takes a number, not {type(number).__name__}")
    if isinstance(number, int) and not isinstance(number, bool):
        return np.int64(number) if number < 2**63 else np.uint64(number)
    return np.asarray(number)[()]


def typed(value: Any) -> Any:
    """With a Number in place of each number, those in tuples too."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(typed, value))
    is_too_long = isinstance(value, int) and not -(2**63) <= value < 2**64
    return Number(scalar(value)) if isinstance(value, NUMBERS) and not is_too_long else value


def bits_of(number: Any) -> int:
    return int.from_bytes(scalar(number).tobytes(), "little")


def cast(value: Any, kind: Any) -> Any:
    """From one NumPy scalar type to another. An integer wraps around, and a float saturates."""
    if type(value) is kind:
        return value
    if isinstance(value, np.floating) and issubclass(kind, np.integer):
        # PTX converts to 16 bits or more, and a byte is the low half of that.
        limits = np.iinfo(f"{np.dtype(kind).kind}{max(2, np.dtype(kind).itemsize)}")
        if value == value:
            whole = int(max(limits.min, min(float(value), limits.max)))
        else:  # What PTX makes of NaN
            whole = 1 << limits.bits - 1 if value.itemsize == 8 or limits.bits == 64 else 0
        value = np.uint64(whole % 2**64)
    return kind(value)


@cache
def _typing_context() -> Any:
    """Numba's, for the CPU, since that needs neither CUDA's compiler nor a driver."""
    from numba.core.typing import Context

    context = Context()
    context.refresh()
    return context


def _signature(function: Callable[..., Any], *kinds: Any) -> list[Any]:
    """The NumPy scalar types that Numba converts these arguments to, and then the result's."""
    from numba.core import types

    names, context = [np.dtype(kind).name for kind in kinds], _typing_context()
    name = function.__name__
    if name in _IN_FLOAT16 and set(names) - {"int8", "bool"} == {"float16"}:
        return [*[np.float16] * len(kinds), np.bool_ if name in _COMPARISONS else np.float16]
    given = tuple(getattr(types, each.replace("bool", "boolean")) for each in names)
    try:
        found = context.resolve_function_type(context.resolve_value_type(function), given, {})
        result = getattr(found.return_type, "dtype", found.return_type)  # A range has one.
        return [np.dtype(each.name).type for each in (*found.args, result)]
    except Exception as error:
        raise TypeError(f"Numba has no {name.strip('_')} for {' and '.join(names)}") from error


signature: Callable[..., list[Any]] = cache(_signature)


def _floordiv(left: Any, right: Any) -> Any:
    overflows = isinstance(left, np.signedinteger) and right == -1 and left == -(2**63)
    return type(left)(0) if overflows else left // right


def _pow(base: Any, exponent: Any) -> Any:
    kind = type(base)
    if not isinstance(exponent, np.integer):
        return base**exponent
    if isinstance(base, np.integer) and exponent < 0 and base not in (1, -1):
        return kind(0) if base else cast(np.uint64(2**63), kind)
    if (left := abs(int(exponent))) > _MOST_SQUARINGS:
        return cast(np.float64(base) ** np.float64(exponent), kind)
    result = kind(1)
    while left:
        result, base, left = result * base if left & 1 else result, base * base, left >> 1
    return cast(1 / np.float64(result), kind) if exponent < 0 else result


def _shift(function: Callable[..., Any]) -> Callable[..., Any]:
    """PTX reads 32 bits of the distance. From 64 on, it shifts all bits out, as NumPy does."""
    return lambda value, distance: function(value, type(value)(int(distance) % 2**32))


_UNLIKE_NUMPY: dict[Any, Callable[..., Any]] = {
    operator.floordiv: _floordiv,
    operator.pow: _pow,
    operator.lshift: _shift(operator.lshift),
    operator.rshift: _shift(operator.rshift),
}


def _binary(function: Callable[..., Any], swapped: bool) -> Callable[..., Any]:
    compute = _UNLIKE_NUMPY.get(function, function)
    compares = function.__name__ in _COMPARISONS
    keeps_right = compares or function is operator.pow

    def method(self: Number, other: Any) -> Any:
        if not isinstance(other, NUMBERS):
            return NotImplemented
        left, right = (scalar(other), self.value) if swapped else (self.value, scalar(other))
        first, second, result = signature(function, type(left), type(right))
        left, right = cast(left, first), cast(right, second)
        # Each integer widens by its own sign, and only then takes the result's.
        left = left if compares else cast(left, result)
        return Number(compute(left, right if keeps_right else cast(right, result)))

    return method


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Number) -> Number:
        operand, result = signature(function, type(self.value))
        # An integer is negated in its own width, and widened afterwards.
        value = cast(self.value, result if operand is np.bool_ else operand)
        return Number(cast(function(value), result))

    return method


for _name in (*_ARITHMETIC, *_BITWISE, *_COMPARISONS):
    _function = getattr(operator, f"__{_name}__")
    setattr(Number, f"__{_name}__", _binary(_function, swapped=False))
    if _name not in _COMPARISONS:
        setattr(Number, f"__r{_name}__", _binary(_function, swapped=True))
for _name in ("neg", "pos", "invert"):
    setattr(Number, f"__{_name}__", _unary(getattr(operator, _name)))
