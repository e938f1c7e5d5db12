"""Where an adapter's base model, tokenizer and stop tokens come from."""

import json
import pickle
import shutil

import pytest
import torch

from hwspec import InvalidInputError, WorkerConfig
from hwspec.executor.ray.executor import _check_models
from hwspec.models.opening import open_checkpoint, read_model
from hwspec.source import Source
from hwspec.text.tokenizer import find_tokenizer
from hwspec.workers import ModelWorker
from tests import heads, tiny
from tests import hub as hub_module
from tests.adapters import edit_options, make_adapter
from tests.models.logits import logits_of, transformers_logits
from tests.test_source import END, NAME, hub  # noqa: F401 (a fixture)

TEXT = tiny.prompt(8)["prompt_token_ids"]


@pytest.fixture(scope="module")
def adapted(target, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), tiny.make_model(), target)


@pytest.fixture
def folder(adapted, tmp_path):
    return shutil.copytree(adapted.folder, tmp_path / "a")


@pytest.fixture
def served(request):
    return request.getfixturevalue("hub")


def assert_merged(model, adapted):
    worker = model if isinstance(model, ModelWorker) else ModelWorker(WorkerConfig(model))
    torch.testing.assert_close(logits_of(worker, TEXT), transformers_logits(adapted.model, TEXT), atol=2e-4, rtol=0)


def test_a_base_on_the_hub_stays_at_one_commit_in_a_copy_of_the_worker(served, folder, adapted, monkeypatch):
    worker = ModelWorker(WorkerConfig(edit_options(folder, base_model_name_or_path=NAME, revision="v1")))
    assert "HF_ENDPOINT" in _check_models(worker)  # Ranks need the Hub's settings, although the model is a folder.
    assert (served.cache / "refs" / "v1").exists()
    assert "model.safetensors" not in served.requests

    sent, first = pickle.dumps(worker), hub_module.COMMIT
    handle = hub_module._Handler._file

    def only_the_first_commit(handler, name):
        return handle(handler, name) if f"/{first}/" in handler.path else handler._answer(400, {})

    monkeypatch.setattr(hub_module._Handler, "_file", only_the_first_commit)
    shutil.rmtree(served.cache)
    assert_merged(pickle.loads(sent), adapted)


def test_an_adapter_on_the_hub_loads_and_then_needs_no_connection(served, folder, adapted, make_llm):
    served.folder = folder
    for _ in range(2):
        assert_merged(NAME, adapted)
        assert make_llm(NAME).get_tokenizer().chat_template == tiny.CHAT_TEMPLATE
        served.faults[hub_module.EVERY_FILE] = 503


def test_an_adapters_options_are_refused_before_its_weights_are_downloaded(served, folder):
    served.folder = edit_options(folder, alora_invocation_tokens=[3])
    with pytest.raises(InvalidInputError, match="alora_invocation_tokens"):
        read_model(Source(NAME))
    assert "adapter_model.safetensors" not in served.requests


def test_a_failed_download_of_an_adapters_tokenizer_does_not_give_the_bases(served, folder):
    tiny.make_tokenizer().save_pretrained(folder)
    served.folder, served.faults["tokenizer.json"] = folder, 403
    with pytest.raises(InvalidInputError, match=r"tokenizer\.json.*403"):
        find_tokenizer(WorkerConfig(NAME))


def test_an_ordinary_model_is_asked_once_for_an_adapter_and_a_tokenizer_never(served, target, make_llm):
    make_llm(target, tokenizer="owner/tokenizer")
    assert [name for name in served.requests if "adapter" in name] == []
    make_llm(NAME)
    assert [name for name in served.requests if "adapter" in name] == ["adapter_config.json"]


def test_full_weights_beside_an_adapter_are_its_base(folder, adapted, target, caplog):
    shutil.copytree(target, edit_options(folder, base_model_name_or_path="/gone"), dirs_exist_ok=True)
    assert_merged(folder, adapted)
    assert "is merged into the full weights beside it" in caplog.text


def test_on_the_hub_they_are_only_if_the_adapter_names_them(served, folder, adapted):
    shutil.copytree(edit_options(folder, base_model_name_or_path=NAME), served.folder, dirs_exist_ok=True)
    assert_merged(NAME, adapted)
    shutil.rmtree(served.cache)
    shutil.copytree(adapted.folder, served.folder, dirs_exist_ok=True)
    served.faults["model.safetensors"] = 403
    assert_merged(NAME, adapted)


