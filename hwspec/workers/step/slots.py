"""The worker's record of the running sequences."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from hwspec.ops.base import Ops
from hwspec.ops.window import Window
from hwspec.sampling.sampler import Sampler, lazy_zeros
from hwspec.workers.info import WorkerInfo
from hwspec.workers.messages import Admit, Work
from hwspec.workers.step.indices import Arrays, Indices, join, spread
from hwspec.workers.step.sections import Replayer, Result

Shape = TypeVar("Shape", bound=Hashable)
# A replayed section rounds its bound on the context up to this times a power of four, so that the shape seldom changes.
SHORTEST_CONTEXT_BOUND = 2048


@dataclass(frozen=True)
class WindowShape:
    """The host's part of a window. Each entry holds the token that stands `shift` places after it."""

    # A replayed pass reads the lengths on the device, so windows that differ only in these count as one shape.
    query_lens: tuple[int, ...] = field(compare=False)
    max_context_len: int
    shift: int

    @classmethod
    def of(cls, widths: np.ndarray, max_context_len: int, shift: int = 0) -> WindowShape:
        return cls(tuple(widths.tolist()), max_context_len, shift)


def window_arrays(slots: np.ndarray, widths: np.ndarray) -> Arrays:
    """What `Slots.window_from` must be given, for a window with `widths[i]` entries of `slots[i]`."""
    owner, offset = spread(widths)
    return {
        "slot": slots,
        "width": widths,
        "query_starts": list(accumulate(widths.tolist(), initial=0)),
        "token_slot": slots[owner],
        "token_owner": owner,
        "token_offset": offset,
    }


def with_recurrent_rows(window: Window, slots: Tensor, num_known: Tensor) -> Window:
    """The window for a recurrent model, where each of `slots` has computed `num_known` tokens that are no drafts.

    The last of those stays unsettled, since it may be computed again: by a target that resumes for a draft that needs
    its hidden state, and by a draft model whose catch-up starts early.
    """
    return replace(window, recurrent_rows=slots, settled_lens=num_known - 1)


