"""Finding where the end of a sequence occurs in a text."""

from __future__ import annotations

import numpy as np

MAX_MATCH = 32  # Longer matches count as this long.


def match_lengths(text: np.ndarray, ends: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """For each place in `ends`, how many of the last `tokens` stand right before it in `text`.

    The text [5, 6, 7, 9, 7] and the tokens [6, 7] give 2 at place 3, and 1 at place 5.
    """
    lengths, matching = np.zeros(len(ends), dtype=np.int64), np.arange(len(ends))
    # Most places differ within a few tokens, so only the others are compared further.
    for first, last in ((1, 3), (4, MAX_MATCH)):
        back = np.arange(first, min(last, len(tokens)) + 1)
        places = ends[matching, None] - back
        agrees = (text[np.maximum(places, 0)] == tokens[-back]) & (places >= 0)
        lengths[matching] += agrees.cumprod(axis=1).sum(axis=1)
        matching = matching[agrees.all(axis=1)]
    return lengths


def find_ends(text: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in `text` that follow a match of the end of `tokens`, and the length of each match."""
    ends = np.flatnonzero(text[:-1] == tokens[-1]) + 1
    return ends, match_lengths(text, ends, tokens)
