"""An adapter that cannot be merged as it was trained is refused, by the name of the option or tensor."""

import dataclasses
import shutil
import typing

import pytest
import torch
from peft import LoraConfig

from hwspec import InvalidInputError
from hwspec.models.formats import patterns
from hwspec.models.formats.lora import options
from hwspec.models.opening import open_checkpoint, read_model
from hwspec.source import Source
from tests import tiny
from tests.adapters import edit_options, edit_tensors, make_adapter

Q = "model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("sound") / "a", tiny.make_model(attention_bias=True)).folder


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "a")


def assert_refused(folder, message):
    with pytest.raises(InvalidInputError, match=message) as error:
        open_checkpoint(Source(str(folder)))
    assert str(folder) in str(error.value)


def test_every_option_of_peft_is_classified_once():
    classified = [*options.HONOURED, *options.HARMLESS, *options.REFUSED]
    assert sorted(classified) == sorted(field.name for field in dataclasses.fields(LoraConfig))


def test_every_start_that_peft_knows_is_accepted_or_refused(folder):
    changing = {"pissa", "pissa_niter_[number of iters]", "olora", "corda", "astra", "loftq", "lora_ga"}
    _, literal = typing.get_args(typing.get_type_hints(LoraConfig)["init_lora_weights"])
    for start in {*typing.get_args(literal), *changing, False}:
        edit_options(folder, init_lora_weights=start)
        if start in changing:
            assert_refused(folder, "init_lora_weights.*path_initial_model_for_weight_conversion")
        else:
            open_checkpoint(Source(str(folder)))


@pytest.mark.parametrize("name", [*options.REFUSED, "use_something_new"])
def test_an_option_that_is_not_honoured_is_refused_unless_it_is_empty(folder, name):
    for empty in (None, False, [], {}):
        read_model(Source(str(edit_options(folder, **{name: empty}))))
    with pytest.raises(InvalidInputError, match=rf"adapter_config\.json sets '?{name}"):
        read_model(Source(str(edit_options(folder, **{name: [[0, 1]]}))))


@pytest.mark.parametrize("name", options.HONOURED)
def test_an_option_of_the_wrong_type_is_refused(folder, name):
    assert_refused(edit_options(folder, **{name: [{"a": []}]}), f"{name} must be")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3", "feedforward_modules": ["a"]}, "peft_type must be 'LORA'.*not 'IA3'"),
        ({"peft_type": None}, "peft_type must be"),
        ({"task_type": "SEQ_CLS"}, "task_type must be"),
        ({"r": 0}, "r must be"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be"),
        ({"r": 4}, r"lora_A\.weight' in shape \(3, \d+\); r, rank_pattern"),
        ({"rank_pattern": {"(": 3}}, "rank_pattern has the pattern .* not a regular expression"),
        ({"target_modules": "(?:(?:ab|c){100}){100}"}, "target_modules has the pattern .* repeats more than"),
        ({"target_modules": ["q_proj"]}, r"down_proj\.lora_A\.weight', which target_modules"),
        ({"layers_to_transform": 0}, r"layers\.1\..*layers_to_transform leave out"),
        ({"target_modules": r".*(q|v|down)_proj"}, r"nothing for 'model\.layers\.0\.self_attn\.v_proj\.weight'"),
        ({"target_modules": ["q_proj", "down_proj", "lm_head"]}, r"nothing for 'lm_head\.weight'"),
        ({"target_parameters": ["up_proj.weight"]}, "nothing for .*up_proj.*target_parameters"),
        ({"modules_to_save": ["model.norm"]}, r"nothing for 'model\.norm\.weight', although modules_to_save"),
        ({"trainable_token_indices": [3]}, "nothing for .*embed_tokens.*trainable_token_indices"),
        ({"bias": "lora_only"}, r"nothing for .*q_proj\.bias', although bias"),
        ({"bias": "all"}, r"nothing for .*k_proj\.bias', although bias"),
        ({"lora_bias": True}, r"no lora_B\.bias for"),
        ({"use_dora": True}, "no lora_magnitude_vector for"),
    ],
)
def test_options_that_are_wrong_or_disagree_with_the_tensors_are_refused(folder, changes, message):
    assert_refused(edit_options(folder, **changes), message)


