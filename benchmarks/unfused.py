"""Our calls beside torch's kernels: the add and norm that we fuse, or a layer's other work."""

from collections.abc import Callable
from functools import cache
from typing import Any

from yali_numba.buffers.arrays import describe
from yali_numba.collectives.allreduce_rmsnorm import EPS
from yali_numba.measure.trial import Case, Trial
from yali_numba.protocol.dtypes import as_dtype
from yali_numba.tuning.timing import Action, wait

from .baselines import torch_stream
from .results import Figure
from .session import Session, figure_of, graph_replays, verified


@cache
def _compiled() -> Callable[..., None]:
    import torch

    def add_and_norm(total: Any, residual: Any, weight: Any) -> None:
        residual.add_(total)
        total.copy_(torch.nn.functional.rms_norm(residual, weight.shape, weight, EPS))

    # A kernel for each shape is the faster baseline, and there are more shapes than the default.
    torch._dynamo.config.recompile_limit = 16
    return torch.compile(add_and_norm, fullgraph=True, dynamic=False)


def time_unfused(session: Session, case: Case, ranks: int) -> Figure:
    """Torch sums a row's squares in its own order, so there are no bits to verify."""
    trial = Trial(session.testbed(ranks, arrays="ordinary"), case)
    trial.call = _unfused_call(trial)
    method = graph_replays(trial)
    return figure_of(trial.time(method, before=trial.refresh), method)


def time_after_a_kernel(session: Session, case: Case, ranks: int) -> Figure:
    """Each call follows an add of 1024 floats on its rank's stream, and the time is for both."""
    import torch

    trial = Trial(session.testbed(ranks, arrays="ordinary"), case)
    ours, endpoints = trial.call, trial.testbed.endpoints
    work = [(torch_stream(each), torch.zeros(1024, device=each.gpu.index)) for each in endpoints]

    def adds() -> None:
        for stream, tensor in work:
            with torch.cuda.stream(stream):
                tensor.add_(1)

    adds()  # Loading its kernel waits for all running ones.
    torch.cuda.synchronize()
    trial.call = lambda: (adds(), ours())
    return verified(trial, graph_replays(trial))


def _unfused_call(trial: Trial) -> Action:
    """For a trial in place, of a 16-bit dtype."""
    import torch

    case, endpoints = trial.case, trial.testbed.endpoints

    def tensor(endpoint: Any, array: Any) -> Any:
        buffer = describe(array)  # The array interface has no name for bfloat16.
        bits = endpoint.array(buffer.address, buffer.count, as_dtype("int16"))
        made = torch.as_tensor(bits, device=f"cuda:{endpoint.gpu.index}")
        return made.view(getattr(torch, case.dtype.name)).view(-1, case.hidden)

    ranks = []
    for endpoint, *arrays in zip(
        endpoints, trial.sends, trial.arrays["residual"], trial.arrays["weight"], strict=True
    ):
        total, residual, weight = (tensor(endpoint, array) for array in arrays)
        ranks.append((torch_stream(endpoint), (total, residual, weight[0])))

    def norms() -> None:
        for stream, tensors in ranks:
            with torch.cuda.stream(stream):
                _compiled()(*tensors)

    def call() -> None:
        trial.testbed.comm.allreduce(trial.sends, stream=[each.stream for each in endpoints])
        norms()

    # Loading its kernel waits for all running ones, so do that while no rank waits for another.
    trial.refresh()
    norms()
    wait(endpoints)
    return call
