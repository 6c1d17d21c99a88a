"""`mem_pool`, whose allocator is tested through its C functions where there is no GPU."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

import yali_numba as yali
from yali_numba.util import torch_private

from support.launch import launch, scenarios_in
from support.scripts import run_python
from support.standin import stand_in

torch = pytest.importorskip("torch")
pytest.importorskip("numba")
from yali_numba.integrations.torch import slab as slab_module  # noqa: E402
from yali_numba.torch import mem_pool  # noqa: E402

MiB = 1 << 20
BASE, PAGE, PAGES = 0x7F00_0000_0000, 2 * MiB, 16


class Allocator:
    """The two functions, called as torch calls them: from C, without the GIL."""

    def __init__(self, slab):
        self._slab = slab

    def allocate(self, nbytes, stream=0):
        return self._slab.allocate.ctypes(nbytes, 0, stream)

    def free(self, address, nbytes, stream=0):
        self._slab.free.ctypes(address, nbytes, 0, stream)


def new_allocator(pages=PAGES, wait=lambda: 0):
    function = ctypes.CFUNCTYPE(ctypes.c_int)(wait)
    slab_module.keep_forever(function)
    address = ctypes.cast(function, ctypes.c_void_p).value
    return Allocator(slab_module.Slab(BASE, pages * PAGE, address))


@pytest.fixture(scope="module")
def allocator():
    """Each test leaves it empty."""
    return new_allocator()


@given(st.lists(st.integers(-8, 6 * PAGE), max_size=40) | st.lists(st.integers(-8, 8), max_size=60))
def test_ranges_never_overlap_and_a_request_fails_only_if_no_gap_fits(allocator, steps):
    held = {}
    try:
        for step in steps:
            if step <= 0:
                if held:
                    address = sorted(held)[step % len(held)]
                    allocator.free(address, held.pop(address))
                continue
            starts = [*sorted(held), BASE + PAGES * PAGE]
            ends = [BASE, *(at + -(-held[at] // PAGE) * PAGE for at in sorted(held))]
            gaps = [(low, high) for low, high in zip(ends, starts, strict=True)]
            if address := allocator.allocate(step):
                held[address] = step
                assert address % PAGE == 0
                assert any(low <= address <= high - step for low, high in gaps)
            else:
                assert all(high - low < step for low, high in gaps)
    finally:
        for address, nbytes in held.items():
            allocator.free(address, nbytes)


def test_freed_neighbours_make_room_for_one_large_request(allocator):
    pages = [allocator.allocate(PAGE) for _ in range(PAGES)]
    assert all(pages) and not allocator.allocate(1)
    for address in pages:
        allocator.free(address, PAGE)
    for impossible in 0, PAGES * PAGE + 1, -1, -(1 << 63):
        assert not allocator.allocate(impossible)
    assert allocator.allocate(PAGES * PAGE) == BASE
    allocator.free(BASE, PAGES * PAGE)


def test_memory_that_a_stream_may_still_use_goes_to_another_only_after_a_wait():
    statuses, ours, other = [0, 1], 0x5500_0000_1000, 0x5500_0000_2000
    allocator, most = new_allocator(wait=statuses.pop), (PAGES - 1) * PAGE
    for _ in range(2):
        assert allocator.allocate(most, ours) == BASE
        allocator.free(BASE, most, ours)
    assert allocator.allocate(PAGE, other) == BASE + most and len(statuses) == 2
    assert not allocator.allocate(PAGE, other)  # That wait failed.
    assert allocator.allocate(most, other) == BASE and not statuses


@pytest.mark.slow
def test_threads_never_get_the_same_memory():
    count = 1 << 13
    allocator = new_allocator(count * 16)
    with ThreadPoolExecutor(4) as threads:
        taken = threads.map(
            lambda _: [allocator.allocate(16 * PAGE) for _ in range(count // 4)], range(4)
        )
    assert sorted(a for one in taken for a in one) == [BASE + n * 16 * PAGE for n in range(count)]


@pytest.fixture
def pools_on_the_stand_in(monkeypatch):
    """A torch without CUDA has no MemPool, so this one only holds the allocator."""
    slabs, slab_type = [], slab_module.Slab

    class MemPool:
        def __init__(self, addresses):
            slab = slabs[-1]
            assert addresses == (slab.allocate.address, slab.free.address)
            self.allocator = Allocator(slab)

    def new_slab(*arguments):
        slabs.append(slab_type(*arguments))
        return slabs[-1]

    monkeypatch.setattr(slab_module, "Slab", new_slab)
    monkeypatch.setitem(vars(torch_private), "cuda_customAllocator", lambda *both: both)
    monkeypatch.setattr(torch.cuda, "MemPool", MemPool)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    with stand_in(2) as driver:
        yield driver


def test_each_rank_gets_a_pool_of_shared_memory_on_its_gpu(pools_on_the_stand_in):
    with yali.Comm([1, 0]) as comm:
        for gpu, pool in zip([1, 0], mem_pool(comm, 1), strict=True):
            for nbytes in 2 * MiB, 20 * MiB:  # what torch asks for, for any tensor up to 10 MiB
                address = pool.allocator.allocate(nbytes)
                assert pools_on_the_stand_in.hardware.reach(1 - gpu, address, nbytes).gpu == gpu
                pool.allocator.free(address, nbytes)
        del pool


@pytest.mark.parametrize("last", ["pool", "tensor"])
def test_the_memory_goes_only_after_the_comm_the_pool_and_its_tensors(pools_on_the_stand_in, last):
    def is_mapped():
        gc.collect()
        yali.Comm([1]).close()
        return pools_on_the_stand_in.hardware.find(address) is not None

    with yali.Comm([0]) as comm:
        holder = [mem_pool(comm, 32 * MiB)]
    allocator = holder[0].allocator
    address = allocator.allocate(32 * MiB)
    assert not allocator.allocate(1)
    steps = [holder.clear, lambda: allocator.free(address, 32 * MiB)]
    for step in steps if last == "tensor" else steps[::-1]:
        assert is_mapped()
        step()
    assert not is_mapped()
    assert not allocator.allocate(1)


def test_what_cannot_have_a_pool_is_refused_by_name(pools_on_the_stand_in, monkeypatch):
    with yali.Comm(["cpu"]) as comm:
        for nbytes, error in (1.5, TypeError), (True, TypeError), (0, ValueError):
            with pytest.raises(error, match="nbytes must be"):
                mem_pool(comm, nbytes)
        with pytest.raises(ValueError, match='ranks are on "cpu"'):
            mem_pool(comm, MiB)
    with pytest.raises(TypeError, match="ProcessGroup, not a str"):
        mem_pool("world", MiB)
    with yali.Comm([0]) as comm:
        pass
    with pytest.raises(yali.CommClosed):
        mem_pool(comm, MiB)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    with pytest.raises(ValueError, match="cudaMallocAsync allocator has no MemPool"):
        mem_pool(comm, MiB)


@pytest.mark.gpu
@pytest.mark.parametrize("expandable", [False, True])
def test_a_pool_serves_graphs_and_groups_across_processes(expandable, tmp_path):
    from processes import pools

    env = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    launch("torchrun", 2, scenarios_in(pools), tmp_path, device=0, timeout=120, env=env).check()


@pytest.mark.gpu
def test_a_program_may_exit_with_its_pool_and_tensors_alive():
    run_python("""
        import torch, yali_numba as yali, yali_numba.torch

        pool = yali.torch.mem_pool(yali.Comm([0]), 1 << 20)
        with torch.cuda.use_mem_pool(pool):
            x = torch.ones(5, device="cuda")
    """)
