"""Turning a step's tensors into its `StepResult`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from hwspec.sampling.logprobs import LogprobRows
from hwspec.workers.messages import Admit, StepResult, TokenLogprobs, WorkResult
from hwspec.workers.step.stopwatch import Stopwatch


@dataclass(frozen=True)
class PendingResult:
    """A submitted step: what the host knew then, and the way to the rest."""

    sequences: Sequence[Admit]  # [B]
    num_scored: Sequence[int]  # [B] rows of the packed tokens and logprobs
    num_prompt_rows: Sequence[int]  # [B] rows of the packed prompt logprobs
    looked_up: Sequence[bool]  # [B]
    has_logprobs: bool
    stopwatch: Stopwatch  # marked before and after proposing, and at the end
    # Waits, and gives: accepted [B], drafted [B], draft_computed [B], the packed tokens, then the tensors of a
    # `LogprobRows` for those tokens and of another for the prompts, each only if it was asked for.
    download: Callable[[], Sequence[Tensor]]

    def wait(self) -> StepResult:
        tensors = self.download()
        accepted, drafted, draft_computed, tokens = (tensor.tolist() for tensor in tensors[:4])
        results = []
        row = prompt_row = 0
        for index, sequence in enumerate(self.sequences):
            params, num_prompt_rows = sequence.params, self.num_prompt_rows[index]
            kept = slice(row, row + min(accepted[index] + 1, self.num_scored[index]))
            logprobs = prompt_logprobs = None
            if self.has_logprobs and params.logprobs is not None:
                logprobs = _unpack(LogprobRows(*tensors[4:7]), kept, params.logprobs)
            if num_prompt_rows and params.prompt_logprobs is not None:
                rows = slice(prompt_row, prompt_row + num_prompt_rows)
                prompt_logprobs = _unpack(LogprobRows(*tensors[-3:]), rows, params.prompt_logprobs)
            results.append(
                WorkResult(
                    sequence_id=sequence.sequence_id,
                    token_ids=tokens[kept],
                    draft_width=max(self.num_scored[index] - 1, 0),
                    num_drafted=drafted[index],
                    looked_up=self.looked_up[index],
                    num_draft_computed=draft_computed[index],
                    logprobs=logprobs,
                    prompt_logprobs=prompt_logprobs,
                )
            )
            row += self.num_scored[index]
            prompt_row += num_prompt_rows
        laps = self.stopwatch.laps()
        return StepResult(results, sum(laps), laps[1])


def _unpack(packed: LogprobRows, rows: slice, top: int) -> list[TokenLogprobs]:
    columns = packed.token_ids[rows, : top + 1], packed.logprobs[rows, : top + 1], packed.ranks[rows]
    return [
        list(zip(ids, values, [rank, *range(1, len(ids))], strict=True))
        for ids, values, rank in zip(*(column.tolist() for column in columns), strict=True)
    ]
