"""Tiny models of architectures that have no family, each with something that the others lack."""

from tests import tiny

LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 12, "v_head_dim": 7}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16}
SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    # Learnt positions, Conv1D, a tied lm_head, and another scale in each layer.
    "gpt2": {"tie_word_embeddings": True, "scale_attn_by_inverse_layer_idx": True},
    # A body two modules down, whose output is narrower than its layers.
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32, "init_std": 0.2},
    # A sliding window, and a scale after lm_head.
    "cohere2": SLIDING | {"logit_scale": 0.7},
    # Values narrower than keys, and experts that transformers joins as it loads them.
    "deepseek_v3": LATENT | EXPERTS | {"qk_rope_head_dim": 8, "first_k_dense_replace": 1},
    # Layers whose caches differ in shape.
    "gemma4_text": SLIDING
    | {"head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": tiny.VOCAB_SIZE}
    | {"hidden_size_per_layer_input": 8},
    # These two have families, and so need model_impl="transformers": soft caps, and sinks.
    "gemma2": SLIDING | {"head_dim": 16, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gpt_oss": SLIDING | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
}


def make_model(name, **overrides):
    return tiny.make_model(name, **{"pad_token_id": 0} | MODELS.get(name, {}) | overrides)
