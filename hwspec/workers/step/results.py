"""Turning a step's tensors into its `StepResult`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hwspec.sampling.logprobs import LogprobRows
from hwspec.sampling.sampler import NO_TOKEN_LEFT
from hwspec.workers.messages import Admit, StepResult, TokenLogprobs, WorkResult
from hwspec.workers.step.stopwatch import Stopwatch


@dataclass(frozen=True)
class ResultTensors:
    """What a step leaves on the device for the driver. N is the number of tokens that the target chose."""

    accepted: Tensor  # [B] draft tokens
    drafted: Tensor  # [B] real draft tokens, without leaves
    draft_computed: Tensor  # [B]
    tokens: Tensor  # [N] packed
    logprobs: LogprobRows | None  # of `tokens`
    prompt_logprobs: LogprobRows | None

    def download(
        self, start: Callable[[Sequence[Tensor]], Callable[[], Sequence[Tensor]]]
    ) -> Callable[[], ResultTensors]:
        """Start one copy of them all with `ModelWorker.download`. The function returned waits for it."""
        counts_and_tokens = self.accepted, self.drafted, self.draft_computed, self.tokens
        sizes = [len(tensor) for tensor in counts_and_tokens]
        wait = start([torch.cat(counts_and_tokens), *(self.logprobs or ()), *(self.prompt_logprobs or ())])
        has_logprobs, has_prompt_logprobs = bool(self.logprobs), bool(self.prompt_logprobs)

        def on_host() -> ResultTensors:
            joined, *rest = wait()
            accepted, drafted, draft_computed, tokens = joined.split_with_sizes(sizes)
            size = len(LogprobRows._fields)
            logprobs = LogprobRows(*rest[:size]) if has_logprobs else None
            prompt_logprobs = LogprobRows(*rest[-size:]) if has_prompt_logprobs else None
            return ResultTensors(accepted, drafted, draft_computed, tokens, logprobs, prompt_logprobs)

        return on_host


@dataclass(frozen=True)
class PendingResult:
    """A submitted step: what the host knew then, and the way to the rest."""

    sequences: Sequence[Admit]  # [B]
    num_scored: Sequence[int]  # [B] rows of the packed tokens and logprobs
    num_prompt_rows: Sequence[int]  # [B] rows of the packed prompt logprobs
    num_leaves: Sequence[int]  # [B]
    accepted_leaves: Sequence[int]  # [B]
    free_sources: Sequence[int | None]  # [B]
    grammar_faults: Sequence[str | None]  # [B] of any place that was scored
    proposer_seconds: tuple[float, ...]
    stopwatch: Stopwatch  # marked before and after proposing, and at the end
    wait_for_tensors: Callable[[], ResultTensors]

    def wait(self) -> StepResult:
        host = self.wait_for_tensors()
        accepted, drafted, draft_computed = host.accepted.tolist(), host.drafted.tolist(), host.draft_computed.tolist()
        tokens, results = host.tokens.tolist(), []
        row = prompt_row = 0
        for index, sequence in enumerate(self.sequences):
            params, num_prompt_rows = sequence.params, self.num_prompt_rows[index]
            kept = slice(row, row + min(accepted[index] + 1, self.num_scored[index]))
            logprobs = prompt_logprobs = None
            if host.logprobs and params.logprobs is not None:
                logprobs = _unpack(host.logprobs, kept, params.logprobs)
            if host.prompt_logprobs and num_prompt_rows and params.prompt_logprobs is not None:
                rows = slice(prompt_row, prompt_row + num_prompt_rows)
                prompt_logprobs = _unpack(host.prompt_logprobs, rows, params.prompt_logprobs)
            results.append(
                WorkResult(
                    sequence_id=sequence.sequence_id,
                    token_ids=tokens[kept],
                    draft_width=max(self.num_scored[index] - 1, 0),
                    num_drafted=drafted[index],
                    num_leaves=self.num_leaves[index],
                    accepted_leaves=self.accepted_leaves[index],
                    free_source=self.free_sources[index],
                    num_draft_computed=draft_computed[index],
                    logprobs=logprobs,
                    prompt_logprobs=prompt_logprobs,
                    grammar_fault=self.grammar_faults[index] if NO_TOKEN_LEFT in tokens[kept] else None,
                )
            )
            row += self.num_scored[index]
            prompt_row += num_prompt_rows
        before, proposing, after = self.stopwatch.laps()
        return StepResult(results, before + proposing + after, proposing, self.proposer_seconds)


def _unpack(packed: LogprobRows, rows: slice, top: int) -> list[TokenLogprobs]:
    columns = packed.token_ids[rows, : top + 1], packed.logprobs[rows, : top + 1], packed.ranks[rows]
    # A token that ties with the last one listed, but is not listed itself, ranks after it.
    return [
        list(zip(ids, values, [rank if ids[0] in ids[1:] else max(rank, len(ids)), *range(1, len(ids))], strict=True))
        for ids, values, rank in zip(*(column.tolist() for column in columns), strict=True)
    ]
