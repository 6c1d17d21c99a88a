"""A kernel, a collective and an epilogue from outside the package: each needs only its own file."""

from dataclasses import dataclass
from typing import ClassVar

from yali_numba.collectives.allreduce import AllReduce
from yali_numba.collectives.allreduce_rmsnorm import AllReduceRmsNorm
from yali_numba.collectives.base import RECV, SEND, Array
from yali_numba.kernels import KernelSpec
from yali_numba.protocol.call import Call
from yali_numba.protocol.layout import RING_BYTES, VECTOR


@dataclass(frozen=True)
class ToyCall(Call):
    inbox_bytes: int
    bias: int = 0  # an array, in a biased all-reduce


class Toy(KernelSpec):
    name, module, call_type = "toy", "toy.kernel", ToyCall

    def capacity(self, message):
        return RING_BYTES // message.world & -VECTOR

    def default_lanes(self, message):
        return 2

    def arguments(self, message, blocks, slot_bytes, threads):
        return {"inbox_bytes": self.capacity(message)}


class Biased(AllReduce):
    name, arrays, kernels = "biased_allreduce", (SEND, RECV, Array("bias")), ("toy",)


class Weighed(AllReduceRmsNorm):
    name = "allreduce_weighed"
    epilogues: ClassVar = AllReduceRmsNorm.epilogues | {"norm": "toy.epilogue"}
