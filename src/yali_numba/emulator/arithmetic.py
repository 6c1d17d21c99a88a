"""The host's twins of the arithmetic primitives. A total is a small NumPy array."""

import struct
from typing import Any

import numpy as np

from ..protocol.variant import Variant
from .memory import WORD_MASK

PAIR = struct.Struct("<QQ")
_UFUNCS: dict[str | None, Any] = {
    "prod": np.multiply,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def widen(variant: Variant, vector: tuple[int, int]) -> Any:
    if not variant.reduces:
        return vector
    raw = PAIR.pack(vector[0] & WORD_MASK, vector[1] & WORD_MASK)
    elements = np.frombuffer(raw, variant.dtype.numpy)
    return elements.astype(np.float32) if variant.itemsize == 2 else elements


def combine(variant: Variant, total: Any, other: Any) -> Any:
    if variant.op not in ("min", "max"):
        return _UFUNCS.get(variant.op, np.add)(total, other)
    result = np.minimum(total, other) if variant.op == "min" else np.maximum(total, other)
    if not variant.is_float or result.all():
        return result
    # The GPU orders -0 below +0, and NumPy leaves that to the processor.
    take_total = np.signbit(total) == (variant.op == "min")
    return np.where(total == other, np.where(take_total, total, other), result)


def narrow(variant: Variant, total: Any) -> tuple[int, int]:
    if not variant.reduces:
        vector: tuple[int, int] = total
        return vector
    return PAIR.unpack(finish(variant, total))


def reduce(variant: Variant, vectors: list[tuple[int, int]]) -> tuple[int, int]:
    total = widen(variant, vectors[0])
    for vector in vectors[1:]:
        total = combine(variant, total, widen(variant, vector))
    return narrow(variant, total)


def add_vectors(variant: Variant, left: tuple[int, int], right: tuple[int, int]) -> tuple[int, int]:
    return reduce(variant, [left, right])


def finish(variant: Variant, total: Any) -> bytes:
    """Divide for avg, toward zero for integers, and round once."""
    if variant.op == "avg":
        world = total.dtype.type(variant.world)
        total = total / world if variant.is_float else (total - np.fmod(total, world)) // world
    return bytes(total.astype(variant.dtype.numpy, copy=False).tobytes())
