"""Holding a loaded model against its own plain forward pass, so that no list of architectures has to be complete."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.models.fallback.interface import EAGER, PAGED, set_attention
from hwspec.models.fallback.model import FallbackModel
from hwspec.ops.window import Window

TEXT_LENGTH = 12  # of each of two texts
# The most that rounding explains, as a share of the logits' spread.
_ROUNDING = {torch.float32: 0.001, torch.float16: 0.03, torch.bfloat16: 0.2, torch.int8: 0.2}


class _Span(NamedTuple):
    text: int
    start: int
    stop: int


# The spans of each window. Those of one token are as in decoding.
_CUTS = (
    (_Span(0, 0, 2), _Span(1, 0, 1)),
    (_Span(1, 1, 6), _Span(0, 2, 3)),
    (_Span(0, 3, TEXT_LENGTH), _Span(1, 6, TEXT_LENGTH)),
)


@torch.no_grad()
def self_check(fallback: FallbackModel, block_size: int) -> None:
    """Raise, with only the cause, unless windows over two random texts give the model's own logits."""
    spec, ops = fallback.spec, fallback.ops
    shape, generator = (2, min(TEXT_LENGTH, spec.max_positions)), torch.Generator().manual_seed(0)
    probe = _Probe(fallback, torch.randint(spec.vocab_size, shape, generator=generator).to(ops.device), block_size)
    own = probe.own_logits()
    if own.isnan().any() or not own.amax(dim=1).isfinite().all():
        raise InvalidInputError("its own logits are not numbers; check the checkpoint, or try dtype='float32'")
    # The next two passes have nearly the same arithmetic. So in 16 bits too, they must agree about as well as two
    # kernels for attention do, which is far closer than `_ROUNDING`.
    as_sequences = probe.as_sequences()
    if _distance(probe.in_one_window(), as_sequences) > 2 * _distance(as_sequences, own) + _ROUNDING[torch.float32]:
        raise InvalidInputError(
            "it does not take its positions from position_ids, counted from 0, or it mixes tokens outside attention"
        )
    rounds_to = torch.int8 if probe.has_int8_cache else ops.dtype
    if not (distance := _distance(probe.in_several_windows(), own)) <= _ROUNDING[rounds_to]:
        more_exact = "kv_cache_dtype='auto'" if probe.has_int8_cache else "dtype='float32'"
        hint = "" if rounds_to == torch.float32 else f"; if rounding is the cause, {more_exact} works"
        raise InvalidInputError(f"on hwspec's attention its logits are {distance:.1%} off its own{hint}")


class _Probe:
    """Each method gives the logits of all tokens, one text after the other."""

    def __init__(self, fallback: FallbackModel, texts: Tensor, block_size: int) -> None:
        self._fallback, self._texts, self._block_size = fallback, texts, block_size
        self._length = texts.shape[1]
        self._tables = torch.arange(2 * -(-self._length // block_size)).view(2, -1)
        self._caches = fallback.new_caches(self._tables.numel(), block_size)
        self.has_int8_cache = any(cache.dtype == torch.int8 for cache in self._caches)
        self._whole = self._window([_Span(0, 0, self._length), _Span(1, 0, self._length)])

    def own_logits(self) -> Tensor:
        model = self._fallback.model
        set_attention(model, EAGER)
        logits = model(input_ids=self._texts, use_cache=False).logits
        set_attention(model, PAGED)
        return logits.flatten(0, 1)

    def as_sequences(self) -> Tensor:
        """On hwspec's attention, but the model sees whole texts and counts their positions itself."""
        return self._fallback.logits(self._fallback.run(self._whole, self._caches, input_ids=self._texts))

    def in_one_window(self) -> Tensor:
        return self._fallback.logits(self._fallback.forward(self._whole, self._caches))

    def in_several_windows(self) -> Tensor:
        """The cuts come early, so that most tokens read what an earlier window has cached."""
        for cache in self._caches:
            cache.zero_()  # The other passes have left the right keys and values there.
        hidden: dict[_Span, Tensor] = {}
        for cut in _CUTS:
            spans = [_Span(text, start, min(stop, self._length)) for text, start, stop in cut if start < self._length]
            if spans:
                window = self._window(spans)
                hidden |= zip(spans, self._fallback.forward(window, self._caches).split(window.query_lens), strict=True)
        return self._fallback.logits(torch.cat([hidden[span] for span in sorted(hidden)]))

    def _window(self, spans: Sequence[_Span]) -> Window:
        size, widths = self._block_size, tuple(span.stop - span.start for span in spans)
        texts = torch.tensor([span.text for span in spans])
        owners = texts.repeat_interleave(torch.tensor(widths))
        positions = torch.cat([torch.arange(span.start, span.stop) for span in spans])
        longest = max(span.stop for span in spans)
        window = Window(
            token_ids=self._texts.cpu()[owners, positions],
            positions=positions,
            cache_rows=self._tables[owners, positions // size] * size + positions % size,
            query_starts=torch.tensor([0, *accumulate(widths)]),
            context_lens=torch.tensor([span.stop for span in spans]),
            block_tables=self._tables[texts, : -(-longest // size)].contiguous(),
            query_lens=widths,
            max_context_len=longest,
        )
        return window.to(self._texts.device)


def _distance(found: Tensor, expected: Tensor) -> float:
    """The median token's error, as a share of its logits' spread. Rounding can send a few tokens to other experts."""
    allowed = expected > torch.finfo(expected.dtype).min  # a model may rule some tokens out
    found, expected = (torch.where(allowed, logits.float(), 0) for logits in (found, expected))
    errors = (found - expected).std(dim=1) / expected.std(dim=1).clamp(min=1e-12)
    return float(errors.median())
