"""Each field of a `quantization_config` is honoured or refused, and tensors that do not fit it name their file."""

import copy
import json
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from hwspec import LLM, InvalidInputError, WorkerConfig
from hwspec.models.formats import patterns
from hwspec.models.opening import open_checkpoint, read_model
from hwspec.models.weights.stored import StoredWeights
from hwspec.ops.packed import Packing, expanded
from hwspec.source import Source
from tests import tiny
from tests.heads import make_head
from tests.models.formats.quantized import writers
from tests.models.logits import edit_config

pytestmark = pytest.mark.xdist_group("quantized")

UP = "model.layers.0.mlp.up_proj"  # [96, 64]
EXPERTS = "model.layers.0.mlp.experts.down_proj"
WRITERS = {
    "awq": writers.awq,
    "gptq": lambda: writers.gptq(sym=True),
    "reordered": lambda: writers.gptq(desc_act=True),
    "gptq-3": lambda: writers.gptq(3),
    "compressed": writers.reordered_compressed_tensors,
    "fp8": lambda: writers.fp8([32, 32]),
    "mxfp4": writers.mxfp4,
}
WEIGHTS = "config_groups/group_0/weights"
EIGHT_BITS = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(kind):
        model, only = tiny.make_model(num_hidden_layers=1), rf"{UP}\.weight"
        if kind == "mxfp4":
            model, only = tiny.make_model("gpt_oss", num_local_experts=4, head_dim=16), EXPERTS
        return writers.write(tmp_path_factory.mktemp(kind), model, *WRITERS[kind](), only)

    return write


@pytest.fixture
def changed(written, tmp_path):
    """A copy of a checkpoint. A field is named by its path, and a tensor by its ending; None removes that tensor."""

    def change(kind, fields=None, **tensors):
        folder = shutil.copytree(written(kind)[0], tmp_path / kind, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        for path, value in (fields or {}).items():
            *outer, name = path.split("/")
            place = config
            for step in outer:
                place = place[step]
            place[name] = value
        stored = load_file(folder / "model.safetensors")
        for ending, new in tensors.items():
            name = f"{EXPERTS}_{ending}" if kind == "mxfp4" else f"{UP}.{ending}"
            stored[name] = new(stored[name]) if callable(new) else new
        writers.save(folder, {name: tensor for name, tensor in stored.items() if tensor is not None})
        return edit_config(folder, quantization_config=config)

    return change


def load(folder):
    """All of a model's weights."""
    source = Source(str(folder))
    spec = read_model(source)
    weights = StoredWeights(open_checkpoint(source), spec)
    weights.check()
    return {name: expanded(weights.read(name)) for name in spec.tensor_shapes()}


def assert_same_weights(folder, plain):
    torch.testing.assert_close(load(folder), load(plain), atol=0, rtol=0)


def transform(location):
    return {"config_groups": {"R": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}}}


