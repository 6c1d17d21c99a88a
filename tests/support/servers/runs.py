"""Starting a server's engine from a test, and what the manual says that it will do."""

import json
import os
import re
import tempfile
from pathlib import Path

import pytest

from ..launch import run
from . import tokens

MANUAL = (Path(__file__).parents[3] / "docs" / "serving.md").read_text()
PROMPTS = tokens.prompts(2, 3, 5, 8)
DEVICES = [
    pytest.param("cpu", marks=pytest.mark.slow),
    pytest.param(0, id="gpu", marks=pytest.mark.gpu),
]
_OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "NCCL_IB_DISABLE": "1"}
_SGLANG = {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_FORCE_FUSED_OP_BACKEND": "torch"}
_VLLM = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    # These need FlashInfer, DeepGEMM, or a GPU for each rank.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
_NO_GPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_DISABLE_PYNCCL": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_NCCL_SO_PATH": os.devnull,  # Else it starts the NCCL that a CUDA build of torch brings.
}


def variables(device, folder):
    """For a process of either server: loopback only, and with caches of its own."""
    chosen = {name: str(folder / name) for name in ("VLLM_CACHE_ROOT", "SGLANG_CACHE_DIR")}
    if device == "cpu":
        # SGLang wants a processor for each rank, and is content with the same one.
        processors = "|".join([str(min(os.sched_getaffinity(0)))] * 4)
        chosen |= _NO_GPU | {"SGLANG_CPU_OMP_THREADS_BIND": processors}
    return _OFFLINE | _VLLM | _SGLANG | chosen


def checkpoint(family, device, folder):
    from . import checkpoints  # Only here, as it loads Transformers, which takes seconds.

    return str(checkpoints.save(family, folder, hidden=64 if device == "cpu" else 1024))


def run_engine(server, family, device, folder, *, env=(), prompts=PROMPTS, **settings):
    """What `support.SERVER_worker.engine` found, and its output as "log". It must exit cleanly."""
    result = Path(tempfile.mkdtemp(dir=folder)) / "result.json"
    job = {"model": checkpoint(family, device, folder), "prompts": prompts, "result": str(result)}
    arguments = "-m", f"support.{server}_worker.engine", json.dumps(job | settings)
    done = run(None, 1, *arguments, env=variables(device, folder) | dict(env), timeout=500)
    log = done.stdout + done.stderr
    result.with_name("log").write_text(log)
    assert done.returncode == 0, f"status {done.returncode}\n{log[-8000:]}"
    return json.loads(result.read_text()) | {"log": log}


def as_documented(row, column):
    """The calls of one step, by a cell of the manual's table that begins as "4 of 5"."""
    header = re.search(r"(?m)^\| Model \|.*", MANUAL)[0].split(" | ")
    cells = re.search(rf"(?m)^\| {re.escape(row)} \|.*", MANUAL)[0].split(" | ")
    cell = cells[[name.strip(" |") for name in header].index(column)]
    fused, total, fp8 = re.match(r"(\d) of (\d)(?:, (\d) to fp8)?", cell).groups(0)
    return {"fused": int(fused), "all-reduces": int(total), "to fp8": int(fp8)}


def as_counted(one_step):
    """The same, from each rank's counts, which must agree."""
    calls, *others = one_step
    assert all(each == calls for each in others)
    fused = sum(count for name, count in calls.items() if name.startswith("norm"))
    fp8 = sum(count for name, count in calls.items() if "fp8" in name)
    return {"fused": fused, "all-reduces": fused + calls.get("allreduce", 0), "to fp8": fp8}
