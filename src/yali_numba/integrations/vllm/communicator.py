"""vLLM's CUDA communicator, with a Comm in front of it for the calls that we serve."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

from ..._version import __version__
from ...comm import Comm
from ...util.log import logger
from .op import COMMS, keep_collectives
from .service import Service, decide

# torch's default for NCCL, which is what vLLM's groups have unless they are given a timeout.
DEFAULT_TIMEOUT = 600


class YaliCommunicator(CudaCommunicator):
    """All of vLLM's own parts are still set up: they take the rest, and some models use them."""

    comm: Comm
    service: Service | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config_or_none()
        verdict = decide(self.unique_name, self.cpu_group, config)
        if isinstance(verdict, Service):
            self._serve(verdict, config)
            outcome = f"is served for {verdict}; other calls stay with vLLM"
        else:
            outcome = f"stays with vLLM: {verdict}"
        if self.rank_in_group == 0:
            logger.info("group %s of ranks %s %s", self.unique_name, self.ranks, outcome)

    def _serve(self, service: Service, config: Any) -> None:
        timeout = config.parallel_config.distributed_timeout_seconds or DEFAULT_TIMEOUT
        self.comm = Comm.from_torch(self.cpu_group, device=self.device, timeout=timeout)
        # Nothing else is served, so no later call compiles or loads, under capture or in traffic.
        self.comm.warmup(service.dtypes, collectives=service.limits)
        self.service, COMMS[self.unique_name] = service, self.comm
        keep_collectives(config.compilation_config)
        # vLLM keys its cache of compiled graphs on this. One made without us would bypass us, and
        # one made with us needs this Comm.
        config.additional_config["yali_numba"] = __version__

    def _takes(self, collective: str, dtype: torch.dtype, nbytes: int) -> bool:
        if self.service is None:
            return False
        # A replayed graph cannot raise. Its failure must surface here, even if vLLM takes the call.
        self.comm.check()
        return self.service.takes(collective, dtype, nbytes)

    def all_reduce(self, input_: Tensor) -> Any:
        if not self._takes("allreduce", input_.dtype, input_.nbytes):
            return super().all_reduce(input_)
        total = self.comm.allreduce(input_.contiguous(), input_.new_empty(input_.shape))
        # vLLM tells the compiler that the result is laid out as the input is.
        return total if input_.is_contiguous() else torch.empty_like(input_).copy_(total)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Any:
        if not self._takes("allgather", input_.dtype, input_.nbytes * self.world_size):
            return super().all_gather(input_, dim)
        parts = input_.new_empty(self.world_size, *input_.shape)
        self.comm.allgather(input_.contiguous(), parts)
        dim %= input_.dim()
        return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Any:
        if not self._takes("reduce_scatter", input_.dtype, input_.nbytes):
            return super().reduce_scatter(input_, dim)
        dim %= input_.dim()
        if input_.shape[dim] % self.world_size:
            raise ValueError(
                f"reduce_scatter cannot split dimension {dim} of {tuple(input_.shape)} "
                f"evenly among {self.world_size} ranks"
            )
        split = self.world_size, input_.shape[dim] // self.world_size
        parts = torch.unflatten(input_, dim, split).movedim(dim, 0).contiguous()
        return self.comm.reduce_scatter(parts, parts.new_empty(parts.shape[1:]))

    def destroy(self) -> None:
        try:
            if comm := COMMS.pop(self.unique_name, None):
                comm.close()
        finally:
            super().destroy()
