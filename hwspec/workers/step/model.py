"""What a step needs of a worker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from hwspec.models.spec import ModelSpec
from hwspec.ops.base import Ops
from hwspec.ops.group import Group
from hwspec.ops.window import Window
from hwspec.workers.info import WorkerInfo


class StepModel(Protocol):
    """The part of `ModelWorker` that a step uses. Each member is described there."""

    @property
    def group(self) -> Group: ...
    @property
    def spec(self) -> ModelSpec: ...
    @property
    def state_layers(self) -> tuple[int, ...]: ...
    @property
    def sampling_ops(self) -> Ops: ...

    def describe(self) -> WorkerInfo: ...
    def forward(self, window: Window) -> Tensor: ...
    def logits(self, hidden: Tensor) -> Tensor: ...
    def move_kv(self, sources: Tensor, destinations: Tensor) -> None: ...
    def copy_recurrent_rows(self, pairs: Sequence[tuple[int, int]]) -> None: ...
    def swap_out(self, pairs: Sequence[tuple[int, int]]) -> None: ...
    def swap_in(self, pairs: Sequence[tuple[int, int]]) -> None: ...
    def upload(self, tensor: Tensor) -> Tensor: ...
    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]: ...


def logits_at(model: StepModel, hidden: Tensor, rows: Tensor) -> Tensor:
    """float32 [N, V] on the device of `rows`: the model's logits for those rows of what its `forward` returned."""
    if model.state_layers:
        hidden = hidden[:, : model.spec.hidden_size]
    chosen = hidden.index_select(0, rows.to(hidden.device))
    return torch.as_tensor(model.logits(chosen)).to(rows.device, torch.float32)
