"""Which of our functions goes around which of SGLang's."""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ..serving.service import before_step
from . import groups, names, norm, runner

_AROUND = {
    names.WARM_UP: runner.warm_up,
    names.STEP: before_step,
    names.DESTROY: groups.destroy,
    **dict.fromkeys([names.ALL_REDUCE, names.IN_PLACE], groups.in_place),
    **dict.fromkeys(names.OUT_OF_PLACE, groups.out_of_place),
    names.FUSION_APPLIES: norm.applies,
    names.FUSED_NORM: norm.fused,
}


def register() -> None:
    for target, hook in _AROUND.items():
        HookRegistry.register(target.replace(":", "."), hook, HookType.AROUND)
