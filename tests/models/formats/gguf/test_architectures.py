"""Each GGUF architecture, against the transformers model that its file was made from."""

import numpy as np
import pytest
import torch

from hwspec import WorkerConfig
from hwspec.models.families.registry import all_families
from hwspec.models.formats.gguf.architectures import ARCHITECTURES
from hwspec.models.opening import read_config, read_model
from hwspec.source import Source
from hwspec.workers import ModelWorker
from tests import families, tiny
from tests.gguf_files import convert, quantize
from tests.models.logits import logits_of, logits_on_ranks, transformers_logits

TEXT = tiny.prompt(40)["prompt_token_ids"]
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {"query_pre_attn_scalar": 24, "layer_types": None}
NARROW = {"hidden_size": 16, "intermediate_size": 8, "query_pre_attn_scalar": 4}
# name: (its name in `families.MODELS` or its model_type, the fields that a GGUF file cannot change or that it tests)
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.05}),
    "llama-3": ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 2**14, "tie_word_embeddings": True}),
    "other-divisors": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 300.0, "factor": 4.0}}),
    "mistral": ("mistral", {"head_dim": 24, "sliding_window": 9}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 24, "rope_parameters": YARN | {"attention_factor": 1.5, "beta_fast": 4.0}}),
    "gemma2": ("gemma2", GEMMA),
    "gemma2-27b": ("gemma2", GEMMA | NARROW | {"num_hidden_layers": 46}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 7}),
    "olmo3": ("olmo3", {"layer_types": None, "num_hidden_layers": 5}),
    "smollm3": ("smollm3", {"no_rope_layers": None, "num_hidden_layers": 5, "sliding_window": None}),
    "qwen2_moe": ("qwen2_moe", {"use_sliding_window": False, "decoder_sparse_step": 1}),
    "qwen3_moe": ("qwen3_moe", {"use_sliding_window": False, "mlp_only_layers": []}),
    "gpt_oss": ("gpt_oss", {"layer_types": None, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}),
}
CASES |= {
    name: (name, {}) for name in ("phi3", "phi4-mini", "olmo2", "granite", "granitemoe", "glm", "glm4", "mixtral")
}


def make_model(case, **overrides):
    name, fields = CASES[case]
    return (families.make_model if name in families.MODELS else tiny.make_model)(name, **fields | overrides)


def worker(file):
    return ModelWorker(WorkerConfig(file, max_model_len=48))


def assert_equals_transformers(logits, model):
    torch.testing.assert_close(logits, transformers_logits(model, TEXT), atol=2e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_transformers_on_one_rank_and_on_two(tmp_path, case):
    model = make_model(case)
    file = convert(model).write(tmp_path / "a.gguf")
    assert worker(file).spec.model_type == model.config.model_type
    assert_equals_transformers(logits_of(worker(file), TEXT), model)
    assert_equals_transformers(logits_on_ranks(worker(file), TEXT, 2), model)


def test_those_cases_and_the_docs_cover_every_architecture(request):
    model_types = {families.MODELS.get(name, (name,))[0] for name, _ in CASES.values()}
    assert {each.model_type for each in ARCHITECTURES.values()} <= model_types <= all_families().keys()
    page = (request.config.rootpath / "docs/gguf.md").read_text()
    assert [name for name in ARCHITECTURES if f"`{name}`" not in page] == []


@pytest.mark.parametrize("pattern", [[False, True, True], 3])
def test_a_file_may_say_which_layers_have_the_window(tmp_path, pattern):
    slides = pattern if isinstance(pattern, list) else [True, True, False]
    kinds = [families.SLIDING if each else families.FULL for each in slides]
    model = make_model("olmo3", layer_types=kinds, num_hidden_layers=3)
    file = convert(model).with_keys({"olmo2.attention.sliding_window_pattern": pattern}).write(tmp_path / "a.gguf")
    assert_equals_transformers(logits_of(worker(file), TEXT), model)


def test_a_file_may_fuse_attention_and_experts(tmp_path):
    model = make_model("granitemoe")
    contents = convert(model)
    fusions = [("attn_qkv.weight", 0, [f"attn_{part}.weight" for part in "qkv"])]
    fusions += [("attn_qkv.bias", 0, [f"attn_{part}.bias" for part in "qkv"])]
    fusions += [("ffn_gate_up_exps.weight", 1, ["ffn_gate_exps.weight", "ffn_up_exps.weight"])]
    for layer in ("blk.0.", "blk.1."):
        for fused, axis, parts in fusions:
            contents.tensors[layer + fused] = np.concatenate(
                [contents.tensors.pop(layer + name) for name in parts], axis
            )
    assert_equals_transformers(logits_of(worker(contents.write(tmp_path / "a.gguf")), TEXT), model)


def test_keys_at_values_that_change_nothing_are_taken(tmp_path):
    neutral = {"expert_count": 0, "attention.causal": True, "attention.head_count_kv": [2, 2], "ssm.state_size": 8}
    contents = convert(make_model("granite"))
    plain = read_model(Source(contents.write(tmp_path / "a.gguf")))
    file = contents.with_keys({f"granite.{key}": value for key, value in neutral.items()}).write(tmp_path / "b.gguf")
    assert read_model(Source(file)) == plain


def test_llama_3_has_the_spec_and_the_rope_of_its_original(tmp_path):
    """An EAGLE head takes its RoPE from the config."""
    model = make_model("llama-3")
    source = Source(convert(model).write(tmp_path / "a.gguf"))
    assert read_config(source)["rope_parameters"] == pytest.approx(LLAMA3)
    assert read_model(source) == read_model(Source(tiny.save(tmp_path / "original", model)))


@pytest.mark.parametrize(
    ("case", "kind", "dtype"),
    [
        ("llama", "F32", torch.float32),
        ("llama", "F16", torch.float16),
        ("llama", "BF16", torch.bfloat16),
        ("llama", "Q8_0", torch.float16),
        ("gemma2", "Q8_0", torch.bfloat16),
    ],
)
def test_the_default_dtype_follows_the_file(tmp_path, case, kind, dtype):
    contents = convert(make_model(case))
    matrices = {name: quantize(tensor, kind) for name, tensor in contents.tensors.items() if tensor.ndim == 2}
    spec = read_model(Source(contents.with_tensors(matrices).write(tmp_path / "a.gguf")))
    assert (spec.dtype, spec.formats, len(spec.quantized)) == (dtype, ("gguf",), len(matrices) * (kind == "Q8_0"))
