"""`empty`, `register` and `unregister` in one process."""

import gc
import sys
import weakref

import numpy as np
import pytest

import yali_numba as yali
from yali_numba.buffers import exported, regions
from yali_numba.protocol.dtypes import as_dtype

torch = pytest.importorskip("torch")


@pytest.fixture
def comm(device):
    with yali.Comm([device] * 2, timeout=10) as comm:
        yield comm


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_torch_adopts_an_empty_array_which_outlives_the_comm(comm, dtype):
    tensors = [torch.from_dlpack(array) for array in comm.empty((3, 40), dtype)]
    assert all(t.shape == (3, 40) and t.dtype == getattr(torch, dtype) for t in tensors)
    values = torch.arange(120).reshape(3, 40).to(tensors[0]) // 2
    for rank, tensor in enumerate(tensors):
        tensor.copy_(values * (rank + 1))
    comm.allreduce(tensors)
    comm.unregister(tensors)
    comm.close()
    gc.collect()
    assert all(torch.equal(tensor, values * 3) for tensor in tensors)


def test_an_empty_array_serves_as_it_is(comm):
    arrays = comm.empty(50, "bf16")
    for rank, array in enumerate(arrays):
        torch.from_dlpack(array).fill_(rank + 2)
    comm.allreduce(arrays)
    comm.sync()
    assert torch.from_dlpack(arrays[1]).tolist() == [5] * 50


@pytest.mark.parametrize("shape", [(), 0, (4, 0), np.array([2, 3]), torch.Size([7])], ids=str)
def test_any_shape_can_be_made_and_given_back(comm, shape):
    arrays = comm.empty(shape, torch.float16)
    assert [array.shape for array in arrays] == [np.empty(shape).shape] * 2
    comm.unregister(arrays)


@pytest.mark.parametrize(
    ("shape", "dtype", "complaint"),
    [
        (-1, "f32", "negative"),
        (1.5, "f32", "whole number"),
        ("12", "f32", "whole number"),
        (1 << 70, "f32", "larger than any memory"),
        (4, "float33", "unknown dtype"),
    ],
)
def test_a_bad_shape_or_dtype_is_refused(shape, dtype, complaint):
    with yali.Comm(["cpu"] * 2) as comm, pytest.raises((TypeError, ValueError), match=complaint):
        comm.empty(shape, dtype)


def test_a_registered_array_is_kept_alive_until_unregister(comm, device):
    arrays = [torch.ones(64, device=device) for _ in range(2)]
    comm.register(arrays)
    alive = [weakref.ref(array) for array in arrays]
    del arrays
    gc.collect()
    comm.unregister([reference() for reference in alive])
    assert [reference() for reference in alive] == [None, None]


def test_only_whole_and_separate_arrays_are_registered_and_unregistered(comm, device):
    first, second = ([torch.ones(64, device=device) for _ in range(2)] for _ in range(2))
    comm.register(first)
    comm.register(second)
    for method, arrays, complaint in (
        (comm.register, [array[8:] for array in first], "rank 0 is already shared"),
        (comm.register, [first[0].clone()] * 2, "rank 1 overlaps that of rank 0"),
        (comm.unregister, [first[0], first[1][:8]], "rank 1 is not one that"),
        (comm.unregister, [first[0], second[1]], "different calls"),
    ):
        with pytest.raises(ValueError, match=complaint):
            method(arrays)
    comm.unregister(first)
    with pytest.raises(ValueError, match="not one that"):
        comm.unregister(first)
    comm.close()
    with pytest.raises(yali.CommClosed):
        comm.empty(1, "f32")


def lines_run(action):
    lines = []

    def trace(frame, event, argument):
        lines.append(event)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return len(lines)


def test_registering_takes_no_more_steps_among_many_arrays():
    def there_and_back():
        comm.register(ours)
        comm.unregister(ours)

    ours, *others = np.zeros((300, 4))
    with yali.Comm(["cpu"]) as comm:
        there_and_back()
        alone = lines_run(there_and_back)
        for array in others:
            comm.register(array)
        assert lines_run(there_and_back) < alone + len(others)


def test_unregistering_makes_room_at_the_limit(monkeypatch):
    monkeypatch.setattr(regions, "MAX_REGIONS", 5)
    arrays = list(np.zeros((7, 4)))
    with yali.Comm(["cpu"]) as comm:
        for array in arrays[:4]:
            comm.register(array)
        for old, new in (2, 4), (0, 5):
            with pytest.raises(ValueError, match="at most 4 arrays"):
                comm.register(arrays[6])
            comm.unregister(arrays[old])
            comm.register(arrays[new])
        for index in (1, 3, 4, 5):
            comm.unregister(arrays[index])


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "bool", "complex128", "int64"])
def test_a_gpu_arrays_capsule_has_its_address_dtype_and_shape(dtype, monkeypatch):
    monkeypatch.setattr(exported, "_CUDA", exported._CPU)  # so that torch takes it without a GPU
    memory = np.zeros(96, np.uint8)
    tensor = torch.from_dlpack(exported.GpuArray(memory.ctypes.data, (2, 3), as_dtype(dtype), 0))
    assert (tensor.data_ptr(), tensor.shape) == (memory.ctypes.data, (2, 3))
    assert tensor.dtype == getattr(torch, dtype)


@pytest.mark.gpu
def test_both_protocols_give_torch_and_cupy_the_same_memory():
    cupy = pytest.importorskip("cupy")
    with yali.Comm([0], timeout=10) as comm:
        array, halves = comm.empty((2, 8), "float32"), comm.empty(8, "bfloat16")
    addresses = {
        *(adopt(array).data.ptr for adopt in (cupy.asarray, cupy.from_dlpack)),
        torch.as_tensor(array, device=0).data_ptr(),
        torch.from_dlpack(array).data_ptr(),
    }
    assert len(addresses) == 1
    assert cupy.from_dlpack(halves).dtype == halves.dtype
