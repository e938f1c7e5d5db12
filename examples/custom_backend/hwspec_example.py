"""A whole hwspec backend: a device, a cache layout and an attention kernel. Speculation needs no code here."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hwspec.workers import Capabilities, Heads, ModelWorker, Ops, Window


class ExampleOps(Ops):
    """Stores each attention head's entries side by side. Only these three ops see the cache."""

    # Not "softcap": the attention below ignores `heads.softcap`, so a model that needs it is refused.
    model_features = ("scale", "partial_rotary", "longrope", "layer_rope")

    def new_cache(self, num_blocks: int, block_size: int, heads: Heads) -> Tensor:
        shape = (num_blocks, 2, heads.num_kv_heads, block_size, heads.head_dim)
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    def rotate_and_cache(self, qkv: Tensor, rotary: Tensor, heads: Heads, cache: Tensor, window: Window) -> Tensor:
        q, k, v = self.split_and_rotate(qkv, rotary[window.positions], heads)
        block_size = cache.shape[3]
        cache[window.cache_rows // block_size, :, :, window.cache_rows % block_size] = torch.stack((k, v), dim=1)
        return q.flatten(1)

    def attention(self, q: Tensor, heads: Heads, cache: Tensor, window: Window) -> Tensor:
        """One sequence at a time, for clarity. A fast kernel takes the whole window and reads lengths on the device."""
        outputs = []
        sequences = zip(q.split(window.query_lens), window.block_tables, window.context_lens.tolist(), strict=True)
        for queries, table, length in sequences:
            # [KV heads, length, head_dim] each. Entries past the length are stale, so they are cut off.
            k, v = cache[table].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :length]
            entries = torch.arange(length, device=self.device)
            age = entries[-len(queries) :, None] - entries  # the window's tokens are the last entries
            visible = (age >= 0) & (age < (heads.sliding_window or length))
            queries = queries.unflatten(1, (heads.num_heads, heads.head_dim)).transpose(0, 1)
            out = scaled_dot_product_attention(queries, k, v, visible, scale=heads.scale, enable_gqa=True)
            outputs.append(out.transpose(0, 1).flatten(1))
        return torch.cat(outputs)


class ExampleWorker(ModelWorker):
    """Runs on the torch device that `device_options={"device": ...}` names, by default the CPU."""

    # Not trees: the attention above ignores tree_mask.
    capabilities = Capabilities(prefix_sharing=True, swap=True, hidden_states=True, prompt_embeds=True)
    device_option_names = ("device",)

    @classmethod
    def unavailable_reason(cls, device_options: Mapping[str, Any]) -> str | None:
        name = device_options.get("device", "cpu")
        try:
            torch.empty(0, device=name)
        except Exception as error:
            return f"torch cannot use the device {name!r}: {error}"
        return None

    def select_device(self) -> torch.device:
        return torch.device(self.config.device_options.get("device", "cpu"))

    def make_ops(self) -> Ops:
        return ExampleOps(self.device, self.dtype)
