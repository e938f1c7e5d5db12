"""What the reader makes of a model's files, of options, and of prompts with and without images."""

import json
import shutil

import pytest
import torch

from hwspec import InvalidInputError, WorkerConfig
from hwspec.bench.workload import random_prompts
from hwspec.images import model
from hwspec.workers.cpu import CPUWorker
from tests import tiny
from tests.adapters import make_adapter
from tests.images.models import LLAVA_TEMPLATE, picture, prompt_with, user
from tests.scripted import greedy


def test_equal_pictures_in_a_call_are_held_once(llm):
    checked = llm._read_prompts([prompt_with(picture(), picture()), prompt_with(picture())], None, None, {})
    pictures = [image.picture for prompt, _ in checked for image in prompt.images]
    assert len({id(each.data) for each in pictures}) == 1
    assert [each.name for each in pictures] == ["image 0", "image 1", "image 0"]


def test_the_image_token_may_come_with_embeddings_or_be_generated(llm):
    token = tiny.IMAGE_TOKEN_ID
    prompt = {"prompt_token_ids": [5, token], "prompt_embeds": torch.ones(1, 64), "embeds_mask": [False, True]}
    (output,) = llm.generate(prompt, greedy(max_tokens=2, logit_bias={token: 100}))
    assert output.outputs[0].token_ids == [token, token]


def test_splitting_is_not_blamed_where_it_is_off(llm):
    with pytest.raises(InvalidInputError, match=r"for images, leave no room .*=512$"):
        llm.generate(
            prompt_with(*[picture()] * 64, text="a" * 200) | {"mm_processor_kwargs": {"do_image_splitting": False}}
        )


def test_an_adapters_template_comes_before_its_bases(make_llm, llava, tmp_path):
    make_adapter(folder := tmp_path / "a", llava.model, llava.folder)
    assert make_llm(str(folder)).get_tokenizer().chat_template == LLAVA_TEMPLATE
    shutil.copy(f"{llava.folder}/tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "mine"}))
    assert make_llm(str(folder)).get_tokenizer().chat_template == "mine"


def test_a_failure_to_read_the_config_is_not_taken_for_a_model_without_images(make_llm, llava, monkeypatch):
    def fail(source):
        raise InvalidInputError("the connection broke")

    monkeypatch.setattr(model, "read_config", fail)
    with pytest.raises(InvalidInputError, match="the connection broke"):
        make_llm(llava.folder)
    own = make_llm(CPUWorker(WorkerConfig(llava.folder)))  # A worker of one's own needs no files.
    with pytest.raises(InvalidInputError, match="the connection broke"):
        own.generate(prompt_with(picture()))


def test_a_model_without_images_says_that_before_it_misses_a_template(plain, monkeypatch):
    monkeypatch.setattr(plain.get_tokenizer(), "chat_template", None)
    with pytest.raises(InvalidInputError, match="runs no image encoder"):
        plain.chat([user(picture())])


def test_vllms_options_for_images_are_known(make_llm, llava):
    harmless = {"disable_mm_preprocessor_cache": True, "skip_mm_profiling": True, "language_model_only": False}
    make_llm(llava.folder, mm_processor_cache_gb=0.5, mm_encoder_tp_mode="data", **harmless)
    with pytest.raises(InvalidInputError, match="vLLM's option 'language_model_only' is not supported"):
        make_llm(llava.folder, language_model_only=True)
    for model_or_worker in llava.folder, CPUWorker(WorkerConfig(llava.folder)):
        with pytest.raises(InvalidInputError, match="did you mean 'limit_mm_per_prompt'"):
            make_llm(model_or_worker, limit_mm_per_promt={"image": 1})


def test_a_benchmarks_random_prompts_have_every_token_but_the_images(llm):
    drawn = {token for prompt in random_prompts(llm, 400, 20) for token in prompt}
    assert set(range(llm.describe().vocab_size)) - drawn == {tiny.IMAGE_TOKEN_ID}
