"""Vectors from and to arrays of any alignment and length."""

from . import ptx
from .layout import VECTOR
from .ptx import device
from .variant import Variant

Vector = tuple[int, int]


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
        vector = ptx.gather(variant, address, variant.itemsize, room)
    return vector


@device
def write_vector(variant: Variant, address: int, room: int, vector: Vector) -> None:
    if room >= VECTOR and aligned(address):
        ptx.store_vector(address, vector)
    else:
        ptx.scatter(variant, address, variant.itemsize, room, vector, False)
