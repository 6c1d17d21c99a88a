"""Vectors from and to arrays of any alignment and length."""

from typing import Any

from ..protocol.layout import VECTOR
from ..protocol.variant import Variant
from . import ptx
from .ptx import device

Vector = tuple[int, int]
Batch = Any  # a tuple with one for each of the vectors that a thread moves together, a tile apart


@device
def aligned(address: int) -> bool:
    return address & (VECTOR - 1) == 0


@device
def read_vector(variant: Variant, address: int, room: int) -> Vector:
    """The next 16 bytes of an array that has `room` bytes left."""
    vector: Vector
    if room >= VECTOR and aligned(address):
        vector = ptx.load_vector(address)
    else:
        vector = ptx.load_elements(variant, address, variant.itemsize, room)
    return vector


@device
def write_vector(variant: Variant, address: int, room: int, vector: Vector) -> None:
    if room >= VECTOR and aligned(address):
        ptx.store_vector(address, vector)
    else:
        ptx.store_elements(variant, address, variant.itemsize, room, vector, False)
