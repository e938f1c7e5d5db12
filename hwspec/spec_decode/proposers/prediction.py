"""Proposing what the caller predicted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hwspec.sampling.params import rules_of
from hwspec.spec_decode.proposers.listed import Known, ListedSource
from hwspec.spec_decode.proposers.matching import find_ends
from hwspec.workers.step.slots import Slots

# An edit is usually short, so one matching token is enough this close after the place where the answer left off.
NEAR_TOKENS = 12
# A match of this length is believed anywhere, and gives a whole draft. A shorter one gives twice its length.
SURE_MATCH = 4
FAR_MATCH = 2  # the shortest match that is tried anywhere


class Aligner:
    """Finds one answer's place in its prediction, again after each insertion, deletion or change."""

    def __init__(self, prediction: Sequence[int]) -> None:
        self._prediction = np.array(prediction, dtype=np.int32)
        self._place = 0  # where the last sure match ended
        self._output_length = 0  # at that time

    def draft(self, output: np.ndarray, max_tokens: int) -> list[int]:
        self._follow(output)
        if self._output_length == len(output):
            return self._prediction[self._place : self._place + max_tokens].tolist()
        ends, lengths = find_ends(self._prediction, output)
        ahead = ends - self._place
        is_near = (ahead >= 0) & (ahead <= NEAR_TOKENS)
        likely = np.flatnonzero(is_near | (lengths >= FAR_MATCH))
        if not len(likely):
            return []
        # Edits go forward through a file, so of equal matches the next one wins, and those behind come last.
        distances = np.where(ahead >= 0, ahead, len(self._prediction) - ahead)
        best = likely[np.lexsort((distances[likely], -(lengths + is_near)[likely]))[0]]
        place, length = int(ends[best]), int(lengths[best])
        if length < SURE_MATCH:
            max_tokens = min(max_tokens, 2 * length)
        elif ahead[best] >= 0 or length >= 4 * SURE_MATCH:  # New text often repeats a few words from further up.
            self._place, self._output_length = place, len(output)
        return self._prediction[place : place + max_tokens].tolist()

    def _follow(self, output: np.ndarray) -> None:
        """Move on for as long as the output has gone on as predicted."""
        new = output[self._output_length : self._output_length + len(self._prediction) - self._place]
        count = int((new == self._prediction[self._place : self._place + len(new)]).cumprod().sum())
        self._place += count
        self._output_length += count


class PredictionSource(ListedSource):
    """Proposes the tokens of `SamplingParams.prediction` that follow the answer's place in it."""

    def __init__(self) -> None:
        self._aligners: dict[int, tuple[int, Aligner]] = {}  # by slot, with the sequence's id

    def guess(self, sequences: Sequence[Known], slots: Slots) -> list[list[int]]:
        return [
            self._aligner(each).draft(each.tokens[each.admit.num_prompt_tokens :], each.max_tokens)
            for each in sequences
        ]

    def _aligner(self, sequence: Known) -> Aligner:
        admit = sequence.admit
        if admit.slot not in self._aligners or self._aligners[admit.slot][0] != admit.sequence_id:
            self._aligners[admit.slot] = admit.sequence_id, Aligner(rules_of(admit.params).prediction)
        return self._aligners[admit.slot][1]
