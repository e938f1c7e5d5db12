"""The kernels' arithmetic, under Triton's interpreter."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from hwspec import SamplingParams
from tests.workers.cuda import kernel_checks

pytestmark = pytest.mark.xdist_group("triton_interpreter")


@pytest.fixture(scope="module")
def outcomes(target, draft, pytestconfig):
    """From a child process, because the interpreter is chosen for good when triton is imported."""
    command = [sys.executable, "-m", kernel_checks.__name__, target, draft]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    child = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout.splitlines()[-1])


@pytest.mark.parametrize("check", [*kernel_checks.CHECKS, "worker with experts"])
def test_kernels_equal_torchs_ops(outcomes, check):
    assert outcomes[check] is None, outcomes[check]


def test_a_speculative_run_gives_the_cpu_workers_plain_tokens(outcomes, make_llm):
    run = outcomes["run"]
    assert isinstance(run, dict), run
    (plain,) = make_llm().generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(seed=1, max_tokens=5))
    assert run["tokens"] == plain.outputs[0].token_ids
    assert run["drafts"] > 0
    assert run["name"].startswith("cuda (Triton's interpreter")
