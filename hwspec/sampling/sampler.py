"""The one sampler, for the target's tokens and the draft's alike."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import IntFlag, auto
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from hwspec.ops.base import Ops
from hwspec.sampling.bad_words import BadWords
from hwspec.sampling.grammars.cursor import Cursor, mask_bytes
from hwspec.sampling.params import SamplingParams, rules_of

NO_TOKEN_LEFT = -2  # in place of a token, where a grammar and the other settings allow none


class Stage(IntFlag):
    """The stages of sampling that a request needs. They are kept on the host, so skipping one needs no device sync."""

    BIAS = auto()
    MIN_TOKENS = auto()
    BAD_WORDS = auto()
    GRAMMAR = auto()
    PENALTIES = auto()
    NOISE = auto()
    MIN_P = auto()
    CUTOFF = auto()


# A grammar's masks are made on the host, and the tables of bad words are replaced when they grow.
NEEDS_HOST = Stage.GRAMMAR | Stage.BAD_WORDS
READS_HISTORY = Stage.GRAMMAR | Stage.BAD_WORDS | Stage.PENALTIES


@dataclass(frozen=True)
class Rows:
    """N tokens to choose."""

    stages: Stage  # host; the union of the rows' stages
    max_position: int  # host; no row's history reaches further
    slots: Tensor  # [N]
    positions: Tensor  # [N] where the chosen token goes; the slot's tokens before it are its history
    # Set for the nodes of a draft tree: (a count [N], a mask [N, W] bool). A row's history is then the slot's first
    # `count` tokens, and those of the W tree nodes after them that the mask marks as on its path.
    branch: tuple[Tensor, Tensor] | None = None

    def __getitem__(self, part: slice) -> Rows:
        branch = self.branch and (self.branch[0][part], self.branch[1][part])
        return Rows(self.stages, self.max_position, self.slots[part], self.positions[part], branch)


class Sampler:
    """Per-slot sampling state, and the pipeline from logits to tokens.

    A row's token depends on its logits, settings, history and position alone: a stage that only other rows need
    leaves it bit for bit as it was.
    """

    def __init__(
        self,
        ops: Ops,
        history: Tensor,
        vocab_size: int,
        eos_token_ids: Collection[int],
        upload: Callable[[Tensor], Tensor],
    ) -> None:
        """`history` is the [slots, positions] table of tokens, which drafts are written into as well."""
        self.vocab_size = vocab_size
        self._ops, self._history, self._eos_token_ids, self._upload = ops, history, eos_token_ids, upload
        count, device = len(history), history.device
        self._stages = np.zeros(count, dtype=np.int64)
        self._floats = torch.ones(count, 6, device=device)
        self._integers = torch.zeros(count, 6, dtype=torch.int64, device=device)
        self._bias = lazy_zeros((count, vocab_size), "float32", device)
        self._endings = lazy_zeros((count, vocab_size), "bool", device)
        self._bad_words = BadWords(count, device, upload)
        self._last_bias: tuple[SamplingParams, Tensor] | None = None
        self.cursors: dict[int, Cursor] = {}  # by slot, on rank 0; the other ranks take its tokens, and need no mask

    def admit(self, slot: int, params: SamplingParams, seed: int, num_prompt_tokens: int, first_seen: int = 0) -> None:
        """Tokens before `first_seen` are placeholders, which no penalty counts."""
        previous, stages = int(self._stages[slot]), _stages(params)
        self._stages[slot] = stages
        temperature = 1.0 if params.is_greedy else params.temperature
        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        top_k = params.top_k if 0 < params.top_k < self.vocab_size else self.vocab_size
        # The clamps keep a tiny top_p above zero in float32, and a huge min_tokens within int64.
        floats = [temperature, max(params.top_p, 1e-30), params.min_p, *penalties]
        first_ending = min(num_prompt_tokens + params.min_tokens, self._history.shape[1])
        integers = [seed, not params.is_greedy, top_k, num_prompt_tokens, first_ending, first_seen]
        self._floats[slot] = self._upload(torch.tensor(floats, dtype=torch.float32))
        self._integers[slot] = self._upload(torch.tensor(integers))
        if (previous | stages) & Stage.BIAS:
            self._bias[slot] = self._bias_row(params)
        if (previous | stages) & Stage.MIN_TOKENS:
            endings = params.ending_token_ids(self._eos_token_ids) if params.min_tokens else ()
            self._endings[slot] = self._upload(self._dense(dict.fromkeys(endings, True), self._endings.dtype))
        if (previous | stages) & Stage.BAD_WORDS:
            self._bad_words.admit(slot, [word for word in rules_of(params).bad_words if len(word) > 1])

    def constrain(self, slot: int, cursor: Cursor) -> None:
        """Hold a slot that was just admitted to a grammar."""
        self.cursors[slot] = cursor
        self._stages[slot] |= Stage.GRAMMAR

    def stages(self, slots: np.ndarray) -> Stage:
        return Stage(int(np.bitwise_or.reduce(self._stages[slots])))

    def scores(self, logits: Tensor, rows: Rows) -> Tensor:
        """[N, V]: the processed float32 logits over the temperature, with -inf for filtered tokens."""
        if not rows.stages:
            return logits
        temperature, top_p, min_p, repetition, frequency, presence = self._floats[rows.slots].split(1, dim=1)
        _, _, top_k, first_output, first_ending, first_seen = self._integers[rows.slots].split(1, dim=1)
        scores = logits
        if Stage.BIAS in rows.stages:
            scores = scores + self._bias[rows.slots]
        if Stage.MIN_TOKENS in rows.stages:
            scores = scores.masked_fill(
                self._endings[rows.slots] & (rows.positions[:, None] < first_ending), -torch.inf
            )
        if Stage.BAD_WORDS in rows.stages:
            scores = self._bad_words.ban(scores, rows.slots, partial(self._output_before, rows, first_output))
        if Stage.GRAMMAR in rows.stages:
            scores = scores + self._grammar_bias(rows, first_output)
        if Stage.PENALTIES in rows.stages:
            anywhere, in_output = self._occurrences(rows, first_seen, first_output)
            scores = torch.where(
                anywhere > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores
            )
            scores = scores - frequency * in_output - presence * (in_output > 0)
        if Stage.NOISE in rows.stages:
            scores = scores / temperature
        if Stage.MIN_P in rows.stages:
            scores = scores.masked_fill(scores < scores.amax(dim=1, keepdim=True) + min_p.log(), -torch.inf)
        if Stage.CUTOFF in rows.stages:
            cutoff = self._ops.cutoff(scores, top_k[:, 0].contiguous(), top_p[:, 0].contiguous())
            scores = scores.masked_fill(scores < cutoff[:, None], -torch.inf)
        return scores

    def sample(self, scores: Tensor, rows: Rows, stream: int = 0) -> Tensor:
        """[N]: each row's token, or -1 where the scores are not numbers. Each `stream` has independent noise."""
        if Stage.NOISE not in rows.stages:
            # Without noise the seeds are not read, so any tensor will do.
            return self._ops.sample(scores, None, rows.slots, rows.positions)
        return self._ops.sample(scores, self.noisy(rows), self.seeds(rows, stream), rows.positions)

    def with_dead_ends(self, tokens: Tensor, logits: Tensor, rows: Rows) -> Tensor:
        """`tokens`, with `NO_TOKEN_LEFT` for each -1 that is not the fault of the logits."""
        if Stage.GRAMMAR not in rows.stages or min(tokens.tolist()) >= 0:
            return tokens
        has_grammar = self._upload(torch.tensor([slot in self.cursors for slot in rows.slots.tolist()]))
        return tokens.masked_fill((tokens < 0) & has_grammar & logits.amax(dim=1).isfinite(), NO_TOKEN_LEFT)

    def noisy(self, rows: Rows) -> Tensor:
        """[N] bool: False for greedy rows."""
        return self._integers[rows.slots, 1].bool()

    def seeds(self, rows: Rows, stream: int) -> Tensor:
        return self._integers[rows.slots, 0] ^ (stream << 56)

    def _occurrences(self, rows: Rows, first_seen: Tensor, first_output: Tensor) -> tuple[Tensor, Tensor]:
        """[N, V] each: how often a token stands before the row's position, and how often within the output."""
        history = self._history[rows.slots, : rows.max_position]
        index = torch.arange(history.shape[1], device=history.device)
        before = index < rows.positions[:, None]
        if rows.branch:
            known, lineage = rows.branch
            node, width = index - known[:, None], lineage.shape[1]
            before = (node < 0) | ((node < width) & lineage.gather(1, node.clamp(0, width - 1)))
        none = torch.zeros(len(history), self.vocab_size, device=history.device)
        anywhere, in_output = before & (index >= first_seen), before & (index >= first_output)
        return none.scatter_add(1, history, anywhere.float()), none.scatter_add(1, history, in_output.float())

    def _output_before(self, rows: Rows, first_output: Tensor, distances: Tensor) -> Tensor:
        """[N, T]: the token that stands so many places before each row's position, or -1 if that is not output."""
        places = rows.positions[:, None] - distances
        is_output = places >= first_output
        if rows.branch:  # Past the known tokens, the d-th place is held by the d-th node on the row's path.
            known, lineage = rows.branch
            depths = places - known[:, None]
            nodes = torch.searchsorted(lineage.cumsum(dim=1), depths + 1)
            places = torch.where(depths < 0, places, known[:, None] + nodes)
        tokens = self._history[rows.slots[:, None], places.clamp(0, self._history.shape[1] - 1)]
        return torch.where(is_output, tokens, -1)

    def _grammar_bias(self, rows: Rows, first_output: Tensor) -> Tensor:
        """[N, V]: -inf for each token that a row's grammar forbids after its draft tokens, and otherwise 0."""
        cursors = [self.cursors.get(slot) for slot in rows.slots.tolist()]
        depths = [
            at - cursor.length if cursor else 0 for cursor, at in zip(cursors, rows.positions.tolist(), strict=True)
        ]
        recent: list[list[int]] = [[]] * len(cursors)
        if deepest := max(depths):
            distances = torch.arange(deepest, 0, -1, device=rows.slots.device)
            recent = self._output_before(rows, first_output, distances).tolist()
        everything, masks = b"\xff" * mask_bytes(self.vocab_size), bytearray()
        for cursor, depth, tokens in zip(cursors, depths, recent, strict=True):
            # After a forbidden draft token the row's choice is never used.
            masks += (cursor and cursor.mask(tokens[deepest - depth :])) or everything
        on_device = self._upload(torch.frombuffer(masks, dtype=torch.uint8))
        bias = self._bias_of_byte.index_select(0, on_device.int())
        return bias.view(len(cursors), -1)[:, : self.vocab_size]

    @cached_property
    def _bias_of_byte(self) -> Tensor:
        """[256, 8]: 0 where a bit is set, and -inf where it is not."""
        return self._upload((torch.arange(256)[:, None] >> torch.arange(8) & 1).float().log())

    def _bias_row(self, params: SamplingParams) -> Tensor:
        """[V]: `logit_bias`, and -inf for the tokens that are never allowed.

        A request's choices are admitted one after another, and a long list of tokens is read only for the first.
        """
        if self._last_bias is None or self._last_bias[0] is not params:
            row = self._dense(dict(params.logit_bias or {}), self._bias.dtype)
            if params.allowed_token_ids:
                is_allowed = torch.zeros(self.vocab_size, dtype=torch.bool)
                is_allowed[torch.from_numpy(np.array(params.allowed_token_ids))] = True
                row.masked_fill_(~is_allowed, -torch.inf)
            row[[word[0] for word in rules_of(params).bad_words if len(word) == 1]] = -torch.inf
            self._last_bias = params, self._upload(row)
        return self._last_bias[1]

    def _dense(self, values: dict[int, float], dtype: torch.dtype) -> Tensor:
        row = torch.zeros(self.vocab_size, dtype=dtype)
        row[list(values)] = torch.tensor(list(values.values()), dtype=dtype)
        return row


def lazy_zeros(shape: tuple[int, ...], dtype: str, device: torch.device) -> Tensor:
    """Zeros that on the host take memory only where they are written."""
    if device.type == "cpu":
        return torch.from_numpy(np.zeros(shape, dtype=dtype))
    return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)


def _stages(params: SamplingParams) -> Stage:
    sampled, word_lengths = not params.is_greedy, {len(word) for word in rules_of(params).bad_words}
    needs = {
        Stage.BIAS: params.logit_bias or params.allowed_token_ids or 1 in word_lengths,
        Stage.BAD_WORDS: word_lengths - {1},
        Stage.MIN_TOKENS: params.min_tokens,
        Stage.PENALTIES: params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1,
        Stage.NOISE: sampled,
        Stage.MIN_P: sampled and params.min_p,
        Stage.CUTOFF: sampled and (params.top_k > 0 or params.top_p < 1),
    }
    return Stage(sum(stage for stage, needed in needs.items() if needed))
