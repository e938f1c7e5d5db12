"""Checkpoints with experts: other layouts, what can be wrong with them, and EAGLE heads that name their family."""

import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hwspec import InvalidInputError, WorkerConfig
from hwspec.models.drafters.eagle.layouts import read_head_spec
from hwspec.source import Source
from hwspec.workers import ModelWorker
from tests import experts, families, tiny
from tests.heads import make_head
from tests.models.logits import edit_config, logits_of, transformers_logits

TEXT = tiny.prompt(20)["prompt_token_ids"]
model_of = cache(families.make_model)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {name: tiny.save(tmp_path_factory.mktemp(name), model_of(name), None) for name in experts.MODELS}


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda name: str(shutil.copytree(originals[name], tmp_path / name))


def logits(folder):
    return logits_of(ModelWorker(WorkerConfig(folder)), TEXT)


def assert_equals_transformers(folder, model):
    torch.testing.assert_close(logits(folder), transformers_logits(model, TEXT), atol=2e-4, rtol=0)


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(Path(folder, "model.safetensors")).items()}


def change_tensors(folder, changes):
    """None removes a tensor."""
    kept = {name: tensor for name, tensor in (tensors_of(folder) | changes).items() if tensor is not None}
    save_file(kept, Path(folder, "model.safetensors"))
    return folder


@pytest.mark.parametrize("name", [name for name in experts.MODELS if name != "gpt_oss"])  # which has only one
def test_the_layout_of_transformers_memory_loads(name, originals, tmp_path):
    folder = tiny.save(tmp_path, model_of(name), None, save_original_format=False)
    assert tensors_of(folder).keys() != tensors_of(originals[name]).keys()
    assert_equals_transformers(folder, model_of(name))


def test_whole_numbers_stand_for_floats(tmp_path):
    model = families.make_model("gpt_oss", swiglu_limit=1.0, swiglu_alpha=2.0)
    folder = edit_config(tiny.save(tmp_path, model, None), swiglu_limit=1, swiglu_alpha=2, router_aux_loss_coef=0)
    assert_equals_transformers(folder, model)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mixtral", {"num_local_experts": 0}, "num_local_experts must be a positive integer"),
        ("mixtral", {"num_local_experts": 10**12}, "num_local_experts must be .* at most 4096"),
        ("mixtral", {"num_local_experts": 4096, "num_hidden_layers": 4096}, "num_local_experts must be .* at most 32,"),
        ("mixtral", {"num_local_experts": "5"}, "'num_local_experts' expected int"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok must be .* at most 5, not 6"),
        ("mixtral", {"hidden_act": "gelu_new"}, "hidden_act must be 'silu'"),
        ("granitemoe", {"num_experts_per_tok": None}, "num_experts_per_tok must be a positive integer"),
        ("granitemoe", {"num_experts_per_tok": 0}, "num_experts_per_tok must be a positive integer"),
        ("qwen2_moe", {"shared_expert_intermediate_size": -1}, "shared_expert_intermediate_size must be"),
        ("qwen2_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step must be"),
        ("qwen3_moe", {"moe_intermediate_size": 10**9}, "moe_intermediate_size must be"),
        ("qwen3_moe", {"norm_topk_prob": "no"}, "'norm_topk_prob' expected bool"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "'mlp_only_layers'"),
        ("gpt_oss", {"swiglu_limit": 0}, "swiglu_limit must be positive"),
    ],
)
def test_a_bad_field_is_named(copy_of, name, changes, cause):
    with pytest.raises(InvalidInputError, match=rf"config\.json: .*{cause}"):
        logits(edit_config(copy_of(name), **changes))


@pytest.mark.parametrize("count", [4, 6])
def test_a_count_that_the_tensors_do_not_have_is_refused(copy_of, count):
    with pytest.raises(InvalidInputError, match=rf"has shape \(5, 64\); config.json implies \({count}, 64\)"):
        logits(edit_config(copy_of("granitemoe"), num_local_experts=count))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("mixtral", "model.layers.1.block_sparse_moe.experts.4.w3.weight"),
        ("qwen2_moe", "model.layers.1.mlp.shared_expert_gate.weight"),
        ("granitemoe", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("gpt_oss", "model.layers.0.mlp.experts.down_proj_bias"),
        ("gpt_oss", "model.layers.1.self_attn.sinks"),
    ],
)
def test_a_misshapen_or_missing_tensor_is_named(copy_of, name, tensor):
    folder = copy_of(name)
    with pytest.raises(InvalidInputError, match=rf"{tensor} in .*model.safetensors has shape"):
        logits(change_tensors(folder, {tensor: tensors_of(folder)[tensor][..., 1:].contiguous()}))
    with pytest.raises(InvalidInputError, match=f"has no tensor {tensor}"):
        logits(change_tensors(folder, {tensor: None}))


def test_an_expert_that_the_router_cannot_choose_is_not_ignored(copy_of):
    extra = "model.layers.0.mlp.experts.8.up_proj.weight"
    with pytest.raises(InvalidInputError, match=f"has the tensor '{extra}'"):
        logits(change_tensors(copy_of("qwen3_moe"), {extra: torch.zeros(34, 64)}))


@pytest.mark.parametrize("name", experts.MODELS)
def test_a_head_that_names_the_family_is_dense_or_refused(name, originals, tmp_path):
    """A head's config is often a copy of its target's, with only the architecture changed."""
    target, folder = ModelWorker(WorkerConfig(originals[name])), make_head(tmp_path, tiny.make_model()).folder

    def read(**changes):
        return read_head_spec(Source(edit_config(folder, **changes)), None, target.spec, target.source)

    plain, counts = read(), {"num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2}
    assert read(model_type=name, architectures=["LlamaForCausalLMEagle3"], **counts) == plain
    assert plain.features == ()

    router = "midlayer.mlp.gate.weight"
    change_tensors(folder, {router: torch.zeros(8, 64)})
    with pytest.raises(InvalidInputError, match=f"not supported: it has a tensor '{router}'"):
        read()
    with pytest.raises(InvalidInputError, match=f"a head with layers of '{name}' is not supported"):
        read(architectures=[f"Eagle3{type(model_of(name)).__name__}"])
