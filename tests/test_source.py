"""Downloads through the real huggingface_hub, from a Hub on loopback."""

import json
import pickle
import shutil
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http
from transformers import AutoModelForCausalLM, AutoTokenizer

from hwspec import InvalidInputError, WorkerConfig
from hwspec.models.opening import read_model
from hwspec.source import base as source
from hwspec.source.gguf.finding import find_parts, holds_gguf
from hwspec.text.tokenizer import find_tokenizer
from tests import tiny
from tests.gguf_files import convert
from tests.hub import COMMIT, EVERY_FILE, Hub

NAME, END = "owner/model", 7
OPTIONAL = [
    "generation_config.json",
    "adapter_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]


@pytest.fixture
def hub(target, tmp_path, monkeypatch):
    """Serves `target`, with an end token that only generation_config.json lists. The cache is empty."""
    folder = shutil.copytree(target, tmp_path / "served")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END}))
    hub = Hub(folder)
    hub.cache, hub.waits = tmp_path / "cache" / "models--owner--model", []
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)  # it would keep the endpoint that it was made with
    for module in (_http, file_download):  # their retries would wait for 23 seconds
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": hub.waits.append}))
    yield hub
    hub.stop()


@pytest.fixture
def new_process(monkeypatch):
    """Call it to leave only what is on disk."""

    def forget():
        for name in ("_filling", "_absent"):
            monkeypatch.setattr(source, name, set(), raising=False)

    return forget


def assert_whole(llm):
    assert END in llm.describe().eos_token_ids
    assert llm.get_tokenizer().chat_template


@pytest.mark.parametrize("fault", [429, 503, 500, 403, 400, "drop", "cut", "lost"])
def test_a_failed_download_is_not_taken_for_an_absent_file(hub, make_llm, fault):
    hub.faults["generation_config.json"] = fault
    with pytest.raises(InvalidInputError, match=r"could not be downloaded: generation_config\.json"):
        make_llm(NAME)
    hub.faults.clear()
    assert_whole(make_llm(NAME))


def test_nor_is_one_that_times_out(hub, monkeypatch):
    pinned = source.Source(NAME)
    pinned.fetch("config.json")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.01)
    monkeypatch.setattr(file_download, "_ETAG_RETRY_TIMEOUT", 0.01)
    hub.faults["generation_config.json"] = "stall"
    with pytest.raises(InvalidInputError, match=r"generation_config\.json.*timed out"):
        pinned.fetch("generation_config.json")


@pytest.mark.parametrize("file", OPTIONAL)
def test_each_optional_file_counts_and_a_half_filled_cache_is_not_trusted(hub, make_llm, new_process, file):
    hub.faults[file] = 503
    with pytest.raises(InvalidInputError, match=f"{file}.*503"):
        make_llm(NAME)
    hub.stop()
    new_process()
    with pytest.raises(InvalidInputError, match=file):
        make_llm(NAME)


def test_a_hub_that_fails_in_the_middle_of_a_load_is_not_taken_for_being_offline(hub):
    source.Source(NAME).fetch("config.json", "model.safetensors")
    hub.faults[EVERY_FILE] = 429
    with pytest.raises(InvalidInputError, match=r"tokenizer\.json.*429"):
        source.Source(NAME).fetch("tokenizer.json")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_404_means_that_the_file_is_absent(hub, make_llm, is_mirror):
    hub.is_mirror = is_mirror
    (hub.folder / "generation_config.json").unlink()
    assert make_llm(NAME).describe().eos_token_ids == (2,)
    hub.stop()
    assert make_llm(NAME).describe().eos_token_ids == (2,)


def fill_as_an_older_hf_download(hub):
    for file in hub.folder.iterdir():
        huggingface_hub.hf_hub_download(NAME, file.name)


FILLERS = {
    "hwspec": lambda hub, make_llm: make_llm(NAME),
    "hf-download": lambda hub, make_llm: huggingface_hub.snapshot_download(NAME),
    "no-listing": lambda hub, make_llm: fill_as_an_older_hf_download(hub),
    "transformers": lambda *_: (AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)),
}


@pytest.mark.parametrize("outage", ["offline", "no-network", "503"])
@pytest.mark.parametrize("filler", FILLERS)
def test_a_cached_model_loads_without_the_hub_and_without_retries(
    hub, make_llm, new_process, monkeypatch, filler, outage
):
    FILLERS[filler](hub, make_llm)
    new_process()
    hub.faults[EVERY_FILE] = 503
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    if outage == "no-network":
        hub.stop()
    assert_whole(make_llm(NAME))
    assert hub.waits == []


