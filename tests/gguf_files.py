"""Tiny GGUF files, written with the gguf package in the way of llama.cpp's converter."""

import json
import math
from dataclasses import dataclass, field, replace

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from tests import tiny

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "olmo3": "olmo2",
    "glm": "chatglm",
    "gpt_oss": "gpt-oss",
}
PERMUTED = ("llama", "granite", "granitemoe", "smollm3")
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
# Where each K type has its float16 fields. The gguf package reads these types, but cannot write them.
HALVES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "IQ4_XS": (0,)}


@dataclass(frozen=True)
class Contents:
    """A tensor is a float32 array, or its type and its bytes. To leave a key or a tensor out, set it to None."""

    keys: dict
    tensors: dict = field(default_factory=dict)

    def with_keys(self, keys):
        return replace(self, keys=self.keys | keys)

    def with_tensors(self, tensors):
        return replace(self, tensors=self.tensors | tensors)

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.keys["general.architecture"], **options)
        for key, value in self.keys.items():
            if value is not None and key != "general.architecture":
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            if isinstance(tensor, tuple):
                writer.add_tensor(name, tensor[1], raw_dtype=Type[tensor[0]])
            elif tensor is not None:
                writer.add_tensor(name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return str(path)


def convert(model):
    """A transformers model, with the tokenizer of `tiny.make_tokenizer`."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    keys = {key: value for name, key in KEYS.items() if (value := getattr(config, name, None)) is not None}
    tensors = dict(_tensors(model, architecture))
    _add_rope(model, keys, tensors)
    keys = {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}
    return Contents(keys | tokenizer_keys(tiny.make_tokenizer(), config.vocab_size), tensors)


def tokenizer_keys(tokenizer, vocab_size, pre="gpt-2"):
    """For a byte-level tokenizer."""
    texts = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added, padding = tokenizer.added_tokens_decoder, range(len(texts), vocab_size)
    types = [1 if index not in added else 3 if added[index].special else 4 for index in range(len(texts))]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": texts + [f"[PAD{index}]" for index in padding],
        "tokenizer.ggml.token_type": types + [5] * len(padding),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges] or None,
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.ggml.add_bos_token": tokenizer.encode("") == [tokenizer.bos_token_id],
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def quantize(weights, type_name, seed=0):
    """(type, bytes). A type that the gguf package cannot write gets random blocks of about the weights' size."""
    if type_name not in HALVES:
        return type_name, gguf.quants.quantize(weights, Type[type_name])
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[Type[type_name]]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (weights.size // block_size, block_bytes), np.uint8)

    def set_halves(size):
        for start, factor in zip(HALVES[type_name], (1, 15.5 if type_name == "Q5_K" else 7.5), strict=False):
            halves = size * factor * random.uniform(0.5, 1.5, (len(blocks), 1))
            blocks[:, start : start + 2] = halves.astype(np.float16).view(np.uint8)

    set_halves(1)
    set_halves(weights.std() / gguf.quants.dequantize(blocks, Type[type_name]).std())
    return type_name, blocks.reshape(*weights.shape[:-1], -1)


def dequantize(tensor):
    return gguf.quants.dequantize(tensor[1], Type[tensor[0]]) if isinstance(tensor, tuple) else tensor


def _tensors(model, architecture):
    config = model.config
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, tensor in model.named_parameters():  # These leave out a tied `lm_head`.
        tensor, ending = tensor.detach(), "bias" if name.endswith("bias") else "weight"
        module = name.removesuffix(".weight").removesuffix(".bias").removesuffix("_bias")
        layer = f"blk.{name.split('.')[2]}" if ".layers." in name else None
        if ".experts." in name:
            parts = _expert_parts(module, tensor, is_gpt_oss=architecture == "gpt-oss")
            yield from ((f"{layer}.ffn_{part}_exps.{ending}", each.numpy().copy()) for part, each in parts.items())
            continue
        if architecture in PERMUTED and module.endswith(("q_proj", "k_proj")):
            heads = config.num_attention_heads if module.endswith("q_proj") else config.num_key_value_heads
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).reshape(tensor.shape)
        if architecture.startswith("gemma") and module.endswith("norm"):
            tensor = tensor + 1
        stored = f"{layer}.ffn_gate_inp" if module.endswith(".router") else names.get_name(module)
        yield f"{stored}.{ending}", tensor.squeeze().numpy().copy()


def _expert_parts(module, tensor, is_gpt_oss):
    if is_gpt_oss and tensor.dim() == 3:
        tensor = tensor.transpose(1, 2)
    if module.endswith("down_proj"):
        return {"down": tensor}
    gate, up = (tensor[:, 0::2], tensor[:, 1::2]) if is_gpt_oss else tensor.chunk(2, dim=1)
    return {"gate": gate, "up": up}


def _add_rope(model, keys, tensors):
    stated, head_dim = model.config.rope_parameters, model.model.layers[0].self_attn.head_dim
    rope = stated.get("full_attention", stated)
    keys["rope.freq_base"] = float(rope["rope_theta"])
    keys["rope.dimension_count"] = int(head_dim * rope.get("partial_rotary_factor", 1))
    if "sliding_attention" in stated:
        keys["rope.freq_base_swa"] = float(stated["sliding_attention"]["rope_theta"])
    original = rope.get("original_max_position_embeddings")
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys |= {"rope.scaling.original_context_length": original}
        keys |= {f"rope.scaling.yarn_{name}": rope.get(name) for name in ("beta_fast", "beta_slow")}
        keys |= {"rope.scaling.yarn_attn_factor": rope.get("attention_factor")}
    elif rope["rope_type"] == "longrope":
        growth = model.config.max_position_embeddings / original
        keys["rope.scaling.original_context_length"] = original
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(growth) / math.log(original))
        tensors |= {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in ("short", "long")}
    elif rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy()
