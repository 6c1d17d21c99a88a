"""A bad argument raises before any launch, writes nothing and leaves the Comm usable."""

import weakref
from importlib.util import find_spec

import numpy as np
import pytest

import yali_numba as yali

from support.calls import run_case
from support.scripts import run_python

torch = pytest.importorskip("torch")


def ones(device, *shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=device)


# Each gets a Comm and a good send and recv, of 8 x 8 per rank.
REFUSED = {
    "strided": (lambda c, x, y: c.allreduce([x[0], x[1][:, ::2]]), "send of rank 1 .*contiguous"),
    "transposed": (lambda c, x, y: c.allreduce(x, [y[0].T, y[1]]), "recv of rank 0 .*contiguous"),
    "expanded": (
        lambda c, x, y: c.allreduce([x[0], x[1][0].expand(8, 8)], y),
        "send of rank 1 .*contiguous",
    ),
    "list": (lambda c, x, y: c.allreduce([x[0], [1.0] * 64]), "send of rank 1 is a list"),
    "bare": (lambda c, x, y: c.allreduce(x[0]), "drives 2 ranks; pass a list"),
    "too few": (lambda c, x, y: c.allreduce(x, y[:1]), "recv has 1 entries"),
    "op second": (lambda c, x, y: c.allreduce(x, "max"), "recv of rank 0 is a str.*op by keyword"),
    "op": (lambda c, x, y: c.allreduce(x, y, op="mean"), "unknown op 'mean'.*'avg'"),
    "op type": (lambda c, x, y: c.allreduce(x, y, op=["sum"]), "unknown op"),
    "counts": (
        lambda c, x, y: c.allreduce([x[0], x[1][:7]]),
        "rank 1 passed 56 float32 .* rank 0 passed 64.*same count",
    ),
    "dtypes": (
        lambda c, x, y: c.allreduce([x[0], x[1].view(torch.float16)]),
        "rank 1 passed 128 float16 .*same dtype",
    ),
    "recv size": (lambda c, x, y: c.allreduce(x, [y[0], y[1][:7]]), "recv of rank 1 has 56"),
    "irreducible": (
        lambda c, x, y: c.allreduce([t.view(torch.int16) for t in x]),
        "int16 cannot be reduced",
    ),
    "overlap": (
        lambda c, x, y: c.allreduce([t[:7] for t in x], [y[0][:7], x[1][1:]]),
        "recv of rank 1 partly overlaps its send",
    ),
    "same array": (lambda c, x, y: c.allreduce([x[0], x[0]]), "rank 0 overlaps send of rank 1"),
    "peer's send": (lambda c, x, y: c.allreduce(x, x[::-1]), "rank 0 overlaps send of rank 1"),
    "same recv": (lambda c, x, y: c.allreduce(x, [y[0], y[0]]), "rank 0 overlaps recv of rank 1"),
    "sparse": (
        lambda c, x, y: c.allreduce([x[0], x[1].to_sparse()]),
        "send of rank 1 .*dense",
    ),
    "meta": (lambda c, x, y: c.allreduce([x[0], x[1].to("meta")]), "send of rank 1 .*meta"),
    "plan": (lambda c, x, y: c.allreduce(x, y, plan="flash"), r"comm\.plan"),
    "stream": (lambda c, x, y: c.allreduce(x, y, stream="default"), "stream"),
    "stream handle": (lambda c, x, y: c.allreduce(x, y, stream=[7, 7]), "stream"),
    "root": (lambda c, x, y: c.broadcast(x, root=2), "root is 2"),
    "root type": (lambda c, x, y: c.broadcast(x, root="0"), "root must be"),
    "uneven": (
        lambda c, x, y: c.reduce_scatter([t.view(-1)[:7] for t in x], [t[0, :3] for t in y]),
        "7 elements, which 2 ranks cannot share",
    ),
    "gather size": (lambda c, x, y: c.allgather(x, y), "recv of rank 0 has 64 .* needs 128"),
    "all-to-all in place": (
        lambda c, x, y: c.alltoall(x, x),
        "overlaps its send; use separate arrays$",
    ),
    "all-to-all parts": (
        lambda c, x, y: c.alltoall([t[0, :7] for t in x], [t[0, :7] for t in y]),
        "7 elements, which 2 ranks cannot share",
    ),
    "all-to-all size": (
        lambda c, x, y: c.alltoall(x, [t[:4] for t in y]),
        "recv of rank 0 has 32 .* needs 64",
    ),
    "another's part": (
        lambda c, x, y: c.allgather([t[:4] for t in x], x),
        "recv of rank 1 partly overlaps its send",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_call_is_refused_and_counts_as_not_made(device, name):
    call, message = REFUSED[name]
    sends, recvs = ([ones(device, 8, 8) for _ in range(2)] for _ in range(2))
    with yali.Comm([device] * 2, timeout=10) as comm:
        with pytest.raises((TypeError, ValueError), match=message):
            call(comm, sends, recvs)
        comm.sync()
        assert all((tensor == 1).all() for tensor in sends + recvs)
        run_case(comm, device, 100)


def test_a_repeated_call_is_checked_afresh_where_it_differs_and_keeps_no_tensor_alive(device):
    tensors = [ones(device, 8, 8) for _ in range(2)]
    with yali.Comm([device] * 2, timeout=10) as comm:
        for _ in range(12):
            comm.allreduce(tensors)
        comm.allreduce(tensors, op="min")
        # These have the same address and size.
        with pytest.raises(ValueError, match="contiguous"):
            comm.allreduce([tensors[0], tensors[1].T])
        with pytest.raises(ValueError, match="same dtype"):
            comm.allreduce([tensors[0], tensors[1].view(torch.int32)])
        comm.allreduce(tensors, op="max")
        comm.sync()
        assert all((tensor == 2**12).all() for tensor in tensors)
        for _ in range(12):
            comm.allreduce(tensors)
        comm.sync()
        watcher = weakref.ref(tensors.pop().untyped_storage())
        assert watcher() is None


@pytest.mark.parametrize("repeats", [0, 3, 12])
@pytest.mark.parametrize("which", ["send", "recv"])
@pytest.mark.parametrize(
    ("dtype", "view", "message"),
    [
        (torch.float32, torch._neg_view, r"negated view; pass x\.resolve_neg"),
        (torch.complex64, torch.conj, r"conjugated view; pass x\.resolve_conj"),
    ],
)
def test_a_lazy_view_is_refused_even_where_its_base_was_passed_before(
    dtype, view, message, which, repeats
):
    given = {"send": ones("cpu", 4, dtype=dtype), "recv": ones("cpu", 4, dtype=dtype)}
    with yali.Comm(["cpu"]) as comm:
        for _ in range(repeats):
            comm.allgather(**given)
        with pytest.raises(ValueError, match=f"{which} of rank 0 is a lazily {message}"):
            comm.allgather(**given | {which: view(given[which])})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.t_(), "contiguous"),
        (lambda x: x.resize_(2), "send needs 2 float32"),
        (lambda x: setattr(x, "data", x.view(torch.int32)), "send needs 4 int32"),
        (lambda x: x.as_strided_((2, 2), (2, 1), 2), "overlaps"),
    ],
)
def test_a_tensor_that_keeps_coming_is_checked_afresh_once_changed_in_place(change, message):
    send, recv = ones("cpu", 2, 2, 2)
    with yali.Comm(["cpu"]) as comm:
        for _ in range(12):
            comm.allreduce(send, recv)
        change(send)
        with pytest.raises(ValueError, match=message):
            comm.allreduce(send, recv)


