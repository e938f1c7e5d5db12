"""From a model's files to a decoder on a backend's ops."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor
from tqdm.auto import tqdm

from hwspec.config import WorkerConfig
from hwspec.models.decoder import Decoder
from hwspec.models.drafters.eagle.checkpoint import HeadCheckpoint
from hwspec.models.drafters.eagle.network import Head
from hwspec.models.drafters.eagle.spec import HeadSpec
from hwspec.models.loader import ReadTensor
from hwspec.models.spec import ModelSpec
from hwspec.models.weights.checkpoint import Checkpoint, DummyCheckpoint, Weights
from hwspec.models.weights.stored import StoredWeights
from hwspec.ops.base import Ops
from hwspec.ops.group import Group
from hwspec.source import Source
from hwspec.workers.claims import unclaimed_features, with_default_ops

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelLoader:
    """Loads one rank's part of a model. Only rank 0 shows progress and notices."""

    config: WorkerConfig
    source: Source
    group: Group
    backend: str  # its name, for messages

    def open(self, spec: ModelSpec) -> tuple[ModelSpec, Weights]:
        """Download and check the weights. The spec comes back corrected where the files show the config to be wrong."""
        if self.config.load_format == "dummy":
            return spec, DummyCheckpoint(spec)
        if isinstance(spec, HeadSpec):
            return spec, HeadCheckpoint(self.source, spec)
        weights = StoredWeights(Checkpoint(self.source), spec)
        if spec.tied_embeddings and weights.has_own_lm_head():
            spec = replace(spec, tied_embeddings=False)
        weights.check(spec)
        if self.group.rank == 0 and (unread := weights.unread()):
            logger.warning(
                "%r stores %d tensors that its config gives no use for, such as %r. If the model was trained with "
                "them, its output will be wrong.",
                self.config.model,
                len(unread),
                unread[0],
            )
        return spec, weights

    def build(
        self, spec: ModelSpec, ops: Ops, read: ReadTensor, max_model_len: int, state_layers: Sequence[int]
    ) -> Decoder:
        unclaimed = unclaimed_features(ops, spec, self.backend, self.config.model)
        if self.group.rank == 0:
            self._give_notices(spec, unclaimed, max_model_len)
        total, quiet = len(spec.tensor_shapes()), True if self.group.rank else None
        with tqdm(
            desc=f"Loading {self.config.model!r}", total=total, unit=" tensors", leave=False, disable=quiet
        ) as bar:

            def read_and_count(name: str) -> Tensor:
                bar.update()
                return read(name)

            model = Head if isinstance(spec, HeadSpec) else Decoder
            return model(
                spec, with_default_ops(ops, unclaimed), read_and_count, max_model_len, self.group, state_layers
            )

    def _give_notices(self, spec: ModelSpec, unclaimed: list[str], max_model_len: int) -> None:
        if unclaimed:
            logger.warning(
                "%r needs %s, which the ops of %s do not claim. The default torch ops stand in: they may be slower, "
                "and are not batch invariant.",
                self.config.model,
                ", ".join(map(repr, unclaimed)),
                self.backend,
            )
        if long := [rope for rope in spec.ropes if rope.is_long(max_model_len)]:
            logger.warning(
                "%r uses its long RoPE table at every length, since max_model_len is %d. For the short table, which "
                "transformers uses for short texts, set max_model_len to %d or less.",
                self.config.model,
                max_model_len,
                long[0].short_positions,
            )
