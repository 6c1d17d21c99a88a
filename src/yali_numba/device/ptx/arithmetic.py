"""Arithmetic on a total: the elements of one vector, with 16-bit floats held as float32.

Bytes stay packed in their words, since a register for each would be too many.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types

from ...protocol.dtypes import BITWISE
from ...protocol.variant import Variant
from .intrinsics import F32, F64, I32, I64, PAIR, VariantType, asm, primitive


def _total_type(of: VariantType) -> Any:
    variant = of.variant
    if not variant.reduces or variant.itemsize == 1:
        return PAIR
    name = "float32" if variant.itemsize == 2 else variant.dtype.name.removeprefix("u")
    return types.UniTuple(getattr(types, name), 16 // variant.itemsize)


@primitive(_total_type)
def widen(builder: Any, of: VariantType, vector: Any) -> Any:
    """Start a total from a vector."""
    variant = of.variant
    if not variant.reduces or variant.itemsize == 1:
        return vector
    if variant.itemsize == 8:
        return [builder.bitcast(word, F64) for word in vector] if variant.is_float else vector
    kind = F32 if variant.is_float and variant.itemsize == 4 else I32
    split = "mov.b64 {$0, $1}, $2;"
    halves = [half for word in vector for half in asm(builder, split, [kind] * 2, word, pure=True)]
    if variant.itemsize == 4:
        return halves
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    if variant.dtype.name == "bfloat16":
        text = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    return [value for half in halves for value in asm(builder, text, [F32] * 2, half, pure=True)]


def _each_byte(builder: Any, step: Callable[..., Any], *words: Any) -> Any:
    result = I64(0)
    for shift in map(I64, range(0, 64, 8)):
        parts = [builder.trunc(builder.lshr(word, shift), ir.IntType(8)) for word in words]
        result = builder.or_(result, builder.shl(builder.zext(step(*parts), I64), shift))
    return result


def _combine_bytes(builder: Any, variant: Variant, total: Any, other: Any) -> Any:
    if variant.op in ("sum", "avg"):
        # Without their top bits, no byte's sum carries into the next.
        low = I64(0x7F7F7F7F7F7F7F7F)
        tops = builder.and_(builder.xor(total, other), builder.not_(low))
        return builder.xor(builder.add(builder.and_(total, low), builder.and_(other, low)), tops)
    compare = builder.icmp_unsigned if variant.dtype.is_unsigned else builder.icmp_signed

    def extreme(a: Any, b: Any) -> Any:
        return builder.select(compare("<" if variant.op == "min" else ">", a, b), a, b)

    return _each_byte(builder, builder.mul if variant.op == "prod" else extreme, total, other)


@primitive(_total_type)
def combine(builder: Any, of: VariantType, total: Any, other: Any) -> Any:
    """Apply the op element by element. `.rn` keeps the assembler from fusing or reordering."""
    kind, op = total[0].type, of.variant.op
    pairs = list(zip(total, other, strict=True))
    if op in BITWISE:
        step = {"band": builder.and_, "bor": builder.or_, "bxor": builder.xor}[op]
        return [step(*pair) for pair in pairs]
    if of.variant.itemsize == 1:
        return [_combine_bytes(builder, of.variant, *pair) for pair in pairs]
    sign = "u" if of.variant.dtype.is_unsigned else "s"
    suffix = {F32: "f32", F64: "f64", I32: f"{sign}32", I64: f"{sign}64"}[kind]
    if op not in ("min", "max"):
        names = ("mul.rn", "add.rn") if kind in (F32, F64) else ("mul.lo", "add")
        text = f"{names[op != 'prod']}.{suffix} $0, $1, $2;"
    elif kind == F32 and of.arch >= 80:
        text = f"{op}.NaN.f32 $0, $1, $2;"
    elif kind in (F32, F64):  # The plain min and max drop a NaN.
        nan = "0f7fffffff" if kind == F32 else "0d7fffffffffffffff"
        text = f"{{ .reg .pred p; setp.nan.{suffix} p, $1, $2; {op}.{suffix} $0, $1, $2; "
        text += f"selp.{suffix} $0, {nan}, $0, p; }}"
    else:
        text = f"{op}.{suffix} $0, $1, $2;"
    return [asm(builder, text, [kind], *pair, pure=True) for pair in pairs]


def _round_pair(of: VariantType) -> str:
    """Round floats $1 and $2 to nearest even, into the low and high halves of $0."""
    name = "bf16" if of.variant.dtype.name == "bfloat16" else "f16"
    if of.arch >= 80:
        return f"cvt.rn.{name}x2.f32 $0, $2, $1;"
    one = "cvt.rn.f16.f32 {half}, {value};"
    if name == "bf16":
        one = (
            "mov.b32 bits, {value}; bfe.u32 odd, bits, 16, 1; add.u32 bits, bits, odd; "
            "add.u32 bits, bits, 0x7fff; shr.u32 bits, bits, 16; cvt.u16.u32 {half}, bits; "
            "setp.nan.f32 nan, {value}, {value}; @nan mov.b16 {half}, 0x7fff;"
        )
    both = one.format(half="a", value="$1") + one.format(half="b", value="$2")
    return (
        f"{{ .reg .b16 a, b; .reg .u32 bits, odd; .reg .pred nan; {both} mov.b32 $0, {{a, b}}; }}"
    )


@primitive(PAIR)
def narrow(builder: Any, of: VariantType, total: Any) -> Any:
    """Finish a total into a vector: divide for avg, then round once."""
    variant = of.variant
    if variant.op == "avg":
        whole = builder.udiv if variant.dtype.is_unsigned else builder.sdiv

        def divide(value: Any) -> Any:
            return (builder.fdiv if variant.is_float else whole)(value, value.type(variant.world))

        packed = variant.itemsize == 1
        total = [_each_byte(builder, divide, word) if packed else divide(word) for word in total]
    if len(total) == 2:
        return [builder.bitcast(value, I64) for value in total]
    if len(total) == 8:
        text = _round_pair(of)
        total = [asm(builder, text, [I32], *total[i : i + 2], pure=True) for i in (0, 2, 4, 6)]
    join = "mov.b64 $0, {$1, $2};"
    return [asm(builder, join, [I64], *total[i : i + 2], pure=True) for i in (0, 2)]


@primitive(types.int64)
def at_least_one(builder: Any, word: Any) -> Any:
    """The word, or 1 if all its 64 bits are zero."""
    return builder.select(builder.icmp_unsigned("==", word, I64(0)), I64(1), word)


@primitive(PAIR)
def reduce(builder: Any, of: VariantType, vectors: Any) -> Any:
    """Widen, combine and narrow a vector from each rank, in rank order."""
    if not of.variant.reduces:
        return cgutils.unpack_tuple(builder, vectors[0])
    total, *others = (widen.emit(builder, of, cgutils.unpack_tuple(builder, v)) for v in vectors)
    for other in others:
        total = combine.emit(builder, of, total, other)
    return narrow.emit(builder, of, total)


@primitive(PAIR)
def add_vectors(builder: Any, of: VariantType, left: Any, right: Any) -> Any:
    """The sum of two vectors of floats, rounded once.

    A packed instruction gives the bits of a sum in float32, which has over twice its precision.
    """
    name = {"float16": "f16x2", "bfloat16": "bf16x2"}.get(of.variant.dtype.name)
    if name is None or (name == "bf16x2" and of.arch < 90):
        terms = widen.emit(builder, of, left), widen.emit(builder, of, right)
        return narrow.emit(builder, of, combine.emit(builder, of, *terms))
    text = "{ .reg .b32 a, b, c, d; mov.b64 {a, b}, $1; mov.b64 {c, d}, $2; "
    text += f"add.rn.{name} a, a, c; add.rn.{name} b, b, d; mov.b64 $0, {{a, b}}; }}"
    return [asm(builder, text, [I64], *pair, pure=True) for pair in zip(left, right, strict=True)]
