"""Proposing what usually followed the same tokens, in the sequence's own text and in earlier outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hwspec.spec_decode.proposers.corpus import BOUNDARY, Corpus, owner_of
from hwspec.spec_decode.proposers.listed import Known, ListedSource
from hwspec.spec_decode.proposers.matching import find_ends
from hwspec.workers.messages import Admitted, Finished, Kept, SequenceEvent
from hwspec.workers.step.slots import Slots

STRONG_MATCH = 5  # After a shorter match, a draft model guesses better than the text does.
MAX_VOTERS = 32  # the longest matches, and of equal ones the latest
# An output is kept after this many tokens of its prompt, so that the start of the next answer has something to match.
PROMPT_TOKENS = 8
# A match of m tokens doubts its own next token as much as if this many votes in m were for another.
DOUBT = 0.5
MIN_CHANCE = 0.3  # A draft ends before a token that is less likely than this to be reached and accepted.


@dataclass
class _Running:
    owner: int
    text: list[int]  # the end of the prompt, and the output
    guess: tuple[int, int, list[int]] = (0, 0, [])  # the last one: the sequence's length, the longest match, the draft


class SuffixMemory:
    """The outputs of finished sequences, and how to guess from them."""

    def __init__(self, corpus_tokens: int, max_depth: int) -> None:
        self._max_depth = max_depth
        self._corpus = Corpus(corpus_tokens) if corpus_tokens else None
        self._running: dict[int, _Running] = {}

    def hear(self, events: Sequence[SequenceEvent]) -> None:
        for event in events:
            match event:
                case Admitted():
                    start = list(event.prompt_token_ids[-PROMPT_TOKENS:])
                    self._running[event.sequence_id] = _Running(owner_of(event.cache_salt), start)
                case Kept():
                    self._running[event.sequence_id].text += event.token_ids
                case Finished():
                    ended = self._running.pop(event.sequence_id)
                    if self._corpus and event.reason != "error":
                        self._corpus.add(ended.text, ended.owner)

    def guess(self, sequence: Known) -> tuple[int, list[int]]:
        """The length of the longest match, and the draft. Asking twice in a step searches once."""
        running = self._running[sequence.admit.sequence_id]
        if running.guess[0] != len(sequence.tokens):
            running.guess = len(sequence.tokens), *self._search(sequence.tokens, running.owner)
        return running.guess[1], running.guess[2][: sequence.max_tokens]

    def _search(self, tokens: np.ndarray, owner: int) -> tuple[int, list[int]]:
        voters = _voters(tokens, *find_ends(tokens, tokens), self._max_depth, loops=True)
        if self._corpus:
            voters += _voters(self._corpus.tokens, *self._corpus.find_ends(tokens, owner), self._max_depth, loops=False)
        return max((length for length, _ in voters), default=0), _vote(voters)


class SuffixSource(ListedSource):
    """Proposes from a memory after matches of some lengths. Strong and weak ones are two sources with one memory, so
    that the policy keeps an acceptance rate for each."""

    def __init__(self, memory: SuffixMemory, strong: bool) -> None:
        self._memory, self._is_strong = memory, strong

    def hear(self, events: Sequence[SequenceEvent]) -> None:
        if self._is_strong:  # There always is a strong one.
            self._memory.hear(events)

    def guess(self, sequences: Sequence[Known], slots: Slots) -> list[list[int]]:
        shortest = STRONG_MATCH if self._is_strong else 1
        return [draft if length >= shortest else [] for length, draft in map(self._memory.guess, sequences)]


Voter = tuple[int, list[int]]  # the length of a match, and the tokens that followed it


def _voters(text: np.ndarray, ends: np.ndarray, lengths: np.ndarray, depth: int, loops: bool) -> list[Voter]:
    """With `loops`, the tokens after a match near the text's end repeat, since the text is going round in a loop."""
    best = np.lexsort((ends, lengths))[::-1][:MAX_VOTERS]
    ends, offsets = ends[best, None], np.arange(depth)
    places = ends + offsets % (len(text) - ends) if loops else np.minimum(ends + offsets, len(text) - 1)
    return list(zip(lengths[best].tolist(), text[places].tolist(), strict=True))


def _vote(voters: list[Voter]) -> list[int]:
    """Follow the token with the most votes. A match of m tokens has m * m, and drops out once it is outvoted."""
    draft: list[int] = []
    chance = 1.0
    while voters and len(draft) < len(voters[0][1]):
        depth, votes = len(draft), dict[int, int]()
        for length, following in voters:
            votes[following[depth]] = votes.get(following[depth], 0) + (length + depth) ** 2
        token = max(votes, key=votes.__getitem__)
        longest = max(length for length, _ in voters) + depth
        chance *= votes[token] / (sum(votes.values()) + DOUBT * longest)
        if token == BOUNDARY or chance < MIN_CHANCE:
            break
        draft.append(token)
        voters = [voter for voter in voters if voter[1][depth] == token]
    return draft
