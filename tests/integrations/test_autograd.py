"""A write that autograd cannot see gives the right gradient or an error, and never a wrong one."""

import pytest

import yali_numba as yali

torch = pytest.importorskip("torch")

from yali_numba.torch import allreduce, allreduce_  # noqa: E402


@pytest.fixture
def comm(device):
    with yali.Comm([device] * 2, timeout=20) as comm:
        yield comm


@pytest.fixture
def leaves(device):
    return [torch.full((4,), rank + 1.0, device=device, requires_grad=True) for rank in range(2)]


def like(tensors, count=4):
    return [tensor.new_ones(count) for tensor in tensors]


def norm_into(comm, which, tensors):
    arrays = {name: like(tensors) for name in ("send", "residual", "weight", "out")}
    comm.allreduce_rmsnorm(**arrays | {which: tensors})


WRITES = {
    "allreduce": lambda comm, xs: comm.allreduce(xs),
    "views": lambda comm, xs: comm.allreduce(tuple(x.chunk(2)[1] for x in xs)),
    "recv": lambda comm, xs: comm.allreduce(like(xs), xs),
    "reduce_scatter": lambda comm, xs: comm.reduce_scatter(like(xs, 8), xs),
    "allgather": lambda comm, xs: comm.allgather(like(xs, 2), xs),
    "broadcast": lambda comm, xs: comm.broadcast(xs, root=1),
    "out": lambda comm, xs: norm_into(comm, "out", xs),
    "residual": lambda comm, xs: norm_into(comm, "residual", xs),
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@each_write
def test_a_saved_tensor_that_is_overwritten_is_noticed(comm, leaves, write):
    factors = like(leaves)
    for _ in range(12):  # until the call is a remembered one
        product = leaves[0] * factors[0]
        write(comm, factors)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


@each_write
def test_a_gradient_through_a_method_is_refused_but_the_call_is_not(comm, leaves, write):
    values = [leaf + 0 for leaf in leaves]
    write(comm, values)
    with pytest.raises(RuntimeError, match=r"Comm\.\w+ wrote a tensor .* yali_numba\.torch"):
        values[0].square().sum().backward()


def test_a_result_does_not_pass_for_independent_of_its_send(comm, leaves):
    totals = like(leaves)
    for _ in range(12):
        comm.allreduce(leaves, totals)
    with pytest.raises(RuntimeError, match=r"Comm\.allreduce wrote a tensor"):
        torch.autograd.grad((totals[0] * leaves[0]).sum(), leaves[0])
    assert totals[0].grad_fn.next_functions[0][0] is None, "each call adds to the history"


def test_what_is_only_read_keeps_its_version(comm, leaves):
    sends, roots = like(leaves), like(leaves)
    comm.allreduce(sends, like(leaves))
    comm.broadcast(roots, root=1)
    assert [x._version for x in sends + roots] == [0, 0, 1, 0]


def test_parameters_and_inference_tensors_are_written_like_any(comm, leaves):
    comm.broadcast([leaf.view(2, 2) for leaf in leaves], root=1)
    allreduce_(leaves, comm)
    leaves[0].square().sum().backward()
    assert leaves[0].is_leaf and leaves[0].grad.tolist() == [8] * 4
    with torch.inference_mode():
        frozen = like(leaves)
    assert comm.allreduce(leaves, frozen)[0].tolist() == [8] * 4


@pytest.mark.parametrize("compiles", [False, True])
def test_the_op_in_place_has_the_gradient_of_the_other(comm, leaves, compiles):
    def loss(reduce):
        return sum(y.square().sum() for y in reduce([leaf * 1 for leaf in leaves], comm))

    if compiles:
        loss = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for reduce in allreduce_, allreduce:
        assert torch.autograd.grad(loss(reduce), leaves)[0].tolist() == [12] * 4
