"""What the fallback would get wrong is refused at load, by its cause."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, modeling_utils
from transformers.models.gpt2 import modeling_gpt2
from transformers.utils.logging import set_tqdm_hook

from hwspec import InvalidInputError, WorkerConfig
from hwspec.plan import make_plan
from hwspec.training.target import Target
from hwspec.workers import ModelWorker, Ops
from hwspec.workers.cpu import CPUWorker
from hwspec.workers.neuron import NeuronWorker
from tests import fallback, families, tiny
from tests.heads import make_head
from tests.models.logits import edit_config, logits_of, transformers_logits
from tests.released.example_backend import ExampleWorker
from tests.released.guide_backends import ForeignWorker

TEXT = tiny.prompt(16)["prompt_token_ids"]


@pytest.fixture
def gpt2(saved, tmp_path):
    """A copy to change."""
    return str(shutil.copytree(saved("gpt2")[1], tmp_path / "gpt2"))


def edit_tensors(folder, change):
    path = f"{folder}/model.safetensors"
    save_file({name: tensor for name, tensor in (load_file(path) | change).items() if tensor is not None}, path)
    return folder


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [
        ("mamba", {}, "recurrent or convolution"),
        ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, "recurrent or convolution"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("bloom", {}, "does not go through transformers' attention interface"),
        ("doge", {"num_hidden_layers": 1, "num_experts": 4}, "adds a bias of its own to the mask"),
        ("bert", {"num_hidden_layers": 1}, "sees later tokens"),
        ("t5", {}, "encoder-decoder"),
        ("vit", {}, "no causal language model"),
        ("llama4_text", {}, "attn_temperature_tuning"),
        ("llama4_text", {"num_hidden_layers": 1, "attn_temperature_tuning": False}, "chunked"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "not transformers' language model"),
        ("gpt2", {"n_layer": 10**9}, "n_layer must be at most"),
    ],
)
def test_an_architecture_is_refused_before_any_weight_is_needed(tmp_path, make_llm, model_type, fields, cause):
    AutoConfig.for_model(model_type, **fields).save_pretrained(tmp_path)
    with pytest.raises(InvalidInputError, match=f"config.json: model_type '{model_type}' is not supported.*{cause}"):
        make_llm(tmp_path, skip_tokenizer_init=True)


def test_remote_code_is_refused_and_never_imported(gpt2, make_llm, tmp_path):
    (tmp_path / "gpt2/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    make_llm(edit_config(gpt2, auto_map=auto_map, attn_implementation="own/kernel"))  # the library's code runs
    with pytest.raises(InvalidInputError, match="no remote code"):
        make_llm(edit_config(gpt2, model_type="own"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_positions_that_do_not_start_at_zero_are_refused(tmp_path, make_llm, dtype):
    folder = tiny.save(tmp_path, fallback.make_model("roberta", is_decoder=True))
    with pytest.raises(InvalidInputError, match="does not take its positions from position_ids"):
        make_llm(folder, dtype=dtype)


def test_an_unlisted_way_to_mix_tokens_is_refused(gpt2, make_llm, monkeypatch):
    forward = modeling_gpt2.GPT2MLP.forward
    monkeypatch.setattr(modeling_gpt2.GPT2MLP, "forward", lambda self, x: forward(self, x.cumsum(dim=1)))
    with pytest.raises(InvalidInputError, match="mixes tokens outside attention"):
        make_llm(gpt2)


def test_an_attention_that_computes_more_than_it_declares_is_refused(gpt2, make_llm, monkeypatch):
    eager = modeling_gpt2.eager_attention_forward
    sharper = lambda module, query, *rest, **options: eager(module, 1.1 * query, *rest, **options)  # noqa: E731
    monkeypatch.setattr(modeling_gpt2, "eager_attention_forward", sharper)
    with pytest.raises(InvalidInputError, match=r"its logits are [\d.]+% off its own"):
        make_llm(gpt2)


def test_ops_that_are_right_only_for_a_whole_prompt_are_refused(gpt2):
    class Forgetful(Ops):
        model_features = ("scale",)

        def rotate_and_cache(self, qkv, rotary, heads, cache, window):
            cache.zero_()
            return super().rotate_and_cache(qkv, rotary, heads, cache, window)

    worker = ModelWorker(WorkerConfig(gpt2))
    worker.make_ops = lambda: Forgetful(worker.device, worker.dtype)
    with pytest.raises(InvalidInputError, match="off its own"):
        logits_of(worker, TEXT)


def test_longrope_gets_only_the_context_in_which_it_does_not_change(tmp_path, caplog):
    model = families.make_model("phi4-mini")
    folder = tiny.save(tmp_path, model)
    worker = CPUWorker(WorkerConfig(folder, model_impl="transformers"))
    torch.testing.assert_close(logits_of(worker, TEXT), transformers_logits(model, TEXT), atol=2e-4, rtol=0)
    assert "gets only 16 positions" in caplog.text
    with pytest.raises(InvalidInputError, match="max_model_len=17 exceeds the 16 positions"):
        CPUWorker(WorkerConfig(folder, model_impl="transformers", max_model_len=17)).describe()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transformer.h.1.ln_2.bias": None}, "has no tensor 'transformer.h.1.ln_2.bias'"),
        ({"transformer.h.2.ln_2.bias": torch.ones(64)}, "transformer.h.2.ln_2.bias', which .* would not use"),
        ({"transformer.wpe.weight": torch.ones(8, 64)}, r"wpe.weight' has shape \(8, 64\); .* implies \(256, 64\)"),
        ({"transformer.wpe.weight": torch.ones(256, 64, dtype=torch.int8)}, "model.safetensors: .*' is I8"),
        ({"transformer.ln_f.bias": torch.full((64,), torch.nan)}, "its own logits are not numbers"),
    ],
)
def test_a_wrong_tensor_is_named(gpt2, make_llm, change, message):
    with pytest.raises(InvalidInputError, match=message):
        make_llm(edit_tensors(gpt2, change))


def test_loading_prints_no_bar_and_no_report(gpt2, capfd, monkeypatch):
    records = []
    monkeypatch.setattr(modeling_utils.logger, "callHandlers", records.append)
    capfd.readouterr()
    worker = CPUWorker(WorkerConfig(edit_tensors(gpt2, {"transformer.h.0.attn.masked_bias": torch.tensor(-1e4)})))
    logits_of(worker, TEXT)
    assert (records, "Loading weights" in capfd.readouterr().err) == ([], False)
    assert (modeling_utils.logger.filters, set_tqdm_hook(None)) == ([], None)


def test_experts_that_cannot_be_stacked_are_named(saved, tmp_path, make_llm):
    folder = str(shutil.copytree(saved("deepseek_v3")[1], tmp_path / "copy"))
    with pytest.raises(InvalidInputError, match=r"the parts of '.*experts.down_proj' are missing, or differ"):
        make_llm(edit_tensors(folder, {"model.layers.1.mlp.experts.0.down_proj.weight": torch.ones(3, 3)}))


def test_masks_that_old_checkpoints_saved_are_no_fault(gpt2, make_llm):
    make_llm(edit_tensors(gpt2, {"transformer.h.0.attn.masked_bias": torch.tensor(-1e4)}))


def test_hwspec_asks_for_a_family_and_auto_keeps_a_familys_refusal(gpt2, make_llm, tmp_path):
    with pytest.raises(InvalidInputError, match="'GPT2LMHeadModel' is not supported"):
        make_llm(gpt2, model_impl="hwspec")
    folder = tiny.save(tmp_path / "relu", tiny.make_model(hidden_act="relu"))
    with pytest.raises(InvalidInputError, match="hidden_act must be"):
        make_llm(folder)
    make_llm(folder, model_impl="transformers")


class _PrivateActivations(Ops):
    def concat(self, *parts):
        return super().concat(*parts)


class _WithPrivateActivations(ModelWorker):
    def make_ops(self):
        return _PrivateActivations(self.device, self.dtype)


@pytest.mark.parametrize(
    ("backend", "options", "message"),
    [
        (NeuronWorker, {"runtime": "emulated"}, "do not list 'transformers'"),
        (ForeignWorker, {}, "do not list 'transformers'"),
        (_WithPrivateActivations, {}, "activations in a form of their own"),
        (ExampleWorker, {}, "needs the feature 'scale'"),
    ],
)
def test_a_backend_that_cannot_run_it_says_so(saved, make_llm, backend, options, message):
    folder = saved("gpt2" if "scale" in message else "cohere2")[1]
    with pytest.raises(InvalidInputError, match=f"{backend.__name__} cannot run .*{message}"):
        make_llm(backend(WorkerConfig(folder, device_options=options)))


def test_the_features_that_need_the_shared_decoder_are_refused(saved, make_llm, tmp_path):
    folder = saved("gpt2")[1]
    with pytest.raises(InvalidInputError, match="an EAGLE head needs its target's hidden states"):
        make_llm(folder, speculative_config={"model": make_head(tmp_path, tiny.make_model()).folder})
    with pytest.raises(InvalidInputError, match="train-head"):
        Target(CPUWorker(WorkerConfig(folder)), None)
    with pytest.raises(InvalidInputError, match="prompt_embeds"):
        make_llm(folder).generate({"prompt_embeds": torch.zeros(3, 64)})
    assert "transformers' code" in make_plan(folder, device_memory=1, tensor_parallel_size=2).reason
