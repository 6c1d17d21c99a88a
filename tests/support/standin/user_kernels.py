"""The stand-in's driver calls for a user's kernel.

Numba really compiles the kernel. A launch reads its parameters as the PTX declares them, and its
Python runs on the emulator, over the stand-in's memory, once the host looks at a stream.
"""

import ctypes
import re
from functools import partial

import numpy as np

from yali_numba.emulator.checker.model import Model
from yali_numba.emulator.checker.order import Assumptions
from yali_numba.emulator.cuda.arrays import Array
from yali_numba.emulator.cuda.binding import Binding
from yali_numba.emulator.cuda.memory import Memory
from yali_numba.emulator.cuda.names import Cuda
from yali_numba.emulator.cuda.running import run_ranks
from yali_numba.emulator.cuda.scalars import typed
from yali_numba.emulator.cuda.warps import WarpScheduler
from yali_numba.user_kernels import compiler, on_gpus

from .driver import Refused


class UserKernels:
    def __init__(self, driver, patch):
        self.native_atomics = True
        self.stuck = False  # If so, no kernel ends.
        self.homes = []  # for each array of the last launch, the GPU of each rank's part
        self._driver, self._jobs, self._launched = driver, {}, []
        for name in dir(self):
            if name.startswith("cu"):
                setattr(driver, name, getattr(self, name))
        for name in "cuMemUnmap", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuModuleLoadData":
            setattr(driver, name, partial(self._blocking, getattr(driver, name)))
        patch.setattr(on_gpus, "compile_job", self._compile)
        patch.setattr(on_gpus, "_unfinished", [])

    def _compile(self, job, arch):
        program = compiler.compile_job(job, arch)
        self._jobs[program.cubin] = job, program
        return program

    def _blocking(self, call, *arguments):
        self._driver.require(not self._launched, "a call would wait for kernels that still run")
        return call(*arguments)

    def cuDeviceGetP2PAttribute(self, which, handle, other):
        self._driver.require(which.name.endswith("NATIVE_ATOMIC_SUPPORTED"), which.name)
        return int(self.native_atomics)

    def cuModuleLoadData(self, cubin):
        return self._driver._make("module of a user's", self._driver._gpu(), self._jobs[cubin])

    def cuModuleUnload(self, module):
        self._driver._destroy("module of a user's", module)

    def cuModuleGetFunction(self, module, name):
        job, program = self._driver._get(module, "module of a user's").content
        self._driver.require(name + b"\0" in program.cubin, f"the cubin has no {name}")
        return self._driver._make("function", self._driver._gpu(), (job, program))

    def cuLaunchKernel(self, function, *rest):
        *shape, shared_bytes, stream, parameters, extra = rest
        job, program = self._driver._get(function, "function").content
        self._driver._get(stream, "stream")
        self._driver.require(stream not in [each[0] for each in self._launched], "a shared stream")
        assert (tuple(shape[:3]), tuple(shape[3:]), shared_bytes) == job.shape and not extra
        declared = re.search(r"\.entry \w+\((.*?)\)", program.ptx, re.DOTALL)[1]
        widths = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declared)]
        pointers = (ctypes.c_void_p * len(widths)).from_address(parameters)
        fields = map(ctypes.string_at, pointers, widths)
        self.homes = []
        arguments = [self._argument(like, fields) for like in (np.int64(), *job.arguments.values())]
        assert next(fields, None) is None
        self._launched.append((stream, job, arguments))

    def _argument(self, like, fields):
        if not isinstance(like, np.ndarray):
            return np.frombuffer(next(fields), like.dtype)[0]
        words = [int.from_bytes(next(fields), "little") for _ in range(5 + 2 * like.ndim)]
        _meminfo, _parent, size, itemsize, address, *layout = words
        shape, strides = layout[: like.ndim], layout[like.ndim :]
        assert (size, itemsize, tuple(shape)) == (like.size, like.itemsize, like.shape)
        reach = partial(self._driver.hardware.reach, self._driver._gpu())
        parts = [address + rank * strides[0] for rank in range(len(like))]
        self.homes.append([reach(part, like[0].nbytes).gpu for part in parts])
        raw = (ctypes.c_char * (len(like) * strides[0])).from_address(address)
        return np.ndarray(shape, like.dtype, raw, strides=strides)

    def cuStreamQuery(self, stream):
        self._driver._get(stream, "stream")
        if self.stuck:
            raise Refused("NOT_READY")
        launched, self._launched = self._launched, []
        scheduler, bodies = WarpScheduler(0, Model(0, Assumptions())), []
        memory = Memory(scheduler)
        for _, job, arguments in launched:
            given = [
                Array("array", each, memory) if each.ndim else typed(each) for each in arguments
            ]
            binding = Binding(Cuda(memory, job.shape), job.recasts)
            bodies.append(partial(binding.function(job.function), *given))
        if bodies:
            assert not run_ranks(scheduler, bodies, job.shape, 60)
