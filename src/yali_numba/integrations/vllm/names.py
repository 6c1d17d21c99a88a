"""What we use of vLLM beyond its plugin interface. This imports nothing until it is checked."""

import re
from functools import cache

from ..serving.hooks import Server

VLLM = Server("vLLM", "YALI_VLLM", "0.26, 0.35 or 0.36")
RELEASE = tuple(map(int, re.findall(r"\d+", VLLM.version)[:2]))

_LAYERS = "vllm.model_executor.layers"
_COMMUNICATOR = "vllm.distributed.device_communicators.cuda_communicator:CudaCommunicator"
_PASSES = "vllm.compilation.passes"
LOAD_MODEL = "vllm.v1.worker.gpu_worker:Worker.load_model"
STEP = "vllm.v1.worker.gpu_worker:Worker.execute_model"
GEMMA_HELPER = f"{_LAYERS}.fused_allreduce_gemma_rms_norm:fused_allreduce_gemma_rms_norm"
HAS_FLASHINFER_PATH = f"{_LAYERS}.fused_allreduce_gemma_rms_norm:_can_use_flashinfer"
NORM_KERNEL = "vllm._custom_ops:fused_add_rms_norm"
REDUCE_EXPERTS = f"{_LAYERS}.fused_moe.runner.moe_runner:MoERunner._maybe_reduce_final_output"
# Its norms, and what models call for a fused one. Each has the number that it adds to the weight.
_OF_TRANSFORMERS = "vllm.model_executor.models.transformers.fusers.rms_norm"
NORMS = {
    f"{_LAYERS}.layernorm:RMSNorm": 0.0,
    f"{_LAYERS}.layernorm:GemmaRMSNorm": 1.0,
    f"{_OF_TRANSFORMERS}:TPAwareRMSNorm": 0.0,
    f"{_OF_TRANSFORMERS}:TPAwareGemmaRMSNorm": 1.0,
}
HELPERS = {GEMMA_HELPER: 1.0}
if RELEASE >= (0, 35):
    HELPERS["vllm.models.common.ops.fused_allreduce_rms_norm:fused_allreduce_rms_norm"] = 0.0

# Without one of these, vLLM would never ask for our classes.
OF_THE_PLATFORM = {
    "vllm.platforms.cuda:CudaPlatform.get_device_communicator_cls": "",
    "vllm.platforms.cuda:CudaPlatform.get_pass_manager_cls": "",
    "vllm.platforms.cuda:CudaPlatform.apply_config_platform_defaults": "vllm_config",
    "vllm.platforms.cuda:CudaPlatform.check_and_update_config": "vllm_config",
}
_OF_A_WORKER = {
    f"{_COMMUNICATOR}.all_reduce": "self input_",
    f"{_COMMUNICATOR}.all_gather": "self input_ dim",
    f"{_COMMUNICATOR}.all_gatherv": "self input_ dim sizes",
    f"{_COMMUNICATOR}.reduce_scatter": "self input_ dim",
    f"{_COMMUNICATOR}.reduce_scatterv": "self input_ dim sizes",
    f"{_PASSES}.pass_manager:AllReduceFusionPass": "config",
    f"{_PASSES}.pass_manager:PostGradPassManager.configure": "self config",
    f"{_PASSES}.inductor_pass:get_pass_context": "",
    f"{_PASSES}.vllm_inductor_pass:VllmInductorPass": "config",
    **{f"{norm}.forward_native": "self x residual" for norm in NORMS},
    f"{_LAYERS}.linear:RowParallelLinear": "",
    NORM_KERNEL: "input residual weight epsilon",
    "vllm.compilation.wrapper:TorchCompileWithNoGuardsWrapper": "",
    "vllm.distributed.parallel_state:GroupCoordinator.graph_capture": "self",
    "vllm.ir:ops.fused_add_rms_norm": "",
    "vllm.ir:ops.rms_norm": "",
    LOAD_MODEL: "self",
    STEP: "self",
    HAS_FLASHINFER_PATH: "hidden_states tp_size",
    REDUCE_EXPERTS: "self states",
    **dict.fromkeys(HELPERS, "hidden_states residual norm"),
}


@cache
def check_worker() -> None:
    VLLM.require(_OF_A_WORKER)
