"""Runs one whole engine: `python -m support.sglang_worker.engine JOB`, where JOB is JSON."""

import json
import multiprocessing
import sys
from collections import Counter
from pathlib import Path

import sglang
from sglang.srt.managers.scheduler_components import weight_updater
from sglang.srt.runtime_context import get_parallel

from ..servers.calls import CALLS
from ..servers.tokens import STEPS
from . import options


def _save_calls(self, params):
    Path(params["folder"], f"calls{get_parallel().tp_rank}").write_text(json.dumps(Counter(CALLS)))
    CALLS.clear()


# SGLang takes calls for only a few methods.
weight_updater.SchedulerWeightUpdaterManager.save_sharded_model = _save_calls


def _answers(engine, prompts, steps=STEPS):
    greedy = {"temperature": 0, "max_new_tokens": steps, "ignore_eos": True}
    made = engine.generate(
        input_ids=prompts, sampling_params=greedy, return_logprob=True, top_logprobs_num=2
    )
    return [
        [
            [token, best[0], second[0]]
            for token, (best, second) in zip(
                one["output_ids"], one["meta_info"]["output_top_logprobs"], strict=True
            )
        ]
        for one in made
    ]


def main(model, prompts, result, alone=False, ranks=2, more=()):
    engine, folder = (
        sglang.Engine(model_path=model, **options(ranks) | dict(more)),
        Path(result).parent,
    )
    try:
        engine.collective_rpc("save_sharded_model", folder=str(folder))
        _answers(engine, prompts[:1], 1)
        engine.collective_rpc("save_sharded_model", folder=str(folder))
        counts = [json.loads((folder / f"calls{rank}").read_text()) for rank in range(ranks)]
        found = {"one_step": counts, "together": _answers(engine, prompts)}
        found["alone"] = [_answers(engine, [prompt])[0] for prompt in prompts if alone]
        Path(result).write_text(json.dumps(found))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    # SGLang asks for fresh processes, and each would take 15 s to import it again.
    multiprocessing.set_start_method = lambda method, force: None
    main(**json.loads(sys.argv[1]))
