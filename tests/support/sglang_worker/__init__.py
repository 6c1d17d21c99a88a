"""SGLang's own Python, without its packages of compiled kernels. Import this before SGLang."""

import torch
from transformers.utils import import_utils

from ..servers.absent import stand_in_for
from ..servers.calls import watch_comms

# It remembers the answers, so it will not take a stand-in for the package.
import_utils.is_torchvision_available(), import_utils.is_torchvision_v2_available()
stand_in_for("sgl_kernel", "gguf", "sentencepiece", "torchvision")
stand_in_for("sglang.srt.multimodal.exact_gpu_image_preprocess")
watch_comms()


def options(ranks):
    """SGLang's own all-reduce refuses ranks that share a GPU."""
    return {
        "tp_size": ranks,
        "device": "cuda" if torch.cuda.device_count() else "cpu",
        "disable_custom_all_reduce": True,
        "attention_backend": "torch_native",
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "skip_tokenizer_init": True,
        "disable_radix_cache": True,
        "disable_overlap_schedule": True,
        "max_total_tokens": 1024,
        "max_running_requests": 8,
    }
