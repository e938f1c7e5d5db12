"""Recognizing an EAGLE head in any published layout, and fitting it to a target."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from hwspec.errors import InvalidInputError
from hwspec.models.head_checkpoint import HeadTensors
from hwspec.models.head_spec import HEAD_METHODS, HeadSpec, default_state_layers
from hwspec.models.source import Source
from hwspec.models.spec import ModelSpec, parse_spec, read_json


def read_head_spec(
    source: Source, method: str | None, target: ModelSpec, lender: Source, *, dummy: bool = False
) -> HeadSpec | None:
    """The head in `source`, or None if that holds an ordinary model. `method` is what the user said it is."""
    path = source.fetch("config.json") / "config.json"
    raw = read_json(path)
    marked = "draft_vocab_size" in raw or "eagle" in str(raw.get("architectures")).lower()
    # EAGLE-1's config is that of a one-layer Llama, so only its tensors can tell.
    if not (marked or method in HEAD_METHODS or raw.get("num_hidden_layers") == 1):
        return None
    if dummy and not marked and method not in HEAD_METHODS:
        return None
    tensors = HeadTensors(source)
    shapes = tensors.shapes
    if "fc.weight" not in shapes:
        return None
    is_eagle3 = "model.layers.0.hidden_norm.weight" in shapes
    num_layers = len({name.split(".")[2] for name in shapes if name.startswith("model.layers.")})
    layer = raw.get("transformer_layer_config", raw) | {"architectures": None, "num_hidden_layers": num_layers}
    base = parse_spec({"model_type": "llama"} | layer, {}, path)
    state_layers = _state_layers(raw, target) if is_eagle3 else ()
    rows = shapes.get("lm_head.weight", (target.vocab_size,))[0]
    token_ids = tuple((tensors.read("d2t") + torch.arange(rows)).tolist()) if "d2t" in shapes else None
    spec = HeadSpec(
        **vars(replace(base, tied_embeddings=False, max_positions=target.max_positions)),
        method="eagle3" if is_eagle3 else "eagle",
        state_layers=state_layers,
        state_width=target.hidden_size * max(len(state_layers), 1),
        draft_vocab_size=rows,
        draft_token_ids=token_ids,
        fc_bias="fc.bias" in shapes,
        fc_norms=_fc_norms(raw, len(state_layers)),
        norm_before_residual=bool(raw.get("norm_before_residual")),
        norm_output=bool(raw.get("norm_output")),
        kv_sharing_mapping=tuple((int(own), other) for own, other in (raw.get("kv_sharing_mapping") or {}).items()),
        lender=lender,
    )
    if spec.vocab_size != target.vocab_size or shapes["fc.weight"] != spec.tensor_shapes()["fc.weight"]:
        raise InvalidInputError(f"the head {source.name!r} was made for another target")
    return spec


def _state_layers(raw: dict[str, Any], target: ModelSpec) -> tuple[int, ...]:
    return tuple(raw.get("eagle_aux_hidden_state_layer_ids") or default_state_layers(target.num_layers))


def _fc_norms(raw: dict[str, Any], num_states: int) -> tuple[str, ...]:
    if raw.get("norm_before_fc"):
        return ("input_norm",)
    return tuple(f"fc_norm.{index}" for index in range(num_states)) if raw.get("fc_norm") else ()
