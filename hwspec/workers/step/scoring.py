"""Choosing the target's tokens from its pass, and verifying a chain of draft tokens against them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hwspec.sampling.logprobs import LogprobRows, compute_logprobs
from hwspec.sampling.sampler import Rows
from hwspec.workers.messages import Work
from hwspec.workers.step.drafts import NONE, AcceptanceRule, Batch, Candidates, Draft, DraftProbs, TargetPass
from hwspec.workers.step.indices import run_starts, spread
from hwspec.workers.step.model import StepModel, logits_at
from hwspec.workers.step.slots import Slots


@dataclass(frozen=True)
class Scored:
    """The target's token after each row's last known token, and after each of its draft tokens: N in all, packed.

    For the draft [a, b, c] and the target's tokens [a, b, x, y], two are accepted and the output is [a, b, x].
    """

    sizes: np.ndarray  # [B] host; 1 + the draft's width, or 0 within a prompt
    tokens: Tensor  # [N] device
    window_rows: Tensor  # [N] device; the token of the window that each follows
    logprobs: LogprobRows | None  # of `tokens`, if any request asks for them
    accepted: Tensor  # [B] device; a row's output is its first `accepted + 1` tokens

    @property
    def starts(self) -> np.ndarray:
        return run_starts(self.sizes)


@dataclass(frozen=True)
class _Places:
    """Where each of the N tokens to choose belongs. All but `sizes` are on the device."""

    sizes: np.ndarray  # [B] host
    widths: Tensor  # [B] the draft tokens of each batch row
    owner: Tensor  # [N] the batch row
    depth: Tensor  # [N] 0 after the last known token, and i after the i-th draft token
    slot: Tensor  # [N]
    window_row: Tensor  # [N]


class Scorer:
    """Turns the target's hidden states into tokens and logprobs."""

    def __init__(self, target: StepModel, slots: Slots, accept: AcceptanceRule | None, max_logit_rows: int) -> None:
        self._target, self._slots, self._accept, self._max_logit_rows = target, slots, accept, max_logit_rows

    def score(self, batch: Batch, target_pass: TargetPass, draft: Draft | None) -> Scored:
        """Choose a token at every place, and accept each chain as far as it agrees. A tree is verified afterwards."""
        places = self._places(batch, target_pass, draft)
        rows = self._sampler_rows(batch, target_pass, places, draft)
        candidates = self._candidates(draft, places, rows) if draft and not draft.tree else None
        probs = draft.probs if draft else None
        tokens, logprobs = self._choose(target_pass.hidden, places, rows, candidates, probs, self._most_logprobs(batch))
        if len(tokens):  # Ranks may round differently, so all of them take rank 0's tokens.
            tokens = self._target.group.broadcast(tokens)
        accepted = _count_accepted(tokens, candidates, places) if candidates else places.widths
        return Scored(places.sizes, tokens, places.window_row, logprobs, accepted)

    def score_prompts(self, work: Sequence[Work], target_pass: TargetPass) -> tuple[list[int], LogprobRows | None]:
        """The logprobs of the prompt token after each computed one: how many each item has, and all of them, packed."""
        slots = self._slots
        counts = [self._num_prompt_logprobs(item) for item in work]
        if not any(counts):
            return counts, None
        top = max(slots.admitted[item.slot].params.prompt_logprobs or 0 for item in work if item.prompt_logprobs)
        owner, offset = spread(np.array(counts))
        index = slots.upload(slot=[work[row].slot for row in owner], window_row=target_pass.first_rows[owner] + offset)
        following = slots.tokens[index.slot, target_pass.window.positions[index.window_row] + 1]
        parts = self._logits_in_parts(target_pass.hidden, index.window_row)
        return counts, _join([compute_logprobs(logits, following[part], top) for part, logits in parts])

    def _places(self, batch: Batch, target_pass: TargetPass, draft: Draft | None) -> _Places:
        widths = draft.widths if draft else np.zeros_like(batch.slot)
        sizes = batch.samples * (widths + 1)
        owner, depth = spread(sizes)
        last_known_row = target_pass.first_rows + batch.num_tokens - 1
        index = self._slots.upload(
            widths=widths, owner=owner, depth=depth, slot=batch.slot[owner], window_row=last_known_row[owner] + depth
        )
        return _Places(sizes, **vars(index))

    def _sampler_rows(self, batch: Batch, target_pass: TargetPass, places: _Places, draft: Draft | None) -> Rows:
        slots, window = self._slots, target_pass.window
        stages = slots.sampler.stages(batch.slot[batch.samples])
        rows = Rows(stages, window.max_context_len, places.slot, window.positions[places.window_row] + 1)
        if draft is None or draft.tree is None:
            return rows
        # Penalties must count a node's ancestors, and not the other nodes that stand before it in the slot.
        node = (places.depth - 1).clamp(min=0)
        lineage = draft.tree.ancestors[places.owner, node] & (places.depth[:, None] > 0)
        return replace(rows, branch=(slots.lengths[places.slot], lineage))

    def _candidates(self, chain: Draft, places: _Places, rows: Rows) -> Candidates:
        proposed = self._slots.tokens[places.slot, rows.positions]
        return Candidates(proposed, valid=places.depth < chain.counts[places.owner])

    def _choose(
        self,
        hidden: Tensor,
        places: _Places,
        rows: Rows,
        candidates: Candidates | None,
        probs: DraftProbs | None,
        top_logprobs: int | None,
    ) -> tuple[Tensor, LogprobRows | None]:
        """The target's token at each place, and its logprobs unless `top_logprobs` is None."""
        sampler, tokens, logprobs = self._slots.sampler, torch.empty_like(rows.positions), []
        for part, logits in self._logits_in_parts(hidden, places.window_row):
            some = rows[part]
            scores = sampler.scores(logits, some)
            if candidates and self._accept:
                offered = self._with_probs(candidates[part], probs, places, part) if probs else candidates[part]
                chosen = self._accept(sampler, scores, some, offered)
            else:
                chosen = sampler.sample(scores, some)
            tokens[part] = sampler.with_dead_ends(chosen, logits, some)
            if top_logprobs is not None:
                logprobs.append(compute_logprobs(logits, tokens[part].clamp(min=0), top_logprobs))
        return tokens, _join(logprobs)

    def _with_probs(self, candidates: Candidates, probs: DraftProbs, places: _Places, part: slice) -> Candidates:
        first = self._slots.upload(first=probs.first).first[places.owner[part]]
        # The place after a row's last draft token has no candidate, so any distribution will do for it.
        index = (first + places.depth[part]).clamp(0, len(probs.values) - 1)
        return replace(candidates, probs=probs.values[index], drawn=first != NONE)

    def _most_logprobs(self, batch: Batch) -> int | None:
        asked = [self._slots.admitted[slot].params.logprobs for slot in batch.slot[batch.samples].tolist()]
        return max((count for count in asked if count is not None), default=None)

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


def _count_accepted(tokens: Tensor, candidates: Candidates, places: _Places) -> Tensor:
    """[B]: each row accepts its chain up to the first place where the target chose another token."""
    agrees = candidates.valid & (tokens == candidates.tokens)
    ends = torch.where(agrees, places.widths[places.owner], places.depth)
    return places.widths.scatter_reduce(0, places.owner, ends, "amin")


def _join(parts: Sequence[LogprobRows]) -> LogprobRows | None:
    return LogprobRows(*(torch.cat(column) for column in zip(*parts, strict=True))) if parts else None
