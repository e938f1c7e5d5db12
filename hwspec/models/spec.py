"""A model's shape, read from its `config.json`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.options import is_integer, refusal
from hwspec.source import read_json

ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
# "dynamic" equals "default" up to max_position_embeddings, which no request may pass.
ROPE_KINDS = ("default", "linear", "llama3", "yarn", "dynamic")
MAX_LAYERS = 4096
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "max_position_embeddings")


@dataclass(frozen=True)
class ModelSpec:
    """Everything about a model but its weights, with the differences between families already resolved."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    sliding_windows: tuple[int | None, ...]  # one for each layer
    max_positions: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]  # head_dim / 2 of them
    rope_scale: float
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    head_norms: bool
    tied_embeddings: bool
    dtype: torch.dtype
    eos_token_ids: tuple[int, ...]

    @property
    def num_layers(self) -> int:
        return len(self.sliding_windows)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each tensor that the decoder reads from a checkpoint."""
        hidden, wide = self.hidden_size, self.intermediate_size
        q_width, kv_width = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
        }
        for name, shape, has_bias in (
            ("self_attn.q_proj", (q_width, hidden), self.qkv_bias),
            ("self_attn.k_proj", (kv_width, hidden), self.qkv_bias),
            ("self_attn.v_proj", (kv_width, hidden), self.qkv_bias),
            ("self_attn.o_proj", (hidden, q_width), self.out_bias),
            ("mlp.gate_proj", (wide, hidden), self.mlp_bias),
            ("mlp.up_proj", (wide, hidden), self.mlp_bias),
            ("mlp.down_proj", (hidden, wide), self.mlp_bias),
        ):
            layer[f"{name}.weight"] = shape
            if has_bias:
                layer[f"{name}.bias"] = shape[:1]
        if self.head_norms:
            layer |= {f"self_attn.{name}_norm.weight": (self.head_dim,) for name in "qk"}
        shapes = {f"model.layers.{i}.{name}": shape for i in range(self.num_layers) for name, shape in layer.items()}
        shapes |= {"model.embed_tokens.weight": (self.vocab_size, hidden), "model.norm.weight": (hidden,)}
        if not self.tied_embeddings:
            shapes["lm_head.weight"] = (self.vocab_size, hidden)
        return shapes

    def split(self, size: int) -> Self:
        """The shapes on one of `size` ranks."""
        return replace(
            self,
            vocab_size=-(-self.vocab_size // size),
            intermediate_size=-(-self.intermediate_size // size),
            num_heads=self.num_heads // size,
            num_kv_heads=max(self.num_kv_heads // size, 1),
        )

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim * dtype.itemsize

    def rotary_table(self, num_positions: int) -> Tensor:
        """float32 [num_positions, head_dim]: cosines, then sines."""
        angles = torch.outer(torch.arange(num_positions).float(), torch.tensor(self.rope_frequencies))
        return torch.cat((angles.cos(), angles.sin()), dim=1) * self.rope_scale


def read_spec(folder: Path) -> ModelSpec:
    """The spec of the checkpoint in `folder`. Whatever the decoder would compute wrongly is refused."""
    raw = read_json(folder / "config.json")
    generation_file = folder / "generation_config.json"
    generation = read_json(generation_file) if generation_file.exists() else {}
    return parse_spec(raw, generation, folder / "config.json")


def parse_spec(raw: dict[str, Any], generation: dict[str, Any], path: Path) -> ModelSpec:
    """The spec for the contents of the config at `path`, and of the generation config beside it."""
    try:
        return _spec(complete_config(raw), generation)
    except Exception as error:  # transformers reports a bad field with exceptions of many kinds
        raise InvalidInputError(f"{path}: {' '.join(str(error).split())}") from error


def complete_config(raw: dict[str, Any]) -> Any:
    """Check the family, then let transformers supply its defaults and settle the several spellings of RoPE."""
    from transformers import AutoConfig

    name = (raw.get("architectures") or [raw.get("model_type")])[0]
    family = ARCHITECTURES.get(name, name)
    if "eagle" in str(name).lower() or raw.get("draft_vocab_size"):
        raise InvalidInputError("this is an EAGLE head; give it as the model of speculative_config, beside its target")
    if family not in ARCHITECTURES.values():
        raise InvalidInputError(f"architecture {name!r} is not supported; supported: {', '.join(ARCHITECTURES)}")
    if raw.get("quantization_config"):
        raise InvalidInputError("pre-quantized checkpoints are not supported; use the 16-bit one")
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ROPE_KINDS:
        raise InvalidInputError(f"RoPE kind {kind!r} is not supported; supported: {', '.join(ROPE_KINDS)}")
    for size in (*_SIZES, "num_hidden_layers", "num_key_value_heads", "head_dim"):
        if raw.get(size) is not None and not (is_integer(raw[size]) and raw[size] > 0):
            raise refusal(size, "a positive integer", raw[size])
    if (raw.get("num_hidden_layers") or 0) > MAX_LAYERS:
        raise refusal("num_hidden_layers", f"at most {MAX_LAYERS}", raw["num_hidden_layers"])
    return AutoConfig.for_model(family, **{key: value for key, value in raw.items() if key != "model_type"})


def _spec(config: Any, generation: dict[str, Any]) -> ModelSpec:
    family = config.model_type
    num_kv_heads = config.num_key_value_heads or config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if config.hidden_act not in ("silu", "swish"):
        raise refusal("hidden_act", "'silu'", config.hidden_act)
    if config.num_attention_heads % num_kv_heads:
        raise refusal("num_key_value_heads", "a divisor of num_attention_heads", num_kv_heads)
    if head_dim % 2 or config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        raise InvalidInputError("RoPE must rotate the whole head, and head_dim must be even")
    frequencies, scale = _rope(config, head_dim)
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    eos = {token for ids in (config.eos_token_id, generation.get("eos_token_id")) for token in _as_list(ids)}
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        sliding_windows=_sliding_windows(config),
        max_positions=_max_positions(config),
        norm_eps=config.rms_norm_eps,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=scale,
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        head_norms=family == "qwen3",
        tied_embeddings=config.tie_word_embeddings,
        dtype=config.dtype if config.dtype in (torch.bfloat16, torch.float16) else torch.float32,
        eos_token_ids=tuple(sorted(token for token in eos if 0 <= token < config.vocab_size)),
    )


def _rope(config: Any, head_dim: int) -> tuple[Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind = config.rope_parameters["rope_type"]
    if kind in ("default", "dynamic"):
        return 1.0 / config.rope_parameters["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    return ROPE_INIT_FUNCTIONS[kind](config)


def _max_positions(config: Any) -> int:
    """Scaling extends the context, and publishers often leave max_position_embeddings at the unscaled length."""
    rope, stated = config.rope_parameters, config.max_position_embeddings
    if rope["rope_type"] == "yarn":
        return max(stated, int(rope["original_max_position_embeddings"] * (rope["factor"] or 1)))
    return int(stated * rope["factor"]) if rope["rope_type"] == "linear" else stated


def _sliding_windows(config: Any) -> tuple[int | None, ...]:
    if config.model_type in ("qwen2", "qwen3"):
        return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)
    return (config.sliding_window if config.model_type == "mistral" else None,) * config.num_hidden_layers


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else ids
