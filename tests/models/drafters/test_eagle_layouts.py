"""What is inferred from a head's files, and what is refused."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors

from hwspec import InvalidInputError
from hwspec.models.drafters.eagle.layouts import read_head_spec
from hwspec.models.families.reading import read_spec
from hwspec.source import Source
from tests import heads, tiny
from tests.models.drafters.test_eagle_network import assert_matches, deep, head_worker, start, unrolled  # noqa: F401
from tests.models.logits import edit_config

# ruff: noqa: F811 (`deep` is an imported fixture)
IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture
def head(tmp_path, deep):
    return heads.make_head(tmp_path / "head", deep[1], draft_vocab_size=101)


def spec_of(folder, target_folder, method=None, **target_changes):
    target = replace(read_spec(Path(target_folder)), **target_changes)
    return read_head_spec(Source(str(folder)), method, target, Source(target_folder))


def without_weights(folder, destination):
    destination.mkdir()
    shutil.copy(Path(folder) / "config.json", destination)
    return str(destination)


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({}, (2, 4, 5)),
        ({IDS: None, "eagle_config": {IDS: []}}, (2, 4, 5)),
        ({IDS: [1, 3, 6]}, (1, 3, 6)),
        ({IDS: [6, 1, 3]}, (1, 3, 6)),
        ({"eagle_config": {IDS: [1, 3, 6]}}, (2, 4, 7)),
        ({"eagle_config": {IDS: [2, 3, 6]}}, (2, 3, 6)),
        ({"spec_config": {"target_layer_ids": [1, 2, 3]}}, (2, 3, 4)),
        ({IDS: [2, 5, 7], "eagle_config": {IDS: [1, 3, 5]}}, (2, 5, 7)),
    ],
    ids=str,
)
def test_layer_ids_become_layer_inputs(head, deep, changes, layers):
    assert spec_of(edit_config(head.folder, **changes), deep[0]).state_layers == layers


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["Eagle3LlamaForCausalLM"], "model_type": "eagle"},
        {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "qwen3_moe"},
        {"architectures": None, "model_type": None, "draft_vocab_size": None},
        {"num_hidden_layers": 8, "layer_types": ["full_attention"] * 8, "model_type": "qwen3"},
        {"layer_types": ["sliding_attention"], "sliding_window": 4, "use_sliding_window": False},
        {"vocab_size": None, "max_position_embeddings": 8},
        {"vocab_size": 101, "draft_vocab_size": 32000, "attention_bias": True},
        {"torch_dtype": "float16", "pad_token_id": 128000, "target_hidden_size": None},
        {"target_model_name_or_path": "another/name", "target_num_hidden_layers": 8},
        {"speculators_config": {"verifier": {"name_or_path": "another/name", "architectures": ["LlamaForCausalLM"]}}},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_configs_as_publishers_leave_them_give_the_same_logits(head, deep, changes):
    edit_config(head.folder, **changes)
    edit_config(head.folder, [key for key, value in changes.items() if value is None and key != "target_hidden_size"])
    assert_matches(head, deep[0])


@pytest.mark.parametrize("section", ["eagle_config", "spec_config"])
def test_flags_count_where_they_are_nested_and_norms_where_only_stored(tmp_path, deep, section):
    head = heads.make_head(tmp_path, deep[1], norm_output=True, norm_before_fc=True)
    edit_config(tmp_path, heads.FLAGS, **{section: {"norm_output": True}})
    assert_matches(head, deep[0])


def test_tensors_that_only_training_reads_are_passed_over(tmp_path, deep):
    head = heads.make_head(tmp_path, deep[1], num_layers=2, draft_vocab_size=101)
    for name in ("verifier_norm.weight", "layers.0.self_attn.rotary_emb.inv_freq", "layers.1.hidden_norm.weight"):
        head.weights[name] = torch.rand(64)
    assert_matches(head.save(), deep[0])


def test_the_mask_stands_in_for_missing_offsets(head, deep):
    offsets = head.weights.pop("d2t")
    head.save().weights["d2t"] = offsets
    assert_matches(head, deep[0])


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_a_pickle_of_parameters_in_any_float_type_loads(tmp_path, deep, zipped):
    head = heads.make_head(tmp_path, deep[1], "eagle")
    stored = {f"model.{name}": torch.nn.Parameter(tensor.double()) for name, tensor in head.weights.items()}
    torch.save(stored, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_matches(head, deep[0])


def test_a_pickle_cannot_run_code(tmp_path, deep):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    head = heads.make_head(tmp_path, deep[1], "eagle")
    head.weights["fc.bias"] = Touch()
    with pytest.raises(InvalidInputError, match="holds more than tensors"):
        spec_of(head.save().folder, deep[0])
    assert not (tmp_path / "touched").exists()


def test_a_pickled_head_comes_from_the_hub_and_a_dummy_one_needs_only_its_config(tmp_path, deep, monkeypatch):
    head, asked = heads.make_head(tmp_path, deep[1], layout="authors"), []

    def download(name, file, **options):
        asked.append(file)
        if not (tmp_path / file).exists():
            raise errors.RemoteEntryNotFoundError("no", response=Mock(headers={}))
        return str(tmp_path / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    start(head_worker("owner/head", deep[0], load_format="dummy"))
    assert asked == ["config.json"]
    assert_matches(replace(head, folder="owner/head"), deep[0])


@pytest.mark.parametrize(
    ("settings", "target", "message"),
    [
        ({}, {"hidden_size": 96}, "hidden size of 64, and the target's is 96"),
        ({"method": "eagle"}, {"hidden_size": 96}, "hidden size of 64, and the target's is 96"),
        ({"hidden_size": 32}, {"hidden_size": 32}, "hidden size of 64, and the target's is 32"),
        ({"method": "eagle"}, {"vocab_size": 300}, "vocabulary size of 261, and the target's is 300"),
        ({"draft_vocab_size": 101}, {"vocab_size": 200}, "vocabulary size of 261, and the target's is 200"),
        ({"state_layers": (2, 4, 7)}, {"sliding_windows": (None,) * 6}, r"\[2, 4, 7\], and the target has 6 layers"),
        ({"target_num_hidden_layers": 30}, {}, "number of layers of 30, and the target's is 8"),
        ({IDS: [2, 4]}, {}, r"fc takes 192 values.*layers \[2, 4\] have 128"),
        ({"target_model_name_or_path": "big/model"}, {"hidden_size": 96}, r"target \('big/model'\) than '.*deep"),
        (
            {"speculators_config": {"verifier": {"architectures": ["MistralForCausalLM"]}}},
            {},
            "'MistralForCausalLM', and the target's is 'LlamaForCausalLM'",
        ),
    ],
)
def test_a_head_for_another_target_is_refused_with_both_values(tmp_path, deep, settings, target, message):
    heads.make_head(tmp_path, deep[1], **settings)
    with pytest.raises(InvalidInputError, match=f"made for another.*{message}"):
        spec_of(tmp_path, deep[0], **target)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({IDS: "2,4,5"}, f"config.json: {IDS} must be a list of layer numbers, not '2,4,5'"),
        ({IDS: [-1, 2, 3]}, IDS),
        ({IDS: [2, 4, 8]}, "output of the target's last layer"),
        ({"eagle_config": [1]}, "eagle_config must be a JSON object"),
        ({"norm_output": "false"}, "norm_output must be true or false"),
        ({"norm_before_fc": True, "fc_norm": True}, "exclude each other"),
        ({"fc_norm": True}, r"no tensor fc_norm\.0\.weight"),
        ({"logit_scale": 0.5}, "logit_scale must be 1"),
        ({"speculators_model_type": "peagle"}, "must be 'eagle' or 'eagle3', not 'peagle'"),
        ({"model_type": "deepseek_v3", "architectures": ["Eagle3DeepseekV2ForCausalLM"]}, "'deepseek_v3' is not"),
        ({"kv_sharing_mapping": {"first": 1}}, "kv_sharing_mapping"),
        ({"layer_types": "full_attention"}, "layer_types"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "rope_parameters"),
        ({"target_num_hidden_layers": "8"}, "target_num_hidden_layers must be a positive integer"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"intermediate_size": 32}, r"midlayer\.mlp\.gate_proj.*shape \(96, 64\); config.json implies \(32, 64\)"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_field_is_named(head, deep, changes, message):
    with pytest.raises(InvalidInputError, match=message):
        spec_of(edit_config(head.folder, **changes), deep[0])


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({}, {"mask_hidden": torch.ones(1, 192)}, "not supported: it has a tensor 'mask_hidden'"),
        ({}, {"lm_head.bias": torch.ones(101)}, "tensor 'lm_head.bias'"),
        ({"method": "eagle"}, {"norm.weight": torch.ones(64)}, "tensor 'norm.weight'"),
        ({"method": "eagle"}, {"layers.0.input_layernorm.weight": torch.ones(64)}, "input_layernorm"),
        ({}, {"fc.weight": None}, r"no tensor fc\.weight"),
        ({}, {"norm.weight": None}, r"no tensor norm\.weight"),
        ({"hidden_size": 32}, {"embed_tokens.weight": None}, "no tensor embed_tokens.weight, and cannot use the"),
        ({}, {"fc.weight": torch.ones(64, 192, dtype=torch.int8)}, r"fc\.weight .* is I8"),
        ({"layout": "authors"}, {"norm.weight": torch.ones(64, dtype=torch.int8)}, r"is torch\.int8"),
        ({}, {"d2t": None, "t2d": None}, "101 of 261 tokens, but has no tensor d2t"),
        ({}, {"d2t": torch.full((101,), 161)}, "token 261, outside the target's 261"),
        ({}, {"d2t": torch.full((101,), -1)}, "token -1, outside"),
        ({}, {"d2t": -torch.arange(101)}, "101 rows of lm_head to 1 tokens"),
        ({}, {"d2t": torch.zeros(101)}, "must be 101 integers.*float32"),
        ({}, {"d2t": torch.zeros(100, dtype=torch.int64)}, r"must be 101 integers.*\(100,\)"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_tensor_is_named(tmp_path, deep, settings, changes, message):
    head = heads.make_head(tmp_path, deep[1], draft_vocab_size=101, **settings)
    head.weights = {name: tensor for name, tensor in (head.weights | changes).items() if tensor is not None}
    with pytest.raises(InvalidInputError, match=message):
        spec_of(head.save().folder, deep[0])


def test_a_recorded_kv_sharing_mapping_is_read(head, deep):
    assert spec_of(edit_config(head.folder, kv_sharing_mapping={"0": 7}), deep[0]).kv_sharing_mapping == ((0, 7),)


def test_an_ordinary_model_of_one_layer_is_not_a_head(tmp_path, deep):
    folder = tiny.save(tmp_path / "model", tiny.make_model(num_hidden_layers=1), None)
    bare = without_weights(folder, tmp_path / "bare")
    assert spec_of(folder, deep[0]) is spec_of(folder, deep[0], "eagle") is spec_of(bare, deep[0]) is None
    assert head_worker(bare, deep[0], load_format="dummy").spec is None


def test_an_eagle_config_with_the_targets_layer_count_needs_the_method(tmp_path, deep, make_llm):
    head = heads.make_head(tmp_path, deep[1], "eagle")
    with pytest.raises(InvalidInputError, match=r"EAGLE head \(method='eagle'"):
        make_llm(edit_config(head.folder, num_hidden_layers=8))
    assert_matches(head, deep[0], method="eagle")


@pytest.mark.parametrize(("method", "layout"), [("eagle3", "authors"), ("eagle", "specforge")])
def test_a_head_given_as_the_target_is_pointed_to_its_place(tmp_path, deep, make_llm, method, layout):
    with pytest.raises(InvalidInputError, match="EAGLE head; give it as the model of speculative_config"):
        make_llm(heads.make_head(tmp_path, deep[1], method, layout).folder)


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"method": "eagle"}, "eagle"),
        ({"method": "eagle", "layout": "specforge", "bias": False}, None),
        ({"layout": "authors", "draft_vocab_size": 101, "num_hidden_layers": 1, "hidden_size": 32}, None),
        ({"layout": "speculators", "fc_norm": True, "num_layers": 2, "state_layers": (1, 2)}, None),
    ],
)
def test_a_config_alone_gives_the_same_shapes_and_runs_on_dummy_weights(tmp_path, deep, settings, method):
    reference = heads.make_head(tmp_path / "head", deep[1], **settings)
    bare, real = without_weights(reference.folder, tmp_path / "bare"), spec_of(reference.folder, deep[0])
    assert spec_of(bare, deep[0], method).tensor_shapes() == real.tensor_shapes()
    with pytest.raises(InvalidInputError, match="missing weights file"):
        start(head_worker(bare, deep[0], method=method))
    dummy = start(head_worker(bare, deep[0], method=method, load_format="dummy"))
    assert unrolled(dummy, torch.ones(18, real.state_width)).isfinite().sum(1).tolist() == [real.draft_vocab_size] * 4


def test_a_head_borrows_nothing_from_the_files_of_a_dummy_target(tmp_path, deep):
    reference = heads.make_head(tmp_path / "head", deep[1], "eagle")
    head = start(head_worker(reference.folder, without_weights(deep[0], tmp_path / "bare"), dummy_target=True))
    assert unrolled(head, torch.ones(18, 64)).isfinite().all()


def test_a_config_saved_with_a_byte_order_mark_and_crlf_loads(head, deep):
    path = Path(head.folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert_matches(head, deep[0])
