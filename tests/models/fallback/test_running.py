"""A model that runs through transformers' code gives transformers' logits, under every feature of the engine."""

import pickle

import pytest
import torch

from hwspec import SpecDecodeWorker, WorkerConfig
from hwspec.models.fallback.spec import FallbackSpec
from hwspec.plan import make_plan
from hwspec.workers import ModelWorker
from hwspec.workers.cpu import CPUWorker
from hwspec.workers.cuda import CUDAWorker
from tests import fallback, tiny
from tests.models.logits import logits_of, transformers_logits
from tests.ranks import ThreadExecutor
from tests.released.example_backend import ExampleWorker
from tests.scripted import greedy, tokens

TEXT = tiny.prompt(40)["prompt_token_ids"]
PROMPTS = [tiny.prompt(length, seed) for seed, length in enumerate((37, 2, 18))]
EMULATED = {"runtime": "emulated"}


def config_of(folder, **options):
    return WorkerConfig(folder, model_impl="transformers", **options)


def assert_greedy(model, outputs):
    """Each token is the one that transformers' own pass over the whole text puts first."""
    for prompt, answer in zip(PROMPTS, tokens(outputs), strict=True):
        text = prompt["prompt_token_ids"]
        assert list(answer) == transformers_logits(model, [*text, *answer])[len(text) - 1 : -1].argmax(dim=1).tolist()


@pytest.mark.parametrize("backend", [CPUWorker, ModelWorker])
@pytest.mark.parametrize("name", fallback.MODELS)
def test_the_logits_are_transformers(saved, name, backend):
    model, folder = saved(name)
    worker = backend(config_of(folder))
    assert isinstance(worker.spec, FallbackSpec)
    torch.testing.assert_close(logits_of(worker, TEXT), transformers_logits(model, TEXT), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", fallback.MODELS)
def test_a_batch_with_chunked_prefill_and_a_tree_of_drafts_gives_the_plain_tokens(saved, make_llm, tmp_path, name):
    model, folder = saved(name)
    draft = tiny.save(tmp_path, tiny.perturbed(fallback.make_model(name), amount=0.01))
    speculation = {"model": draft, "model_impl": "transformers", "num_speculative_tokens": 3, "topk": 2}
    llm = make_llm(folder, model_impl="transformers", max_num_batched_tokens=24, speculative_config=speculation)
    assert_greedy(model, llm.generate(PROMPTS, greedy(max_tokens=10)))
    assert 0 < llm.stats().num_accepted_tokens < llm.stats().num_draft_tokens


def test_a_cached_prefix_gives_the_same_tokens(saved, make_llm):
    model, folder = saved("gpt2")
    llm = make_llm(folder, speculative_config={"method": "ngram"})
    for _ in range(2):
        assert_greedy(model, llm.generate(PROMPTS, greedy(max_tokens=6)))
    assert llm.stats().num_prefix_hit_tokens == 48


def test_it_drafts_for_a_family_and_a_family_drafts_for_it(saved, make_llm, target):
    model, folder = saved("gpt2")
    for expected, main, draft in ((model, folder, target), (tiny.make_model(), target, folder)):
        llm = make_llm(main, speculative_config={"model": draft, "num_speculative_tokens": 2})
        assert_greedy(expected, llm.generate(PROMPTS, greedy(max_tokens=5)))
        assert llm.describe().capabilities.batch_invariant == (main == target)


def test_cuda_runs_it_without_graphs_and_swaps_caches_of_two_shapes(saved, make_llm):
    model, folder = saved("gemma4_text")
    worker = CUDAWorker(config_of(folder, device_options=EMULATED, swap_space=0.01, max_num_batched_tokens=64))
    llm = make_llm(worker, num_gpu_blocks_override=6)
    assert_greedy(model, llm.generate(PROMPTS, greedy(max_tokens=20)))
    assert llm.stats().num_preemptions > 0


def test_a_released_backend_with_its_own_cache_runs_it(saved):
    model, folder = saved("cohere2")
    found = logits_of(ExampleWorker(config_of(folder)), TEXT)
    torch.testing.assert_close(found, transformers_logits(model, TEXT), atol=2e-4, rtol=0)


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "int8"}])
def test_narrower_weights_give_close_logits(saved, options):
    model, folder = saved("gpt2")
    expected = transformers_logits(model, TEXT)
    error = logits_of(CPUWorker(config_of(folder, **options)), TEXT) - expected
    assert 0.001 < error.std() / expected.std() < 0.05


@pytest.mark.parametrize("name", ["gpt2", "deepseek_v3", "gemma4_text"])
def test_the_stated_sizes_are_those_in_memory(saved, name):
    worker = ModelWorker(config_of(saved(name)[1]))
    stated = worker.describe()
    logits_of(worker, TEXT)
    model = worker.decoder.model
    matrices = [each for module in model.modules() for each in getattr(module, "_matrix", ()) if each is not None]
    assert stated.weight_bytes == sum(tensor.nbytes for tensor in (*model.parameters(), *matrices))
    assert stated.block_bytes == sum(cache[0].nbytes for cache in worker.caches)


def test_a_pass_reads_only_the_chosen_experts(saved):
    info = ModelWorker(config_of(saved("deepseek_v3")[1])).describe()
    experts, embedding = 4 * 3 * 16 * 64 * 4, tiny.VOCAB_SIZE * 64 * 4
    assert (info.expert_bytes, info.streamed_bytes) == (experts, info.weight_bytes - embedding - experts // 2)


def test_a_config_alone_is_enough_for_a_plan_and_for_dummy_weights(saved, make_llm, tmp_path):
    saved("deepseek_v3")[0].config.save_pretrained(tmp_path)
    llm = make_llm(tmp_path, load_format="dummy", skip_tokenizer_init=True)
    plan = make_plan(str(tmp_path), device="cpu", device_memory=1)
    assert (plan.fits, plan.ranks[0].weight_bytes) == (True, llm.describe().weight_bytes)


def test_a_worker_that_has_read_its_spec_can_go_to_another_process(saved):
    model, folder = saved("opt")
    worker = CPUWorker(WorkerConfig(folder))
    worker.read_configs()
    found = logits_of(pickle.loads(pickle.dumps(worker)), TEXT)
    torch.testing.assert_close(found, transformers_logits(model, TEXT), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("model_impl", "count"), [("auto", 1), ("transformers", 0)])
def test_only_auto_gives_a_notice(saved, make_llm, caplog, model_impl, count):
    make_llm(saved("gpt2")[1], model_impl=model_impl)
    assert ["no family for model_type 'gpt2'" in message for message in caplog.messages] == [True] * count


def test_the_end_tokens_are_the_configs(saved):
    assert CPUWorker(WorkerConfig(saved("opt")[1])).spec.eos_token_ids == (tiny.EOS,)


def test_it_drafts_on_rank_0_for_a_target_on_two_ranks(saved, make_llm, target):
    pair = [CPUWorker(WorkerConfig(model)) for model in (target, saved("gpt2")[1])]
    llm = make_llm(ThreadExecutor(SpecDecodeWorker.create(*pair, num_speculative_tokens=2), 2))
    assert_greedy(tiny.make_model(), llm.generate(PROMPTS, greedy(max_tokens=5)))
