"""For each GGUF architecture, its family and the fields of that family's config.

A file leaves out what llama.cpp has in its code for the architecture, such as which layers have a sliding window.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from hwspec.models.formats.gguf.ropes import by_layer_type
from hwspec.source.gguf.header import StoredTensor
from hwspec.source.gguf.metadata import REQUIRED, Metadata

Config = dict[str, Any]
Stored = Mapping[str, StoredTensor]


@dataclass(frozen=True)
class Architecture:
    model_type: str
    fields: Callable[[Metadata, Stored, Config], Config] | None = None  # gets the fields that all architectures have
    interleaved_rope: bool = False
    has_rope_divisors: bool = False  # whether its files may have rope_freqs.weight
    needs_bfloat16: bool = False  # whether its activations overflow float16


def _llama(keys: Metadata, tensors: Stored, config: Config) -> Config:
    """Mistral and Mixtral are stored as this architecture too."""
    window = _window(keys)
    if keys.integer("expert_count", 0, low=0):
        return {"model_type": "mixtral", "sliding_window": window} | _experts(keys, config)
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def _smollm3(keys: Metadata, tensors: Stored, config: Config) -> Config:
    return {"no_rope_layer_interval": 4}


def _qwen2_moe(keys: Metadata, tensors: Stored, config: Config) -> Config:
    shared_width = _width(keys, "expert_shared_feed_forward_length", tensors, "ffn_down_shexp")
    return _qwen_experts(keys, tensors, renormalize=False) | {"shared_expert_intermediate_size": shared_width}


def _qwen3_moe(keys: Metadata, tensors: Stored, config: Config) -> Config:
    return _qwen_experts(keys, tensors, renormalize=True)


def _qwen_experts(keys: Metadata, tensors: Stored, renormalize: bool) -> Config:
    return {
        "num_experts": keys.integer("expert_count"),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "moe_intermediate_size": _width(keys, "expert_feed_forward_length", tensors, "ffn_down_exps"),
        "norm_topk_prob": keys.flag("expert_weights_norm", renormalize),
    }


def _gemma2(keys: Metadata, tensors: Stored, config: Config) -> Config:
    return _layer_types(keys, config, period=2, window=4096) | {
        "query_pre_attn_scalar": _gemma_query_scalar(config, layers_of_27b=46),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0) or None,
    }


def _gemma3(keys: Metadata, tensors: Stored, config: Config) -> Config:
    return _layer_types(keys, config, period=6) | {
        "query_pre_attn_scalar": _gemma_query_scalar(config, layers_of_27b=62),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
        "rope_parameters": by_layer_type(keys, config["rope_parameters"], sliding_theta=10_000.0),
    }


def _gemma_query_scalar(config: Config, layers_of_27b: int) -> int:
    """Files do not have it. Only the 27B models differ from the usual, and llama.cpp knows them by their depth too."""
    if config["num_hidden_layers"] == layers_of_27b:
        return config["hidden_size"] // config["num_attention_heads"]
    return config["head_dim"]


def _phi3(keys: Metadata, tensors: Stored, config: Config) -> Config:
    original = keys.integer("rope.scaling.original_context_length", config["max_position_embeddings"])
    return {"sliding_window": _window(keys), "original_max_position_embeddings": original}


def _olmo2(keys: Metadata, tensors: Stored, config: Config) -> Config:
    """With a sliding window it is OLMo 3."""
    if not _window(keys):
        return {}
    rope = config["rope_parameters"]
    ropes = by_layer_type(keys, rope, sliding_theta=rope["rope_theta"])
    return _layer_types(keys, config, period=4) | {"model_type": "olmo3", "rope_parameters": ropes}


def _granite(keys: Metadata, tensors: Stored, config: Config) -> Config:
    if not keys.flag("rope.scaling.finetuned", True):  # In this architecture, false means that nothing rotates.
        raise keys.refusal("rope.scaling.finetuned", "true, since Granite runs only with RoPE")
    return {
        "embedding_multiplier": keys.number("embedding_scale", 0.0) or 1.0,
        "attention_multiplier": keys.number("attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "residual_multiplier": keys.number("residual_scale", 0.0) or 1.0,
        "logits_scaling": keys.number("logit_scale", 0.0) or 1.0,
    }


def _granite_moe(keys: Metadata, tensors: Stored, config: Config) -> Config:
    return _granite(keys, tensors, config) | _experts(keys, config)


def _gpt_oss(keys: Metadata, tensors: Stored, config: Config) -> Config:
    rope = config["rope_parameters"]
    if rope["rope_type"] == "yarn":  # The published models have this, and older files do not say so.
        rope = {"truncate": False} | rope
    return _layer_types(keys, config, period=2, window=REQUIRED) | _experts(keys, config) | {"rope_parameters": rope}


def _experts(keys: Metadata, config: Config) -> Config:
    return {
        "num_local_experts": keys.integer("expert_count"),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "intermediate_size": keys.integer("expert_feed_forward_length", 0, low=0) or config["intermediate_size"],
    }


def _width(keys: Metadata, key: str, tensors: Stored, down: str) -> int:
    """Early files have the width of their experts only in the tensors."""
    widths = (tensor.shape[-1] for name, tensor in tensors.items() if name.endswith(f".{down}.weight"))
    return keys.integer(key, next(widths, REQUIRED))


def _window(keys: Metadata, default: Any = 0) -> int | None:
    return keys.integer("attention.sliding_window", default, low=0) or None


def _layer_types(keys: Metadata, config: Config, period: int, window: Any = 0) -> Config:
    """The last layer of each period attends to everything. A file may have another period, or a flag for each layer."""
    key, count, window = "attention.sliding_window_pattern", config["num_hidden_layers"], _window(keys, window)
    if isinstance(keys.value(key, period), int):
        period = keys.integer(key, period, low=0)
        slides = [not period or (layer + 1) % period for layer in range(count)]
    else:
        slides = keys.numbers(key, count)
    kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"sliding_window": window, "layer_types": kinds}


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, interleaved_rope=True, has_rope_divisors=True),
    "smollm3": Architecture("smollm3", _smollm3, interleaved_rope=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen2moe": Architecture("qwen2_moe", _qwen2_moe),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "gemma2": Architecture("gemma2", _gemma2, needs_bfloat16=True),
    "gemma3": Architecture("gemma3_text", _gemma3, needs_bfloat16=True),
    "phi3": Architecture("phi3", _phi3),
    "olmo2": Architecture("olmo2", _olmo2),
    "granite": Architecture("granite", _granite, interleaved_rope=True, has_rope_divisors=True),
    "granitemoe": Architecture("granitemoe", _granite_moe, interleaved_rope=True, has_rope_divisors=True),
    "chatglm": Architecture("glm", interleaved_rope=True),
    "glm4": Architecture("glm4", interleaved_rope=True, needs_bfloat16=True),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, needs_bfloat16=True),
}
