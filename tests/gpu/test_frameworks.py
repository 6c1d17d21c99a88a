"""Other frameworks' arrays, allocators, and the settings that a process starts with."""

import shutil

import numpy as np
import pytest

import yali_numba as yali

from support.scripts import run_python

pytestmark = pytest.mark.gpu

INPUTS = [np.arange(5000, dtype="f4") * (rank + 1) for rank in range(2)]


def test_cupy_arrays_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    with yali.Comm([0, 0], timeout=10) as comm:
        for stream in (
            cupy.cuda.Stream.null,
            cupy.cuda.Stream(),
            cupy.cuda.Stream(non_blocking=True),
        ):
            with stream:
                arrays = [cupy.asarray(values) for values in INPUTS]
                comm.allreduce(arrays)
                assert (arrays[1].get() == sum(INPUTS)).all()
        with pytest.raises(ValueError, match=r"send of rank 0 .*contiguous"):
            comm.allreduce([array[::-1] for array in arrays])
        comm.allreduce([array[:0] for array in arrays])
        comm.allreduce(arrays, stream=[cupy.cuda.Stream(), cupy.cuda.Stream.ptds])
        comm.sync()
        assert (arrays[0].get() == 2 * sum(INPUTS)).all()


def test_numba_arrays_and_streams():
    from numba import cuda

    with yali.Comm([0, 0], timeout=10) as comm:
        stream = cuda.stream()
        arrays = [cuda.to_device(INPUTS[0]), cuda.to_device(INPUTS[1], stream=stream)]
        comm.allreduce(arrays)
        assert (arrays[1].copy_to_host(stream=stream) == sum(INPUTS)).all()
        comm.allreduce(arrays, stream=[stream, cuda.stream()])
        comm.sync()
        assert (arrays[0].copy_to_host() == 2 * sum(INPUTS)).all()


def test_jax_arrays_are_read_but_never_written():
    pytest.importorskip("jax")
    run_python(
        """
        import jax.numpy as jnp, pytest, torch, yali_numba as yali
        with yali.Comm([0, 0], timeout=10) as comm:
            for name in "float32", "bfloat16":
                sends = [jnp.full(99, rank + 1, name).block_until_ready() for rank in range(2)]
                recvs = [torch.zeros(99, dtype=getattr(torch, name), device=0) for _ in sends]
                assert all((recv == 3).all() for recv in comm.allreduce(sends, recvs))
            with pytest.raises(ValueError, match="read-only"):
                comm.allreduce([jnp.ones(9), jnp.zeros(9)])
        """,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_torchs_other_allocators(setting):
    run_python(
        """
        import yali_numba as yali
        from support.calls import run_case
        with yali.Comm([0, 0], timeout=10) as comm:
            for kernel in "packet", "flash", "stream":
                run_case(comm, 0, 100_000, plan={"kernel": kernel})
        """,
        PYTORCH_CUDA_ALLOC_CONF=setting,
    )


def test_cupys_async_pool_on_one_rank():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.using_allocator(cupy.cuda.MemoryAsyncPool().malloc):
        pooled = cupy.asarray(INPUTS[0])
    with yali.Comm([0, 0], timeout=10) as comm:
        arrays = [pooled, cupy.asarray(INPUTS[1])]
        comm.allreduce(arrays, plan=comm.plan(5000, "fp32", kernel="flash"))
    assert (pooled.get() == sum(INPUTS)).all()


def test_first_calls_on_a_cold_cache_need_no_sync_between_them(tmp_path):
    run_python(
        """
        import yali_numba as yali
        from support.calls import Case, run_cases
        with yali.Comm([0, 0], timeout=5) as comm:
            run_cases(comm, 0, [Case(100), Case(100, dtype="bfloat16"), Case(4_000_000)])
        """,
        YALI_CACHE_DIR=str(tmp_path),
    )


def test_blocking_launches_are_refused_with_the_reason():
    run_python(
        """
        import pytest, yali_numba as yali
        with pytest.raises(yali.YaliError, match="CUDA_LAUNCH_BLOCKING"):
            yali.Comm([0, 0])
        yali.Comm([0]).close()
        """,
        CUDA_LAUNCH_BLOCKING="1",
    )


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean():
    printed = run_python(
        """
        import itertools, torch, yali_numba as yali
        from support.reference import KERNELS
        for world, dtype in (2, torch.float16), (3, torch.float32):
            for transport in "peer", "host":
                with yali.Comm([0] * world, timeout=20, transport=transport) as comm:
                    for kernel, count, offset in itertools.product(KERNELS, [0, 7, 20_001], [0, 1]):
                        # Each array ends where its allocation does.
                        ones = torch.ones(count + offset, dtype=dtype)
                        sends = [ones.cuda()[offset:] for _ in range(world)]
                        recvs = [ones.cuda()[offset:] for _ in range(world)]
                        plan = comm.plan(count, dtype, kernel=kernel, lanes=2, ctas_per_lane=1)
                        comm.allreduce(sends, recvs, plan=plan)
                        comm.allreduce(recvs, plan=plan)
                        comm.sync()
                        assert (recvs[-1].cpu() == world * world).all()
        """,
        prefix=["compute-sanitizer", "--tool=memcheck", "--error-exitcode=1"],
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",
        timeout=120,
    )
    assert "ERROR SUMMARY: 0 errors" in printed
