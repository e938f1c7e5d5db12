"""What a drafter must cache after the target's pass, if its entries come from the target's hidden states.

Those states are gone after a step, so such a drafter follows its target at once. Prompt chunks and drafts are alike.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwspec.workers.step.drafts import Batch, TargetPass
from hwspec.workers.step.indices import Indices
from hwspec.workers.step.slots import Slots


class NewEntries(NamedTuple):
    """The entries to write, in the F batch rows that have any. All are on the host."""

    rows: np.ndarray  # [F]
    skipped: np.ndarray  # [F] the row's tokens in the target's pass that come before them
    widths: np.ndarray  # [F] how many there are
    starts: np.ndarray  # [F] the first one's position: exact within a prompt, and an upper bound after it

    @property
    def max_context(self) -> int:
        return int((self.starts + self.widths).max())


def came_with_blocks(batch: Batch, slots: Slots) -> np.ndarray:
    """[B]: the leading entries that each row had when admitted. The target computes the last of them again."""
    return np.array([slots.admitted[slot].num_draft_computed for slot in batch.slot.tolist()])


def new_entries(batch: Batch, slots: Slots, target_pass: TargetPass, written: np.ndarray) -> NewEntries:
    """One for each token that the target has just kept, from position `written` on.

    On a device the host does not know what was accepted. So rejected tokens get entries too, which later steps replace.
    """
    skipped, kept = np.maximum(written - batch.starts, 0), target_pass.most_kept
    if slots.on_host:
        kept = slots.computed.numpy()[batch.slot] - target_pass.starts.numpy()
    widths = (kept - skipped) * batch.draft_follows
    rows = np.flatnonzero(widths > 0)
    return NewEntries(rows, skipped[rows], widths[rows], (batch.starts + skipped)[rows])


def pass_tensors(target_pass: TargetPass, state_width: int) -> dict[str, Tensor]:
    """What a section needs of the target's pass. The states that a drafter reads are its last columns."""
    tensors = {"hidden": target_pass.hidden[:, -state_width:], "starts": target_pass.starts}
    return tensors if target_pass.order is None else tensors | {"order": target_pass.order}


def target_states(given: Indices, rows: Tensor) -> Tensor:
    """float32 [N, state_width], within a section that is given `pass_tensors`."""
    order = given.get("order")
    rows = rows if order is None else order.index_select(0, rows)
    return given.hidden.index_select(0, rows.to(given.hidden.device)).to(rows.device, torch.float32)
