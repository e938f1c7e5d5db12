"""How much memory a model needs that runs through transformers' code."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import cast

from hwspec.models.fallback.linears import storing_ops
from hwspec.models.fallback.spec import FallbackSpec
from hwspec.ops.base import Ops
from hwspec.workers.sizing import Sizing


@dataclass(frozen=True)
class FallbackSizing(Sizing):
    """A tied embedding counts twice: torch looks up its rows, and the ops have their own copy for `lm_head`."""

    def weights(self, ops: Ops) -> tuple[int, int]:
        spec = self._spec
        kept = self._bytes_in_torch()
        moved = sum(self._linear_bytes(ops, name) for name in spec.linears)
        total = sum(kept.values()) + moved
        # Unless the ops have a copy for `lm_head`, the largest embedding may be that too, and is then read whole.
        has_lm_head = any(outputs == spec.vocab_size for outputs, _ in spec.linears.values())
        unread = sum(kept.get(name, 0) for name in spec.embeddings) if has_lm_head else 0
        return total, total - unread - int(self.experts(ops) * (1 - spec.expert_share))

    def experts(self, ops: Ops) -> int:
        return sum(size for name, size in self._bytes_in_torch().items() if ".experts." in name)

    def expert_share(self, ops: Ops) -> float:
        return self._spec.expert_share

    def rotary_tables(self, max_model_len: int) -> int:
        widths = {call.heads.head_dim for call in self._spec.calls}
        return (sum(widths) + 2 * max(widths)) * max_model_len * 4

    def feed_forward_values(self) -> int:
        """transformers writes an activation as several ops, each with a result of its own."""
        return 6 * self._spec.intermediate_size + 8 * self._spec.num_heads * self._spec.head_dim

    @property
    def _spec(self) -> FallbackSpec:
        return cast(FallbackSpec, self.shard.spec)

    def _bytes_in_torch(self) -> dict[str, int]:
        spec = self._spec
        kept = [name for name in spec.shapes if name.removesuffix(".weight") not in spec.linears]
        return {name: math.prod(spec.shapes[name]) * self.dtype.itemsize for name in kept}

    def _linear_bytes(self, ops: Ops, name: str) -> int:
        return storing_ops(ops, self._spec, name).matrix_bytes(*self._spec.linears[name])
