"""The op that returns new tensors: in eager mode, under torch.compile and in CUDA graphs."""

import pytest
import torch

import yali_numba as yali
from yali_numba.torch import allreduce_rmsnorm

from support.norm import SCALE, expected

KERNEL_SIZES = {"push_norm": (3, 8), "push2_norm": (3, 64), "staged_norm": (20, 64)}


def inputs(device, shape=(3, 8), seed=0):
    """Sends that are not contiguous, residuals and weights, for two ranks."""
    generator = torch.Generator().manual_seed(seed)
    sends, residuals, weights = (
        [torch.randn(size, generator=generator).to(device) for _ in range(2)]
        for size in (shape[::-1], shape, shape[1])
    )
    return [send.T for send in sends], residuals, weights


def layers(sends, residuals, weights, comm):
    for bias in 0.0, 1.0:
        sends = [2 * send for send in sends]
        sends, residuals = allreduce_rmsnorm(
            sends, residuals, weights, comm, eps=0.1, weight_bias=bias
        )
    return [*sends, *residuals]


def layers_in_place(sends, residuals, weights, comm):
    residuals = [residual.clone() for residual in residuals]
    for bias in 0.0, 1.0:
        sends = [(2 * send).contiguous() for send in sends]
        comm.allreduce_rmsnorm(sends, residuals, weights, eps=0.1, weight_bias=bias)
    return [*sends, *residuals]


def same(tensors, others):
    return all(torch.equal(*pair) for pair in zip(tensors, others, strict=True))


@pytest.mark.parametrize("kernel", KERNEL_SIZES)
def test_it_has_the_methods_bits_and_leaves_its_inputs(device, kernel, monkeypatch):
    monkeypatch.setenv("YALI_KERNEL_MODE", kernel)
    given, copies = (inputs(device, KERNEL_SIZES[kernel]) for _ in range(2))
    with yali.Comm([device] * 2, timeout=20) as comm:
        assert same(layers(*given, comm), layers_in_place(*given, comm))
    assert all(map(same, given, copies))


def test_a_repeated_call_is_not_taken_for_one_with_other_arguments(device):
    """The same tensors come often enough to be remembered, and then one argument changes."""
    sends, residuals, weights = ([one.contiguous() for one in part] for part in inputs(device))
    outs = [torch.empty_like(send, dtype=torch.float8_e4m3fn) for send in sends]
    scales = [torch.ones(1, device=device) for _ in sends]

    def call(**options):
        for residual in residuals:
            residual.zero_()
        comm.allreduce_rmsnorm(sends, residuals, weights, outs, **options)
        return outs[0].float()

    with yali.Comm([device] * 2, timeout=20) as comm:
        for change in {"eps": 9.0}, {"weight_bias": 1.0}, {"scale": None}:
            first, *later = [call(scale=scales) for _ in range(12)]
            assert all(torch.equal(first, one) for one in later)
            if "scale" in change:
                with pytest.raises(ValueError, match="exactly one of"):
                    call(**change)
            else:
                assert not torch.equal(first, call(scale=scales, **change))


def test_a_lone_rank_passes_bare_tensors():
    with yali.Comm(["cpu"]) as comm:
        out, residual = allreduce_rmsnorm(*torch.ones(2, 2, 4), torch.ones(4), comm, eps=0)
    assert (out == 1).all() and (residual == 2).all()


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("output", ["separate", "scale", "token_scales"])
def test_with_no_residual_it_returns_the_sum_and_it_can_write_fp8(device, output, compiles):
    sends, residuals, weights = inputs(device)
    scale = [torch.tensor([SCALE], device=device)] * 2
    options = {"scale": {"scale": scale}, "token_scales": {"token_scales": True}}.get(output, {})
    fused = allreduce_rmsnorm
    if compiles:
        torch.compiler.reset()
        fused = torch.compile(fused, fullgraph=True, backend="aot_eager")
    total, weight = sum(sends).cpu().numpy().ravel(), weights[1].cpu().numpy()
    with yali.Comm([device] * 2, timeout=20) as comm:
        for given in None, residuals:
            results = fused(sends, given, weights, comm, **options)
            residual = given and given[1].cpu().numpy().ravel()
            wanted = expected(total, residual, weight, output, 1e-6, 0)
            shapes = [(3, 8), (3, 8), (3, 1)][: 2 + (output == "token_scales")]
            assert [each[1].shape for each in results] == shapes
            for result, right in zip(results, wanted, strict=False):
                assert result[1].view(torch.uint8).cpu().numpy().tobytes() == right.tobytes()


