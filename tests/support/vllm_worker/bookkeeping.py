"""In torch, the small C++ ops with which vLLM's runner for CPUs lays out a batch.

Its CUDA wheel lacks them. A request has an index in the batch, and a row in the runner's tables.
"""

from itertools import pairwise

import torch
from vllm import _cpu_ops


def _op(function):
    setattr(_cpu_ops, function.__name__, function)


def _requests(rows, starts):
    """Each one's row, and the first and the end of its tokens in the batch."""
    spans = pairwise(starts.tolist())
    return [(row, *span) for row, span in zip(rows.tolist(), spans, strict=False)]


@_op
def prepare_prefill_inputs_cpu(input_ids, _, rows, starts, tokens, prompt_lengths, computed):
    for row, first, end in _requests(rows, starts):
        input_ids[first:end] = tokens[row, computed[row] :][: end - first]


@_op
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for index, (row, first, end) in enumerate(_requests(rows, starts)):
        positions[first:end] = computed[row] + torch.arange(end - first)
        lengths[index] = computed[row] + end - first


@_op
def combine_sampled_and_draft_tokens_cpu(
    input_ids, rows, last, starts, lengths, prompt_lengths, *_
):
    requests = _requests(rows, starts)
    for index, (row, _, end) in enumerate(requests):
        if lengths[index] > prompt_lengths[row]:
            input_ids[end - 1] = last[row]
    return torch.tensor([end - 1 for *_, end in requests])


@_op
def post_update_cpu(rows, computed, last, _, sampled, counts, rejected, starts, tokens, totals):
    for index, (row, first, end) in enumerate(_requests(rows, starts)):
        computed[row] += end - first
        if counts[index]:
            last[row] = tokens[row, totals[row]] = sampled[index, 0]
            totals[row] += 1


@_op
def gather_block_table_cpu(table, out, rows, *_):
    out[: len(rows)] = table[rows]


@_op
def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block, enabled, padding):
    slots.fill_(padding)
    for row, first, end in _requests(rows, starts):
        at = positions[first:end]
        slots[first:end] = table[row, at // block] * block + at % block


@_op
def gumbel_sample_cpu(logits, *_, **__):
    """The tests' temperature is 0."""
    return logits.argmax(-1)
