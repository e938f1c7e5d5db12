"""Folders as tools really leave them: each gives the saved model's logits, or a refusal that names the cause."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from hwspec import InvalidInputError, SpecDecodeWorker, WorkerConfig
from hwspec.workers.cpu import CPUWorker
from tests import heads, tiny
from tests.models.families.test_every_family import BACKENDS, worker
from tests.models.logits import edit_config, logits_of, logits_on_ranks, transformers_logits

TEXT = tiny.prompt(24)["prompt_token_ids"]


def assert_right(folder, model):
    """Two ranks read parts of tensors, and one reads them whole."""
    expected = transformers_logits(model, TEXT)
    for found in (logits_of(worker(folder), TEXT), logits_on_ranks(worker(folder), TEXT, 2)):
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def save_with(folder, model, change):
    """Save `model`, with the tensors that `change` makes of its own."""
    tiny.save(folder, model, None)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("sizes", [("100KB", "1GB"), ("1GB", "100KB"), ("100KB", "200KB")], ids="-then-".join)
def test_saving_over_older_weights_gives_the_newer_model(tmp_path, sizes):
    for seed, size in enumerate(sizes):
        model = tiny.make_model(seed=seed)
        tiny.save(tmp_path, model, None, max_shard_size=size)
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_right(tmp_path, model)


def test_a_whole_file_that_shards_displace_gets_a_notice(tmp_path, caplog):
    for size in ("1GB", "100KB"):
        tiny.save(tmp_path, tiny.make_model(), None, max_shard_size=size)
    logits_of(worker(tmp_path), TEXT)
    assert "To load model.safetensors instead, delete that index" in caplog.text


def test_a_tied_matrix_may_be_stored_only_as_lm_head(tmp_path):
    model = tiny.make_model(tie_word_embeddings=True)

    def rename(tensors):
        return {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in tensors.items()}

    assert_right(save_with(tmp_path, model, rename), model)


def test_a_model_saved_without_its_lm_head_class_loads_if_tied(tmp_path):
    model = tiny.make_model(tie_word_embeddings=True)
    model.model.save_pretrained(tmp_path)
    assert "norm.weight" in load_file(tmp_path / "model.safetensors")
    assert_right(tmp_path, model)


@pytest.mark.parametrize("num_shards", [1, 2])
def test_pickled_weights_from_older_versions_of_transformers_load(tmp_path, num_shards):
    model = tiny.make_model(tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    files = ["pytorch_model.bin"] if num_shards == 1 else ["pytorch_model-1.bin", "pytorch_model-2.bin"]
    tensors = model.state_dict()
    weight_map = {name: files[index % num_shards] for index, name in enumerate(tensors)}
    for file in files:
        torch.save({name: tensors[name] for name in tensors if weight_map[name] == file}, tmp_path / file)
    if num_shards > 1:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_right(tmp_path, model)


def test_the_config_may_name_the_file_of_weights(tmp_path):
    model = tiny.make_model(seed=1)
    tiny.save(tmp_path, tiny.make_model(), None)
    save_file(model.state_dict(), tmp_path / "other.safetensors")
    assert_right(edit_config(tmp_path, transformers_weights="other.safetensors"), model)


def test_eight_bit_floats_without_scales_load_exactly(tmp_path):
    model = tiny.make_model()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float8_e4m3fn).float()
    save_with(tmp_path, model, lambda tensors: {name: each.to(torch.float8_e4m3fn) for name, each in tensors.items()})
    assert_right(tmp_path, model)


@pytest.mark.parametrize(
    ("extras", "fields"),
    [
        (["model.layers.0.self_attn.rotary_emb.inv_freq", "model.rotary_emb.inv_freq"], {}),
        (["mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight", "model.mtp_layers.0.input_proj.weight"], {}),
        (["model.layers.2.eh_proj.weight", "model.layers.2.mlp.up_proj.weight"], {}),
        (["model.layers.2.mlp.up_proj.weight"], {"num_nextn_predict_layers": 1}),
        (["model.vision_tower.encoder.weight", "v_head.summary.weight"], {}),
    ],
    ids=["rope", "mtp", "mtp-as-a-layer", "mtp-by-count", "other-networks"],
)
def test_harmless_extras_load_without_a_word(tmp_path, caplog, extras, fields):
    model = tiny.make_model()
    save_with(tmp_path, model, lambda tensors: tensors | {name: torch.ones(8) for name in extras})
    assert_right(edit_config(tmp_path, **fields), model)
    assert caplog.messages == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_biases_that_the_config_leaves_out_are_refused(tmp_path, make_llm, backend):
    folder = edit_config(tiny.save(tmp_path, tiny.make_model(attention_bias=True), None), ["attention_bias"])
    with pytest.raises(InvalidInputError, match=r"k_proj\.bias' and 7 more.*attention_bias"):
        make_llm(worker(folder, backend))


def test_fewer_layers_than_are_stored_are_refused_in_a_target_and_in_a_draft(tmp_path, make_llm):
    folder = edit_config(tiny.save(tmp_path, tiny.make_model(), None), num_hidden_layers=1)
    for options in ({"model": folder}, {"speculative_config": {"model": folder}}):
        with pytest.raises(InvalidInputError, match=r"model\.layers\.1\..*num_hidden_layers is 1"):
            make_llm(**options)


def test_a_multi_token_head_does_not_excuse_a_dropped_layer(tmp_path, make_llm):
    save_with(tmp_path, tiny.make_model(), lambda tensors: tensors | {"model.layers.2.enorm.weight": torch.ones(64)})
    with pytest.raises(InvalidInputError, match=r"model\.layers\.1\..*num_hidden_layers is 1"):
        make_llm(edit_config(tmp_path, num_hidden_layers=1, num_nextn_predict_layers=1))


def test_wrong_tensors_are_refused_before_any_rank_starts(tmp_path, target):
    folder = edit_config(tiny.save(tmp_path, tiny.make_model(), None), num_hidden_layers=1)
    for models in ((folder, target), (target, folder)):
        with pytest.raises(InvalidInputError, match="num_hidden_layers is 1"):
            SpecDecodeWorker.create(*(CPUWorker(WorkerConfig(model)) for model in models)).read_configs()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("score.weight", "the tensor 'score.weight', which"),
        ("model.layers.0.mlp.up_proj.weight_scale", "up_proj.weight_scale'"),
        ("model.layers.0.mlp.up_proj.lora_A.default.weight", "an adapter's tensors"),
        ("norm.weight", "both 'model.norm.weight' and 'norm.weight'"),
    ],
)
def test_a_tensor_that_would_go_unused_is_refused_by_name(tmp_path, make_llm, name, message):
    with pytest.raises(InvalidInputError, match=message):
        make_llm(save_with(tmp_path, tiny.make_model(), lambda tensors: tensors | {name: torch.ones(64)}))


def test_shards_that_disagree_on_a_tensor_are_refused(tmp_path, make_llm):
    tiny.save(tmp_path, tiny.make_model(), None, max_shard_size="100KB")
    shard = next(path for path in sorted(tmp_path.glob("*.safetensors")) if "model.norm.weight" not in load_file(path))
    save_file(load_file(shard) | {"model.norm.weight": torch.ones(64)}, shard)
    with pytest.raises(InvalidInputError, match=r"different values of 'model\.norm\.weight'"):
        make_llm(tmp_path)


def test_an_eagle_head_with_one_tensor_under_two_names_is_refused(tmp_path, make_llm):
    head = heads.make_head(tmp_path, tiny.make_model())
    head.weights["model.norm.weight"] = torch.ones(64)
    with pytest.raises(InvalidInputError, match="name one tensor but differ"):
        make_llm(speculative_config={"model": head.save().folder})
