"""Adapters together with the other features."""

import shutil
from dataclasses import replace

import pytest
import torch

from hwspec import InvalidInputError, SpecDecodeWorker, WorkerConfig
from hwspec.models.opening import read_config
from hwspec.plan import make_plan
from hwspec.source import Source
from hwspec.workers import ModelWorker
from tests import tiny
from tests.adapters import make_adapter
from tests.heads import make_head
from tests.images import models as image_models
from tests.models.families.test_every_family import BACKENDS, PARAMS, PROMPTS, worker
from tests.ranks import ThreadExecutor
from tests.scripted import greedy, tokens

OPTIONS = {"target_modules": ["q_proj", "v_proj", "down_proj", "embed_tokens"], "lora_alpha": 0.3}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), tiny.make_model(tie_word_embeddings=True))


@pytest.fixture(scope="module")
def adapted(base, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), tiny.make_model(tie_word_embeddings=True), base, **OPTIONS)


@pytest.fixture(scope="module")
def pefts_tokens(adapted):
    prompt = torch.tensor([PROMPTS[0]["prompt_token_ids"]])
    output = adapted.model.generate(input_ids=prompt, max_new_tokens=20, do_sample=False, eos_token_id=None)
    return output[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize(("backend", "size"), [*((name, 1) for name in BACKENDS), ("kernels", 2)])
def test_speculation_gives_the_plain_tokens_which_are_pefts(adapted, base, pefts_tokens, make_llm, backend, size):
    pair = SpecDecodeWorker.create(worker(adapted.folder, backend), worker(base, backend), num_speculative_tokens=3)
    llm = make_llm(ThreadExecutor(pair, size) if size > 1 else pair)
    found = tokens(llm.generate(PROMPTS, PARAMS))
    assert found == tokens(make_llm(worker(adapted.folder)).generate(PROMPTS, PARAMS))
    assert found[0] == pefts_tokens
    assert 0 < llm.stats().num_accepted_tokens < llm.stats().num_draft_tokens


def test_an_adapter_is_merged_in_a_draft_too(adapted, pefts_tokens, make_llm):
    draft = {"model": str(adapted.folder), "num_speculative_tokens": 3, "quantization": None}
    llm = make_llm(adapted.folder, speculative_config=draft)
    assert tokens(llm.generate(PROMPTS[0], PARAMS[0])) == [pefts_tokens]
    assert llm.stats().num_accepted_tokens == llm.stats().num_draft_tokens > 0


def test_an_eagle_head_for_the_base_model_drafts_for_the_adapter(adapted, pefts_tokens, make_llm, tmp_path):
    head = make_head(tmp_path, tiny.make_model(tie_word_embeddings=True), state_layers=(0, 1, 1)).folder
    llm = make_llm(adapted.folder, speculative_config={"model": head, "num_speculative_tokens": 2})
    assert tokens(llm.generate(PROMPTS[0], PARAMS[0])) == [pefts_tokens]
    assert llm.stats().num_draft_tokens > 0


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_the_image_encoder_gets_its_part_of_the_adapter(tmp_path, make_llm, family):
    base, image = image_models.save(tmp_path / "base", family), image_models.picture()
    adapted = make_adapter(tmp_path / "a", base.model, base.folder, target_modules="all-linear")
    (output,) = make_llm(adapted.folder).generate(image_models.prompt_with(image), greedy(max_tokens=2, logprobs=5))
    replace(base, model=adapted.model).assert_matches(output, base.inputs("<image>What is it?", [image]))


def test_a_plan_and_dummy_weights_have_the_merged_sizes_without_the_bases_weights(tmp_path, make_llm):
    model = tiny.make_model(tie_word_embeddings=True)
    folder = make_adapter(tmp_path / "a", model, vocab_size=300, **OPTIONS).folder
    loaded = make_llm(folder).describe()
    (tmp_path / "a-base" / "model.safetensors").unlink()
    dummy = make_llm(folder, load_format="dummy").describe()
    assert (dummy.vocab_size, dummy.weight_bytes) == (300, loaded.weight_bytes)
    assert make_plan(str(folder), device_memory=1, device="cpu").ranks[0].weight_bytes == loaded.weight_bytes
    assert read_config(Source(str(folder)))["vocab_size"] == 300


def test_dummy_weights_need_only_the_adapters_config(adapted, tmp_path, make_llm):
    shutil.copy(adapted.folder / "adapter_config.json", tmp_path)
    llm = make_llm(tmp_path, load_format="dummy", speculative_config={"model": str(tmp_path), "load_format": "dummy"})
    assert llm.describe().speculation.draft.vocab_size == llm.describe().vocab_size == tiny.VOCAB_SIZE


def test_a_backend_that_loads_a_model_of_its_own_must_list_the_format(adapted):
    class Own(ModelWorker):
        def load_model(self):
            raise NotImplementedError

        def forward(self, window):
            raise NotImplementedError

    with pytest.raises(InvalidInputError, match="do not list the format 'lora'"):
        Own(WorkerConfig(adapted.folder)).describe()
