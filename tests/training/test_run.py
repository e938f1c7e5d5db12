import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hwspec import InvalidInputError
from hwspec.training.folder import Folder
from hwspec.training.learner import Learner
from hwspec.training.trial import try_head
from tests import heads
from tests.training.runs import contents, head_files, progress, prompt_file, run, texts


def never():
    return False


@pytest.mark.parametrize("kv_sharing_layer", [None, 1])
def test_training_raises_held_out_acceptance(kv_sharing_layer, prompts, tmp_path, monkeypatch):
    model, _ = heads.make_good_head(tmp_path)  # a target that can be learnt from a few thousand tokens
    options = {"kv_sharing_layer": kv_sharing_layer, "max_num_seqs": 48, "max_tokens": 48, "temperature": 0.3}
    monkeypatch.setattr("hwspec.training.run.try_head", lambda engine, source, _: try_head(engine, source, never))
    trained = run(model, tmp_path / "trained", 1, prompts=prompts, **options).held_out
    monkeypatch.setattr(Learner, "step", lambda learner, done: 0.0)
    fitted = run(model, tmp_path / "fitted", 1, prompts=prompts, **options).held_out
    assert fitted.num_prompts == 16
    assert fitted.tokens_per_step > 1.5  # chance is 1.004
    assert trained.tokens_per_step > fitted.tokens_per_step + 0.05
    assert trained.accepted_by_position[1] > 1.5 * fitted.accepted_by_position[1]  # which only unrolling teaches
    config = json.loads((tmp_path / "trained/config.json").read_text())
    assert config.get("kv_sharing_mapping") == (kv_sharing_layer and {"0": kv_sharing_layer})


def test_a_stopped_run_keeps_its_text_and_its_optimizer(target, prompts, tmp_path):
    output = tmp_path / "head"
    writing = run(target, output, 1, stop_at=3.5, prompts=prompts)
    assert writing.num_texts >= 16  # the whole batch, though it was cut short
    assert (writing.num_steps, writing.held_out) == (0, None)
    first_file = contents(output)["training/text-00000000.safetensors"]

    training = run(target, output, 1, stop_at=26, prompts=prompts)
    assert training.num_texts > writing.num_texts
    assert training.num_steps > 1
    assert contents(output)["training/text-00000000.safetensors"] == first_file
    assert (output / "model.safetensors").exists()
    assert len({tuple(text[:10]) for text in texts(output)}) == training.num_texts  # no prompt came twice

    state = load_file(output / "training/state.safetensors")
    assert state["optimizer.fc.square"].any()
    idle = run(target, output, 0.1, prompts=prompts)  # no time is left, so it only loads and saves
    assert (idle.num_steps, idle.held_out) == (training.num_steps, None)
    torch.testing.assert_close(load_file(output / "training/state.safetensors"), state, rtol=0, atol=0)

    done = run(target, output, 1, prompts=prompts)
    assert done.num_steps > training.num_steps
    assert done.held_out
    assert 0.95 < done.minutes == progress(output)["seconds"] / 60 <= 1


def test_a_run_goes_on_with_the_same_target_at_another_path(target, prompts, output, tmp_path):
    before = progress(output)
    run(shutil.copytree(target, tmp_path / "moved"), output, 0.6, prompts=prompts)
    assert all(progress(output)[key] > before[key] for key in ("writing_seconds", "training_seconds", "num_prompts"))


def test_other_settings_are_refused_and_change_nothing(target, draft, prompts, output, tmp_path):
    before = contents(output)
    for model, options, cause in [
        (draft, {"prompts": prompts}, "another target"),
        (target, {"prompts": prompts, "kv_sharing_layer": 0}, "kv_sharing_layer=None"),
        (target, {"prompts": prompt_file(tmp_path / "other.txt", 9)}, r"other prompts or text \(prompts.txt\)"),
        (target, {}, "other prompts"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            run(model, output, 1, **options)
    assert contents(output) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version 2.*upgrade hwspec"),
        ({"format": "another program's"}, "holds no training run"),
        ({"progress": {"seconds": "many"}}, "run.json is damaged"),
        ({"result": {"minutes": 1}}, "run.json is damaged"),
    ],
)
def test_a_run_file_that_cannot_be_followed_is_refused(change, cause, target, prompts, output):
    path = output / "training/run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    before = contents(output)
    with pytest.raises(InvalidInputError, match=cause):
        run(target, output, 1, prompts=prompts)
    assert contents(output) == before


