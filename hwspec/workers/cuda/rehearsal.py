"""Dummy steps on a KV cache of one block, to measure memory and to compile kernels before the first request."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hwspec.sampling.logprobs import compute_logprobs
from hwspec.sampling.params import SamplingParams
from hwspec.sampling.sampler import Rows
from hwspec.workers.info import logit_rows
from hwspec.workers.messages import Admit
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.passes import pass_kinds
from hwspec.workers.step.model import logits_at
from hwspec.workers.step.slots import Slots

_COSTLIEST = SamplingParams(top_p=0.9, min_p=0.01, repetition_penalty=1.1, logit_bias={0: 1.0}, min_tokens=1)
_TOP_LOGPROBS = 20
# Beside the rows being sampled, a step can hold the previous rows' logits and scores, and a proposer's probabilities.
_HELD_LOGITS = 3
_HELD_STATES = 2  # copies of an EAGLE head's `Window.states`, while they are being put together
_SPLIT_CONTEXT = 256  # long enough for attention to split it


@torch.no_grad()
def run_largest_step(worker: ModelWorker) -> None:
    """Run a full window with as many logits as exist at once. A target also allocates its slots and samples.

    Every stage of sampling runs. A draft skips that: its target samples its logits, never at the same time as the
    target's own.
    """
    slots = _slots(worker, 1 if worker.is_draft else worker.max_num_seqs)
    slots.admit(Admit(slot=0, sequence_id=0, token_ids=(0,), num_prompt_tokens=1, params=_COSTLIEST, seed=0))
    state_width = pass_kinds(worker.spec)[0].state_width
    states = slots.lengths.new_empty(_HELD_STATES, worker.max_num_batched_tokens, state_width, dtype=torch.float32)
    hidden = _forward(worker, slots, worker.max_num_batched_tokens, with_embeds=True)
    del states
    first = slots.lengths.new_zeros(min(logit_rows(worker.max_num_seqs), worker.max_num_batched_tokens))
    logits = logits_at(worker, hidden, first)
    if worker.is_draft:
        return
    rows = Rows(slots.sampler.stages(np.array([0])), worker.max_model_len, first, first + 1)
    held = logits.new_empty(_HELD_LOGITS, *logits.shape)
    tokens = slots.sampler.sample(slots.sampler.scores(logits, rows), rows)
    compute_logprobs(logits, tokens.clamp(min=0), _TOP_LOGPROBS)
    del held


@torch.no_grad()
def warm_up(worker: ModelWorker, num_tokens: int) -> None:
    """Launch each variant of each kernel that windows of up to `num_tokens` tokens use."""
    slots = _slots(worker, 1)
    for tree_columns in {0, worker.tree_columns}:
        _forward(worker, slots, num_tokens, tree_columns=tree_columns)
        start = min(_SPLIT_CONTEXT, worker.max_model_len) - 1
        decoded = _forward(worker, slots, 1, start=start, tree_columns=tree_columns)
    first = slots.lengths.new_zeros(1)
    logits = logits_at(worker, decoded, first)
    for noisy in (None, first == 0):
        worker.sampling_ops.sample(logits, noisy, first, first)


def _slots(worker: ModelWorker, count: int) -> Slots:
    return Slots(replace(worker.describe(), max_num_seqs=count), worker.sampling_ops, worker.upload)


def _forward(
    worker: ModelWorker, slots: Slots, num_tokens: int, start: int = 0, tree_columns: int = 0, with_embeds: bool = False
) -> Tensor:
    """The costliest kind of pass over up to `num_tokens` tokens, in as few sequences as hold them.

    Every table points at block 0.
    """
    length, hidden_size = worker.max_model_len, worker.spec.hidden_size
    widths = np.minimum(num_tokens - np.arange(0, num_tokens, length), length)[: worker.max_num_seqs]
    starts = slots.lengths.new_full(widths.shape, start)
    window = slots.window(np.zeros_like(widths), starts, widths, start + int(widths[0]))

    def ones(*columns: int, dtype: torch.dtype) -> Tensor:
        return window.token_ids.new_ones(int(widths.sum()), *columns, dtype=dtype)

    if state_width := pass_kinds(worker.spec)[0].state_width:
        window = replace(window, states=ones(state_width, dtype=torch.float32))
    if tree_columns:
        window = replace(window, tree_mask=ones(tree_columns, dtype=torch.bool))
    if with_embeds:
        window = replace(window, embeds=ones(hidden_size, dtype=torch.float32), embeds_mask=ones(dtype=torch.bool))
    return worker.decoder.forward(window, worker.decoder.new_caches(1, worker.block_size))
