"""What an adapter means for its base model's spec and tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.models.fallback.building import refusing
from hwspec.models.fallback.reading import fallback_spec
from hwspec.models.fallback.spec import FallbackSpec
from hwspec.models.families.fields import eos_token_ids
from hwspec.models.formats.lora.adapter import WEIGHTS_FILES, Adapter, find_weights, read_options
from hwspec.models.formats.lora.merged import Merged, adapted_config
from hwspec.models.formats.lora.names import EMBEDDING, LM_HEAD, common_name
from hwspec.models.formats.lora.own_config import unused_config_notice
from hwspec.models.spec import ModelSpec, with_eos
from hwspec.models.weights.places import find_place
from hwspec.models.weights.tensors import Tensors
from hwspec.ops.packed import Packing
from hwspec.source import Source, read_json
from hwspec.source.adapter import adapter_base, source_with

_GENERATION = "generation_config.json"


def with_adapter(spec: ModelSpec, source: Source) -> ModelSpec:
    """The merged model's spec. This downloads the adapter's weights, since only they show a resized vocabulary."""
    spec = replace(spec, formats=(*spec.formats, "lora"))
    if adapter := _open(source):
        spec = replace(_with_vocabulary(spec, adapter), quantized=_still_quantized(spec, adapter))
    else:  # That is enough for dummy weights, and any matrix may be one that the adapter expands.
        spec = replace(spec, quantized={})
    return with_eos(spec, _eos_token_ids(spec, source))


def config_with_adapter(config: dict[str, Any], source: Source) -> dict[str, Any]:
    """What the merged model's config.json would hold, given the base model's."""
    adapter = _open(source)
    return adapted_config(config, adapter) if adapter else config


def merged(base: Tensors, source: Source) -> Tensors:
    if (adapter := _open(source)) is None:
        folder = source.fetch(WEIGHTS_FILES[0], optional=False)  # If only the cache is in reach, this says so.
        raise InvalidInputError(f"missing weights file {folder / WEIGHTS_FILES[0]}, which the adapter needs")
    tensors = Merged(base, adapter, source.name)
    notice = unused_config_notice(adapter.path.parent, base.config)
    if base.name == source.name:
        notice = (
            f"The adapter in {source.name!r} is merged into the full weights beside it. If they hold it already, "
            f"delete {adapter.options.path.name}."
        )
    tensors.notice = " ".join(filter(None, (tensors.notice, notice))) or None
    return tensors


def _open(source: Source) -> Adapter | None:
    """None if it has no weights. Its options are checked before they are downloaded."""
    options = read_options(source)
    path = find_weights(source)
    return Adapter(options, path) if path else None


def _with_vocabulary(spec: ModelSpec, adapter: Adapter) -> ModelSpec:
    """With the adapter's number of tokens, and with an `lm_head` of its own if the adapter unties it."""
    vocab_size = adapter.vocab_size or spec.vocab_size
    if not isinstance(spec, FallbackSpec):
        return replace(spec, vocab_size=vocab_size, tied_embeddings=spec.tied_embeddings and not adapter.unties)
    if vocab_size == spec.vocab_size and not adapter.unties:
        return spec
    with refusing(f"the model with the adapter {adapter.path} cannot run through transformers' code"):
        changed, _ = fallback_spec(spec.model_type, adapted_config(dict(spec.config_fields), adapter))
    return replace(changed, eos_token_ids=spec.eos_token_ids, formats=spec.formats)


def _still_quantized(spec: ModelSpec, adapter: Adapter) -> dict[str, Packing | None]:
    """Without the matrices that merging expands. It expands all of a fused matrix, and all experts of a stack."""
    changed, shapes = set(adapter.changes), spec.tensor_shapes()
    if changed & {EMBEDDING, LM_HEAD} and spec.tied_embeddings:
        changed |= {EMBEDDING, LM_HEAD}

    def is_changed(name: str) -> bool:
        stored = [name]
        if name in shapes:
            layouts = (spec.layout, *spec.layout.alternatives)  # One of them is how transformers holds the model.
            stored = [find_place(name, layout, spec, shapes).name for layout in layouts]
        return not changed.isdisjoint(map(common_name, stored))

    return {name: packing for name, packing in spec.quantized.items() if not is_changed(name)}


def _eos_token_ids(spec: ModelSpec, source: Source) -> set[int]:
    """The adapter's generation config takes the place of the base model's."""
    tokens, base = set(spec.eos_token_ids), adapter_base(source)
    if base and source_with(source, _GENERATION) is source:
        path, config = source.fetch(_GENERATION) / _GENERATION, read_json(base.fetch("config.json") / "config.json")
        tokens = eos_token_ids(f"{path}: eos_token_id", read_json(path).get("eos_token_id"))
        stated = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
        tokens |= eos_token_ids("eos_token_id", stated)
    return tokens
