"""The tiny models with experts, for `tests/families.py`."""

SLIDING, FULL = "sliding_attention", "full_attention"
# These decide the tensors' shapes.
SHAPE_FIELDS = (
    "num_experts",
    "num_local_experts",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "mlp_only_layers",
    "decoder_sparse_step",
)
LOCAL = {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 40}
QWEN = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 34}  # four ranks pad that width
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
# name: (model_type, the special fields)
MODELS = {
    "mixtral": ("mixtral", LOCAL | {"sliding_window": 9, "rope_theta": 300.0}),
    "qwen2_moe": ("qwen2_moe", QWEN | WINDOW | {"shared_expert_intermediate_size": 50, "decoder_sparse_step": 2}),
    "qwen3_moe": (
        "qwen3_moe",
        QWEN | WINDOW | {"mlp_only_layers": [1], "norm_topk_prob": True, "attention_bias": True, "head_dim": 24},
    ),
    "granitemoe": (
        "granitemoe",
        LOCAL
        | {
            "embedding_multiplier": 5.0,
            "attention_multiplier": 0.4,
            "residual_multiplier": 0.3,
            "logits_scaling": 0.6,
            "attention_bias": True,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        LOCAL
        | {
            "head_dim": 24,
            "sliding_window": 7,
            "layer_types": [FULL, SLIDING],
            "swiglu_alpha": 1.2,
            "swiglu_limit": 1.5,
            "max_position_embeddings": 256,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 3e3,
                "factor": 4.0,
                "original_max_position_embeddings": 64,
                "truncate": False,
            },
        },
    ),
}
