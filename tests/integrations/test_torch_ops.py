"""The torch.library ops, in eager mode, under torch.compile and in CUDA graphs."""

import gc

import pytest

import yali_numba as yali

torch = pytest.importorskip("torch")

from yali_numba.torch import allreduce, allreduce_  # noqa: E402


def inputs(device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(-9, 9, (3, 5), generator=generator).float().to(device) for _ in range(2)]


def layer(xs, comm):
    """Two all-reduces, with work before, between and after."""
    ys = [y + 1 for y in allreduce([x.T * 2 for x in xs], comm)]
    ys[0] = ys[0] + xs[0].T
    allreduce_(ys, comm, op="max")
    return [y - x.T for x, y in zip(xs, ys, strict=True)]


def check_layer(results, xs):
    total = 2 * (xs[0] + xs[1]) + 1 + xs[0].clamp(min=0)
    for result, x in zip(results, xs, strict=True):
        assert torch.equal(result, (total - x).T)


def test_one_op_leaves_its_input_and_the_other_overwrites_it(device):
    xs, (a, b) = [x.T for x in inputs(device)], inputs(device)
    with yali.Comm([device] * 2, timeout=20) as comm:
        assert all(torch.equal(y, (a + b).T) for y in allreduce(xs, comm))
        assert torch.equal(xs[0], a.T) and torch.equal(xs[1], b.T)
        assert allreduce_(xs, comm, op="max") is xs
        assert all(torch.equal(x, torch.maximum(a, b).T) for x in xs)


def test_a_lone_rank_passes_a_bare_tensor():
    with yali.Comm(["cpu"]) as comm:
        x = torch.arange(4.0)
        y = allreduce(x, comm)
        assert torch.equal(x, y) and y.data_ptr() != x.data_ptr() and allreduce_(x, comm) is x


def test_gradients_are_reduced_too():
    xs, (a, b) = [x.requires_grad_() for x in inputs("cpu")], inputs("cpu", 1)
    with yali.Comm(["cpu"] * 2) as comm:
        torch.autograd.backward(allreduce(xs, comm, op="avg"), [a, b])
        assert all(torch.equal(x.grad, (a + b) / 2) for x in xs)
        with pytest.raises(NotImplementedError, match="op='max' has no gradient"):
            torch.autograd.backward(allreduce(xs, comm, op="max"), [a, b])


def test_a_wrong_or_lost_comm_is_named():
    with pytest.raises(TypeError, match="not a NoneType"):
        allreduce(torch.ones(1), None)
    with yali.Comm(["cpu"]) as comm:
        name = comm._name
    del comm
    gc.collect()
    with pytest.raises(yali.CommClosed, match="is gone"):
        torch.ops.yali.allreduce([torch.ones(1)], name, "sum")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["allreduce", "allreduce_"])
def test_torch_finds_the_schemas_and_fake_kernels_true(name):
    with yali.Comm(["cpu"] * 2) as comm:
        arguments = [x.T for x in inputs("cpu")], comm._name, "sum"
        results = torch.library.opcheck(getattr(torch.ops.yali, name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_function_compiles_as_one_graph_for_each_comm(backend):
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for seed in range(2):  # The first Comm is closed by the time that the second is used.
        with yali.Comm(["cpu"] * 2) as comm:
            check_layer(compiled(inputs("cpu", seed), comm), inputs("cpu", seed))


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True])
def test_a_cuda_graph_replays_the_ops_on_fresh_inputs(compiles):
    function = torch.compile(layer, fullgraph=True) if compiles else layer
    xs, graph = inputs(0), torch.cuda.CUDAGraph()
    with yali.Comm([0, 0], timeout=20) as comm:
        check_layer(function(xs, comm), xs)
        with torch.cuda.graph(graph):
            results = function(xs, comm)
        for seed in (1, 2, 3):
            for x, fresh in zip(xs, inputs(0, seed), strict=True):
                x.copy_(fresh)
            graph.replay()
            check_layer(results, xs)
        comm.sync()
