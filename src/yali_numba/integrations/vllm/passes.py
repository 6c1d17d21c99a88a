"""vLLM's compiler passes, with our fusion ahead of its own `fuse_allreduce_rms` pass."""

from functools import partial
from unittest import mock

from vllm import envs
from vllm.compilation.passes import pass_manager
from vllm.config import VllmConfig

from .fusion import YaliFusionPass


class YaliPassManager(pass_manager.PostGradPassManager):
    def configure(self, config: VllmConfig) -> None:
        # vLLM's pass takes the sizes and patterns that we leave, unless that would break batch
        # invariance. Taking it out afterwards is too late: making it allocates its workspaces.
        theirs = None if envs.VLLM_BATCH_INVARIANT else pass_manager.AllReduceFusionPass
        with mock.patch.object(
            pass_manager, "AllReduceFusionPass", partial(YaliFusionPass, theirs)
        ):
            super().configure(config)
        for index, each in enumerate(self.passes):
            if isinstance(each, YaliFusionPass) and each.theirs:
                self.passes.insert(index + 1, each.theirs)
                break
