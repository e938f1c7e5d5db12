"""Choosing the target's tokens from its pass, and verifying a chain of draft tokens against them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwspec.ops.window import Window
from hwspec.sampling.logprobs import LogprobRows, compute_logprobs
from hwspec.sampling.sampler import READS_HISTORY, Rows, Stage
from hwspec.workers.messages import Work
from hwspec.workers.step.drafts import NONE, AcceptanceRule, Batch, Candidates, TargetPass
from hwspec.workers.step.indices import Arrays, Indices, spread
from hwspec.workers.step.leaves import Leaves
from hwspec.workers.step.model import StepModel, logits_at
from hwspec.workers.step.slots import Slots, as_tensor
from hwspec.workers.step.tree import Tree


class Scored(NamedTuple):
    """The target's token after each row's last known token, and after each of its draft tokens: N in all, packed.

    For the draft [a, b, c] and the target's tokens [a, b, x, y], two are accepted and the output is [a, b, x].
    """

    tokens: Tensor  # [N] device; 1 + the draft's width for each row, and none within a prompt
    logprobs: LogprobRows | None  # of `tokens`, if any request asks for them
    accepted: Tensor  # [B] device; a row's output is its first `accepted + 1` tokens
    accepted_leaves: np.ndarray | None = None  # [B] host; 1 where the last accepted token was a leaf


@dataclass(frozen=True)
class ScoringShape:
    stages: Stage
    top_logprobs: int | None  # None if no request asks for logprobs


def place_arrays(batch: Batch, draft_widths: np.ndarray) -> Arrays:
    """Where each of the N tokens to choose belongs."""
    owner, depth = spread(batch.samples * (draft_widths + 1))
    last_known_row = np.cumsum(batch.num_tokens + draft_widths) - draft_widths - 1
    return {
        "draft_width": draft_widths,  # [B]
        "place_owner": owner,  # the batch row
        "place_depth": depth,  # 0 after the last known token, and i after the i-th draft token
        "place_slot": batch.slot[owner],
        "place_row": last_known_row[owner] + depth,  # the token of the window that it follows
    }


class Scorer:
    """Turns the target's hidden states into tokens and logprobs."""

    def __init__(self, target: StepModel, slots: Slots, accept: AcceptanceRule | None, max_logit_rows: int) -> None:
        self._target, self._slots, self._accept, self._max_logit_rows = target, slots, accept, max_logit_rows

    def shape(self, batch: Batch) -> ScoringShape:
        sampling = batch.slot[batch.samples]
        asked = [self._slots.admitted[slot].params.logprobs for slot in sampling.tolist()]
        most = max((count for count in asked if count is not None), default=None)
        return ScoringShape(self._slots.sampler.stages(sampling), most)

    def score(
        self, shape: ScoringShape, given: Indices, window: Window, hidden: Tensor, tree: Tree | Leaves | None
    ) -> Scored:
        """Choose a token at every place, and accept each chain as far as it agrees. Branches are verified later.

        It is given `place_arrays`. With chains it is given their `counts` too, and any `probs` and `first_prob`.
        """
        rows = self._sampler_rows(shape.stages, given, window, tree)
        candidates = None if given.get("counts") is None else self._candidates(given, rows)
        tokens, logprobs = self._choose(hidden, given, rows, candidates, shape.top_logprobs)
        if len(tokens):  # Ranks may round differently, so all of them take rank 0's tokens.
            tokens = self._target.group.broadcast(tokens)
        accepted = _count_accepted(self._slots, tokens, candidates, given) if candidates else given.draft_width
        return Scored(tokens, logprobs, accepted)

    def score_prompts(self, work: Sequence[Work], target_pass: TargetPass) -> tuple[list[int], LogprobRows | None]:
        """The logprobs of the prompt token after each computed one: how many each item has, and all of them, packed."""
        slots = self._slots
        counts = [self._num_prompt_logprobs(item) for item in work]
        if not any(counts):
            return counts, None
        top = max(slots.admitted[item.slot].params.prompt_logprobs or 0 for item in work if item.prompt_logprobs)
        owner, offset = spread(np.array(counts))
        index = slots.upload(
            slot=[work[row].slot for row in owner],
            owner=owner,
            offset=offset,
            window_row=target_pass.first_rows[owner] + offset,
        )
        following = slots.tokens[index.slot, target_pass.starts[index.owner] + index.offset + 1]
        parts = self._logits_in_parts(target_pass.hidden, index.window_row)
        return counts, _join([compute_logprobs(logits, following[part], top) for part, logits in parts])

    def _sampler_rows(self, stages: Stage, given: Indices, window: Window, tree: Tree | Leaves | None) -> Rows:
        positions, place_row = self._slots.for_indexing(window.positions, given.place_row)
        rows = Rows(stages, window.max_context_len, given.place_slot, as_tensor(positions[place_row] + 1))
        if tree is None or not stages & READS_HISTORY:
            return rows
        # Penalties must count a node's ancestors, and not the other nodes that stand before it in the slot.
        node = (given.place_depth - 1).clamp(min=0)
        lineage = tree.ancestors[given.place_owner, node] & (given.place_depth[:, None] > 0)
        return replace(rows, branch=(self._slots.lengths[given.place_slot], lineage))

    def _candidates(self, given: Indices, rows: Rows) -> Candidates:
        tokens, slot, positions = self._slots.for_indexing(self._slots.tokens, given.place_slot, rows.positions)
        depth, counts, owner = self._slots.for_indexing(given.place_depth, given.counts, given.place_owner)
        return Candidates(as_tensor(tokens[slot, positions]), valid=as_tensor(depth < counts[owner]))

    def _choose(
        self, hidden: Tensor, given: Indices, rows: Rows, candidates: Candidates | None, top_logprobs: int | None
    ) -> tuple[Tensor, LogprobRows | None]:
        """The target's token at each place, and its logprobs unless `top_logprobs` is None."""
        sampler, tokens, logprobs = self._slots.sampler, torch.empty_like(rows.positions), []
        for part, logits in self._logits_in_parts(hidden, given.place_row):
            some = rows[part]
            scores = sampler.scores(logits, some)
            if candidates and self._accept:
                chosen = self._accept(sampler, scores, some, _with_probs(candidates[part], given, part))
            else:
                chosen = sampler.sample(scores, some)
            tokens[part] = sampler.with_dead_ends(chosen, logits, some)
            if top_logprobs is not None:
                logprobs.append(compute_logprobs(logits, tokens[part].clamp(min=0), top_logprobs))
        return tokens, _join(logprobs)

    def _num_prompt_logprobs(self, item: Work) -> int:
        if not item.prompt_logprobs:
            return 0
        start = item.max_context - item.num_tokens
        return max(0, min(item.num_tokens, self._slots.admitted[item.slot].num_prompt_tokens - 1 - start))

    def _logits_in_parts(self, hidden: Tensor, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """A few rows at a time, since the logits of a whole window could take gigabytes."""
        for start in range(0, len(rows), self._max_logit_rows):
            part = slice(start, start + self._max_logit_rows)
            yield part, logits_at(self._target, hidden, rows[part])


def _with_probs(candidates: Candidates, given: Indices, part: slice) -> Candidates:
    if (probs := given.get("probs")) is None:
        return candidates
    first = given.first_prob[given.place_owner[part]]
    # The place after a row's last draft token has no candidate, so any distribution will do for it.
    index = (first + given.place_depth[part]).clamp(0, len(probs) - 1)
    return replace(candidates, probs=probs[index], drawn=first != NONE)


def _count_accepted(slots: Slots, tokens: Tensor, candidates: Candidates, given: Indices) -> Tensor:
    """[B]: each row accepts its chain up to the first place where the target chose another token."""
    chosen, proposed, valid = slots.for_indexing(tokens, candidates.tokens, candidates.valid)
    widths, owner, depth = slots.for_indexing(given.draft_width, given.place_owner, given.place_depth)
    agrees = valid & (chosen == proposed)
    ends = agrees * widths[owner] + ~agrees * depth
    return given.draft_width.scatter_reduce(0, given.place_owner, as_tensor(ends), "amin")


def _join(parts: Sequence[LogprobRows]) -> LogprobRows | None:
    return LogprobRows(*(torch.cat(column) for column in zip(*parts, strict=True))) if parts else None