def test_a_pattern_that_backtracks_is_refused(folder, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_MATCHING_SECONDS", 0.01)
    assert_refused(edit_options(folder, alpha_pattern={r"((.|.|..)*)*\4\3\d\d": 1}), "alpha_pattern .* seconds")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q}.lora_B.weight": None}, "no lora_B for"),
        ({f"{Q}.lora_A.weight": None, f"{Q}.lora_B.weight": None}, f"nothing for '{Q}.weight'"),
        ({f"{Q}.lora_B.weight": torch.ones(32, 3)}, r"shape \(32, 3\); .* imply \(64, 3\)"),
        ({f"{Q}.lora_B.weight": torch.ones(64, 3, dtype=torch.int8)}, "as I8"),
        ({f"{Q}.lora_E": torch.ones(3)}, "lora_E', but the base model has no"),
        ({f"{Q}.base_layer.lora_A.weight": torch.ones(3, 64)}, "no parameter .* in target_parameters"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(64)}, "although use_dora is false"),
        ({f"{Q}.lora_B.bias": torch.ones(64)}, "although lora_bias is false"),
        ({f"{Q}.bias": torch.ones(64), f"{Q}.base_layer.bias": torch.zeros(64)}, "name one tensor but differ"),
        ({"model.layers.0.mlp.down_proj.lora_B.bias": torch.ones(64)}, "a layer without a bias"),
        ({"model.layers.2.mlp.down_proj.lora_A.weight": torch.ones(3, 96)}, r"has no 'model\.layers\.2\."),
        ({"score.weight": torch.ones(2, 64)}, r"has no 'score\.weight'"),
        ({"model.norm.weight": torch.ones(63)}, r"implies \(64,\)"),
        ({"model.norm.lora_A.weight": torch.ones(3), "model.norm.lora_B.weight": torch.ones(3)}, "not a matrix"),
        ({"model.embed_tokens.weight": torch.ones(270, 64)}, "vocabulary to 270 tokens, but lacks lm_head"),
        ({"model.embed_tokens.weight": torch.ones(2**25, 0)}, "is empty"),
        ({"\x1b[2J": torch.ones(1)}, r"not printable: 'base_model\.model\.\\x1b"),
    ],
)
def test_a_tensor_that_is_unknown_missing_or_misshapen_is_refused(folder, changes, message):
    edit_tensors(folder, lambda tensors: {name: each for name, each in (tensors | changes).items() if each is not None})
    assert_refused(folder, message)


@pytest.mark.parametrize("indices", [[3, 3], [3, tiny.VOCAB_SIZE], [3]])
def test_trained_tokens_must_fit_their_indices(folder, indices):
    rows = {"model.embed_tokens.token_adapter.trainable_tokens_delta": torch.ones(2, 64)}
    edit_tensors(folder, lambda tensors: tensors | rows)
    assert_refused(edit_options(folder, trainable_token_indices=indices), "trainable_token_indices")


def test_damaged_and_missing_files_are_refused(folder):
    weights = folder / "adapter_model.safetensors"
    assert_refused(edit_tensors(folder, lambda tensors: {}), "has no lora_A tensor")
    weights.write_bytes(weights.read_bytes()[:-1])
    assert_refused(folder, r"adapter_model\.safetensors is damaged or cut off")
    weights.unlink()
    assert_refused(folder, r"missing weights file .*adapter_model\.safetensors")
    (folder / "adapter_config.json").write_text("{")
    assert_refused(folder, r"cannot read .*adapter_config\.json")


def test_an_adapter_whose_training_diverged_is_refused(folder, make_llm):
    edit_tensors(folder, lambda tensors: tensors | {f"{Q}.lora_B.weight": torch.full((64, 3), torch.nan)})
    with pytest.raises(InvalidInputError, match=f"adapter_model.safetensors gives '{Q}.weight' values that are not"):
        make_llm(folder)