def test_a_view_is_not_taken_for_the_dropped_one_whose_id_it_has():
    base = ones("cpu", 4)
    with yali.Comm(["cpu"]) as comm:
        view = base[:]
        for _ in range(12):
            comm.allreduce(view)
        dropped = id(view)
        del view
        views = [torch._neg_view(base) for _ in range(100)]
        with pytest.raises(ValueError, match="negated"):
            comm.allreduce(min(views, key=lambda view: id(view) != dropped))


@pytest.mark.parametrize("kernel", ["packet", "flash"])
def test_repeated_calls_of_one_size_each_use_their_own_tensors(device, kernel):
    pairs = [[ones(device, 8) * (index + rank) for rank in range(2)] for index in range(3)]
    with yali.Comm([device] * 2, timeout=10) as comm:
        plan = comm.plan(8, "float32", kernel=kernel, lanes=1, ctas_per_lane=1)
        for send, recv in [(0, 1)] * 4 + [(0, 2), (0, 1), (1, 2), (1, 0), (2, 2)] * 4:
            wanted = sum(pairs[send])
            comm.allreduce(pairs[send], pairs[recv], plan=plan)
            assert all(torch.equal(tensor, wanted) for tensor in pairs[recv])
            for tensor in pairs[recv]:
                tensor.uniform_()


