"""From a config's fields to a `FallbackSpec`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hwspec.models.fallback.config import check_config, context_limits, make_config
from hwspec.models.fallback.spec import FallbackSpec
from hwspec.models.fallback.trial import Findings, check_class, empty_model, run_trial
from hwspec.models.spec import usable_dtype

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def fallback_spec(model_type: str, fields: Mapping[str, Any]) -> tuple[FallbackSpec, Any]:
    """The spec, and the config's `eos_token_id`. A refusal gives only its cause. No weights are needed."""
    config = make_config(model_type, fields)
    check_config(config)
    dtype, text = config.dtype, config.get_text_config()
    model = empty_model(make_config(model_type, fields))  # building a model edits its config
    check_class(model)
    stated_positions, max_positions = context_limits(text)
    found = run_trial(model, max_positions)
    heads = [call.heads for call in found.calls]
    spec = FallbackSpec(
        vocab_size=found.vocab_size,
        hidden_size=found.hidden_size,
        intermediate_size=_widest_activation(found),
        num_heads=max(each.num_heads for each in heads),
        num_kv_heads=max(each.num_kv_heads for each in heads),
        head_dim=max(each.head_dim for each in heads),
        sliding_windows=tuple(each.sliding_window for each in heads),
        max_positions=max_positions,
        norm_eps=0.0,
        rope_frequencies=(),
        rope_scale=1.0,
        qkv_bias=False,
        out_bias=False,
        mlp_bias=False,
        head_norms=False,
        tied_embeddings=False,
        dtype=usable_dtype(dtype),
        eos_token_ids=(),
        model_type=model_type,
        attention_softcap=next((each.softcap for each in heads if each.softcap), None),
        attention_sinks=any(call.has_sinks for call in found.calls),
        config_fields=fields,
        calls=found.calls,
        body=found.body,
        shapes=found.shapes,
        linears=found.linears,
        embeddings=found.embeddings,
        expert_share=_expert_share(text),
        is_context_cut=max_positions < stated_positions,
    )
    eos = getattr(config, "eos_token_id", None)
    return spec, getattr(text, "eos_token_id", None) if eos is None else eos


def _widest_activation(found: Findings) -> int:
    sizes = [size for shape in found.shapes.values() if len(shape) == 3 for size in shape]  # stacks of experts
    sizes += [outputs for outputs, _ in found.linears.values() if outputs != found.vocab_size]
    return max(sizes, default=4 * found.hidden_size)


def _expert_share(text: Any) -> float:
    count = next((count for name in _EXPERT_COUNTS if (count := getattr(text, name, None))), None)
    chosen = getattr(text, "num_experts_per_tok", None)
    return min(chosen / count, 1.0) if isinstance(count, int) and isinstance(chosen, int) and chosen > 0 else 1.0
