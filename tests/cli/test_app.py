import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest

import hwspec

ROOT = Path(hwspec.__file__).parents[1]


def test_help_and_version_do_not_import_torch():
    code = (
        "import sys; from hwspec.cli import main\n"
        "for arguments in [], ['--version'], ['generate', '--help'], ['bench', '-h'], ['check-backend', '-h']:\n"
        "    assert main(arguments) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert f"hwspec {hwspec.__version__}\n" in run.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate"], "name a model"),
        (["genrate"], "genrate"),
        (["generate", "MODEL"], "no prompt"),
        (["generate", "MODEL", ""], "empty"),
        (["generate", "MODEL", "hi", "--temprature", "1"], "--temperature"),
        (["generate", "MODEL", "hi", "--temperature", "hot"], "--temperature"),
        (["generate", "MODEL", "hi", "--top-p", "2"], "top_p must be"),
        (["generate", "MODEL", "hi", "--logprobs", "2"], "need --json"),
        (["generate", "MODEL", "hi", "--speculative-config", "{method: ngram}"], "not valid JSON"),
        (["generate", "MODEL", "hi", "--speculative-config", "[]"], "a JSON object"),
        (["generate", "MODEL", "hi", "--speculative-config", '{"modle": "x"}'], "did you mean 'model'"),
        (["generate", "MODEL", "hi", "--num-speculative-tokens", "3"], "needs a draft"),
        (["chat", "MODEL", "--speculative-config", '{"model": "a"}', "--speculative-model", "b"], "disagree"),
        (["generate", "MODEL", "--prompts", "missing.txt"], "cannot read missing.txt"),
        (["generate", "./no/such/folder", "hi"], "neither a folder"),
        (["chat", "MODEL", "--model", "other"], "give the model once"),
        (["bench", "MODEL", "--input-len", "8", "--chat"], "--input-len"),
        (["bench", "MODEL", "--num-prompts", "2", "--batch-size", "4"], "cannot fill"),
        (["bench", "MODEL", "--rounds", "0"], "--rounds"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(cli, target, arguments, cause):
    run = cli(*(target if argument == "MODEL" else argument for argument in arguments))
    (line,) = [line for line in run.err.splitlines() if not line.startswith("device='auto'")]
    assert line.startswith("error: ")
    assert cause in line
    assert (run.status, run.out) == (2, "")


def test_an_error_shows_markup_and_escapes_as_text(cli, target):
    run = cli("generate", target, "--prompts", "[red]\x1b[2J\n.txt")
    assert run.err.startswith("error: cannot read [red]\\x1b[2J .txt")


def test_ctrl_c_while_loading_ends_quietly(cli, target, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("hwspec.frontend.assemble", interrupt)
    run = cli("generate", target, "hi")
    assert (run.status, run.err) == (130, "")


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--max-model-len", "1000000"], 2)])
def test_garbage_is_collected_as_usual_after_loading(cli, target, flags, status):
    before = gc.get_threshold()
    assert cli("generate", target, "hi", "--max-tokens", "1", *flags).status == status
    assert gc.get_threshold() == before


def test_a_closed_pipe_ends_quietly(target):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "hwspec", "generate", target, "hi", "--device", "cpu", "--max-tokens", "4"]
    run = subprocess.run(command, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert run.returncode == 1
    assert len(run.stderr.splitlines()) == 1, run.stderr  # the device