def as_tensor(values: Any) -> Tensor:
    """The way back from `Slots.for_indexing`."""
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def _cache_rows(tables: Any, slots: Any, entries: Any, block_size: int) -> Tensor:
    return as_tensor(tables[slots, entries // block_size] * block_size + entries % block_size)


class Slots:
    """Tokens, lengths, block tables and sampling state, in tensors on the worker's `state_device` with a row per slot.

    These lengths are the true ones, and the driver keeps only upper bounds, so a step never has to wait for the one
    before it. A draft is written into `tokens` past `lengths`; rejecting it is just not advancing.
    """

    def __init__(
        self, info: WorkerInfo, ops: Ops, to_device: Callable[[Tensor], Tensor], replayer: Replayer | None = None
    ) -> None:
        count, device = info.max_num_seqs, ops.device
        self.block_size = info.block_size
        self.on_host = self.would_be_on_host(device, replayer)
        self.tokens = lazy_zeros((count, info.max_model_len), "int64", device)
        self.block_tables = lazy_zeros((count, -(-info.max_model_len // info.block_size)), "int64", device)
        self._counters = torch.zeros(3, count, dtype=torch.int64, device=device)
        # [slots] each: the known tokens, and how many of them have KV in the target and in the draft.
        self.lengths, self.computed, self.draft_computed = self._counters
        self.sampler = Sampler(ops, self.tokens, info.vocab_size, info.eos_token_ids, to_device)
        self.admitted: dict[int, Admit] = {}
        self.after_free_source = np.zeros(count, dtype=bool)  # [slots] host; whether the slot's last step asked one
        self._to_device, self._replayer = to_device, replayer

    @staticmethod
    def is_host(device: torch.device) -> bool:
        return device.type == "cpu"

    @classmethod
    def would_be_on_host(cls, device: torch.device, replayer: Replayer | None) -> bool:
        """If so, reading a value waits for nothing. A section that may be replayed must read none, on any device."""
        return cls.is_host(device) and replayer is None

    @staticmethod
    def size_bytes(info: WorkerInfo) -> int:
        """The memory of a full table, the sampler's included."""
        return info.max_num_seqs * (
            8 * info.max_model_len * (info.block_size + 1) // info.block_size + 5 * info.vocab_size
        )

    def upload(self, **arrays: np.ndarray | Sequence[int]) -> Indices:
        """One-dimensional host integers as int64 tensors beside the slots. They share one copy, as each costs a launch.

        >>> on_device = slots.upload(slot=[4, 7], width=[1, 3])
        >>> slots.lengths[on_device.slot] + on_device.width
        """
        return Indices.of(self._to_device(join(arrays)), arrays, {})

    def run(
        self,
        section: Callable[[Slots, Shape, Indices], Result],
        shape: Shape,
        arrays: Arrays,
        tensors: Mapping[str, Tensor],
        *,
        model: object | None = None,
        needs_host: bool = False,
    ) -> Result:
        """Upload `arrays` and call a section, or let the backend replay it. `sections.py` has the rules.

        `model` is the worker that the section calls, if any. With `needs_host`, this call may break the rules.
        """
        if needs_host or self._replayer is None or not self._replayer.covers(model):
            return section(self, shape, Indices.of(self._to_device(join(arrays)), arrays, tensors))
        return self._replayer.run((section, self, shape), partial(section, self, shape), arrays, tensors, model)

    def for_indexing(self, *tensors: Tensor) -> Sequence[Any]:
        """On the host, NumPy's views of these tensors, and otherwise the tensors. Use only what both libraries have.

        After a pass has emptied the CPU's caches, NumPy indexes a few values sooner than torch does.
        """
        return [tensor.numpy() for tensor in tensors] if self.on_host else tensors

    def take(self, tensor: Tensor, index: Tensor) -> Tensor:
        """`tensor[index]`, through `for_indexing`."""
        values, places = self.for_indexing(tensor, index)
        return as_tensor(values[places])

    def context_bound(self, length: int, model: object | None = None, limit: int | None = None) -> int:
        """A bound for a section's shape: `length` or more, but not past a model's `limit` or the slots' width."""
        if self._replayer is None or not self._replayer.covers(model):
            return length
        bound = SHORTEST_CONTEXT_BOUND
        while bound < length:
            bound *= 4
        return max(length, min(bound, limit or bound, self.tokens.shape[1]))

    def release(self, slot: int) -> None:
        del self.admitted[slot]
        self.sampler.cursors.pop(slot, None)

    def admit(self, admit: Admit) -> None:
        slot, length = admit.slot, len(admit.token_ids)
        given = self.upload(tokens=admit.token_ids, counters=(length, admit.num_computed, admit.num_draft_computed))
        self.tokens[slot, :length] = given.tokens
        self._counters[:, slot] = given.counters
        placeholders = admit.num_prompt_tokens if admit.embeds and not admit.embeds.has_token_ids else 0
        self.sampler.admit(slot, admit.params, admit.seed, admit.num_prompt_tokens, placeholders)
        self.admitted[slot] = admit

    def advance_cursors(self, slots: np.ndarray) -> None:
        """Move the grammars of these slots past their known tokens. On a device, that waits for the step before."""
        if cursors := [(slot, self.sampler.cursors[slot]) for slot in slots.tolist() if slot in self.sampler.cursors]:
            lengths = self.lengths.tolist()
            for slot, cursor in cursors:
                cursor.advance(self.tokens[slot, cursor.length : lengths[slot]].tolist())

    def extend_tables(self, work: Sequence[Work]) -> None:
        entries = [(item.slot, *entry) for item in work for entry in enumerate(item.new_blocks, item.first_new_block)]
        if entries:
            slots, columns, blocks = zip(*entries, strict=True)
            new = self.upload(slot=slots, column=columns, block=blocks)
            self.block_tables[new.slot, new.column] = new.block

    def cache_rows(self, slots: Tensor, entries: Tensor) -> Tensor:
        """Where these entries of these slots are in the cache."""
        tables, slots, entries = self.for_indexing(self.block_tables, slots, entries)
        return _cache_rows(tables, slots, entries, self.block_size)

    def window(
        self, slots: np.ndarray, starts: Tensor, widths: np.ndarray, max_context_len: int, shift: int = 0
    ) -> Window:
        """The window of `widths[i]` entries of `slots[i]` from `starts[i]` on, each with the token `shift` after it."""
        given = self.upload(**window_arrays(slots, widths))
        return self.window_from(starts, WindowShape.of(widths, max_context_len, shift), given)

    def window_from(self, starts: Tensor, shape: WindowShape, given: Indices) -> Window:
        """`window` within a section, which is given `window_arrays` and any `embeds`."""
        tokens, tables, first, owner, offset, token_slot, slot, width = self.for_indexing(
            self.tokens,
            self.block_tables,
            starts,
            given.token_owner,
            given.token_offset,
            given.token_slot,
            given.slot,
            given.width,
        )
        positions, size = first[owner] + offset, self.block_size
        return Window(
            token_ids=as_tensor(tokens[token_slot, positions + shape.shift if shape.shift else positions]),
            positions=as_tensor(positions),
            cache_rows=_cache_rows(tables, token_slot, positions, size),
            query_starts=given.query_starts,
            context_lens=as_tensor(first + width),
            block_tables=as_tensor(tables[slot, : -(-shape.max_context_len // size)]),
            query_lens=shape.query_lens,
            max_context_len=shape.max_context_len,
            embeds=given.get("embeds"),
            embeds_mask=given.get("embeds_mask"),
        )

    def has_embeds(self, slots: np.ndarray) -> bool:
        return any(self.admitted[slot].embeds for slot in slots.tolist())

    def embeds(self, slots: np.ndarray, starts: np.ndarray, widths: np.ndarray) -> dict[str, Tensor]:
        """A window's `embeds` and `embeds_mask`, if any prompt embeddings fall in it.

        `starts` is where each sequence's first token stands in its text, which the host knows within a prompt. Past
        the prompt, an upper bound will do.
        """
        places, rows, num_tokens = [], [], 0
        for slot, start, width in zip(slots.tolist(), starts.tolist(), widths.tolist(), strict=True):
            if (embeds := self.admitted[slot].embeds) and start <= embeds.positions[-1]:
                positions, given = embeds.between(start, start + width)
                places.append(positions - start + num_tokens)
                rows.append(given)
            num_tokens += width
        if not any(map(len, places)):
            return {}
        mask = np.zeros(num_tokens, dtype=bool)
        mask[np.concatenate(places)] = True
        dense = np.zeros((num_tokens, rows[0].shape[1]), dtype=np.float32)
        dense[mask] = np.concatenate(rows)
        return {
            "embeds": self._to_device(torch.from_numpy(dense)),
            "embeds_mask": self._to_device(torch.from_numpy(mask)),
        }
