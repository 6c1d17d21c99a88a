"""vLLM's own Python, with a GPU or with none. Import this before vLLM.

With none, its extension modules are left out, as they need a driver, and it is told that it has
an H100. What is written in Python runs unchanged.
"""

import re
import sys
import types
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from ..servers.calls import watch_comms

HAS_GPU = torch.cuda.device_count() > 0  # This starts no CUDA context, so the process may fork.


def _stand_in_for_the_extensions():
    for name in "_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C":
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)
    for name in "cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8":
        torch.library.define(f"_C::{name}", "(int capability) -> bool")
        torch.library.impl(f"_C::{name}", "CompositeImplicitAutograd", lambda capability: True)
    # Layers and passes look the kernels up by name. Nothing is behind these, so a call would raise.
    passes = Path(find_spec("vllm").origin).parent / "compilation" / "passes"
    source = "".join(path.read_text() for path in passes.rglob("*.py"))
    wanted = {*re.findall(r"torch\.ops\._C\.(\w+)\.default", source), "gelu_tanh_and_mul"}
    for name in wanted:
        if "fp4" not in name:  # vLLM takes these for optional, and asks more of those it finds.
            torch.library.define(f"_C::{name}", "() -> ()")


def _pretend_to_be_an_h100():
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.get_device_name = lambda device=None: "NVIDIA H100"
    torch.cuda.is_current_stream_capturing = lambda: False
    platforms = import_module("vllm.platforms")
    platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    platform = type(platforms.current_platform)
    platform.dispatch_key = "CPU"  # vLLM registers its Python ops for this key alone.
    platform.is_pin_memory_available = classmethod(lambda cls: False)
    platform.num_compute_units = classmethod(lambda cls, device_id=0: 132)
    platform.get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)


def _put_groups_on_the_cpu():
    """vLLM names a GPU for each, whatever the machine has."""
    module = import_module("vllm.distributed.device_communicators.base_device_communicator")
    make = module.DeviceCommunicatorBase.__init__

    def make_on_the_cpu(self, cpu_group, device, *rest, **keywords):
        make(self, cpu_group, torch.device("cpu"), *rest, **keywords)

    module.DeviceCommunicatorBase.__init__ = make_on_the_cpu


watch_comms()
if not HAS_GPU:
    _stand_in_for_the_extensions()
    _pretend_to_be_an_h100()
    _put_groups_on_the_cpu()
# It would inspect a model's class in a new process, which is slow and has no stand-ins.
import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda work: work()