@pytest.mark.parametrize("name", ["state", "text-00000000"])
def test_a_damaged_file_is_named_and_the_run_goes_on_without_it(name, target, prompts, output):
    path = output / f"training/{name}.safetensors"
    os.truncate(path, 2000)
    with pytest.raises(InvalidInputError, match=f"{name}.safetensors is damaged"):
        run(target, output, 0.5, prompts=prompts)
    path.unlink()
    assert run(target, output, 0.8, prompts=prompts).num_steps


def test_a_folder_in_other_use_is_left_alone(target, tmp_path):
    before = contents(Path(target))
    with pytest.raises(InvalidInputError, match="holds no training run"):
        run(target, Path(target), 1)
    with pytest.raises(InvalidInputError, match="it is a file"):
        run(target, Path(target, "config.json"), 1)
    assert contents(Path(target)) == before
    with closing(Folder(tmp_path, {})), pytest.raises(InvalidInputError, match="another run"):
        run(target, tmp_path, 1)


def test_a_full_disk_leaves_every_file_as_it_was(target, prompts, output, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    before = contents(output)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space left"):
        run(target, output, 0.5, prompts=prompts)
    assert contents(output) == before


def test_the_text_stays_within_max_disk(target, prompts, tmp_path):
    report = run(target, tmp_path, 0.5, prompts=prompts, max_disk=60_000 / 2**30)
    assert 40_000 < sum(path.stat().st_size for path in tmp_path.glob("training/text-*")) <= 60_000
    assert report.num_steps


def test_a_finished_head_changes_only_when_another_size_is_asked_for(target, prompts, output):
    def vocab_size():
        return len(load_file(output / "model.safetensors")["d2t"])

    head, weights = head_files(output), load_file(output / "model.safetensors")
    for minutes, options in ((0.3, {}), (0.1, {}), (0.301, {}), (0.3, {"draft_vocab_size": 200})):
        assert run(target, output, minutes, prompts=prompts, **options).already_finished
        assert head_files(output) == head
    report = run(target, output, 0.3, prompts=prompts, draft_vocab_size=2)
    assert (vocab_size(), report.already_finished, report.held_out) == (2, False, None)  # the figure was another head's
    assert load_file(output / "model.safetensors")["fc.weight"].equal(weights["fc.weight"])
    assert run(target, output, 0.6, prompts=prompts).num_steps > report.num_steps
    assert vocab_size() == 2


def test_a_finished_head_outlasts_a_longer_run_that_is_stopped(target, prompts, output, caplog):
    head, first = head_files(output), run(target, output, 0.1, prompts=prompts)
    assert run(target, output, 1, stop_at=20, prompts=prompts).num_steps > first.num_steps
    assert head_files(output) == head
    assert run(target, output, 0.3, prompts=prompts).held_out == first.held_out
    assert f"the head is that of step {first.num_steps}," in caplog.text
    with pytest.raises(InvalidInputError, match="needs more training"):
        run(target, output, 0.3, prompts=prompts, draft_vocab_size=2)
    assert head_files(output) == head
    assert not run(target, output, 1, prompts=prompts).already_finished
    assert head_files(output) != head


def test_the_trial_takes_a_few_prompts_at_a_time_and_grows_with_the_budget(target, prompts, output):
    short = run(target, output, 0.1, prompts=prompts)
    assert (short.held_out.num_prompts, short.held_out_cut_short) == (4, True)
    path = output / "training/run.json"
    stored = json.loads(path.read_text())
    stored["progress"]["seconds"] = 0.95 * 3600 - 2  # of an hour, with the trial's three minutes to come
    path.write_text(json.dumps(stored))
    long = run(target, output, 60, prompts=prompts)
    assert long.num_steps < short.num_steps + 8
    assert (long.held_out.num_prompts, long.held_out_cut_short) == (16, False)
    before = contents(output)
    assert run(target, output, 60, prompts=prompts).held_out == long.held_out
    assert contents(output) == before
