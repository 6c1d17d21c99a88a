"""vLLM's CUDA platform, with our communicator and our pass manager in place of its own.

vLLM imports this while it is still choosing its platform, so nothing that asks for the platform
may be imported here. That is why the two classes are given by name.
"""

from typing import TYPE_CHECKING

from .names import OF_THE_PLATFORM, VLLM, check_worker

VLLM.require(OF_THE_PLATFORM)

from vllm import envs  # noqa: E402
from vllm.platforms.cuda import CudaPlatform  # noqa: E402

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# By the config that holds each, in the releases that have it.
_REFUSED = {
    ("parallel_config", "enable_elastic_ep"): "accepts no communicator but vLLM's own",
    ("model_config", "enable_nccl_comm_suspend"): "cannot release a Comm's memory",
    ("model_config", "checkpoint_prepare_on_startup"): "cannot save a Comm's shared memory",
}


class YaliPlatform(CudaPlatform):
    """It still counts as CUDA, and not as out of tree, so vLLM picks the same kernels for it."""

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        check_worker()
        return f"{__package__}.communicator.YaliCommunicator"

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        check_worker()
        return f"{__package__}.passes.YaliPassManager"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        """vLLM turns the fusion off wherever FlashInfer cannot do it. Ours has no such limits."""
        super().apply_config_platform_defaults(vllm_config)
        passes = vllm_config.compilation_config.pass_config
        sharded = vllm_config.parallel_config.tensor_parallel_size > 1
        is_unset = not isinstance(passes.fuse_allreduce_rms, bool)  # Its mark differs by release.
        if is_unset and sharded and vllm_config.optimization_level >= 2:
            passes.fuse_allreduce_rms = True
        if envs.VLLM_BATCH_INVARIANT:
            # vLLM compiles batches above FlashInfer's limit apart, and maybe to other bits.
            passes.fi_allreduce_fusion_max_size_mb = float(1 << 30)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        super().check_and_update_config(vllm_config)
        sharded = vllm_config.parallel_config.world_size_across_dp > 1
        for (part, option), why in _REFUSED.items():
            if sharded and getattr(getattr(vllm_config, part), option, False):
                flag = "--" + option.replace("_", "-")
                raise ValueError(f"{flag} {why}; unset YALI_VLLM, or leave that option out")