def read_only(array):
    array.flags.writeable = False
    return array


class OnAGpu:
    @property
    def __cuda_array_interface__(self):
        return {"shape": (8,), "typestr": "<f4", "data": (1 << 40, False), "version": 3}


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones(8, "f4")[::-1], "contiguous"),
        (np.broadcast_to(np.float32(1), 8), "contiguous"),
        (read_only(np.ones(8, "f4")), "read-only"),
        (np.ones(33, "u1")[1:].view("f4"), "not aligned"),
        (np.ones(8, object), "dtype object"),
        (np.ones(8, ">f4"), ">f4"),
        (OnAGpu(), "on a GPU"),
    ],
)
def test_bad_numpy_array_is_refused(array, message):
    with yali.Comm(["cpu"] * 2) as comm:
        with pytest.raises((TypeError, ValueError), match=f"rank 1 .*{message}"):
            comm.allreduce([np.ones(8, "f4"), array])
        run_case(comm, "cpu", 100)


@pytest.mark.gpu
@pytest.mark.parametrize("array", [np.ones(8, "f4"), torch.ones(8), OnAGpu()])
def test_array_off_the_gpu_is_refused(array):
    with yali.Comm([0, 0]) as comm:
        with pytest.raises(ValueError, match=r"send of rank 1 is (on the CPU|not in memory)"):
            comm.allreduce([ones(0, 8), array])
        run_case(comm, 0, 100)


def test_a_send_may_be_read_only_and_shared():
    send, recvs = read_only(np.arange(5.0)), [np.empty(5), np.empty(5)]
    with yali.Comm(["cpu"] * 2) as comm:
        assert comm.allreduce([send, send], recvs) is recvs
    assert all((recv == 2 * send).all() for recv in recvs)


@pytest.mark.slow
def test_jax_arrays_on_the_cpu_are_read_but_never_written():
    if not find_spec("jax"):
        pytest.skip("needs jax")
    run_python(  # JAX starts threads, which the tests that fork must not inherit.
        """
        import jax.numpy as jnp, numpy as np, pytest, yali_numba as yali
        with yali.Comm(["cpu"] * 2) as comm:
            for dtype in jnp.float32, jnp.bfloat16:
                sends = [jnp.arange(9, dtype=dtype) * (rank + 1) for rank in range(2)]
                recvs = comm.allreduce(sends, [np.zeros(9, dtype) for _ in sends])
                assert recvs[1].tolist() == list(range(0, 27, 3))
                with pytest.raises(ValueError, match="send of rank 0 is read-only"):
                    comm.allreduce(sends)
        """,
        JAX_PLATFORMS="cpu",
    )


def test_a_lone_rank_takes_its_array_bare_or_listed():
    send = np.arange(3.0)
    with yali.Comm(["cpu"]) as comm:
        assert (comm.allreduce(send, np.zeros(3)) == send).all()
        assert (comm.allreduce([send], (np.zeros(3),))[0] == send).all()
        with pytest.raises(TypeError, match="send of rank 0 is a list"):
            comm.allreduce([1.0, 2.0])


