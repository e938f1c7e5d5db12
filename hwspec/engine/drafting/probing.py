"""Drafting a little while drafting is off, to notice when it would gain again."""

from __future__ import annotations

from collections.abc import Collection

from hwspec.engine.drafting.costs import Costs
from hwspec.engine.sequence import Sequence

# The share of plain steps' time that probes may take. This is about what a useless draft costs.
PROBE_SHARE = 0.008
# Probes that run at once. A draft's first passes are slow, and at that price no other probe would run for long.
FIRST_PROBES = 8


class Prober:
    """Saves up a share of each plain step's time, and spends it on drafts of one level."""

    def __init__(self, costs: Costs, topk: int) -> None:
        self._costs, self._topk = costs, topk
        self._saved_seconds = 0.0
        self._first_probes = FIRST_PROBES

    def choose(self, sequences: Collection[Sequence], batch_size: int, chance: float) -> Sequence | None:
        """The sequence to probe in a step that would otherwise be plain, if a probe is due.

        A probe is accepted with this `chance`, and that token counts against its cost. So a draft that nearly pays is
        probed in most steps, and a few slow timings or rejections cannot keep it switched off.
        """
        if not sequences:
            return None
        costs, sequence = self._costs, min(sequences, key=lambda sequence: sequence.draft_lag)
        if self._first_probes and not costs.catch_up(sequence):
            self._first_probes -= 1
            return sequence
        plain = costs.step(batch_size)
        verifying = costs.step(batch_size + self._topk) - plain
        cost = costs.catch_up(sequence) + max(costs.shortest_draft() + verifying - chance * plain / batch_size, 0)
        # Capped, so that time saved for one costly probe is not spent on a burst of cheap ones.
        self._saved_seconds = min(self._saved_seconds + PROBE_SHARE * plain, 2 * cost)
        if cost > self._saved_seconds:
            return None
        self._saved_seconds -= cost
        return sequence
