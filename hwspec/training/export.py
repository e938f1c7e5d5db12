"""Writing a trained EAGLE-3 head in SpecForge's layout."""

from __future__ import annotations

import torch
from torch import Tensor

from hwspec.models.drafters.eagle.exporting import head_config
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
    sizes = {"intermediate_size": len(gate), "draft_vocab_size": len(token_ids)}
    config = head_config(spec, target.config, target.name, **sizes, shared_layer=target.shared_layer)
    folder.write_json(folder.path / "config.json", config)
