"""The `config.json` of an EAGLE-3 head that is trained here, in SpecForge's layout."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models.drafters.eagle.spec import default_state_layers
from hwspec.models.families.registry import all_families
from hwspec.models.families.ropes import plain_frequencies, rope_parameters
from hwspec.models.spec import ModelSpec


def head_rope(target: ModelSpec, target_config: Any) -> dict[str, Any]:
    """An EAGLE head's `rope_parameters`: its target's if a single Llama layer can express them, else unscaled RoPE."""
    stated = list(rope_parameters(target_config).values())
    # The family's layout counts and not the file's, since GGUF interleaves the pairs of Llama too.
    family = all_families().get(target.model_type)
    if len(stated) == 1 and not (target.ropes or (family and family.layout.interleaved_rope)):
        return stated[0]
    return {"rope_type": "default", "rope_theta": max(rope["rope_theta"] for rope in stated)}


def with_head_rope(target: ModelSpec, target_config: Any) -> ModelSpec:
    """The target's spec with the RoPE of `head_rope`, from which a new EAGLE head takes its shape."""
    rope = head_rope(target, target_config)
    if rope["rope_type"] != "default":
        return target
    frequencies = plain_frequencies(rope["rope_theta"], target.head_dim)
    return replace(target, ropes=(), rope_frequencies=frequencies, rope_scale=1.0)


def head_config(
    target: ModelSpec,
    target_config: Any,
    target_name: str,
    *,
    intermediate_size: int,
    draft_vocab_size: int,
    shared_layer: int | None,
) -> dict[str, Any]:
    """The config of an EAGLE head on the default state layers. `shared_layer` is the target layer whose KV it uses."""
    dtype, rope = str(target.dtype).removeprefix("torch."), head_rope(target, target_config)
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": target.hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": target.num_heads,
        "num_key_value_heads": target.num_kv_heads,
        "head_dim": target.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": target.norm_eps,
        "max_position_embeddings": target_config.max_position_embeddings,
        # transformers 5 reads the first of these three, and older versions the other two.
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": draft_vocab_size,
        "tie_word_embeddings": False,
        "bos_token_id": target_config.bos_token_id,
        "eos_token_id": target_config.eos_token_id,
        "dtype": dtype,
        "torch_dtype": dtype,
        "target_model_name_or_path": target_name,
        "target_num_hidden_layers": target.num_layers,
    }
    state_layers = default_state_layers(target.num_layers)
    if state_layers != (2, target.num_layers // 2, target.num_layers - 3):  # the default in every engine
        config["eagle_aux_hidden_state_layer_ids"] = list(state_layers)
    if shared_layer is not None:
        config["kv_sharing_mapping"] = {"0": shared_layer}
    return config