def test_a_file_that_the_caches_listing_shows_is_not_taken_for_absent(hub, make_llm):
    huggingface_hub.snapshot_download(NAME, ignore_patterns="generation_config.json")
    hub.stop()
    with pytest.raises(InvalidInputError, match=r"generation_config\.json"):
        make_llm(NAME)


def test_a_cache_that_another_tool_began_is_completed_or_refused_while_the_hub_answers(hub, make_llm):
    for file in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, file)
    hub.faults["generation_config.json"] = 503
    with pytest.raises(InvalidInputError, match=r"generation_config\.json"):
        make_llm(NAME)
    hub.faults.clear()
    assert_whole(make_llm(NAME))


def test_a_copy_on_a_node_with_an_empty_cache_reads_the_same_commit(hub):
    pinned = source.Source(NAME)
    pinned.fetch("config.json")
    shutil.rmtree(hub.cache)
    folder = pickle.loads(pickle.dumps(pinned)).fetch("absent.json", "model.safetensors")
    assert (folder.name, (folder / "model.safetensors").exists()) == (COMMIT, True)


def test_a_link_to_a_file_that_never_arrived_is_refused(hub, make_llm):
    snapshot = huggingface_hub.snapshot_download(NAME)
    (hub.cache / "snapshots" / COMMIT / "generation_config.json").resolve().unlink()
    with pytest.raises(InvalidInputError, match=r"generation_config\.json is a link to a missing file"):
        make_llm(snapshot)


def test_a_whole_file_on_the_hub_loads_beside_an_index_whose_shards_are_gone(hub, make_llm):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_whole(make_llm(NAME))


GGUF_FILES = [
    "m-BF16.gguf",
    "m-F16.gguf",
    "._m-F16.gguf",
    "m-F16.imatrix.gguf",
    "m-IQ4_XS-imatrix.gguf",
    "mmproj-F16.gguf",
    "m.q4_k_m.gguf",
    "m-Q4_K_M-00001-of-00002.gguf.txt",
    "m-Q5_0.gguf",
    "m-Q5_0-00001-of-00001.gguf",
    "m-Q8_0.gguf",
    "other-Q8_0.gguf",
    "Q6_K/m-00002-of-00002.gguf",
    "Q6_K/m-00001-of-00002.gguf",
]


@pytest.fixture
def gguf_folder(tmp_path):
    (tmp_path / "Q6_K").mkdir()
    for file in GGUF_FILES:
        (tmp_path / file).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("ending", "files"),
    [
        ("", ["m.q4_k_m.gguf"]),
        (":F16", ["m-F16.gguf"]),
        (":IQ4_XS", ["m-IQ4_XS-imatrix.gguf"]),
        (":q5_0", ["m-Q5_0.gguf"]),
        (":other-Q8_0", ["other-Q8_0.gguf"]),
        (":mmproj-F16.gguf", ["mmproj-F16.gguf"]),
        (":Q6_K", ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]),
        ("/Q6_K/m-00002-of-00002.gguf", ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]),
    ],
)
def test_a_tag_picks_one_gguf_model(gguf_folder, ending, files):
    assert [path.name for path in find_parts(source.Source(f"{gguf_folder}{ending}"))] == files


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (":Q8_0", "fits several files.*'m-Q8_0.gguf', 'other-Q8_0.gguf'"),
        (":Q4_K", "fits no GGUF file; there are 'Q6_K/m-00001-of-00002.gguf', 'm-BF16.gguf'"),
        (":Q6_K/../m-F16.gguf", "is not inside"),
        (":mmproj", "taken for no model.*'mmproj-F16.gguf'"),
        ("/typo:Q4_K_M", "there is no folder '/.*/typo'"),
        ("/typo.gguf", "missing GGUF file /.*/typo.gguf"),
        ("/typo/m.gguf", "missing GGUF file /.*/typo/m.gguf"),
    ],
)
def test_a_name_that_fits_no_gguf_model_or_several_is_refused(gguf_folder, ending, cause):
    with pytest.raises(InvalidInputError, match=cause):
        find_parts(source.Source(f"{gguf_folder}{ending}"))


def test_safetensors_come_before_gguf_files_and_a_gguf_file_needs_no_ending(gguf_folder):
    (gguf_folder / "model.safetensors").touch()
    (gguf_folder / "blob").write_bytes(b"GGUF")
    endings = ["", "/model.safetensors", ":F16", "/blob"]
    assert [holds_gguf(source.Source(f"{gguf_folder}{ending}")) for ending in endings] == [False, False, True, True]