@pytest.mark.parametrize(
    ("kind", "field", "value", "message"),
    [
        ("awq", "quant_method", "bitsandbytes", "quant_method must be one of 'awq', 'gptq', .*not 'bitsandbytes'"),
        ("awq", "quant_method", None, "quant_method must be"),
        ("awq", "version", "gemv", "version must be 'gemm', not 'gemv'"),
        ("awq", "format", "marlin", "format must be 'gemm'"),
        ("awq", "backend", "llm-awq", "backend must be"),
        ("awq", "bits", 8, "bits must be 4"),
        ("awq", "w_bit", 3, "w_bit must be equal to bits"),
        ("awq", "group_size", 0, "group_size must be -1 or a positive"),
        ("awq", "modules_to_not_convert", "gate", "modules_to_not_convert must be a list"),
        ("gptq", "bits", None, "bits must be one of 2, 3, 4, 8"),
        ("gptq", "desc_act", "yes", "desc_act must be one of True, False"),
        ("gptq", "checkpoint_format", "marlin", "checkpoint_format must be one of"),
        ("gptq", "format", "gptq_v2", "format must be equal to checkpoint_format"),
        ("gptq", "is_marlin_format", True, "is_marlin_format is set"),
        ("gptq", "pack_dtype", "int16", "pack_dtype must be 'int32'"),
        ("gptq", "rotation", "hadamard", "rotation is set"),
        ("gptq", "adapter", {"name": "lora"}, "adapter is set"),
        ("gptq", "data_type", "mx_fp", "data_type must be 'int'"),
        ("gptq", "dynamic", {".*\x1b": {"adapter": {"rank": 8}}}, r"dynamic\['\.\*\\x1b'\]\.adapter is set"),
        ("gptq", "dynamic", {"-:(": {}}, r"pattern '\(', which is not a regular expression"),
        ("gptq", "dynamic", {"-:((a{999}){999}){999}": {}}, "repeats more than"),
        ("gptq", "dynamic", {f"+:{size}": {"group_size": size} for size in range(1, 99)}, "at most 64 different"),
        ("compressed", "format", "marlin-24", "format must be one of .*not 'marlin-24'"),
        ("compressed", "format", "dense", "format must be one of .*not 'dense'"),
        ("compressed", "config_groups/group_0/format", "nvfp4-pack-quantized", r"group_0\.format must be"),
        ("compressed", "sparsity_config", {"format": "sparse-24-bitmask"}, r"sparsity_config\.format must be 'dense'"),
        ("compressed", "transform_config", transform("input"), r"transform_config.*R transforms activations"),
        ("compressed", f"{WEIGHTS}/type", "codebook", r"weights\.type must be"),
        ("compressed", f"{WEIGHTS}/type", "float", "4-bit floats that are not MXFP4"),
        ("compressed", f"{WEIGHTS}/num_bits", 16, "num_bits must be"),
        ("compressed", f"{WEIGHTS}/strategy", "tensor_group", "strategy must be"),
        ("compressed", f"{WEIGHTS}/strategy", "channel", "group_size must be"),
        ("compressed", f"{WEIGHTS}/dynamic", True, r"weights\.dynamic is set"),
        ("compressed", f"{WEIGHTS}/sub_block_structure", [2, 2], "sub_block_structure is set"),
        ("fp8", "weight_block_size", [128], "weight_block_size must be a list of two"),
        ("fp8", "expert_dtype", "fp4", "expert_dtype must be 'fp8'"),
        ("fp8", "scale_fmt", "log", "scale_fmt must be"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_field_that_cannot_be_honoured_is_refused_before_any_weight_is_needed(changed, kind, field, value, message):
    folder = changed(kind, {field: value})
    (folder / "model.safetensors").unlink()
    with pytest.raises(InvalidInputError, match=rf"config\.json: quantization_config.*({message})"):
        LLM(folder, device="cpu")


def test_a_pattern_that_backtracks_without_end_is_stopped(changed, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_MATCHING_SECONDS", 0.05)
    with pytest.raises(InvalidInputError, match=r"pattern .* takes more than 0\.05 seconds"):
        load(changed("compressed", {"ignore": [r"re:(.*|.*|.*|.*)*(\1)[A-Z]"]}))


@pytest.mark.parametrize(
    ("kind", "fields", "tensors", "message"),
    [
        ("awq", {}, {"scales": None}, r"no tensor '.*up_proj\.scales'"),
        ("awq", {}, {"qweight": None}, "no tensor .*qweight"),
        ("awq", {}, {"weight": torch.ones(96, 64)}, "also stored quantized"),
        ("awq", {}, {"qweight": torch.Tensor.float}, "qweight.* is F32; quantization_config implies I32"),
        ("awq", {}, {"qweight": torch.Tensor.flatten}, r"qweight.* has shape \(768,\)"),
        ("awq", {}, {"scales": lambda scales: scales / 0}, "scales.* infinite"),
        ("awq", {"group_size": 64}, {}, r"qzeros.* has shape \(2, 12\); quantization_config implies \(1, 12\)"),
        ("awq", {"quant_method": "gptq"}, {}, "qzeros.* has shape"),
        ("gptq", {"bits": 8}, {}, "qzeros.* has shape"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, {}, "zero 7 where sym implies 8; check checkpoint_format"),
        ("gptq", {}, {"g_idx": lambda groups: groups + 1}, "g_idx.* names groups from 1 to 2, but there are 2"),
        ("gptq", {}, {"g_idx": lambda groups: groups - 1}, "g_idx.* names groups from -1 to 0"),
        ("gptq", {}, {"g_idx": lambda groups: groups[1:]}, r"g_idx.* has shape \(63,\)"),
        ("reordered", {}, {"g_idx": torch.zeros_like}, "g_idx.* names groups from 0 to 0"),
        ("reordered", {}, {"g_idx": None}, r"no tensor '.*g_idx'"),
        ("gptq-3", {"meta": {"quantizer": ["gptqmodel:1"]}}, {}, "asymmetric 3-bit zeros"),
        ("compressed", {}, {"weight_shape": torch.tensor([96, 2**40])}, "weight_packed.* does not hold"),
        ("compressed", {}, {"weight_shape": torch.tensor([96, -64])}, "weight_packed.* does not hold"),
        ("compressed", {}, {"weight_scale": None}, r"no tensor '.*weight_scale'"),
        ("compressed", {}, {"weight_scale": lambda scales: scales.to(torch.uint8)}, "weight_scale.* is U8"),
        ("compressed", {f"{WEIGHTS}/symmetric": False}, {}, r"no tensor '.*weight_zero_point'"),
        ("compressed", {}, {"weight_packed": None, "weight": torch.ones(96, 64)}, r"weight' in .* is F32"),
        (
            "compressed",
            {},
            {"weight_packed": None, "weight_shape": None, "weight": torch.full((96, 64), -9, dtype=torch.int8)},
            "does not fit in 4 bits",
        ),
        ("fp8", {}, {"weight_scale_inv": None}, r"no tensor '.*weight_scale'"),
        ("fp8", {"weight_block_size": [16, 32]}, {}, r"weight_scale_inv.* \(3, 2\); .* implies \(6, 2\)"),
        ("mxfp4", {}, {"scales": None}, r"no tensor '.*down_proj_scales'"),
        ("mxfp4", {}, {"scales": lambda scales: scales | 255}, "down_proj_scales.* not a number"),
        ("mxfp4", {}, {"blocks": lambda blocks: blocks[..., :8]}, "down_proj_blocks.* has shape"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_with_the_file(changed, kind, fields, tensors, message):
    folder = changed(kind, fields, **tensors)
    with pytest.raises(InvalidInputError, match=message) as refused:
        load(folder)
    assert str(folder / "model.safetensors") in str(refused.value)


@pytest.mark.parametrize(
    ("kind", "fields", "tensors", "notice"),
    [
        ("awq", {"zero_point": False, "do_fuse": False, "backend": "autoawq"}, {}, None),
        ("awq", {"new_idea": 1}, {}, "not known, and not used: ['new_idea']"),
        ("gptq", {"desc_act": True, "static_groups": True}, {"g_idx": None}, None),
        ("gptq", {}, {"g_idx": torch.zeros_like}, None),
        ("gptq", {"act_bits": 8}, {}, "(act_bits)"),
        ("reordered", {"desc_act": False}, {}, None),
        (
            "compressed",
            {"sparsity_config": {"format": "dense"}, "transform_config": transform("weight_input")},
            {},
            None,
        ),
        ("compressed", {"config_groups/group_0/input_activations": EIGHT_BITS}, {}, "(input_activations)"),
        ("compressed", {"kv_cache_scheme": EIGHT_BITS}, {"k_scale": torch.ones(1)}, "(kv_cache_scheme)"),
        ("compressed", {}, {"input_scale": torch.ones(1)}, "(its stored scales)"),
        ("fp8", {}, {}, "Only its weights are quantized here"),
    ],
)
def test_what_leaves_the_weights_alone_loads_and_any_difference_has_a_notice(
    changed, written, kind, fields, tensors, notice
):
    folder = changed(kind, fields, **tensors)
    assert_same_weights(folder, written(kind)[1])
    found = open_checkpoint(Source(str(folder))).notice
    assert notice in found if notice else found is None


def test_groups_of_unequal_size_are_expanded_by_their_index(changed, written):
    folder = changed("gptq", g_idx=(torch.arange(64) >= 40).int())
    assert open_checkpoint(Source(str(folder))).entries[f"{UP}.weight"].packing is None
    scales = load_file(folder / "model.safetensors")[f"{UP}.scales"].float()
    expected = load(written("gptq")[1])[f"{UP}.weight"].clone()
    expected[:, 32:40] *= (scales[0] / scales[1])[:, None]
    torch.testing.assert_close(load(folder)[f"{UP}.weight"], expected)


def test_a_scale_for_each_output_is_repeated_so_that_a_rank_keeps_whole_blocks(tmp_path):
    model = tiny.make_model(num_hidden_layers=1, intermediate_size=512)
    tensors = open_checkpoint(Source(writers.write(tmp_path, model, *writers.gptq(size=-1), ".*down_proj.*")[0]))
    assert tensors.read(
        "model.layers.0.mlp.down_proj.weight", slice(None), slice(256, 512)
    ).packing == Packing.four_bit(128)


def test_autogptqs_biases_of_zeros_are_left_out_but_no_others(changed, written):
    assert_same_weights(changed("gptq", bias=torch.zeros(96)), written("gptq")[1])
    LLM(
        changed("gptq", bias=torch.zeros(96)), device="cpu", model_impl="transformers", skip_tokenizer_init=True
    ).shutdown()
    with pytest.raises(InvalidInputError, match=r"up_proj\.bias"):
        load(changed("gptq", bias=torch.eye(96)[5]))


def test_an_old_checkpoint_has_its_settings_in_a_file_of_their_own(changed, written):
    old = {
        "awq": ("quant_config.json", {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}),
        "gptq": ("quantize_config.json", {"bits": 4, "group_size": 32, "model_file_base_name": "model"}),
    }
    for kind, (file, fields) in old.items():
        folder = edit_config(changed(kind), ["quantization_config"])
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
        with pytest.raises(InvalidInputError, match=f"pytorch_model.bin has quantized tensors.*{file}"):
            load(folder)
        (folder / file).write_text(json.dumps(fields))
        assert read_model(Source(str(folder))).formats == (kind,)
        assert_same_weights(folder, written(kind)[1])


@pytest.mark.parametrize("file", ["quantize_config.json", "quant_config.json"])
@pytest.mark.parametrize("content", ['{"bits": 4, "group_size": 32}', '{"quant_method": "hqq"}'])
def test_such_a_file_means_nothing_beside_plain_weights(target, tmp_path, file, content):
    (shutil.copytree(target, tmp_path / "plain") / file).write_text(content)
    spec = read_model(Source(str(tmp_path / "plain")))
    assert (spec.formats, spec.quantized) == ((), {})


def test_the_settings_may_be_those_of_the_text_config(tmp_path):
    model = tiny.make_model_with_vision(num_hidden_layers=1, head_dim=16)
    folder, plain = writers.write(tmp_path, model, *writers.awq(), r".*up_proj\.weight")
    config = json.loads((Path(folder) / "config.json").read_text())
    text = config["text_config"] | {"quantization_config": config["quantization_config"]}
    assert_same_weights(edit_config(folder, ["quantization_config"], text_config=text), plain)


def test_a_quantized_eagle_head_is_refused(make_llm, tmp_path):
    head = edit_config(make_head(tmp_path, tiny.make_model()).folder, quantization_config={"quant_method": "fp8"})
    with pytest.raises(InvalidInputError, match="a quantized EAGLE head is not supported"):
        make_llm(speculative_config={"model": head})


@pytest.mark.parametrize(
    "option",
    [{"quantization": name} for name in ("awq", "gptq_marlin", "fp8", "compressed-tensors", "gguf")]
    + [{"load_format": "gguf"}],
    ids=str,
)
def test_vllms_names_for_formats_say_to_leave_the_option_out(option):
    with pytest.raises(InvalidInputError, match=f"leave out {next(iter(option))}=.*finds .* format from its files"):
        WorkerConfig("model", **option)


def paths_in(config):
    for name, value in config.items():
        yield name
        if isinstance(value, dict):
            yield from (f"{name}/{inner}" for inner in paths_in(value))


ODD = [None, True, 0, -1, 2, 8, 64, 10**30, 1.5, "", "gptq", "group", "float", [], [1, 1], ["re:"], [{}], {}, {"a": 1}]
OTHER_FIELDS = ["dynamic", "meta", "lm_head", "act_bits", "transform_config", "ignored_layers", "load_in_4bit"]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(kind=st.sampled_from(["awq", "gptq", "compressed", "fp8"]), value=st.sampled_from(ODD), data=st.data())
def test_any_value_in_any_field_gives_the_right_weights_or_a_clear_error(changed, written, kind, value, data):
    path = data.draw(st.sampled_from([*paths_in(WRITERS[kind]()[1]), *OTHER_FIELDS]))
    tensors, name = None, f"{UP}.weight"
    with suppress(InvalidInputError):
        source = Source(str(changed(kind, {path: copy.deepcopy(value)})))
        read_model(source)
        tensors = open_checkpoint(source)
    if tensors and name in tensors.entries:
        assert torch.equal(expanded(tensors.read(name)), open_checkpoint(Source(written(kind)[1])).read(name))
