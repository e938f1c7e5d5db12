"""The worker's record of the running sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from hwspec.ops.base import Ops
from hwspec.ops.window import Window
from hwspec.sampling.sampler import Sampler, lazy_zeros
from hwspec.workers.info import WorkerInfo
from hwspec.workers.messages import Admit, Work
from hwspec.workers.step.indices import Indices, spread


class Slots:
    """Tokens, lengths, block tables and sampling state, in tensors on the worker's `state_device` with a row per slot.

    These lengths are the true ones, and the driver keeps only upper bounds, so a step never has to wait for the one
    before it. A draft is written into `tokens` past `lengths`; rejecting it is just not advancing.
    """

    def __init__(self, info: WorkerInfo, ops: Ops, to_device: Callable[[Tensor], Tensor]) -> None:
        count, device = info.max_num_seqs, ops.device
        self.block_size = info.block_size
        self.on_host = self.is_host(device)  # if so, reading a value waits for nothing
        self.tokens = lazy_zeros((count, info.max_model_len), "int64", device)
        self.block_tables = lazy_zeros((count, -(-info.max_model_len // info.block_size)), "int64", device)
        self._counters = torch.zeros(3, count, dtype=torch.int64, device=device)
        # [slots] each: the known tokens, and how many of them have KV in the target and in the draft.
        self.lengths, self.computed, self.draft_computed = self._counters
        self.sampler = Sampler(ops, self.tokens, info.vocab_size, info.eos_token_ids, to_device)
        self.admitted: dict[int, Admit] = {}
        self.after_free_source = np.zeros(count, dtype=bool)  # [slots] host; whether the slot's last step asked one
        self._to_device = to_device

    @staticmethod
    def is_host(device: torch.device) -> bool:
        return device.type == "cpu"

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
        joined = np.concatenate(list(arrays.values()), dtype=np.int64, casting="unsafe")
        parts = self._to_device(torch.from_numpy(joined)).split_with_sizes([len(array) for array in arrays.values()])
        return Indices(dict(zip(arrays, parts, strict=True)))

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
        blocks = self.block_tables[slots, entries // self.block_size]
        return torch.add(entries % self.block_size, blocks, alpha=self.block_size)

    def window(
        self, slots: np.ndarray, starts: Tensor, widths: np.ndarray, max_context_len: int, shift: int = 0
    ) -> Window:
        """The window of `widths[i]` entries of `slots[i]` from `starts[i]` on, each with the token `shift` after it."""
        query_lens = tuple(widths.tolist())
        owner, offset = spread(widths)
        index = self.upload(
            slot=slots,
            width=widths,
            query_starts=list(accumulate(query_lens, initial=0)),
            token_slot=slots[owner],
            token_owner=owner,
            token_offset=offset,
        )
        positions = starts[index.token_owner] + index.token_offset
        return Window(
            token_ids=self.tokens[index.token_slot, positions + shift if shift else positions],
            positions=positions,
            cache_rows=self.cache_rows(index.token_slot, positions),
            query_starts=index.query_starts,
            context_lens=starts + index.width,
            block_tables=self.block_tables[index.slot, : -(-max_context_len // self.block_size)],
            query_lens=query_lens,
            max_context_len=max_context_len,
        )

    def has_embeds(self, slots: np.ndarray) -> bool:
        return any(self.admitted[slot].embeds for slot in slots.tolist())

    def with_embeds(self, window: Window, slots: np.ndarray, starts: np.ndarray) -> Window:
        """Add the prompt embeddings that fall in a window. `starts` is where each sequence's first token stands in its
        text, which the host knows within a prompt; past the prompt, an upper bound will do."""
        places, rows = [], []
        for slot, start, width, first in zip(
            slots.tolist(), starts.tolist(), window.query_lens, accumulate(window.query_lens, initial=0), strict=False
        ):
            if (embeds := self.admitted[slot].embeds) and start <= embeds.positions[-1]:
                positions, given = embeds.between(start, start + width)
                places.append(positions - start + first)
                rows.append(given)
        if not any(map(len, places)):
            return window
        mask = np.zeros(len(window.token_ids), dtype=bool)
        mask[np.concatenate(places)] = True
        dense = np.zeros((len(mask), rows[0].shape[1]), dtype=np.float32)
        dense[mask] = np.concatenate(rows)
        on_device = [self._to_device(torch.from_numpy(array)) for array in (dense, mask)]
        return replace(window, embeds=on_device[0], embeds_mask=on_device[1])
