"""The host's twins of the arithmetic primitives. A total is a small NumPy array."""

import struct
from typing import Any

import numpy as np

from ..protocol import arithmetic
from ..protocol.variant import Variant
from .memory import WORD_MASK

PAIR = struct.Struct("<QQ")


def widen(variant: Variant, vector: tuple[int, int]) -> Any:
    if not variant.reduces:
        return vector
    raw = PAIR.pack(vector[0] & WORD_MASK, vector[1] & WORD_MASK)
    return arithmetic.widen(np.frombuffer(raw, variant.dtype.numpy))


def combine(variant: Variant, total: Any, other: Any) -> Any:
    return arithmetic.combine(variant.op, total, other)


def narrow(variant: Variant, total: Any) -> tuple[int, int]:
    if not variant.reduces:
        vector: tuple[int, int] = total
        return vector
    return PAIR.unpack(arithmetic.narrow(variant.op, total, variant.world, variant.dtype.numpy))


def reduce(variant: Variant, vectors: list[tuple[int, int]]) -> tuple[int, int]:
    total = widen(variant, vectors[0])
    for vector in vectors[1:]:
        total = combine(variant, total, widen(variant, vector))
    return narrow(variant, total)


def add_vectors(variant: Variant, left: tuple[int, int], right: tuple[int, int]) -> tuple[int, int]:
    return reduce(variant, [left, right])
