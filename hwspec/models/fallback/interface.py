"""Taking over a model's attention, through transformers' attention interface."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

EAGER = "eager"  # the model's own attention
PAGED = "hwspec"  # transformers builds no mask for this one
TRIAL = "hwspec_trial"  # the same, but attention gets an empty mask that carries the rule for filling it

# Takes (query, key, value, mask, **options). The first three are [batch, heads, tokens, width], and the result is
# [batch, tokens, heads, width].
Attend = Callable[..., Tensor]

# Not every model hands unknown arguments down to its attention, so the function for this pass travels beside them.
_attend: ContextVar[Attend] = ContextVar("attend")


def set_attention(model: Any, implementation: str) -> None:
    _register()
    for module in model.modules():
        if hasattr(config := vars(module).get("config"), "_attn_implementation"):
            config._attn_implementation = implementation


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """In this thread, models that are set to PAGED or TRIAL call `attend`."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def mask_rule(mask: object) -> Callable[..., Tensor] | None:
    """Whether (batch, attention head, query, key) is visible. None if the model made or changed the mask itself."""
    is_untouched = isinstance(mask, Tensor) and not mask.any()
    return getattr(mask, "hwspec_rule", None) if is_untouched else None


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(PAGED, _attention)
    AttentionInterface.register(TRIAL, _attention)
    AttentionMaskInterface.register(TRIAL, _trial_mask)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    return _attend.get()(query, key, value, attention_mask, **options), None


def _trial_mask(*, mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
    mask = torch.zeros(1, 1, 1, 1)
    mask.hwspec_rule = mask_function  # type: ignore[attr-defined]
    return mask
