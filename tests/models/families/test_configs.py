"""The forms in which the families' checkpoints are really saved, and the fields that are refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from hwspec import InvalidInputError, WorkerConfig
from hwspec.workers.cpu import CPUWorker
from tests import families, tiny
from tests.models.logits import edit_config, logits_of, transformers_logits, window_of

TEXT = tiny.prompt(40)["prompt_token_ids"]
FACTORS = {key: families.LONGROPE[key] for key in ("short_factor", "long_factor")}
OLD_PHI = {"rope_theta": 500.0, "partial_rotary_factor": 0.75}


def assert_right(folder, model, text=TEXT, **options):
    found = logits_of(CPUWorker(WorkerConfig(folder, **options)), text)
    torch.testing.assert_close(found, transformers_logits(model, text), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("phi4-mini", OLD_PHI | {"rope_scaling": {"type": "longrope", **FACTORS}}),
        ("phi4-mini", OLD_PHI | {"rope_scaling": {"type": "yarn", **FACTORS}}),
        (
            "gemma3_text",
            {"rope_theta": 3e3, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("gemma2", {"rope_theta": 300.0, "hidden_act": "gelu"}),
        ("glm4", {"rope_theta": 300.0, "partial_rotary_factor": 0.75}),
    ],
)
def test_configs_from_earlier_versions_of_transformers(tmp_path, name, spelling):
    model = families.make_model(name)
    assert_right(edit_config(tiny.save(tmp_path, model, None), ["rope_parameters"], **spelling), model)


@pytest.mark.parametrize(
    ("body", "lm_head"), [("language_model.model.", "language_model.lm_head."), ("model.language_model.", "lm_head.")]
)
def test_a_language_model_beside_a_vision_tower_under_each_prefix(tmp_path, body, lm_head):
    model = families.make_model("gemma3")
    folder = tiny.save(tmp_path, model, None)
    assert any("vision_tower" in name for name in load_file(tmp_path / "model.safetensors"))
    tensors = {
        lm_head + "weight" if name == "lm_head.weight" else name.replace("model.language_model.", body): tensor
        for name, tensor in model.state_dict().items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert_right(folder, model)


def test_longrope_picks_its_table_by_max_model_len_and_says_when_it_is_the_long_one(tmp_path, caplog):
    model = families.make_model("phi4-mini")
    folder = tiny.save(tmp_path, model, None)
    assert_right(folder, model, TEXT[:16], max_model_len=16)
    assert caplog.messages == []

    short_text = logits_of(CPUWorker(WorkerConfig(folder, max_model_len=17)), TEXT[:10])
    torch.testing.assert_close(short_text, transformers_logits(model, TEXT[:17])[:10], atol=2e-4, rtol=0)
    assert ["set max_model_len to 16 or less" in message for message in caplog.messages] == [True]


def test_the_embedding_scale_is_rounded_to_the_weights_dtype_as_in_transformers(tmp_path):
    model = families.make_model("gemma2", hidden_size=72, num_hidden_layers=2).to(torch.bfloat16)
    worker = CPUWorker(WorkerConfig(tiny.save(tmp_path, model, None)))
    worker.state_layers = (0,)
    worker.init_device()
    worker.load_model()
    window = window_of(worker, TEXT)
    worker.initialize_cache(window.block_tables.shape[1], 0)
    scale = worker.forward(window)[:, 72:] / model.model.embed_tokens.weight[TEXT].float()
    assert scale.unique().tolist() == [8.5]  # the root of 72 is 8.485


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma2", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar must be positive"),
        ("gemma2", {"attn_logit_softcapping": -1.0}, "attention_softcap must be a positive number"),
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation must be"),
        ("gemma2", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types must be"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention must be false"),
        ("granite", {"logits_scaling": 0.0}, "logits_scaling must be positive"),
        ("phi3", {"sliding_window": 0}, "sliding_window must be a positive integer"),
        ("smollm3", {"no_rope_layers": [1]}, "RoPE is set for 1 layers"),
        ("olmo2", {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("phi3", {"intermediate_size": 32}, r"gate_up_proj.*shape \(192, 64\); config.json implies \(64, 64\)"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_field_that_would_give_wrong_logits_is_refused_by_name(tmp_path, make_llm, name, changes, message):
    with pytest.raises(InvalidInputError, match=message):
        make_llm(edit_config(tiny.save(tmp_path, families.make_model(name), None), **changes))


def test_a_missing_tensor_is_named_as_the_checkpoint_would_store_it(tmp_path, make_llm):
    folder, name = tiny.save(tmp_path, families.make_model("gemma2"), None), "model.layers.1.pre_feedforward_layernorm"
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[f"{name}.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InvalidInputError, match=f"no tensor {name}"):
        make_llm(folder)


def test_the_end_tokens_of_a_checkpoint_with_a_vision_tower_are_the_outer_configs(tmp_path):
    folder = edit_config(tiny.save(tmp_path, families.make_model("gemma3"), None), eos_token_id=[1, 106])
    (tmp_path / "generation_config.json").write_text(json.dumps({}))
    assert CPUWorker(WorkerConfig(folder)).spec.eos_token_ids == (1, 106)


def test_tensors_that_go_unread_get_a_warning_and_old_rope_tables_do_not(tmp_path, caplog):
    folder = edit_config(tiny.save(tmp_path, tiny.make_model(mlp_bias=True), None), mlp_bias=False)
    table = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    save_file(load_file(tmp_path / "model.safetensors") | table, tmp_path / "model.safetensors")
    logits_of(CPUWorker(WorkerConfig(folder)), TEXT)
    (message,) = caplog.messages
    assert "stores 6 tensors that its config gives no use for, such as 'model.layers.0.mlp." in message


def test_between_basic_families_the_architecture_decides(tmp_path):
    model = tiny.make_model("qwen2")
    assert_right(edit_config(tiny.save(tmp_path, model, None), model_type="llama"), model)