def test_a_config_without_weights_beside_an_adapter_is_not_its_base(folder, adapted):
    tiny.make_model(num_hidden_layers=1).config.save_pretrained(folder)
    assert_merged(folder, adapted)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_parameters"),
        ({"max_position_embeddings": 99}, "max_position_embeddings"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"model_type": "unheard-of"}, "could not be compared"),
        ({"dtype": "float16", "use_cache": False, "vocab_size": 999, "pad_token_id": 5}, None),
    ],
)
def test_such_a_config_gets_a_notice_if_it_treats_positions_otherwise(folder, changes, named):
    config = tiny.make_model().config.to_dict()
    theta = config.pop("rope_parameters")["rope_theta"]  # which is how transformers 4 spelt the same RoPE
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": theta} | changes))
    notice = open_checkpoint(Source(str(folder))).notice
    assert named in notice if named else notice is None


def test_a_relative_base_is_found_from_the_working_directory_once(folder, adapted, target, tmp_path, monkeypatch):
    shutil.copytree(target, tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    worker = ModelWorker(WorkerConfig(edit_options(folder, base_model_name_or_path="./base")))
    assert _check_models(worker) == {}
    monkeypatch.chdir(folder)
    assert_merged(worker, adapted)


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ("/gone/base", "there is no folder '/gone/base'"),
        ("~nobody-at-all/base", "there is no folder"),
        ("../base", "there is no folder '../base' in the working directory"),
        ("runs/1/base", "in the working directory"),
        ("owner/gone", "'owner/gone' is not a folder and could not be downloaded"),
        ("model.gguf", "is a GGUF model"),
        ("owner/model:Q4_K_M", "is a GGUF model"),
        ("{parent}/quantized", "is a GGUF model"),
        ("{parent}/a", "is an adapter itself"),
        ("{parent}", "has no config.json"),
    ],
)
def test_a_base_that_cannot_be_used_is_refused_with_what_to_edit(served, folder, base, message):
    served.faults[hub_module.EVERY_FILE] = 400
    (folder.parent / "quantized").mkdir()
    (folder.parent / "quantized" / "model.gguf").touch()
    edit_options(folder, base_model_name_or_path=base.format(parent=folder.parent))
    with pytest.raises(InvalidInputError, match=rf"{message}.*edit base_model_name_or_path in .*adapter_config\.json"):
        read_model(Source(str(folder)))


@pytest.mark.parametrize(
    "changes", [{"base_model_name_or_path": value} for value in (None, "", 3, "a\0")] + [{"revision": 3}], ids=str
)
def test_a_base_must_be_named(folder, changes):
    with pytest.raises(InvalidInputError, match=rf"adapter_config\.json: {next(iter(changes))} must be"):
        open_checkpoint(Source(str(edit_options(folder, **changes))))


def test_the_adapters_tokenizer_and_chat_template_each_win_over_the_bases(folder):
    def found():
        tokenizer = find_tokenizer(WorkerConfig(folder))
        return tokenizer.pad_token, tokenizer.chat_template

    assert found() == ("<pad>", tiny.CHAT_TEMPLATE)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": [{"name": "a", "template": "b"}]}))
    assert found() == ("<pad>", {"a": "b"})
    (folder / "chat_template.jinja").write_text("own")
    assert found() == ("<pad>", "own")
    tiny.make_tokenizer(["<own>", "<s>", "</s>"]).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("own")
    assert found() == ("<own>", "own")
    (folder / "chat_template.jinja").unlink()
    assert found() == ("<own>", tiny.CHAT_TEMPLATE)


def test_the_adapters_generation_config_takes_the_place_of_the_bases(served, folder):
    edit_options(folder, base_model_name_or_path=str(served.folder))
    assert read_model(Source(str(folder))).eos_token_ids == (tiny.EOS, END)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 10**6]}))
    assert read_model(Source(str(folder))).eos_token_ids == (tiny.EOS, 9)


@pytest.mark.parametrize("method", ["eagle", "eagle3"])
@pytest.mark.parametrize("is_beside", [False, True])
def test_an_adapter_on_an_eagle_head_is_refused(folder, tmp_path, make_llm, method, is_beside):
    head = heads.make_head(folder if is_beside else tmp_path / "head", tiny.make_model(), method).folder
    edit_options(folder, base_model_name_or_path=str(head))
    with pytest.raises(InvalidInputError, match="an adapter on an EAGLE head is not supported"):
        make_llm(speculative_config={"model": str(folder)})
