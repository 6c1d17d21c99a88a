"""A worker that takes the first GPU whatever its rank, and tells what has reached its Comms."""

import os
from collections import Counter

from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from yali_numba.integrations.serving import contest

from ..servers.calls import CALLS


def _time_a_tie(*arguments, time_call=contest.time_call):
    """Processes that share a GPU take turns, so the times mean nothing. A tie is ours."""
    time_call(*arguments)
    return 1e3


contest.time_call = _time_a_tie
# These compile kernels for top-k sampling and for other models, which takes a minute.
GPUModelRunner._dummy_sampler_run = gpu_worker.kernel_warmup = lambda *arguments, **keywords: None


class Worker(gpu_worker.Worker):
    def init_device(self):
        # NCCL refuses two ranks on one GPU, unless it takes them for two machines.
        os.environ["NCCL_HOSTID"], self.local_rank = f"rank{self.rank}", 0
        super().init_device()

    def take_calls(self):
        counts = dict(Counter(CALLS))
        CALLS.clear()
        return counts
