"""Reading rotary embeddings from transformers' configs."""

from __future__ import annotations

from typing import Any

import torch

from hwspec.errors import InvalidInputError
from hwspec.models.layers import Rope
from hwspec.options import refusal

# "dynamic" equals "default" up to max_position_embeddings, which no request may pass.
ROPE_KINDS = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")


def read_ropes(config: Any, head_dim: int, partial_rotary: bool) -> list[Rope]:
    """One for each layer. Without `partial_rotary`, a config that would rotate only part of a head is refused."""
    ropes = {kind: _read(config, kind, head_dim, partial_rotary) for kind in rope_parameters(config)}
    return [ropes[None]] * config.num_hidden_layers if None in ropes else [ropes[kind] for kind in config.layer_types]


def rope_parameters(config: Any) -> dict[str | None, dict[str, Any]]:
    """The config's RoPE fields by layer type. Where all layers share them, the one key is None."""
    stated = config.rope_parameters
    by_type: dict[str | None, dict[str, Any]] = {key: part for key, part in stated.items() if isinstance(part, dict)}
    return by_type or {None: stated}


def plain_frequencies(theta: float, width: int) -> tuple[float, ...]:
    """Those of unscaled RoPE over `width` values."""
    return tuple((1.0 / theta ** (torch.arange(0, width, 2).float() / width)).tolist())


def max_positions(config: Any) -> int:
    """The longest context that every layer supports."""
    return min(_scaled_positions(rope, config.max_position_embeddings) for rope in rope_parameters(config).values())


def _read(config: Any, layer_type: str | None, head_dim: int, partial_rotary: bool) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = rope_parameters(config)[layer_type]
    kind, share = parameters["rope_type"], parameters.get("partial_rotary_factor", 1)
    if kind not in ROPE_KINDS:
        raise InvalidInputError(f"RoPE kind {kind!r} is not supported; supported: {', '.join(ROPE_KINDS)}")
    if share != 1 and not partial_rotary:
        raise refusal("partial_rotary_factor", "1, since RoPE must rotate the whole head in this family", share)
    if not 0 < share <= 1:
        raise refusal("partial_rotary_factor", "above 0 and at most 1", share)
    if kind in ("default", "dynamic"):
        return Rope(plain_frequencies(parameters["rope_theta"], int(head_dim * share)))
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if kind != "longrope":
        return Rope(tuple(frequencies.tolist()), scale)
    short_positions = parameters["original_max_position_embeddings"]
    long_frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=short_positions + 1, layer_type=layer_type)
    return Rope(tuple(frequencies.tolist()), scale, tuple(long_frequencies.tolist()), short_positions)


def _scaled_positions(rope: dict[str, Any], stated: int) -> int:
    """Scaling extends the context, and publishers often leave max_position_embeddings at the unscaled length."""
    if rope["rope_type"] == "yarn":
        return max(stated, int(rope["original_max_position_embeddings"] * (rope["factor"] or 1)))
    return int(stated * rope["factor"]) if rope["rope_type"] == "linear" else stated
