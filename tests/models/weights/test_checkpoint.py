import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import save_file

from hwspec import InvalidInputError, SamplingParams
from hwspec.models.weights.files import open_file
from tests import tiny
from tests.scripted import greedy, tokens


@pytest.fixture
def sharded(tmp_path):
    tiny.save(tmp_path, tiny.make_model(), max_shard_size="100KB")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    return shards


def test_shards_load_and_a_stray_file_is_ignored(make_llm, sharded, tmp_path):
    for name in ("consolidated.safetensors", "model.safetensors"):
        save_file(tiny.make_model(seed=5).state_dict(), tmp_path / name)
    assert tokens(make_llm(tmp_path).generate("Hi", greedy())) == tokens(make_llm().generate("Hi", greedy()))


@pytest.mark.parametrize(
    "damage",
    [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-100]), lambda path: path.write_text("")],
    ids=["missing", "cut-off", "empty"],
)
def test_a_damaged_shard_is_named(make_llm, sharded, tmp_path, damage):
    damage(sharded[1])
    with pytest.raises(InvalidInputError, match=sharded[1].name):
        make_llm(tmp_path)


def test_a_git_lfs_pointer_is_named_as_one(make_llm, sharded, tmp_path):
    sharded[1].write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 100\n")
    with pytest.raises(InvalidInputError, match="git lfs pull"):
        make_llm(tmp_path)


def test_a_part_of_a_misaligned_tensor_is_copied_alone(tmp_path):
    stack = torch.arange(60.0).view(5, 3, 4)
    header = json.dumps({"stack": {"dtype": "F32", "shape": stack.shape, "data_offsets": [0, stack.nbytes]}}).encode()
    header += b" " * ((1 - len(header)) % 4)
    (path := tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + stack.numpy().data)
    for part in (2,), (4, slice(None), slice(1, 3)), ():
        found = open_file(path).read("stack", *part)
        assert torch.equal(found, stack[part])
        assert found.untyped_storage().nbytes() == found.nbytes


def test_dummy_weights_need_only_a_config(make_llm, tmp_path):
    tiny.make_model().config.save_pretrained(tmp_path)
    with pytest.raises(InvalidInputError, match=r"missing weights file.*model\.safetensors"):
        make_llm(tmp_path)
    llm = make_llm(
        tmp_path,
        load_format="dummy",
        speculative_config={"model": tmp_path, "quantization": None, "num_speculative_tokens": 3},
    )
    (output,) = llm.generate(tiny.prompt(5), greedy(max_tokens=12))
    assert len(set(output.outputs[0].token_ids)) > 3
    assert llm.stats().acceptance_rate == 1  # the weights are the same on every load
    with pytest.raises(InvalidInputError, match="needs a tokenizer"):
        llm.generate("text")


def test_eos_ids_come_from_both_configs(make_llm, tmp_path):
    folder = tiny.save(tmp_path, tiny.make_model())
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7], "temperature": 0.1}))
    llm = make_llm(folder)
    for eos in (2, 7):
        for ignore, expected in ((False, ([eos], "stop", None)), (True, ([eos] * 3, "length", None))):
            params = SamplingParams(logit_bias={eos: 100}, max_tokens=3, ignore_eos=ignore)
            choice = llm.generate("Hi", params)[0].outputs[0]
            assert (choice.token_ids, choice.finish_reason, choice.stop_reason) == expected


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (errors.GatedRepoError, "accept its licence at https://huggingface.co/owner/model.*hf auth login"),
        (errors.RepositoryNotFoundError, "check the spelling"),
        (errors.RevisionNotFoundError, "no revision 'v2'"),
    ],
)
def test_a_hub_refusal_names_the_fix(make_llm, monkeypatch, error, fix):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=error("no", response=Mock(headers={}))))
    with pytest.raises(InvalidInputError, match=fix):
        make_llm("owner/model", revision="v2")


def test_hub_files_come_from_one_commit_and_only_listed_shards_are_fetched(make_llm, sharded, tmp_path, monkeypatch):
    (tmp_path / "consolidated.safetensors").touch()
    asked = []

    def download(name, file, revision, cache_dir):
        asked.append((file, revision))
        if not (tmp_path / file).exists():
            raise errors.RemoteEntryNotFoundError("no", response=Mock(headers={}))
        return str(tmp_path / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    make_llm("owner/model")
    assert [file for file, _ in asked if file.endswith(".safetensors")] == [shard.name for shard in sharded]
    assert [revision for _, revision in asked] == [None] + [tmp_path.name] * (len(asked) - 1)


@pytest.fixture
def hub(target, tmp_path, monkeypatch):
    """Serves `target` under any name into a cache at `tmp_path`. Returns each (name, file) that took a request."""
    requests, commit = [], "c" * 40

    def download(name, file, revision, cache_dir):
        cache = Path(cache_dir, f"models--{name.replace('/', '--')}")
        exists = Path(target, file).exists() and (name, file) != ("owner/slow", "tokenizer.json")
        path = cache / ("snapshots" if exists else ".no_exist") / commit / file
        if not (revision == commit and exists and path.exists()):
            requests.append((name, file))
        path.parent.mkdir(parents=True, exist_ok=True)
        if not exists:
            path.touch()
            raise errors.RemoteEntryNotFoundError("no", response=Mock(headers={}))
        return str(shutil.copy(Path(target, file), path))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return requests


def test_a_second_start_asks_the_hub_only_for_each_models_commit(make_llm, hub, tmp_path):
    options = {"download_dir": str(tmp_path), "speculative_config": {"model": "owner/draft"}}
    make_llm("owner/model", **options)
    assert [file for name, file in hub if name == "owner/draft" and "token" in file] == ["tokenizer.json"]
    hub.clear()
    assert make_llm("owner/model", **options).get_tokenizer().chat_template
    assert hub == [("owner/model", "config.json"), ("owner/draft", "config.json")]


@pytest.mark.usefixtures("hub")
def test_a_hub_draft_needs_no_tokenizer_file(make_llm, tmp_path):
    llm = make_llm("owner/model", download_dir=str(tmp_path), speculative_config={"model": "owner/slow"})
    assert llm.describe().speculation.method == "draft_model"


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read .*config.json"), ("{", "cannot read"), ("[]", "JSON object")]
)
def test_a_folder_without_a_usable_config_is_refused(make_llm, tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(InvalidInputError, match=message):
        make_llm(tmp_path)


def test_weights_that_cannot_be_reached_are_not_called_missing(make_llm, target, monkeypatch):
    def download(name, file, revision, cache_dir):
        if file != "config.json":
            raise errors.LocalEntryNotFoundError("no connection")
        return f"{target}/{file}"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(InvalidInputError, match=r"could not be downloaded.*no connection"):
        make_llm("owner/model")


def test_a_path_that_does_not_exist_is_refused(make_llm, tmp_path):
    with pytest.raises(InvalidInputError, match="neither a folder nor"):
        make_llm(tmp_path / "missing")
