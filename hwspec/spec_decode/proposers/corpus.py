"""Earlier outputs, indexed by their n-grams, in a fixed amount of memory."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hwspec.spec_decode.proposers.matching import MAX_MATCH, match_lengths

BOUNDARY = -1  # stands between two texts, and matches nothing
# The lengths of the indexed n-grams. With short ones alone, the latest occurrences would crowd out a long match.
ORDERS = (2, 4, 12)
MAX_VISITS = 16  # of an n-gram's occurrences, the latest so many are looked at
_FACTORS = np.random.default_rng(0).integers(2**63, size=max(ORDERS), dtype=np.uint64) | np.uint64(1)


class Corpus:
    """A ring of tokens, in which new texts overwrite the oldest. It takes 36 bytes for each token of its size.

    For each order, a hash table gives the latest place where an n-gram ended, and each place links to the one before.
    A stale link or a collision only gives a place whose tokens then fail to match.
    """

    def __init__(self, size: int) -> None:
        self.tokens = np.zeros(size + 1, dtype=np.int32)  # the last is always a boundary
        self.tokens[-1] = BOUNDARY
        self._owners = np.zeros(size, dtype=np.uint64)
        # No n-gram ends at place 0, so in both of these 0 is "none".
        self._latest = np.zeros((len(ORDERS), size), dtype=np.int32)
        self._earlier = np.zeros((len(ORDERS), size), dtype=np.int32)
        self._size, self._next = size, 0

    def add(self, text: Sequence[int], owner: int) -> None:
        """Keep a text, or its end if it is longer than the ring. Only searches with the same `owner` will find it."""
        tokens = np.array([BOUNDARY, *text[-(self._size - 2) :], BOUNDARY])
        start = self._next if self._next + len(tokens) <= self._size else 0
        self._next = start + len(tokens) - 1
        self.tokens[start : self._next + 1], self._owners[start : self._next + 1] = tokens, owner
        for index, order in enumerate(ORDERS):
            if len(tokens) > order + 2:
                buckets = self._buckets(sliding_window_view(tokens[1:-2], order), owner)
                self._link(index, buckets, start + 1 + order + np.arange(len(buckets)))

    def find_ends(self, tokens: np.ndarray, owner: int) -> tuple[np.ndarray, np.ndarray]:
        """Places that follow a match of the end of `tokens`, and the length of each match."""
        places = set()
        for index, order in enumerate(ORDERS):
            if order <= len(tokens):
                place, earlier = (
                    self._latest[index, self._buckets(tokens[None, -order:], owner)[0]],
                    self._earlier[index],
                )
                for _ in range(MAX_VISITS):
                    if not place:
                        break
                    places.add(place)
                    place = earlier[place]
        ends = np.array(sorted(places), dtype=np.int64)
        lengths = match_lengths(self.tokens, ends, tokens[-MAX_MATCH:])
        found = (lengths >= ORDERS[0]) & (self._owners[ends] == owner)
        return ends[found], lengths[found]

    def _buckets(self, ngrams: np.ndarray, owner: int) -> np.ndarray:
        hashes = ngrams.astype(np.uint64) @ _FACTORS[: ngrams.shape[1]] + np.uint64(owner)
        return ((hashes >> np.uint64(24)) % np.uint64(self._size)).astype(np.int64)

    def _link(self, index: int, buckets: np.ndarray, places: np.ndarray) -> None:
        by_bucket = np.argsort(buckets, kind="stable")
        buckets, places = buckets[by_bucket], places[by_bucket]
        is_first, is_last = np.diff(buckets, prepend=-1) != 0, np.diff(buckets, append=-1) != 0
        self._earlier[index, places] = np.where(is_first, self._latest[index, buckets], np.roll(places, 1))
        self._latest[index, buckets[is_last]] = places[is_last]


def owner_of(cache_salt: str | None) -> int:
    """A 64-bit name for those who may learn from each other's outputs."""
    data = b"" if cache_salt is None else cache_salt.encode(errors="surrogatepass")  # a salt is never empty
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())
