"""transformers' model behind the interface of `Decoder`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hwspec.models.fallback.interface import PAGED, attending, set_attention
from hwspec.models.fallback.linears import activation_dtype
from hwspec.models.fallback.spec import AttentionCall, FallbackSpec
from hwspec.models.layers import Rope
from hwspec.ops.base import Ops
from hwspec.ops.window import Window


class FallbackModel:
    """Runs a window through transformers' code, with `Ops.attention` in place of the model's own.

    The model sees each token as a sequence of length one, with its position in `position_ids`. So tokens meet only in
    attention, which has the window, and nothing else in the model can carry one request's text into another's.
    """

    state_layers: tuple[int, ...] = ()

    def __init__(self, spec: FallbackSpec, ops: Ops, model: Any, max_positions: int) -> None:
        """`model` is on the device of `ops`, and this takes over its attention."""
        self.spec, self.ops, self.model = spec, ops, model
        self._body = model.get_submodule(spec.body)
        self._dtype = activation_dtype(ops)
        # The model rotates its own queries and keys, so the op that writes the cache gets angles of zero.
        widths = {call.heads.head_dim for call in spec.calls}
        self._no_rotation = {width: Rope(()).table(max_positions, width).to(ops.device) for width in widths}
        self._output_class: Any = None  # of the body, known after the first pass
        set_attention(model, PAGED)

    def new_caches(self, num_blocks: int, block_size: int) -> list[Tensor]:
        """An uninitialized KV cache for each call of attention."""
        return [self.ops.new_cache(num_blocks, block_size, call.heads) for call in self.spec.calls]

    def forward(self, window: Window, caches: Sequence[Tensor]) -> Tensor:
        """Write the window's keys and values, and return each token's last hidden state: [T, hidden_size]."""
        return self.run(window, caches, input_ids=window.token_ids[:, None], position_ids=window.positions[:, None])

    @torch.no_grad()
    def run(self, window: Window, caches: Sequence[Tensor], **inputs: Tensor) -> Tensor:
        """`forward`, with the window's tokens given to the model as `inputs`, in any shape."""
        remaining = zip(self.spec.calls, caches, strict=True)
        with attending(partial(self._attend, window, remaining)):
            output = self._body(**inputs, use_cache=False)
        if next(remaining, None):
            raise RuntimeError("the model left out a call of attention, so its KV cache has a gap")
        self._output_class = type(output)
        return output.last_hidden_state.flatten(0, 1)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """[N, hidden_size] to [N, vocab_size].

        What a model does around `lm_head`, such as a scale or a cap, is written only in its outermost `forward`. So
        that runs, with a body that just returns these states.
        """
        output = self._output_class(last_hidden_state=hidden[:, None])
        self._body.forward = lambda *_, **__: output
        try:
            unread = torch.zeros(len(hidden), 1, dtype=torch.int64, device=hidden.device)
            return self.model(input_ids=unread, use_cache=False).logits[:, 0]
        finally:
            del self._body.forward

    def _attend(
        self,
        window: Window,
        remaining: Iterator[tuple[AttentionCall, Tensor]],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: object,
        s_aux: Tensor | None = None,
        **_: object,  # The trial pass has read the mask and the other options into `spec.calls`.
    ) -> Tensor:
        (call, cache), ops = next(remaining), self.ops
        heads = call.heads if s_aux is None else replace(call.heads, sinks=ops.vector(s_aux))
        qkv = torch.cat([_as_rows(x, heads.head_dim).to(self._dtype) for x in (query, key, value)], dim=1)
        queries = ops.rotate_and_cache(qkv, self._no_rotation[heads.head_dim], heads, cache, window)
        output = ops.attention(queries, heads, cache, window).reshape(len(query), -1, heads.num_heads, heads.head_dim)
        return output[..., : value.shape[3]].to(value.dtype).contiguous()


def _as_rows(x: Tensor, head_dim: int) -> Tensor:
    """[batch, heads, tokens, width] to [batch * tokens, heads * head_dim]."""
    if x.shape[3] < head_dim:
        x = functional.pad(x, (0, head_dim - x.shape[3]))
    return x.transpose(1, 2).reshape(-1, x.shape[1] * head_dim)
