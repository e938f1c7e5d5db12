import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from hwspec import LLM

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example as a script. Returns its exit status and its output."""

    def run(name, *models):
        monkeypatch.setattr(sys, "argv", [name, *models])
        status = 0
        try:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        except SystemExit as ending:
            status = ending.code
        return status, capsys.readouterr().out

    return run


def test_the_demo_finds_both_texts_identical(run, target, draft):
    status, out = run("demo.py", target, draft)
    assert status == 0
    assert re.search(r"Acceptance rate: +\d+%\nTexts identical: +yes\n$", out)


def test_the_demo_fails_if_the_texts_differ(run, target, draft, monkeypatch):
    stream = LLM.stream

    def altered_when_speculative(self, prompt, params):
        return stream(self, prompt, replace(params, logit_bias={50: 1000}) if params.speculative else params)

    monkeypatch.setattr(LLM, "stream", altered_when_speculative)
    status, out = run("demo.py", target, draft)
    assert status == 1
    assert out.endswith("NO\n")


def test_batch_and_stream_answers_each_prompt(run, target):
    _, out = run("batch_and_stream.py", target)
    assert re.fullmatch(r"'The capital of France is' -> .+\n'def fibonacci\(n\):' -> .+\n(?s:.+)\n", out)


def test_workers_made_by_hand_speculate(run, target, draft):
    assert re.search(r"Accepted [1-9]\d* of \d+ draft tokens\n$", run("workers_by_hand.py", target, draft)[1])


def test_the_host_proposer_drafts(run, target):
    assert re.search(r"Accepted \d+ of [1-9]\d* draft tokens\n$", run("host_proposer.py", target)[1])


def test_the_learning_proposer_does_better_the_second_time(run, target):
    first, second = map(int, re.findall(r"accepted (\d+) of", run("learning_proposer.py", target)[1]))
    assert second >= first + 20
