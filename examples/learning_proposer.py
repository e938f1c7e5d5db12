"""A proposer that learns from earlier answers, so that a request like one before it gets long drafts.

Usage: python examples/learning_proposer.py [MODEL]
Or, in this folder: hwspec serve MODEL --speculative-proposer learning_proposer:EarlierAnswers
"""

import sys
from collections import OrderedDict
from collections.abc import Sequence

from hwspec import LLM, DraftRequest, Proposer, SamplingParams

CONTEXT = 3  # the tokens that a guess is based on
MAX_ENTRIES = 1_000_000  # A server runs for weeks, so the table must not grow for ever.


class EarlierAnswers(Proposer):
    """Guesses that three tokens are followed by what last followed them, in any answer."""

    def __init__(self) -> None:
        self.next_token: OrderedDict[tuple[int, ...], int] = OrderedDict()
        self.contexts: dict[int, tuple[int, ...]] = {}  # the last tokens of each running sequence

    def admitted(self, sequence_id: int, prompt_token_ids: list[int], params: SamplingParams) -> None:
        self.contexts[sequence_id] = tuple(prompt_token_ids[-CONTEXT:])

    def kept(self, sequence_id: int, token_ids: list[int]) -> None:
        for token in token_ids:
            context = self.contexts[sequence_id]
            self.next_token[context] = token
            self.contexts[sequence_id] = (*context, token)[-CONTEXT:]
        while len(self.next_token) > MAX_ENTRIES:
            self.next_token.popitem(last=False)

    def finished(self, sequence_id: int, reason: str) -> None:
        del self.contexts[sequence_id]

    def propose(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        return [self.follow(tuple(request.token_ids[-CONTEXT:]), request.max_tokens) for request in requests]

    def follow(self, context: tuple[int, ...], max_tokens: int) -> list[int]:
        draft: list[int] = []
        while len(draft) < max_tokens and context in self.next_token:
            draft.append(self.next_token[context])
            context = (*context, draft[-1])[-CONTEXT:]
        return draft


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with LLM(model, speculative_config={"proposer": EarlierAnswers, "num_speculative_tokens": 6}) as llm:
        for attempt in ("First", "Second"):
            (output,) = llm.generate("A haiku about the sea:", SamplingParams(temperature=0, max_tokens=32))
            metrics = output.metrics
            print(f"{attempt} time: accepted {metrics.num_accepted_tokens} of {metrics.num_draft_tokens} draft tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
