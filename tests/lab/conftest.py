from contextlib import nullcontext

import pytest

from yali_numba import lab

from support.own_kernels import gpus

PLACES = [
    "cpu",
    pytest.param("stand-in", marks=pytest.mark.slow),  # shows that Numba compiles the kernel
    pytest.param("gpu", marks=pytest.mark.gpu),  # shows that the emulator agrees with a GPU
]


@pytest.fixture(params=PLACES)
def launch(request):
    def run(kernel, *arguments, threads=1, **shape):
        devices = ["cpu" if request.param == "cpu" else 0] * len(arguments[0])
        with gpus(1) if request.param == "stand-in" else nullcontext():
            lab.launch(kernel, *arguments, threads=threads, devices=devices, **shape)

    return run


@pytest.fixture
def no_compiler(monkeypatch):
    """As after a bare install. To compile a kernel takes longer than to check it."""
    monkeypatch.setattr("yali_numba.user_kernels.compiler.find_spec", lambda name: None)
