"""Random EAGLE heads for any target, and the reference worker that a backend's results for them must match."""

from __future__ import annotations

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from hwspec.models.drafters.eagle.exporting import head_rope
from hwspec.models.drafters.eagle.layouts import read_head_spec
from hwspec.models.drafters.eagle.spec import HeadSpec
from hwspec.models.families.reading import complete_config
from hwspec.models.opening import read_config
from hwspec.source import Source
from hwspec.workers.info import Capabilities
from hwspec.workers.model_worker import ModelWorker


class HostWorker(ModelWorker):
    """The default ops on the host. They are the reference for EAGLE heads, which transformers does not implement."""

    capabilities = Capabilities(prefix_sharing=True, trees=True, hidden_states=True, prompt_embeds=True)


def state_layers(num_layers: int) -> tuple[int, ...]:
    """Out of order, so that a backend that sorts them fails."""
    return num_layers - 1, 0, num_layers // 2


def make_head(method: str, target: ModelWorker, folder: Path) -> HeadSpec:
    """A seeded EAGLE head that can share the target's KV. With EAGLE-3, its vocabulary lacks every fifth token."""
    if not folder.exists():
        _write(method, target, folder)
    head = read_head_spec(Source(str(folder)), method, target.spec, target.source)
    assert head is not None
    return head


def _write(method: str, target: ModelWorker, folder: Path) -> None:
    spec, generator = target.spec, torch.Generator().manual_seed(0)
    hidden, wide, is_eagle3 = spec.hidden_size, min(spec.intermediate_size, 256), method == "eagle3"
    q_width, kv_width, joined = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim, 2 * hidden
    targets = complete_config(read_config(target.source))
    config = {
        "rope_parameters": head_rope(spec, targets),
        "max_position_embeddings": targets.max_position_embeddings,
        "model_type": "llama",
        "vocab_size": spec.vocab_size,
        "hidden_size": hidden,
        "intermediate_size": wide,
        "num_hidden_layers": 1,
        "num_attention_heads": spec.num_heads,
        "num_key_value_heads": spec.num_kv_heads,
        "head_dim": spec.head_dim,
    }
    attended = joined if is_eagle3 else hidden
    shapes: dict[str, tuple[int, ...]] = {
        "fc.weight": (hidden, 3 * hidden if is_eagle3 else joined),
        "layers.0.self_attn.q_proj.weight": (q_width, attended),
        "layers.0.self_attn.k_proj.weight": (kv_width, attended),
        "layers.0.self_attn.v_proj.weight": (kv_width, attended),
        "layers.0.self_attn.o_proj.weight": (hidden, q_width),
        "layers.0.post_attention_layernorm.weight": (hidden,),
        "layers.0.mlp.gate_proj.weight": (wide, hidden),
        "layers.0.mlp.up_proj.weight": (wide, hidden),
        "layers.0.mlp.down_proj.weight": (hidden, wide),
    }
    tensors = {}
    if is_eagle3:
        kept = torch.arange(spec.vocab_size) % 5 > 0
        token_ids = kept.nonzero().flatten()
        tensors = {"t2d": kept, "d2t": token_ids - torch.arange(len(token_ids))}
        config |= {
            "draft_vocab_size": len(token_ids),
            "eagle_aux_hidden_state_layer_ids": state_layers(spec.num_layers),
        }
        shapes |= {f"{name}.weight": (hidden,) for name in ("layers.0.input_layernorm", "layers.0.hidden_norm", "norm")}
        shapes["lm_head.weight"] = (len(token_ids), hidden)
    else:
        shapes["fc.bias"] = (hidden,)
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        tensors[name] = noise * 1.5 / shape[1] ** 0.5 if len(shape) == 2 else 0.2 * noise + ("norm" in name)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
