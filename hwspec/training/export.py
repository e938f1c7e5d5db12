"""Writing a head in SpecForge's EAGLE-3 layout."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hwspec.training.folder import Folder
from hwspec.training.model import Weights
from hwspec.training.target import Target


def write_head(folder: Folder, weights: Weights, target: Target, token_counts: Tensor, draft_vocab_size: int) -> None:
    """The draft vocabulary is the most frequent tokens. Among equals, lower ids win: tokenizers learn those first."""
    spec = target.spec
    token_ids = token_counts.argsort(descending=True, stable=True)[:draft_vocab_size].sort().values
    (keys, values), (gate, up) = weights["kv"].chunk(2), weights["gate_up"].chunk(2)
    matrices = {
        "fc": weights["fc"] * weights["state_scale"],
        "midlayer.input_layernorm": weights["token_norm"],
        "midlayer.hidden_norm": weights["state_norm"],
        "midlayer.self_attn.q_proj": weights["q"],
        "midlayer.self_attn.k_proj": keys,
        "midlayer.self_attn.v_proj": values,
        "midlayer.self_attn.o_proj": weights["o"],
        "midlayer.post_attention_layernorm": weights["mlp_norm"],
        "midlayer.mlp.gate_proj": gate,
        "midlayer.mlp.up_proj": up,
        "midlayer.mlp.down_proj": weights["down"],
        "norm": weights["norm"] * weights["final_scale"],
        "lm_head": target.lm_head[token_ids.to(target.device)],
    }
    tensors = {f"{name}.weight": matrix.detach().to("cpu", spec.dtype, copy=True) for name, matrix in matrices.items()}
    tensors["d2t"] = token_ids - torch.arange(len(token_ids))
    tensors["t2d"] = torch.zeros(spec.vocab_size, dtype=torch.bool).index_fill_(0, token_ids, True)
    folder.write_tensors(folder.path / "model.safetensors", tensors)
    folder.write_json(folder.path / "config.json", _config(target, len(gate), len(token_ids)))


def _config(target: Target, intermediate_size: int, draft_vocab_size: int) -> dict[str, Any]:
    spec, dtype = target.spec, str(target.spec.dtype).removeprefix("torch.")
    completed = target.config
    # The head has the target's RoPE. transformers 5 reads `rope_parameters`, and earlier readers the other two keys.
    rope = completed.rope_parameters
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": spec.hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": spec.num_heads,
        "num_key_value_heads": spec.num_kv_heads,
        "head_dim": spec.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": spec.norm_eps,
        "max_position_embeddings": completed.max_position_embeddings,
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
        "vocab_size": spec.vocab_size,
        "draft_vocab_size": draft_vocab_size,
        "tie_word_embeddings": False,
        "bos_token_id": completed.bos_token_id,
        "eos_token_id": completed.eos_token_id,
        "dtype": dtype,
        "torch_dtype": dtype,
        "target_model_name_or_path": target.name,
        "target_num_hidden_layers": spec.num_layers,
    }
    if target.state_layers != (2, spec.num_layers // 2, spec.num_layers - 3):  # what every reader assumes
        config["eagle_aux_hidden_state_layer_ids"] = list(target.state_layers)
    if target.shared_layer is not None:
        config["kv_sharing_mapping"] = {"0": target.shared_layer}
    return config
