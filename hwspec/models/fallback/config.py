"""Building transformers' config, and refusing what it alone shows to be wrong."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.models.spec import MAX_LAYERS, MAX_POSITIONS
from hwspec.options import is_integer, refusal

# transformers never sees these fields. With the first three, a config could make it download code and run it. hwspec
# undoes quantization itself, and the rest only change the form of a pass's output.
_DROPPED = re.compile(
    r"_?attn_implementation\w*|_?experts_implementation\w*|auto_map|quantization_config|return_dict"
    r"|output_(attentions|hidden_states|router_logits)"
)
# transformers builds a list or a module for each of these, so an absurd one would take minutes.
_COUNTS = re.compile(r"(.*_)?(layers?|experts|blocks)")
_MAX_NESTING = 8
_LAYER_KINDS = ("layer_types", "layers_block_type", "block_types")  # the fields that list each layer's kind
_RECURRENT = re.compile(r"linear|mamba|conv|recurrent|hybrid")
# A trial pass or a short text would not show these.
_UNSUPPORTED = {
    "alibi": "ALiBi adds a bias to attention's scores",
    "attn_temperature_tuning": "it scales queries by their place in the pass, and not by position_ids",
    "index_topk": "its attention is sparse, and chooses keys by an index that the KV cache does not hold",
}


def make_config(model_type: str, fields: Mapping[str, Any]) -> Any:
    """transformers' config for the fields of a config.json. No code but the installed library's can run."""
    import transformers

    if model_type not in transformers.CONFIG_MAPPING:
        raise InvalidInputError(
            "it brings its own code (auto_map), and hwspec runs no remote code"
            if fields.get("auto_map")
            else f"transformers {transformers.__version__} does not know it either; a newer version may"
        )
    own = {name: value for name, value in fields.items() if name != "model_type"}
    return transformers.AutoConfig.for_model(model_type, **_screened(own))


def check_config(config: Any) -> None:
    """Raise unless this is the config of a causal language model whose layers may all be attention."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if getattr(config, "is_encoder_decoder", False):
        raise InvalidInputError("it is an encoder-decoder")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InvalidInputError("transformers has no causal language model for it")
    model_class, text = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config.get_text_config()
    _check_architecture(config.architectures, model_class.__name__)
    kinds = [kind for name in _LAYER_KINDS for kind in getattr(text, name, None) or ()]
    if getattr(model_class, "_is_stateful", False) or any(_RECURRENT.search(str(kind)) for kind in kinds):
        raise InvalidInputError("it has recurrent or convolution layers, whose state a KV cache cannot hold")
    for name, cause in _UNSUPPORTED.items():
        if getattr(text, name, None):
            raise InvalidInputError(f"it sets {name}: {cause}")
    if getattr(text, "recurrent_kv_cache_mode", None) == "last_loop":
        raise InvalidInputError("its loops share one KV cache, so its logits depend on where a prompt is cut")


def context_limits(text: Any) -> tuple[int, int]:
    """The positions that the language model's config states, and how many of them can be used.

    LongRoPE changes the angles of all positions once a pass reaches past its short context. A token's keys would then
    depend on what else is in the batch. Dynamic RoPE does the same, but only past the stated positions.
    """
    stated = getattr(text, "max_position_embeddings", None)
    if not (isinstance(stated, int) and stated >= 2):
        raise refusal("max_position_embeddings", "an integer of at least 2", stated)
    stated = min(stated, MAX_POSITIONS)
    short = [rope["original_max_position_embeddings"] for rope in _ropes(text) if _changes_with_length(rope)]
    return stated, min([stated, *short])


def _ropes(text: Any) -> Iterator[Mapping[str, Any]]:
    """`rope_parameters` is one block, or one for each kind of layer."""
    parameters = getattr(text, "rope_parameters", None) or {}
    yield parameters
    yield from (block for block in parameters.values() if isinstance(block, Mapping))


def _changes_with_length(rope: Mapping[str, Any]) -> bool:
    return rope.get("rope_type") == "longrope" or "long_mscale" in rope


def _check_architecture(names: list[str] | None, expected: str) -> None:
    """A classifier has the model_type of the language model under it, and so may a model with code of its own."""
    if not names:
        return
    stem = re.sub(r"(For[A-Z]|LMHead).*", "", expected)
    spellings = (expected, f"{stem}Model", f"{stem}ForConditionalGeneration")
    if names[0].removeprefix("FSDP").lower() not in map(str.lower, spellings):
        raise InvalidInputError(f"its architecture is {names[0]!r}, and not transformers' language model, {expected}")


def _screened(fields: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """A deep copy without the dropped fields. It covers the configs inside this one too."""
    screened = {}
    for name, value in fields.items():
        if _COUNTS.fullmatch(str(name)) and is_integer(value) and value > MAX_LAYERS:
            raise refusal(name, f"at most {MAX_LAYERS}", value)
        if not _DROPPED.fullmatch(str(name)):
            screened[name] = _decoded(value, depth + 1)
    return screened


def _decoded(value: Any, depth: int) -> Any:
    """transformers saves infinity as {"__float__": "Infinity"}."""
    if depth > _MAX_NESTING:
        raise InvalidInputError(f"its fields are nested more than {_MAX_NESTING} deep")
    if isinstance(value, dict):
        return float(value["__float__"]) if "__float__" in value else _screened(value, depth)
    return [_decoded(each, depth + 1) for each in value] if isinstance(value, list) else value
