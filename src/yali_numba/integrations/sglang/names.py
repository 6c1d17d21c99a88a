"""What we use of SGLang. This imports nothing until it is checked."""

from ..serving.hooks import Server

SGLANG = Server("SGLang", "YALI_SGLANG", "1.0")

_GROUP = "sglang.srt.distributed.parallel_state:GroupCoordinator"
_NORMS = "sglang.srt.layers.layernorm"
ALL_REDUCE, DESTROY = f"{_GROUP}.all_reduce", f"{_GROUP}.destroy"
# What the ops in its compiled graphs call.
IN_PLACE = f"{_GROUP}._all_reduce_in_place"
OUT_OF_PLACE = f"{_GROUP}._all_reduce_out_place", f"{_GROUP}._flashinfer_allreduce"
WARM_UP = "sglang.srt.model_executor.runner.base_runner:BaseRunner.warmup"
STEP = "sglang.srt.model_executor.model_runner:ModelRunner.forward"
FUSED_NORM = f"{_NORMS}:_forward_with_allreduce_fusion"
FUSION_APPLIES = "sglang.srt.layers.layer_boundary.residual.add_norm:flashinfer_ar_fusion_applies"
STATIC_SCALE = f"{_NORMS}:_fp8_static_input_scale"
NEXT_LINEAR = f"{_NORMS}:RMSNorm._quant_linear"

ALL = {
    **dict.fromkeys([ALL_REDUCE, IN_PLACE, *OUT_OF_PLACE], "self input_"),
    **dict.fromkeys([DESTROY, WARM_UP, STEP, f"{_GROUP}.graph_capture"], "self"),
    FUSED_NORM: "norm_module x residual post_residual_addition weight use_attn_tp_group",
    FUSION_APPLIES: "batch_size",
    STATIC_SCALE: "linear",
    NEXT_LINEAR: "",
    f"{_NORMS}:GemmaRMSNorm": "",
    "sglang.srt.environ:envs.SGLANG_ENABLE_DETERMINISTIC_INFERENCE": "",
    "sglang.srt.layers.dp_attention:is_dp_attention_enabled": "",
    "sglang.srt.layers.flashinfer_comm_fusion:uses_cutedsl_ar_fusion": "",
    "sglang.srt.layers.moe:post_experts_reduction_group": "",
    "sglang.srt.plugins.hook_registry:HookRegistry.register": "target hook hook_type",
    "sglang.srt.runtime_context:get_exec": "",
    "sglang.srt.runtime_context:get_parallel": "",
    "sglang.srt.runtime_context:get_schedule": "",
}