def test_gguf_files_may_lie_in_a_subfolder_or_behind_a_link(gguf_folder):
    parts = sorted((gguf_folder / "Q6_K").iterdir())
    (gguf_folder / "link.gguf").symlink_to("Q6_K/m-00001-of-00002.gguf")
    assert find_parts(source.Source(str(gguf_folder / "link.gguf"))) == parts
    for file in gguf_folder.glob("*.gguf"):
        file.unlink()
    assert holds_gguf(source.Source(str(gguf_folder)))
    assert find_parts(source.Source(str(gguf_folder))) == parts


@pytest.mark.parametrize(
    ("file", "name", "cause"),
    [
        ("notes.txt", "", "has no config.json, adapter_config.json or GGUF file$"),
        ("checkpoint-500/adapter_config.json", "", "give a folder inside it, such as 'checkpoint-500'"),
        ("adapter_model.safetensors", "", "an adapter's weights, but no adapter_config.json"),
        ("m.gguf", "m.gguf", "is a web page"),
    ],
)
def test_what_is_no_model_is_refused_with_what_it_is(tmp_path, file, name, cause):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("\n<!DOCTYPE html><html></html>")
    with pytest.raises(InvalidInputError, match=cause):
        read_model(source.Source(str(tmp_path / name)))


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/resolve/main/m.gguf", "write 'owner/repo/m.gguf'$"),
        ("/blob/v1/a/m.gguf?download=true", "write 'owner/repo/a/m.gguf', with revision 'v1'$"),
        ("/tree/main", "write 'owner/repo'$"),
    ],
)
def test_a_web_address_is_answered_with_the_name_to_write(hub, path, advice):
    with pytest.raises(InvalidInputError, match=advice):
        read_model(source.Source(f"https://huggingface.co/owner/repo{path}"))
    assert not hub.requests


def test_a_gguf_file_that_a_repository_lacks_is_named_with_the_repository(hub):
    with pytest.raises(InvalidInputError, match=rf"'{NAME}' has no m\.gguf"):
        find_parts(source.Source(f"{NAME}/m.gguf"))


def test_a_repository_named_as_the_tokenizer_downloads_no_model(gguf_hub, target):
    tiny.make_tokenizer().save_pretrained(gguf_hub.folder)
    assert find_tokenizer(WorkerConfig(target, tokenizer=f"{NAME}-GGUF"))
    assert not [file for file in gguf_hub.requests if file.endswith(".gguf")]


@pytest.fixture
def gguf_hub(hub):
    """Serves a split Q8_0 beside a file that must not be downloaded."""
    shutil.rmtree(hub.folder)
    hub.folder.mkdir()
    convert(tiny.make_model()).write(hub.folder / "m-Q8_0.gguf", split_max_tensors=12)
    (hub.folder / "m-F16.gguf").touch()
    return hub


@pytest.mark.parametrize("name", [f"{NAME}:q8_0", f"{NAME}/m-Q8_0-00001-of-00002.gguf", f"{NAME}-GGUF"])
def test_a_gguf_model_on_the_hub_loads_and_then_loads_from_the_cache(gguf_hub, make_llm, new_process, name):
    assert make_llm(name).describe().config.revision == COMMIT
    assert set(gguf_hub.requests) == {"m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"}
    gguf_hub.stop()
    new_process()
    assert make_llm(name).get_tokenizer().chat_template
    assert gguf_hub.waits == []


def test_a_copy_on_another_node_reads_the_same_gguf_file(gguf_hub):
    pinned = source.Source(f"{NAME}:Q8_0")
    paths = find_parts(pinned)
    shutil.rmtree(gguf_hub.cache)
    (gguf_hub.folder / "newer-Q8_0.gguf").touch()
    assert find_parts(pickle.loads(pickle.dumps(pinned))) == paths


def test_gguf_files_that_cannot_be_listed_or_downloaded_are_refused(gguf_hub):
    gguf_hub.faults["m-Q8_0-00002-of-00002.gguf"] = 503
    with pytest.raises(InvalidInputError, match=r"00002-of-00002\.gguf failed \(HTTP 503"):
        find_parts(source.Source(f"{NAME}:Q8_0"))
    gguf_hub.stop()
    with pytest.raises(InvalidInputError, match=r"could not be downloaded.*its list of files"):
        find_parts(source.Source("owner/other:Q8_0"))
