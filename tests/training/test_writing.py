"""Every prompt and every token of a text reaches the corpus, whatever happens to the others."""

import itertools
import json

import pytest
import torch

from hwspec import InvalidInputError
from hwspec.training.options import TrainingConfig
from hwspec.training.run import _Run
from hwspec.training.sources import PromptSource
from hwspec.training.writing import Recording, Writer, started
from tests import tiny
from tests.training.runs import prompt_file, run, texts, worker

SMALL_STEPS = {"max_num_batched_tokens": 64, "max_model_len": 40}


@pytest.fixture(autouse=True)
def no_training(monkeypatch):
    monkeypatch.setattr(_Run, "_train", lambda run, deadline: None)


@pytest.mark.parametrize("stop_at", [float("inf"), 3])
def test_text_longer_than_the_model_takes_is_split_and_all_kept(stop_at, target, tmp_path):
    path = tmp_path / "text.jsonl"
    lengths = (37, 38, 39, 76, 77, 200, 300)  # a window has room for 38 after BOS
    documents = ["".join(f"{length}.{index} " for index in range(99))[: length - 1] + "!" for length in lengths]
    path.write_text("\n".join(map(json.dumps, documents)))
    run(target, tmp_path / "head", 1, stop_at=stop_at, text=path, limits=SMALL_STEPS)
    run(target, tmp_path / "head", 1, text=path, limits=SMALL_STEPS)
    windows = texts(tmp_path / "head")
    assert all(window[0] == tiny.BOS and len(window) < 40 for window in windows)
    kept = tiny.make_tokenizer().decode([token for window in windows for token in window[1:]])
    held_out = PromptSource(TrainingConfig(text=path)).held_out
    assert sorted(kept.split("!")[:-1]) == sorted(text[:-1] for text in documents if text not in held_out)


@pytest.mark.parametrize("option", ["text", "prompts"])
def test_prompts_in_progress_at_a_crash_are_taken_again(option, target, tmp_path, monkeypatch):
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(f'"This is number {number}."' for number in range(20)))
    options = {option: path, "limits": {"max_num_batched_tokens": 64}, "temperature": 0, "max_tokens": 2}
    run(target, tmp_path / "whole", 1, **options)
    step, steps = Writer.step, itertools.count()

    def step_or_crash(writer, free_bytes):
        if next(steps) == 3:
            raise MemoryError
        return step(writer, free_bytes)

    monkeypatch.setattr(Writer, "step", step_or_crash)
    with pytest.raises(MemoryError):
        run(target, tmp_path / "head", 1, **options)
    assert 0 < len(texts(tmp_path / "head")) < len(texts(tmp_path / "whole"))
    run(target, tmp_path / "head", 1, **options)
    assert sorted(texts(tmp_path / "head")) == sorted(texts(tmp_path / "whole"))


def test_a_prompt_whose_logits_are_not_numbers_costs_only_itself(tmp_path, caplog):
    model, bad = tiny.make_model(), tiny.make_tokenizer().convert_tokens_to_ids("z")
    with torch.no_grad():
        model.model.embed_tokens.weight[bad] = torch.nan
        model.lm_head.weight[[bad, tiny.EOS]] = 0  # so that no answer has either
    target, path = tiny.save(tmp_path / "target", model), tmp_path / "prompts.txt"
    path.write_text("az\nbz\ncz\ndz\naa\nbb\ncc\ndd\nee")
    source = PromptSource(TrainingConfig(prompts=path))
    good = [number for number in range(len(source)) if "z" not in source.prompt(number)]
    assert run(target, tmp_path / "head", 1, prompts=path, temperature=0).num_texts == len(good)
    assert caplog.text.count("were not numbers") == 1
    path.write_text("az\nbz\ncz")
    for temperature in (0, 1):
        with pytest.raises(InvalidInputError, match=r"none of the prompts can be used.*not numbers"):
            run(target, tmp_path / "none", 1, prompts=path, temperature=temperature)


def test_a_text_whose_states_overflowed_is_not_kept(target, tmp_path):
    config = TrainingConfig(prompts=prompt_file(tmp_path / "prompts.txt", 4), temperature=0, max_tokens=8)
    recording = Recording.of(worker(target), (0, 1, 1))
    with started(recording) as engine:
        writer = Writer(engine, recording, PromptSource(config), config, 0)
        for _ in range(3):
            assert writer.step(2**30) == []
        recording.buffers[0][1, 0] = torch.inf
        assert len(writer.finish()) == 2
