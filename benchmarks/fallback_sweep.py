"""Runs a tiny random model of each of transformers' causal architectures through the fallback.

Each must be right or refused. From the repository's root:

    python benchmarks/fallback_sweep.py [--dtype bfloat16] [MODEL_TYPE ...]
"""

from __future__ import annotations

import argparse
import logging
import re
import sys
import tempfile
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hwspec import LLM, InvalidInputError, SamplingParams
from hwspec.plan import make_plan

VOCAB_SIZE, MAX_PARAMETERS = 256, 30_000_000
PROMPT_LENGTHS, NEW_TOKENS = (45, 3, 21), 6  # longer than every window, and than the check at load
TOLERANCE = 0.005  # of a logprob, in float32
# A config gets each of these fields that it has.
SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input",
    128: "max_position_embeddings max_target_positions",
    96: "intermediate_size ffn_dim decoder_ffn_dim n_inner dff ffn_hidden_size intermediate_size_mlp",
    64: "hidden_size d_model embedding_size word_embed_proj_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size global_head_dim q_lora_rank",
    16: "head_dim kv_lora_rank attention_chunk_size sliding_window hidden_size_per_layer_input kv_channels",
    12: "v_head_dim qk_nope_head_dim",
    8: "rotary_dim",
    4: "num_hidden_layers num_layers decoder_layers num_attention_heads decoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k num_kv_shared_layers",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id",
    0.2: "initializer_range init_std",  # large, so that a wrong position or mask shows
}
LATENT_ATTENTION = {"num_key_value_heads": 4, "qk_rope_head_dim": 8, "head_dim": 8, "qk_head_dim": 20}
WITH_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
# Where a default config is incomplete, or lacks the layers that published models have.
OWN_FIELDS: dict[str, dict[str, Any]] = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "dots1": {"n_shared_experts": 1},
    "lfm2": WITH_CONVOLUTIONS,
    "lfm2_moe": WITH_CONVOLUTIONS,
}


def tiny_fields(config: Any) -> dict[str, Any]:
    """Small values for the sizes of a default config, and of those inside it."""
    stated, fields = config.to_dict(), {}
    for value, names in SIZES.items():
        own_names = [config.attribute_map.get(name, name) for name in names.split()]
        fields |= {name: value for name in own_names if name in stated}
    if "qk_rope_head_dim" in stated:
        fields |= {name: value for name, value in LATENT_ATTENTION.items() if name in stated}
    if "is_decoder" in stated:
        fields["is_decoder"] = True
    if "sliding_attention" in (stated.get("layer_types") or ()):
        fields["layer_types"] = ["sliding_attention", "full_attention"] * 2
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            fields[name] = tiny_fields(inner) | ({"model_type": inner.model_type} if inner.model_type else {})
    return fields


def tiny_model(model_type: str) -> Any:
    fields = tiny_fields(AutoConfig.for_model(model_type)) | OWN_FIELDS.get(model_type, {})
    config = AutoConfig.for_model(model_type, **fields)
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config, **options).num_parameters() > MAX_PARAMETERS:
            raise ValueError("it is not tiny")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, **options).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1 or not parameter.any():  # norms start at one, and biases and some routers at zero
            parameter += 0.2 * torch.randn_like(parameter)
    model(input_ids=torch.arange(3, 9)[None], use_cache=False)
    return model


def largest_error(llm: LLM, model: Any) -> float:
    """Of any logprob that the engine gives for a batch, with chunked prefill and n-gram drafts."""
    generator = torch.Generator().manual_seed(1)
    prompts = [torch.randint(3, VOCAB_SIZE, (length,), generator=generator).tolist() for length in PROMPT_LENGTHS]
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=5)
    errors = []
    for prompt, result in zip(prompts, llm.generate([{"prompt_token_ids": p} for p in prompts], params), strict=True):
        output = result.outputs[0]
        logits = model(input_ids=torch.tensor([[*prompt, *output.token_ids]]), use_cache=False).logits[0]
        for expected, found in zip(logits[len(prompt) - 1 :].log_softmax(dim=1), output.logprobs, strict=False):
            errors += [abs(each.logprob - float(expected[token])) for token, each in found.items()]
    return max(errors)


def judge(model_type: str, dtype: str, folder: str) -> tuple[str, str]:
    """The verdict and its reason. If the sizes above do not fit an architecture, only its default config is judged."""
    try:
        model = tiny_model(model_type)
        model.save_pretrained(folder)
    except Exception as error:
        return judge_config(model_type, folder, f"{type(error).__name__}: {error}")
    speculation = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 3}
    options = {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 32, "speculative_config": speculation}
    try:
        llm = LLM(folder, device="cpu", dtype=dtype, model_impl="transformers", skip_tokenizer_init=True, **options)
    except InvalidInputError as error:
        return "refused", cause_of(error)
    with llm:
        difference = largest_error(llm, model)
    verdict = "loads" if dtype != "float32" else "right" if difference <= TOLERANCE else "WRONG"
    return verdict, f"{difference:.1e}"


def judge_config(model_type: str, folder: str, obstacle: str) -> tuple[str, str]:
    try:
        AutoConfig.for_model(model_type).save_pretrained(folder)
        make_plan(folder, device="cpu", device_memory=1024, model_impl="transformers")
    except InvalidInputError as error:
        # A default config that transformers cannot run says nothing of the architecture.
        return "untested" if "it fails with" in str(error) else "refused", cause_of(error)
    except Exception as error:
        return "untested", f"no default config: {error}"
    return "untested", obstacle


def cause_of(error: Exception) -> str:
    return re.sub(r".*? through transformers' code( on \w+)?: ", "", str(error))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--dtype", default="float32", help="in another dtype, only what loads is reported")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for model_type in arguments.model_types:
        with tempfile.TemporaryDirectory() as folder:
            verdict, reason = judge(model_type, arguments.dtype, folder)
        counts[verdict] += 1
        print(f"{model_type:28} {verdict:9} {' '.join(reason.split())[:150]}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {verdict}" for verdict, n in counts.items()))
    return int("WRONG" in counts)


if __name__ == "__main__":
    sys.exit(main())
