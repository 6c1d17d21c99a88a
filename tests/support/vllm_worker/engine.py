"""Runs one whole engine: `python -m support.vllm_worker.engine JOB`, where JOB is JSON."""

import json
import sys
from pathlib import Path

from ..servers.tokens import STEPS
from . import HAS_GPU

# isort: split
from vllm import LLM, SamplingParams


def options(*, compiles=True, ranks=2):
    """vLLM's own all-reduce refuses ranks that share a GPU."""
    compilation = {} if compiles else {"mode": 0}
    chosen = {
        "tensor_parallel_size": ranks,
        "distributed_executor_backend": "mp",
        "disable_custom_all_reduce": True,
        "attention_backend": "TRITON_ATTN",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": 512,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 1024,
        "compilation_config": compilation,
        "kernel_config": {"enable_jit_warmup": False},
        "enable_extensible_kv_cache": False,
    }
    if HAS_GPU:
        compilation["cudagraph_capture_sizes"] = [1, 8]
        memory = {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 64 << 20}
        return chosen | memory | {"worker_cls": f"{__package__}.on_one_gpu.Worker"}
    compilation |= {"cudagraph_mode": "NONE", "custom_ops": ["none"]}
    return chosen | {
        "worker_cls": f"{__package__}.on_the_cpu.Worker",
        "async_scheduling": False,
        "ir_op_priority": {
            op: ["native"] for op in ("rms_norm", "fused_add_rms_norm", "rotary_embedding")
        },
    }


def _answers(llm, prompts, steps=STEPS):
    greedy = SamplingParams(
        temperature=0, max_tokens=steps, ignore_eos=True, logprobs=2, detokenize=False
    )
    made = llm.generate([{"prompt_token_ids": each} for each in prompts], greedy, use_tqdm=False)
    return [
        [
            [token, *sorted((each.logprob for each in odds.values()), reverse=True)[:2]]
            for token, odds in zip(one.outputs[0].token_ids, one.outputs[0].logprobs, strict=True)
        ]
        for one in made
    ]


def main(model, prompts, result, alone=False, resumed=(), more=(), **settings):
    llm = LLM(model, **options(**settings) | dict(more))
    config = llm.llm_engine.vllm_config.compilation_config
    found = {"mode": config.mode.name, "graphs": config.cudagraph_mode.name}
    llm.collective_rpc("take_calls")
    _answers(llm, [prompts[0] * 9], 1)  # No CUDA graph is so long, and a replay is not counted.
    found["one_step"] = llm.collective_rpc("take_calls")
    found["together"] = _answers(llm, prompts)
    found["alone"] = [_answers(llm, [prompt])[0] for prompt in prompts if alone]
    found["resumed"] = _answers(llm, resumed, 1) if resumed else []
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