def test_it_takes_one_kind_of_scale_and_makes_those_for_rows_itself():
    send, scale = torch.ones(2, 4), torch.ones(1)
    with yali.Comm(["cpu"]) as comm:
        with pytest.raises(ValueError, match="not both"):
            allreduce_rmsnorm(send, None, send[0], comm, scale=scale, token_scales=True)
        with pytest.raises(TypeError, match="True or False"):
            allreduce_rmsnorm(send, None, send[0], comm, token_scales=torch.ones(2))


@pytest.mark.parametrize(("compiles", "adds"), [(False, True), (True, True), (True, False)])
def test_it_takes_parameters_and_has_the_gradients_of_torchs_own_norm(compiles, adds):
    sends, residuals, weights = inputs("cpu")
    given = [[x.requires_grad_() for x in part] for part in (sends, residuals)]
    given.append(list(map(torch.nn.Parameter, weights)))
    if not adds:
        given[1], residuals = None, [0, 0]

    def gradients(outs, sums):
        loss = sum((x * torch.arange(8.0)).sin().sum() for x in [*outs, sums[0]])
        return torch.autograd.grad(loss, [x for part in given for x in part or ()])

    sums = [sum(sends) + residual for residual in residuals]
    outs = [torch.rms_norm(x, [8], w + 1, 0.1) for x, w in zip(sums, given[2], strict=True)]
    fused = allreduce_rmsnorm
    if compiles:
        fused = torch.compile(fused, fullgraph=True, backend="aot_eager")
    with yali.Comm(["cpu"] * 2) as comm:
        ours = gradients(*fused(*given, comm, eps=0.1, weight_bias=1.0))
    torch.testing.assert_close(ours, gradients(outs, sums), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "meta"])  # The compiler traces the second's kernel.
@pytest.mark.parametrize(
    ("shapes", "told"),
    [
        ([(4, 6), (4, 6), (4,)], r"weight has shape \(4,\) and send \(4, 6\)"),
        ([(4, 6), (4, 6), (12,)], "weight has shape"),
        ([(4, 6), (4, 6), ()], "weight has shape"),
        ([(4, 6), (6, 4), (6,)], r"residual has shape \(6, 4\) and send \(4, 6\)"),
    ],
)
def test_shapes_that_only_have_the_right_counts_are_refused(device, shapes, told):
    with yali.Comm(["cpu"]) as comm, pytest.raises(ValueError, match=told):
        allreduce_rmsnorm(*(torch.ones(shape, device=device) for shape in shapes), comm)


@pytest.mark.slow
def test_torch_finds_the_schema_and_the_fake_kernel_true():
    with yali.Comm(["cpu"] * 2) as comm:
        arguments = *inputs("cpu"), comm._name, 1e-6, 0.0
        results = torch.library.opcheck(torch.ops.yali.allreduce_rmsnorm.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_it_compiles_as_one_graph_for_any_number_of_tokens():
    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    with yali.Comm(["cpu"] * 2) as comm:
        for tokens in 3, 5:
            given = inputs("cpu", (tokens, 8))
            assert same(compiled(*given, comm), layers_in_place(*given, comm))


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True])
def test_a_cuda_graph_replays_it_on_fresh_inputs(compiles):
    function = torch.compile(layers, fullgraph=True) if compiles else layers
    given, graph = inputs(0), torch.cuda.CUDAGraph()
    with yali.Comm([0, 0], timeout=20) as comm:
        assert same(function(*given, comm), layers_in_place(*given, comm))
        with torch.cuda.graph(graph):
            results = function(*given, comm)
        for seed in 1, 2, 3:
            for old, fresh in zip(given[0], inputs(0, seed=seed)[0], strict=True):
                old.copy_(fresh)
            graph.replay()
            assert same(results, layers_in_place(*given, comm))
        comm.sync()
