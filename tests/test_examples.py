import json
import os
import re
import runpy
import subprocess
import sys
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml

from hwspec import LLM, LocalExecutor
from tests.speaker import Speaker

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


def test_the_tool_loop_hands_each_result_back(run, tagged, monkeypatch):
    speaker, call = Speaker(tagged), '<tool_call>{"name": "multiply", "arguments": {"a": 6%s}}</tool_call>'
    speaker.say("Dry.", call % "", call % ', "b": 7', "Done.")
    llm = LLM.from_executor(LocalExecutor(speaker), enable_prefix_caching=False)
    monkeypatch.setattr("hwspec.LLM", lambda model, **options: llm, raising=False)
    assert re.search(r"Dry.\n.*\n.* -> Error: .*'b'\n.* -> 42\nDone.\n$", run("tool_loop.py")[1])
    assert "tool: 42" in speaker.prompts[-1]


FAKE_BOTO3 = """
from types import SimpleNamespace

def client(service, region_name):
    def get_parameter(Name):
        return {"Parameter": {"Value": f"ami of {service} in {region_name} at {Name}"}}

    return SimpleNamespace(get_parameter=get_parameter)
"""
FAKE_RAY = """#!/bin/sh
echo "$1" >>"$HOME/calls"
[ "$1" != up ] || cp "$4" "$HOME/started.yaml"
"""


def test_the_70b_cluster_starts_every_node_from_an_image_with_a_current_driver(tmp_path):
    """AWS and Ray's command are stand-ins, and the schema is Ray's own."""
    for name, content in {"boto3.py": FAKE_BOTO3, "ray": FAKE_RAY, "token": "made up"}.items():
        (tmp_path / name).write_text(content)
    (tmp_path / "ray").chmod(0o700)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.defpath])
    environment = {"PATH": path, "PYTHONPATH": tmp_path, "HOME": tmp_path, "HF_TOKEN_PATH": tmp_path / "token"}
    subprocess.run([EXAMPLES / "ray_70b/launch.sh"], env=environment, check=True, capture_output=True)

    assert (tmp_path / "calls").read_text().split() == ["up", "rsync-up", "exec", "exec", "down"]
    started = yaml.safe_load((tmp_path / "started.yaml").read_text())
    jsonschema.validate(started, json.loads((files("ray") / "autoscaler/ray-schema.json").read_text()))
    images = [node["node_config"].get("ImageId", "") for node in started["available_node_types"].values()]
    pattern = (
        r"ami of ssm in us-west-2 at /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-.*/latest/ami-id"
    )
    assert [bool(re.fullmatch(pattern, image)) for image in images] == [True, True]
