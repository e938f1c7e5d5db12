import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hwspec import InvalidInputError, WorkerConfig
from hwspec.workers import ModelWorker
from hwspec.workers.cpu import CPUWorker
from tests import tiny
from tests.models.logits import edit_config, logits_of
from tests.scripted import greedy

LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
MODELS = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3_ROPE}}),
    "llama-with-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "smollm2": (
        "llama",
        {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
    ),
    "mistral": ("mistral", {"sliding_window": 7}),
    "mistral-without-window": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "qwen2": ("qwen2", {}),
    "qwen2-window-in-one-layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


def assert_matches_transformers(folder, backend=CPUWorker):
    token_ids = tiny.prompt(50)["prompt_token_ids"]
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([token_ids])).logits
    actual = logits_of(backend(WorkerConfig(folder, dtype="float32")), token_ids)
    torch.testing.assert_close(actual, expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", [CPUWorker, ModelWorker], ids=["kernels", "torch"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(tmp_path, name, backend):
    family, options = MODELS[name]
    assert_matches_transformers(tiny.save(tmp_path, tiny.make_model(family, **options), None), backend)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500.0},
        {"rope_theta": 500.0, "rope_scaling": None},
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    ],
    ids=str,
)
def test_every_spelling_of_rope_matches_transformers(tmp_path, spelling):
    folder = tiny.save(tmp_path, tiny.make_model(), None)
    assert_matches_transformers(edit_config(folder, ["rope_parameters"], **spelling))


@pytest.mark.parametrize("changes", [{"head_dim": None}, {}], ids=["null", "absent"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_head_dim_may_be_left_out(tmp_path, family, changes):
    folder = tiny.save(tmp_path, tiny.make_model(family), None)
    assert_matches_transformers(edit_config(folder, ["head_dim"], **changes))


def test_a_stored_head_counts_even_if_the_config_ties_it(tmp_path):
    assert_matches_transformers(edit_config(tiny.save(tmp_path, tiny.make_model(), None), tie_word_embeddings=True))


@pytest.mark.parametrize("stored", [False, True])
def test_tied_embeddings_are_held_once(tmp_path, stored):
    model = tiny.make_model(tie_word_embeddings=not stored)
    model.lm_head.weight.data = model.model.embed_tokens.weight.data.clone()
    folder = edit_config(tiny.save(tmp_path, model, None), tie_word_embeddings=True)
    assert_matches_transformers(folder)
    worker = CPUWorker(WorkerConfig(folder))
    worker.load_model()
    assert worker.decoder.head is worker.decoder.embedding


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*supported: LlamaForCausalLM, Mistral.*Qwen3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not supported"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "RoPE kind 'spiral'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "says 'awq', but .* has no tensor in that format"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 32}, r"gate_proj.*shape \(96, 64\); config.json implies \(32, 64\)"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_what_the_decoder_would_get_wrong_is_refused(tmp_path, make_llm, changes, message):
    with pytest.raises(InvalidInputError, match=message):
        make_llm(edit_config(tiny.save(tmp_path, tiny.make_model(), None), **changes))


def test_an_untied_model_needs_its_head(tmp_path, make_llm):
    folder = tiny.save(tmp_path, tiny.make_model(tie_word_embeddings=True), None)
    with pytest.raises(InvalidInputError, match=r"no tensor lm_head\.weight"):
        make_llm(edit_config(folder, tie_word_embeddings=False))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_auto_dtype_is_the_checkpoints_and_stays_close(tmp_path, dtype):
    model = tiny.make_model(initializer_range=0.05).to(dtype)
    worker = CPUWorker(WorkerConfig(tiny.save(tmp_path, model, None)))
    token_ids = tiny.prompt(30)["prompt_token_ids"]
    with torch.no_grad():
        expected = model.float()(torch.tensor([token_ids])).logits[0]
    torch.testing.assert_close(logits_of(worker, token_ids), expected, atol=0.02, rtol=0)
    assert f"torch.{worker.describe().dtype}" == str(dtype)


def test_smollm2_writes_transformers_greedy_text(make_llm):
    messages = [{"role": "user", "content": "Why is the sky blue? 🌤"}]
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    model = AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float32)
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=32)[0, inputs["input_ids"].shape[1] :]

    llm = make_llm(tiny.SMOL, dtype="float32", speculative_config={"model": tiny.SMOL, "num_speculative_tokens": 4})
    for speculative in (False, True):
        (output,) = llm.chat(messages, greedy(max_tokens=32, ignore_eos=False, speculative=speculative))
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert output.outputs[0].token_ids == expected.tolist()
        assert output.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)
    assert llm.describe().speculation.draft.config.quantization == "int8"
    # The int8 copy picks another token only at a near tie. Which ties it loses depends on the CPU, and a rate would
    # also count the rest of each such draft. So count the drafts that were cut short.
    stats = llm.stats()
    assert stats.num_drafts - stats.num_accepted_tokens_per_pos[-1] <= 3
    assert stats.num_accepted_tokens >= 23
