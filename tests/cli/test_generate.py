import json
import sys

import pytest

from hwspec import LLM, SamplingParams
from tests import tiny

GREEDY = ("--device", "cpu", "--temperature", "0", "--max-tokens", "12")
PARAMS = SamplingParams(temperature=0, max_tokens=12)


@pytest.fixture(scope="module")
def llm(target):
    with LLM(target, device="cpu") as llm:
        yield llm


def text_of(llm, prompt):
    return llm.generate(prompt, PARAMS)[0].outputs[0].text


def test_a_cache_that_changes_the_logits_is_announced(cli, target):
    assert ", int8 KV cache) on cpu" in cli("generate", target, "Hello", "--kv-cache-dtype", "int8", *GREEDY).err


def test_text_goes_to_stdout_and_the_rest_to_stderr(cli, llm, target, draft):
    run = cli("generate", target, "Hello", "--speculative-model", draft, "--num-speculative-tokens", "3", *GREEDY)
    assert (run.status, run.out) == (0, text_of(llm, "Hello") + "\n")
    device, summary = run.err.splitlines()
    assert llm.describe().device in device
    assert summary.startswith("12 tokens")
    assert "tokens/s" in summary
    assert "draft tokens accepted" in summary


def test_the_log_is_shown(cli, target):
    assert "device='auto' chose" in cli("generate", target, "Hello", "--max-tokens", "1").err


def test_standard_input_is_one_prompt(cli, llm, target):
    run = cli("generate", "--model", target, *GREEDY, stdin=b"one\r\ntwo\r\n")
    assert run.out == text_of(llm, "one\ntwo") + "\n"


def test_chat_applies_the_template(cli, llm, target):
    (expected,) = llm.chat([{"role": "user", "content": "Hello"}], PARAMS)
    assert cli("generate", target, "Hello", "--chat", *GREEDY).out == expected.outputs[0].text + "\n"


def test_json_has_a_line_for_each_prompt_in_order(cli, llm, target, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("d\ne\n")
    run = cli("generate", "--model", target, "a", "b", "--prompt", "c", "--prompts", file, "--json", *GREEDY)
    records = map(json.loads, run.out.splitlines())
    assert [(r["prompt"], r["outputs"][0]["text"]) for r in records] == [(p, text_of(llm, p)) for p in "abcde"]


def test_several_answers_get_headings(cli, llm, target):
    run = cli("generate", target, "a", "--n", "2", *GREEDY)
    assert run.out == "".join(f"==> prompt 1, answer {number} <==\n{text_of(llm, 'a')}\n" for number in (1, 2))


def test_output_runs_to_the_context_limit_by_default(cli, target):
    run = cli("generate", target, "a", "--ignore-eos", "--max-model-len", "40", "--json")
    record = json.loads(run.out)
    assert len(record["prompt_token_ids"]) + len(record["outputs"][0]["token_ids"]) == 40


def test_text_and_conversations_in_one_file_need_chat(cli, target, tmp_path):
    (file := tmp_path / "mixed.jsonl").write_text('"a"\n{"messages": [{"role": "user", "content": "a"}]}\n')
    assert "add --chat" in cli("generate", target, "--prompts", file).err
    first, second = cli("generate", target, "--prompts", file, "--chat", "--json", *GREEDY).out.splitlines()
    assert json.loads(first)["prompt"] == json.loads(second)["prompt"] == "<s>user: a</s>assistant: "


@pytest.mark.parametrize(("tty", "shown"), [(True, "\\x1b"), (False, "\x1b")])
def test_an_escape_from_the_model_never_reaches_a_terminal(cli, target, tty, shown):
    (escape,) = tiny.make_tokenizer().encode("\x1b", add_special_tokens=False)
    run = cli("generate", target, "a", "--logit-bias", json.dumps({escape: 1000}), *GREEDY, tty=tty)
    assert run.out == shown * 12 + "\n"


def test_a_proposer_in_the_current_folder_drafts(cli, llm, target, tmp_path, monkeypatch):
    (tmp_path / "my_proposer.py").write_text("class Five:\n    def propose(self, token_ids, k): return [5] * k\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [path for path in sys.path if path])
    flags = "--speculative-proposer", "my_proposer:Five", "--num-speculative-tokens", "2"
    run = cli("generate", target, "Hello", *flags, *GREEDY)
    assert (run.status, run.out) == (0, text_of(llm, "Hello") + "\n")
    assert "my_proposer:Five" in run.err
    assert "draft tokens accepted" in run.err
