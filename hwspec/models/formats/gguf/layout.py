"""Where a GGUF file has each tensor of a model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from hwspec.errors import InvalidInputError
from hwspec.models import roles
from hwspec.models.layout import Layout
from hwspec.models.spec import ModelSpec
from hwspec.models.weights.places import find_place
from hwspec.models.weights.tensors import Tensors

_STORED_LAYER, _LAYER = "blk.", "model.layers."
_NAMES = {
    roles.EMBEDDING: "token_embd",
    roles.FINAL_NORM: "output_norm",
    roles.LM_HEAD: "output",
    roles.ATTENTION_NORM: "attn_norm",
    roles.Q: "attn_q",
    roles.K: "attn_k",
    roles.V: "attn_v",
    roles.Q_NORM: "attn_q_norm",
    roles.K_NORM: "attn_k_norm",
    roles.SINKS: "attn_sinks",
    roles.OUT: "attn_output",
    roles.ATTENTION_OUTPUT_NORM: "post_attention_norm",
    roles.MLP_NORM: "ffn_norm",
    roles.GATE: "ffn_gate",
    roles.UP: "ffn_up",
    roles.DOWN: "ffn_down",
    roles.MLP_OUTPUT_NORM: "post_ffw_norm",
    roles.ROUTER: "ffn_gate_inp",
    roles.EXPERT_GATE: "ffn_gate_exps",
    roles.EXPERT_UP: "ffn_up_exps",
    roles.EXPERT_DOWN: "ffn_down_exps",
    roles.SHARED_ROUTER: "ffn_gate_inp_shexp",
    roles.SHARED_GATE: "ffn_gate_shexp",
    roles.SHARED_UP: "ffn_up_shexp",
    roles.SHARED_DOWN: "ffn_down_shexp",
}


def fitted(spec: ModelSpec, tensors: Tensors, interleaved_rope: bool) -> ModelSpec:
    """`spec` with the file's layout and biases. No key says which matrices are fused, or which have a bias."""
    stored = {name.split(".", 2)[-1] for name in tensors.entries if name.startswith(_STORED_LAYER)}
    fused: dict[str, tuple[str, ...]] = {}
    if "attn_qkv.weight" in stored:
        fused["attn_qkv"] = (roles.Q, roles.K, roles.V)
    if "ffn_gate.weight" not in stored and spec.model_type in ("phi3", "glm", "glm4"):
        fused["ffn_up"] = (roles.GATE, roles.UP)
    if "ffn_gate_up_exps.weight" in stored:
        fused["ffn_gate_up_exps"] = (roles.EXPERT_GATE, roles.EXPERT_UP)
    renamed = _NAMES | ({roles.MLP_NORM: "post_attention_norm"} if spec.model_type == "gpt_oss" else {})
    return replace(
        spec,
        # There is no `norm_offset`, since Gemma's norms are stored with their 1 added.
        layout=Layout(
            renamed=renamed, fused=fused, interleaved_rope=interleaved_rope, prefixes={_STORED_LAYER: _LAYER}
        ),
        qkv_bias=bool(stored & {"attn_q.bias", "attn_qkv.bias"}),
        out_bias="attn_output.bias" in stored,
        mlp_bias="ffn_down.bias" in stored,
    )


def check_tensors(spec: ModelSpec, tensors: Tensors, path: Path) -> None:
    """Raise unless the file has exactly the tensors that its keys imply. The messages use the file's own names."""
    shapes, unused = spec.tensor_shapes(), set(tensors.entries)
    for name in shapes:
        place = find_place(name, spec.layout, spec, shapes)
        stored = place.name.replace(_LAYER, _STORED_LAYER)
        if (entry := tensors.entries.get(stored)) is None:
            raise InvalidInputError(f"{path} lacks the tensor {stored}")
        if entry.shape != place.shape:
            raise InvalidInputError(f"{stored} in {entry.file} has shape {entry.shape}; its keys imply {place.shape}")
        unused.discard(stored)
    if unused:
        raise InvalidInputError(
            f"{path} has the tensor {min(unused)}, which a {spec.model_type} model with its keys would leave out"
        )
