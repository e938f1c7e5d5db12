"""Describing a model's calls of attention, and refusing those that `Ops.attention` cannot compute."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.models.fallback.interface import mask_rule
from hwspec.models.fallback.spec import AttentionCall
from hwspec.ops.parameters import Heads

# These change nothing, or nothing that the mask does not say too.
_IDLE_OPTIONS = (
    "cache_position",
    "is_causal",
    "logits_to_keep",
    "position_embeddings",
    "position_ids",
    "return_dict",
    "sliding_window",
    "use_cache",
)


class CallRecorder:
    """Stands in for attention in a pass over one token."""

    def __init__(self, max_positions: int) -> None:
        self.calls: list[AttentionCall] = []
        self._max_positions = max_positions
        self._windows: dict[object, int | None] = {}  # by the mask's rule, which most layers share

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: object,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        _check_options(options)
        _check_shapes(query, key, value)
        num_heads, key_width, value_width = query.shape[1], key.shape[3], value.shape[3]
        head_dim = -(-max(key_width, value_width) // 2) * 2
        scale = key_width**-0.5 if scaling is None else float(scaling)
        if not all(0 < factor < math.inf for factor in (scale, 1 if softcap is None else softcap)):
            raise InvalidInputError(f"its attention's scale ({scale}) or soft cap ({softcap}) is not a positive number")
        own_scale = None if math.isclose(scale, head_dim**-0.5) else scale
        heads = Heads(num_heads, key.shape[1], head_dim, self._window(mask), scale=own_scale, softcap=softcap)
        self.calls.append(AttentionCall(heads, has_sinks=s_aux is not None))
        return value.new_zeros(1, 1, num_heads, value_width)

    def _window(self, mask: object) -> int | None:
        if (rule := mask_rule(mask)) is None:
            raise InvalidInputError("its attention has no causal mask, or adds a bias of its own to the mask")
        if rule not in self._windows:
            self._windows[rule] = _sliding_window(rule, self._max_positions)
        return self._windows[rule]


def _sliding_window(rule: Callable[..., Tensor], num_positions: int) -> int | None:
    """How many positions a token sees, or None for all. This is read from the mask, as the model's own attention does.

    Under chunked attention, the last two tokens see different numbers of positions.
    """
    last, zero = num_positions - 1, torch.tensor(0)
    queries, keys = torch.tensor([0, last // 2, last - 1, last])[:, None], torch.arange(num_positions)
    try:
        visible = rule(zero, zero, queries, keys).expand(len(queries), num_positions)
    except IndexError:  # It looks up something of each token, and the trial pass had only one.
        raise InvalidInputError("its attention mask depends on the tokens, and not only on their positions") from None
    if (visible & (keys > queries)).any():
        raise InvalidInputError("its attention sees later tokens, as an encoder's does")
    window = int(visible[-1].sum())
    if not (window and torch.equal(visible, (keys <= queries) & (keys > queries - window))):
        raise InvalidInputError("its attention is chunked or sparse, and neither full nor a sliding window")
    return None if window == num_positions else window


def _check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        is_set = isinstance(value, Tensor) or bool(value)
        if is_set and name not in _IDLE_OPTIONS:
            raise InvalidInputError(f"its attention takes {name!r}, which hwspec's attention does not compute")


def _check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    is_one_token = all(x.dim() == 4 and x.shape[0] == x.shape[2] == 1 for x in (query, key, value))
    if not is_one_token or key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
        raise InvalidInputError("its attention does not take one query, key and value for each token")