def test_tensors_with_gradients_no_axes_or_no_elements(device):
    with torch.inference_mode():
        comm = yali.Comm([device] * 2, timeout=10)
    with comm:
        for shape in (4,), (), (0,), (3, 0):
            tensors = [(ones(device, *shape) * (r + 1)).requires_grad_() for r in range(2)]
            assert comm.allreduce(tensors) is tensors
            comm.sync()
            assert all((tensor == 3).all() for tensor in tensors)


def test_an_array_that_only_speaks_dlpack(device):
    class OnlyDLPack:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    tensors = [ones(device, 3, 5) * (rank + 1) for rank in range(2)]
    with yali.Comm([device] * 2, timeout=10) as comm:
        with pytest.raises(ValueError, match="contiguous"):
            comm.allreduce([OnlyDLPack(tensor.T) for tensor in tensors])
        comm.allreduce([OnlyDLPack(tensor) for tensor in tensors])
    assert all((tensor == 3).all() for tensor in tensors)


@pytest.mark.parametrize(
    ("devices", "options", "message"),
    [
        ([], {}, "0 ranks"),
        (["cpu"] * 9, {}, "9 ranks"),
        ("cpu", {}, "one device per rank"),
        (2, {}, "one device per rank"),
        (["cpu", 0], {}, "mixes"),
        (["gpu"], {}, "not a device"),
        ([-1], {}, "not a device"),
        (["cpu"], {"timeout": 0}, "timeout"),
        (["cpu"], {"timeout": float("inf")}, "timeout"),
        (["cpu"], {"timeout": "5"}, "timeout"),
        (["cpu"], {"transport": "nvlink"}, "transport"),
        (["cpu"], {"tuning": "fastest"}, "fastest.*nvlink"),
        (["cpu"], {"seed": 1.5}, "seed"),
    ],
)
def test_bad_option_is_refused(devices, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        yali.Comm(devices, **options)


# What each op makes of [6, 5] and [3, 9], by the name of its constant.
RESULTS = {"SUM": [9, 14], "MIN": [3, 5], "MAX": [6, 9], "BAND": [2, 1], "BOR": [7, 13]}
RESULTS |= {"BXOR": [5, 12]}


@pytest.mark.parametrize("form", [lambda op: op, torch.distributed.ReduceOp], ids=["type", "op"])
def test_op_may_be_a_constant_of_torch(form):
    ops = torch.distributed.ReduceOp
    sends, recvs = list(torch.tensor([[6, 5], [3, 9]])), list(torch.zeros(2, 2, dtype=torch.int64))
    with yali.Comm(["cpu"] * 2) as comm:
        comm.warmup("int64", form(ops.MAX))
        for name, wanted in (RESULTS | {"PRODUCT": [18, 45], "AVG": [4, 7]}).items():
            op = form(getattr(ops, name))
            assert comm.allreduce(sends, recvs, op=op)[1].tolist() == wanted
            parts = comm.reduce_scatter(sends, [-recv[:1] for recv in recvs], op=op)
            assert torch.cat(parts).tolist() == wanted
        with pytest.raises(TypeError, match=r"unknown op .*'sum'"):
            comm.allreduce(sends, op=ops.PREMUL_SUM)


@pytest.mark.skipif(not find_spec("mpi4py"), reason="needs mpi4py")
def test_op_may_be_a_constant_of_mpi4py():
    run_python(f"""
        import mpi4py, numpy as np, pytest, sys, yali_numba as yali
        mpi4py.rc.initialize = False
        from mpi4py import MPI

        with yali.Comm(["cpu"] * 2) as comm:
            for name, wanted in {RESULTS | {"PROD": [18, 45]}}.items():
                arrays = [np.array([6, 5]), np.array([3, 9])]
                assert comm.allreduce(arrays, op=getattr(MPI, name))[1].tolist() == wanted
            for other in MPI.MAXLOC, MPI.LAND, MPI.OP_NULL, MPI.INT:
                pytest.raises(TypeError, comm.allreduce, arrays, op=other).match("unknown op")
        assert "torch" not in sys.modules
    """)
