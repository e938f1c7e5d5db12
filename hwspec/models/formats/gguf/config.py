"""From a GGUF file's keys to the config.json that transformers would have for the model."""

from __future__ import annotations

import math
import reprlib
from collections import Counter
from typing import NamedTuple

from hwspec.models.families.registry import all_families
from hwspec.models.formats.gguf.architectures import ARCHITECTURES, Architecture, Config
from hwspec.models.formats.gguf.ropes import as_llama3, read_divisors, read_rope
from hwspec.models.formats.gguf.tensors import ROPE_DIVISORS
from hwspec.models.spec import MAX_LAYERS
from hwspec.source.gguf.metadata import Metadata
from hwspec.source.gguf.model import GgufModel
from hwspec.text.gguf.tokens import read_tokens

_EMBEDDING = "token_embd.weight"
_MAX_HEAD_DIM = 2**12
# Keys that converters write for any model. They size tensors, which are checked themselves, or are only a note.
_HARMLESS = (
    "ssm.",
    "attention.layer_norm_epsilon",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "rope.scaling.finetuned",
)
# Keys that an architecture may have without reading them, at the values with which they change nothing.
_NEUTRAL: dict[str, tuple[float, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_count": (0,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}
# Keys outside the architecture's own that change what a model computes.
_UNSUPPORTED = ("prism.hadamard.", "tokenizer.ggml.suppress_tokens")


class Described(NamedTuple):
    architecture: Architecture
    config: Config
    rope_divisors: list[float] | None  # those of rope_freqs.weight, unless the config expresses them


def describe(model: GgufModel) -> Described:
    """Any key of the architecture that this does not honour is refused."""
    name = _architecture_name(model.metadata)
    architecture, keys = ARCHITECTURES[name], model.metadata.under(name)
    config: Config = {"model_type": architecture.model_type, "dtype": _dtype(model, architecture)}
    config |= _sizes(keys, model)
    config |= _token_ids(model, config["vocab_size"])
    rope = read_rope(keys, model.tensors, config["head_dim"], config["max_position_embeddings"])

    divisors = None
    if tensor := model.tensors.get(ROPE_DIVISORS):
        if not architecture.has_rope_divisors or rope["rope_type"] == "longrope":
            raise keys.error(f"it has the tensor {ROPE_DIVISORS}, which such a {name} model would leave out")
        divisors = read_divisors(tensor, config["head_dim"])
        if llama3 := as_llama3(rope, divisors):
            rope, divisors = llama3, None

    config["rope_parameters"] = rope
    if architecture.fields:
        config |= architecture.fields(keys, model.tensors, config)
    _refuse_unread(keys)
    config["architectures"] = [all_families()[config["model_type"]].architecture]
    return Described(architecture, config, divisors)


def _architecture_name(metadata: Metadata) -> str:
    if (kind := metadata.text("general.type", "model")) != "model":
        raise metadata.error(f"its general.type is {reprlib.repr(kind)}; only a GGUF file of a whole model loads")
    if (name := metadata.text("general.architecture")) not in ARCHITECTURES:
        raise metadata.error(
            f"the GGUF architecture {reprlib.repr(name)} is not supported; supported: {', '.join(ARCHITECTURES)}. The "
            "model's safetensors checkpoint may load"
        )
    if unsupported := [key for key in metadata.unread() if key.startswith(_UNSUPPORTED)]:
        raise metadata.error(f"it has the key {unsupported[0]}, which is not supported")
    return name


def _sizes(keys: Metadata, model: GgufModel) -> Config:
    if _EMBEDDING not in model.tensors:
        raise keys.error(f"it lacks the tensor {_EMBEDDING}")
    hidden_size, num_heads = keys.integer("embedding_length"), keys.integer("attention.head_count")
    head_dim = keys.integer("attention.key_length", hidden_size // num_heads)
    if not 0 < head_dim <= _MAX_HEAD_DIM:
        raise keys.error(f"its attention heads have {head_dim} values, and must have from 1 to {_MAX_HEAD_DIM}")
    if keys.integer("attention.value_length", head_dim) != head_dim:
        raise keys.refusal("attention.value_length", f"{head_dim}, as for the keys")
    return {
        "vocab_size": keys.integer("vocab_size", model.tensors[_EMBEDDING].shape[0]),
        "hidden_size": hidden_size,
        "intermediate_size": keys.integer("feed_forward_length"),
        "num_hidden_layers": keys.integer("block_count", high=min(MAX_LAYERS, len(model.tensors))),
        "num_attention_heads": num_heads,
        "num_key_value_heads": keys.integer("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.integer("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in model.tensors,
    }


def _token_ids(model: GgufModel, vocab_size: int) -> Config:
    """A None keeps transformers from supplying the id that some other model of the family has."""
    tokens = read_tokens(model.metadata)
    if tokens and len(tokens.texts) > vocab_size:
        raise model.metadata.error(f"it has {len(tokens.texts)} tokens, but the model has rows for {vocab_size}")
    bos, stops = (tokens.named.get("bos"), tokens.stops) if tokens else (None, [])
    return {"bos_token_id": bos, "eos_token_id": stops or None, "pad_token_id": None}


def _dtype(model: GgufModel, architecture: Architecture) -> str:
    """By the type of most weights. Quantized ones have float16 scales, so they lose least in float16."""
    counts: Counter[str] = Counter()
    for tensor in model.tensors.values():
        counts[tensor.type] += math.prod(tensor.shape)
    commonest = max(counts, key=counts.__getitem__, default="F32")
    if commonest in ("F32", "F64"):
        return "float32"
    return "bfloat16" if commonest == "BF16" or architecture.needs_bfloat16 else "float16"


def _refuse_unread(keys: Metadata) -> None:
    for key in keys.unread():
        value = keys.value(key)
        if not (key.startswith(_HARMLESS) or (isinstance(value, int | float) and value in _NEUTRAL.get(key, ()))):
            raise keys.error(f"{keys.prefix}{key} is {keys.shown(key)}, which is not supported")
