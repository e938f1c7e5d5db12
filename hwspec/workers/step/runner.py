"""The one step: propose, score, accept. Plain decoding is the same step with no draft."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from hwspec.ops.window import Window
from hwspec.sampling.logprobs import LogprobRows, compute_logprobs
from hwspec.sampling.sampler import Rows
from hwspec.workers.info import logit_rows
from hwspec.workers.messages import Step, StepResult, Work
from hwspec.workers.step.drafts import AcceptanceRule, Batch, Candidates, Draft, Proposer, Verified
from hwspec.workers.step.results import PendingResult
from hwspec.workers.step.slots import Slots, spread
from hwspec.workers.step.stopwatch import Stopwatch
from hwspec.workers.step.tree import Tree

if TYPE_CHECKING:
    from hwspec.workers.model_worker import ModelWorker


@dataclass(frozen=True)
class _Scored:
    """The target's token after a row's last known token and after each of its draft tokens, packed row after row."""

    sizes: np.ndarray  # [B] host; 0 within a prompt
    tokens: Tensor  # [sum(sizes)]
    window_rows: Tensor  # [sum(sizes)] the token of the window that each follows
    logprobs: Sequence[Tensor]  # the fields of a `LogprobRows`, or nothing
    accepted: Tensor  # [B] a row's output is its first `accepted + 1` tokens

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes


class StepRunner:
    """Runs steps on a target. Every shape here comes from the host, so nothing is read back before `collect`."""

    def __init__(
        self,
        target: ModelWorker,
        proposer: Proposer | None = None,
        accept: AcceptanceRule | None = None,
        draft: ModelWorker | None = None,
    ) -> None:
        """`draft` is the worker, if any, whose cache shares the target's block ids."""
        info = target.describe()
        self._target, self._proposer, self._accept = target, proposer, accept
        self._caches = [target] if draft is None else [target, draft]
        self._slots = Slots(info, target.sampling_ops, target.upload)
        self._logit_rows = logit_rows(info.max_num_seqs)
        self._pending: deque[PendingResult | None] = deque()

    @torch.no_grad()
    def submit(self, step: Step) -> None:
        stopwatch = Stopwatch(self._slots.tokens.device)
        for slot in step.release:
            self._slots.release(slot)
        for worker in self._caches:
            if step.swap_out:
                worker.swap_out(step.swap_out)
            if step.swap_in:
                worker.swap_in(step.swap_in)
        for admit in step.admit:
            self._slots.admit(admit)
        self._slots.extend_tables(step.work)
        self._pending.append(self._compute(step.work, stopwatch) if step.work else None)

    def collect(self) -> StepResult:
        if not self._pending:
            raise RuntimeError("collect() needs a submitted step")
        pending = self._pending.popleft()
        return pending.wait() if pending else StepResult([])

    def _compute(self, work: Sequence[Work], stopwatch: Stopwatch) -> PendingResult:
        slots, batch = self._slots, Batch.of(work)
        proposer, speculates = self._proposer, batch.speculates
        stopwatch.mark()
        draft = proposer.propose(batch, slots) if proposer and speculates else None
        stopwatch.mark()
        draft = draft if draft and draft.widths.any() else None
        widths = draft.widths if draft else np.zeros_like(batch.slot)

        (slot_ids,) = slots.upload(batch.slot)
        max_context = int((batch.max_context + widths).max())
        starts, sizes, tree = slots.computed[slot_ids], batch.num_tokens + widths, draft.tree if draft else None
        window = slots.with_embeds(slots.window(batch.slot, starts, sizes, max_context), batch.slot, batch.starts)
        if tree:
            window = tree.shape(window, slots, np.arange(len(work)), widths)
        hidden = torch.as_tensor(self._target.forward(window))

        scored = self._score(batch, window, hidden, draft, batch.samples * (widths + 1))
        verified = Verified(hidden, np.cumsum(sizes) - sizes, starts, sizes)
        if tree:
            scored, verified = self._straighten(batch, tree, scored, verified)
        self._advance(batch, scored)
        if proposer and (speculates or batch.head_follows.any()):
            proposer.observe(batch, slots, verified)

        num_prompt_rows, prompt_logprobs = self._score_prompts(work, window, hidden)
        counts = [scored.accepted, draft.counts if draft else scored.accepted, slots.draft_computed[slot_ids]]
        stopwatch.mark()
        return PendingResult(
            sequences=[slots.admitted[item.slot] for item in work],
            num_scored=scored.sizes.tolist(),
            num_prompt_rows=num_prompt_rows,
            looked_up=draft.looked_up.tolist() if draft and draft.looked_up is not None else [False] * len(work),
            has_logprobs=bool(scored.logprobs),
            stopwatch=stopwatch,
            download=self._target.download([*counts, scored.tokens, *scored.logprobs, *prompt_logprobs]),
        )

    def _score(self, batch: Batch, window: Window, hidden: Tensor, draft: Draft | None, sizes: np.ndarray) -> _Scored:
        slots, sampler = self._slots, self._slots.sampler
        owner, depth = spread(sizes)
        first_row = np.cumsum(window.query_lens) - sizes
        widths = np.maximum(sizes - 1, 0)
        draft_row = np.minimum((np.cumsum(widths) - widths)[owner] + depth, widths.sum() - 1)
        accepted, owners, depths, slot_ids, window_rows, draft_rows = slots.upload(
            widths, owner, depth, batch.slot[owner], first_row[owner] + depth, draft_row
        )
        positions = window.positions[window_rows] + 1
        rows = Rows(sampler.stages(batch.slot[batch.samples]), window.max_context_len, slot_ids, positions)
        asked = [slots.admitted[slot].params.logprobs for slot in batch.slot[batch.samples].tolist()]
        top = max((count for count in asked if count is not None), default=None)
        chain = None if draft is None or draft.tree else draft
        if chain:
            proposed, valid = slots.tokens[slot_ids, positions], depths < chain.counts[owners]
        elif draft and draft.tree:
            lineage = draft.tree.ancestors[owners, (depths - 1).clamp(min=0)] & (depths[:, None] > 0)
            rows = replace(rows, branch=(slots.lengths[slot_ids], lineage))

        tokens, logprobs = torch.empty_like(positions), []
        for part, logits in self._logits(hidden, window_rows):
            some = rows[part]
            scores = sampler.scores(logits, some)
            if chain and self._accept:
                probs = None if chain.probs is None else chain.probs[draft_rows[part]]
                tokens[part] = self._accept(sampler, scores, some, Candidates(proposed[part], valid[part], probs))
            else:
                tokens[part] = sampler.sample(scores, some)
            if top is not None:
                logprobs.append(compute_logprobs(logits, tokens[part].clamp(min=0), top))

        if len(tokens):  # ranks never count on agreeing by equal arithmetic
            tokens = self._target.group.broadcast(tokens)
        if chain:  # a row accepts its draft up to the first position where the target chose otherwise
            stops = torch.where(valid & (tokens == proposed), accepted[owners], depths)
            accepted = accepted.scatter_reduce(0, owners, stops, "amin")
        return _Scored(sizes, tokens, window_rows, _join(logprobs), accepted)

    def _straighten(self, batch: Batch, tree: Tree, scored: _Scored, verified: Verified) -> tuple[_Scored, Verified]:
        """Turn each tree into the chain of its accepted path: in the results, the slots' tokens and the cache."""
        slots, depths, moves = self._slots, np.maximum(scored.sizes - 1, 0) // tree.topk, None
        owner, level = spread(depths)
        slot_ids, starts, owners, levels = slots.upload(batch.slot, scored.starts, owner, level)
        known = slots.lengths[slot_ids]
        columns = torch.arange(tree.parents.shape[1] + 1, device=known.device)
        entries = (known[:, None] + columns[:-1]).clamp(max=slots.tokens.shape[1] - 1)
        chosen = scored.tokens[(starts[:, None] + columns).clamp(max=len(scored.tokens) - 1)]
        accepted, path = tree.accepted_path(slots.tokens[slot_ids[:, None], entries], chosen)

        nodes = path[owners, levels]
        if slots.on_host:
            moving = (levels < accepted[owners]) & (nodes != levels)
            owners, levels, nodes = owners[moving], levels[moving], nodes[moving]
        order = torch.arange(len(scored.tokens), device=known.device)
        if len(owners):
            order[starts[owners] + 1 + levels] = starts[owners] + 1 + nodes
            moved, sources, destinations = slot_ids[owners], known[owners] + nodes, known[owners] + levels
            slots.tokens[moved, destinations] = slots.tokens[moved, sources]
            moves = slots.cache_rows(moved, sources), slots.cache_rows(moved, destinations)
            self._target.move_kv(*moves)
        window_order = torch.arange(len(verified.hidden), device=known.device)
        window_order[scored.window_rows] = scored.window_rows[order]
        logprobs = [field[order] for field in scored.logprobs]
        return (
            replace(scored, tokens=scored.tokens[order], logprobs=logprobs, accepted=accepted),
            replace(verified, most_kept=batch.num_tokens + depths, order=window_order, moves=moves),
        )

    def _advance(self, batch: Batch, scored: _Scored) -> None:
        slots, sampling = self._slots, np.flatnonzero(batch.samples)
        slot_ids, num_tokens, rows, sampling_slots, starts = slots.upload(
            batch.slot, batch.num_tokens, sampling, batch.slot[sampling], scored.starts[sampling]
        )
        slots.computed.index_add_(0, slot_ids, num_tokens + scored.accepted)
        last = slots.computed[sampling_slots]
        slots.tokens[sampling_slots, last] = scored.tokens[starts + scored.accepted[rows]].clamp(min=0)
        slots.lengths[sampling_slots] = last + 1

    def _score_prompts(
        self, work: Sequence[Work], window: Window, hidden: Tensor
    ) -> tuple[list[int], Sequence[Tensor]]:
        """Where wanted, the logprobs of the prompt token after each computed one: how many for each item, and all."""
        counts, top = [0] * len(work), 0
        for index, item in enumerate(work):
            if item.prompt_logprobs:
                sequence = self._slots.admitted[item.slot]
                start = item.max_context - item.num_tokens
                counts[index] = max(0, min(item.num_tokens, sequence.num_prompt_tokens - 1 - start))
                top = max(top, sequence.params.prompt_logprobs or 0)
        if not any(counts):
            return counts, ()
        owner, offset = spread(np.array(counts))
        first_row = np.cumsum(window.query_lens) - window.query_lens
        slot_ids, rows = self._slots.upload([work[index].slot for index in owner], first_row[owner] + offset)
        following = self._slots.tokens[slot_ids, window.positions[rows] + 1]
        parts = [compute_logprobs(logits, following[part], top) for part, logits in self._logits(hidden, rows)]
        return counts, _join(parts)

    def _logits(self, hidden: Tensor, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(rows), self._logit_rows):
            part = slice(start, start + self._logit_rows)
            yield part, logits_at(self._target, hidden, rows[part])


def logits_at(worker: ModelWorker, hidden: Tensor, rows: Tensor) -> Tensor:
    """float32 [N, V] on the device of `rows`: the worker's logits for those rows of what its `forward` returned."""
    if worker.state_layers:
        hidden = hidden[:, : worker.spec.hidden_size]
    return torch.as_tensor(worker.logits(hidden[rows.to(hidden.device)])).to(rows.device, torch.float32)


def _join(parts: Sequence[LogprobRows]) -> list[Tensor]:
    return [torch.cat(column) for column in zip(*parts, strict=True)]
