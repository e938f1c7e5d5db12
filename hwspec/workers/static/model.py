"""The decoder behind compiled passes of fixed shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional
from tqdm.auto import tqdm

from hwspec.models.decoder import Decoder
from hwspec.models.drafters.eagle.spec import HeadSpec
from hwspec.models.spec import ModelSpec
from hwspec.ops.window import Window
from hwspec.workers.passes import PassKind, pass_kinds
from hwspec.workers.static.buckets import Buckets, round_up
from hwspec.workers.static.padding import PaddedWindow, Padder
from hwspec.workers.static.program import Compiler, Program

MOVED_ROWS = 16  # KV cache rows that one call of the compiled move copies


def buckets_by_kind(spec: ModelSpec, buckets: Buckets, has_trees: bool) -> dict[PassKind, Buckets]:
    """The shapes to compile for each kind of pass.

    An EAGLE head's wide windows only write its KV cache. With one layer that needs no attention, so one context bucket
    is enough. Its other windows hold one token for each sequence, or one level of a draft tree, so they need only the
    narrowest widths. Its three kinds together thus take about as many graphs as another model's one.
    """

    def needed(kind: PassKind) -> Buckets:
        if kind.kv_only:
            return buckets if attends(spec, kind) else Buckets(buckets.batches, buckets.contexts[-1:])
        drafts_levels = kind.own_states or not any(other.own_states for other in kinds)
        return buckets.narrowest(2 if has_trees and drafts_levels else 1) if kind.state_width else buckets

    kinds = pass_kinds(spec)
    return {kind: needed(kind) for kind in kinds}


def attends(spec: ModelSpec, kind: PassKind) -> bool:
    """Whether such a pass reads the cache."""
    return not kind.kv_only or spec.num_layers > 1


class CompiledModel:
    """Takes and returns host tensors of any size, so that the device only ever sees its buckets."""

    def __init__(
        self,
        decoder: Decoder,
        caches: Sequence[Tensor],
        buckets: Mapping[PassKind, Buckets],
        max_logit_rows: int,
        compiler: Compiler,
    ) -> None:
        spec, device, (num_blocks, block_size) = decoder.spec, decoder.ops.device, caches[0].shape[:2]
        self._spec, self._caches, self._buckets, self._dtype = spec, caches, buckets, decoder.ops.dtype
        self._result_width = spec.hidden_size * (1 + len(decoder.state_layers))
        self._logit_rows = sorted(
            {rows for kind, sizes in buckets.items() if not kind.kv_only for rows in sizes.logit_rows(max_logit_rows)}
        )
        sliding_windows = tuple(dict.fromkeys(layer.heads.sliding_window for layer in decoder.layers))
        no_embeds = {
            count: (
                torch.zeros(count, spec.hidden_size, dtype=self._dtype).to(device),
                torch.zeros(count, dtype=torch.bool).to(device),
            )
            for count in token_counts(buckets)
        }
        self._padders = {
            kind: Padder(block_size, num_blocks - 1, sliding_windows if attends(spec, kind) else (), kind, no_embeds)
            for kind in buckets
        }
        self._forward = Program(_forward, (decoder, caches), device, compiler)
        self._logits = Program(type(decoder).logits, decoder, device, compiler)
        self._move = Program(_move, caches, device, compiler)
        self._copy = Program(_copy_block, (), device, compiler)
        self._block_size, self._scratch_block = block_size, num_blocks - 1

    @property
    def num_graphs(self) -> int:
        return len(self._forward) + len(self._logits) + len(self._move) + len(self._copy)

    def warm_up(self, description: str, quiet: bool) -> None:
        """Compile every bucket."""
        passes = [(kind, shape) for kind, buckets in self._buckets.items() for shape in buckets.shapes()]
        total = len(passes) + len(self._logit_rows)
        with tqdm(desc=description, total=total, unit=" graphs", leave=False, disable=quiet or None) as bar:
            for kind, shape in passes:
                self._forward.warm_up(self._padders[kind].blank(shape))
                bar.update()
            for rows in self._logit_rows:
                self._logits.warm_up(torch.zeros(rows, self._spec.hidden_size, dtype=self._dtype))
                bar.update()
        nothing = torch.zeros(0, dtype=torch.int64)
        self._move.warm_up([self._places(nothing), self._places(nothing)])
        if isinstance(self._spec, HeadSpec):  # both caches are inputs, so one graph serves any two layers
            cache = self._caches[0]
            self._copy.warm_up((torch.empty_like(cache), cache, _index(self._scratch_block)))

    def forward(self, window: Window) -> Tensor:
        """What `Decoder.forward` gives for a packed window."""
        kind = PassKind.of(self._spec, window)
        started = []  # nothing is read back until all are queued, so that padding a pass overlaps the one before
        for shape, pieces in self._buckets[kind].plan(window.query_lens, window.context_lens.tolist()):
            padded, places, tokens = self._padders[kind].pad(window, shape, pieces)
            started.append((self._forward(padded), places, tokens))
        hidden = torch.empty(len(window.token_ids), self._result_width, dtype=self._dtype)
        for result, places, tokens in () if kind.kv_only else started:
            hidden[tokens] = result.cpu()[places]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, hidden_size] to [N, vocab_size]."""
        parts = []
        for rows in hidden.to(self._dtype).split(self._logit_rows[-1]):
            padded = functional.pad(rows, (0, 0, 0, round_up(len(rows), self._logit_rows) - len(rows)))
            parts.append(self._logits(padded.contiguous()).cpu()[: len(rows)])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        for rows in zip(sources.split(MOVED_ROWS), destinations.split(MOVED_ROWS), strict=True):
            self._move([self._places(part) for part in rows])

    def copy_blocks(self, source: Tensor, layer: int, blocks: Tensor) -> None:
        """Copy blocks of another model's cache of the same shape into a layer of this one."""
        for block in blocks.unique().tolist():  # one at a time, since each holds a whole context
            self._copy((source, self._caches[layer], _index(block)))

    def _places(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Some cache rows, their blocks and their offsets, padded with the scratch block."""
        padded = functional.pad(rows, (0, MOVED_ROWS - len(rows)), value=self._scratch_block * self._block_size).int()
        return padded, padded // self._block_size, padded % self._block_size


def token_counts(buckets: Mapping[PassKind, Buckets]) -> set[int]:
    """The sizes of the passes, in tokens."""
    return {shape.batch * shape.width for sizes in buckets.values() for shape in sizes.shapes()}


def _index(block: int) -> Tensor:
    return torch.tensor([block], dtype=torch.int32)


def _copy_block(_: object, inputs: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    source, destination, block = inputs
    entries = source.index_select(0, block)
    destination.index_put_((block,), entries)
    return entries


def _move(caches: Sequence[Tensor], places: Sequence[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    (sources, _, _), (_, blocks, offsets) = places
    for cache in caches:
        rows = cache.flatten(0, 1).index_select(0, sources)
        cache.index_put_((blocks, offsets), rows)
    return rows


def _forward(state: tuple[Decoder, Sequence[Tensor]], padded: PaddedWindow) -> Tensor:
    decoder, caches = state
    return decoder.forward(cast(Window, padded), caches)
