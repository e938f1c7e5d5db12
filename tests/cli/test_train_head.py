import json
import re
import signal
from functools import partial

import pytest

from hwspec.cli.train_head import _summary
from hwspec.training import run
from hwspec.training.learner import Learner
from hwspec.training.writing import Writer
from tests import families, tiny
from tests.training.runs import Clock, progress


@pytest.fixture
def train_head(cli, target, tmp_path, monkeypatch):
    train = run.train
    monkeypatch.setattr(run, "train", lambda *given, started_at, **options: train(*given, clock=Clock(), **options))
    limits = "--minutes 0.5 --max-tokens 8 --max-num-seqs 4 --device cpu".split()  # noqa: SIM905
    return partial(cli, "train-head", "--model", target, "--output", tmp_path / "my head", *limits)


def test_a_head_from_the_built_in_prompts_drafts_without_changing_the_text(train_head, cli, target, tmp_path):
    result = train_head()
    assert result.status == 0
    figure = result.out.splitlines()[1]
    assert re.match(r"On 4 held-out prompts: [\d.]+ tokens per step, from \d+ greedy drafts", figure)
    assert "cut short" in result.out
    again = train_head().out
    assert again.startswith("Already finished")
    assert figure in again
    assert f"--speculative-model '{tmp_path}/my head'" in result.out
    generate = partial(cli, "generate", target, "--prompt", "Hello", "--temperature", 0, "--max-tokens", 20)
    drafted = generate("--speculative-model", tmp_path / "my head", "--num-speculative-tokens", 2)
    assert "draft tokens accepted" in drafted.err
    assert drafted.out == generate().out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_work_and_the_same_command_goes_on(number, train_head, tmp_path, monkeypatch):
    step, handler = Learner.step, signal.getsignal(number)

    def step_and_signal(learner, done):
        if learner.num_steps == 2:
            signal.raise_signal(number)
        return step(learner, done)

    monkeypatch.setattr(Learner, "step", step_and_signal)
    stopped = train_head()
    assert (stopped.status, stopped.out) == (128 + number, "")
    assert signal.getsignal(number) is handler
    assert progress(tmp_path / "my head")["training_seconds"]
    resumed = train_head("--json")
    assert "resuming" in resumed.err
    assert json.loads(resumed.out)["num_steps"] > 3


def test_drafting_with_an_unfinished_run_says_how_to_go_on(train_head, cli, target, tmp_path, monkeypatch):
    step = Writer.step

    def step_and_signal(writer, free_bytes):
        if texts := step(writer, free_bytes):
            signal.raise_signal(signal.SIGINT)
        return texts

    monkeypatch.setattr(Writer, "step", step_and_signal)
    assert train_head().status == 130
    result = cli("generate", target, "--prompt", "Hello", "--speculative-model", tmp_path / "my head")
    assert result.status == 2
    assert "training is unfinished; run the same `hwspec train-head`" in result.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--minutes nan", "minutes must be a number above 0"),
        ("--minutes 0.001", "raise --minutes"),
        ("--kv-sharing-layer 2", "a layer from 0 to 1"),
        ("--prompts missing.txt", "cannot read missing.txt"),
        ("--prompts a --text b", "not both"),
        ("--speculative-proposer a:B", "No such option"),
    ],
)
def test_a_mistake_is_named(flags, cause, train_head, tmp_path):
    result = train_head(*flags.split())
    assert result.status == 2
    assert cause in result.err
    assert not list(tmp_path.glob("my head/*"))


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cuda", {"memory": 1 / 16}),
        ("neuron", {"batch_buckets": [4], "width_buckets": [1, 64], "context_buckets": [256]}),
    ],
)
def test_it_trains_on_the_emulated_backends(device, options, train_head):
    options = json.dumps({"runtime": "emulated", **options})
    result = train_head("--device", device, "--device-options", options, "--kv-sharing-layer", 1, "--json")
    assert result.status == 0, result.err
    report = json.loads(result.out)
    assert report["num_steps"]
    assert report["held_out"]["num_drafts"]


def test_a_head_for_a_target_with_experts_drafts_without_changing_the_text(train_head, cli, tmp_path):
    target = tiny.save(tmp_path / "target", families.make_model("qwen2_moe"))
    result = train_head("--model", target)
    assert result.status == 0, result.err
    generate = partial(cli, "generate", target, "--prompt", "Hello", "--temperature", 0, "--max-tokens", 20)
    drafted = generate("--speculative-model", tmp_path / "my head", "--num-speculative-tokens", 2)
    assert "draft tokens accepted" in drafted.err
    assert drafted.out == generate().out


def test_a_count_of_one_has_no_plural(tmp_path):
    report = run.Report(0.1, 1, 1200, 1, 1.0, None, False, False)
    assert "1 step, 1.0 passes over 1,200 tokens in 1 text." in _summary(report, "model", tmp_path)
