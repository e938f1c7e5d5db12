"""The scheduler's view of one choice of a request."""

from __future__ import annotations

import hashlib
from array import array
from collections import deque
from dataclasses import dataclass, field

from hwspec.sampling.params import SamplingParams
from hwspec.workers.messages import PromptEmbeds, Work


@dataclass(eq=False)
class Sequence:
    """Tokens so far, and where their KV is, as of the last collected step. Steps in flight give only upper bounds."""

    id: int
    token_ids: list[int]  # the prompt, then the output
    num_prompt_tokens: int
    max_len: int  # it ends on reaching this many tokens
    params: SamplingParams
    seed: int
    needs_prompt_logprobs: bool = False
    embeds: PromptEmbeds | None = None
    cache_salt: str | None = None
    request_id: int = 0  # the id of its request's first sequence
    caller: object = None  # the same for all sequences of one call; callers take turns in the queue

    slot: int | None = None
    blocks: list[int] = field(default_factory=list)
    host_blocks: list[int] = field(default_factory=list)  # while swapped out
    num_sent_blocks: int = 0  # of `blocks`, those in the worker's table
    num_computed: int = 0  # leading tokens with target KV
    num_draft_computed: int = 0
    num_cached: int | None = None  # prompt tokens found in the prefix cache when it first ran
    len_bound: int = field(init=False)  # the most tokens that it has after the steps in flight
    in_flight: deque[Work] = field(default_factory=deque)
    _hashes: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.len_bound = len(self.token_ids)

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def num_uncomputed(self) -> int:
        """After the steps in flight: 1 while decoding, and more within a prompt."""
        return max(1, len(self.token_ids) - self.num_computed - sum(work.num_tokens for work in self.in_flight))

    @property
    def draft_lag(self) -> int:
        """After the steps in flight, at most this many known tokens have no draft KV."""
        lag = len(self.token_ids) - self.num_draft_computed
        for work in self.in_flight:
            if work.max_free_draft:  # If a free source gives the draft, the draft model stays where it was.
                lag += 1 + work.max_free_draft
            elif work.max_draft:  # If all are accepted, it lacks its own last token and the bonus token.
                lag = 2
            else:
                lag = max(lag - work.num_draft_inputs, 0) + work.samples
        return lag

    def block_hash(self, index: int, block_size: int, lookahead: int) -> bytes:
        """Names the tokens of a full block, all before it and `lookahead` after it, with any embeddings given for them.

        A collision would leak text, hence a strong hash.
        """
        while len(self._hashes) <= index:
            start = len(self._hashes) * block_size
            stop = start + block_size + lookahead
            digest = hashlib.sha256(self._hashes[-1] if self._hashes else self._root_hash())
            digest.update(array("q", self.token_ids[start:stop]))
            for part in self.embeds.between(start, stop) if self.embeds else ():
                digest.update(part.tobytes())
            self._hashes.append(digest.digest())
        return self._hashes[index]

    def _root_hash(self) -> bytes:
        if self.cache_salt is None:
            return bytes(32)
        # Another hash function, so that no salt gives the hash of a block.
        return hashlib.sha3_256(self.cache_salt.encode(errors="surrogatepass")).digest()
