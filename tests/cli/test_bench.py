import json
import shutil
import weakref

import pytest

from hwspec import WorkerConfig
from hwspec.bench import machine
from hwspec.bench.builtin_prompts import BUILTIN_PROMPTS
from hwspec.workers.cpu import CPUWorker
from tests import families, tiny

SHORT = ("--device", "cpu", "--max-tokens", "12")


@pytest.fixture(autouse=True)
def no_bandwidth(monkeypatch):
    monkeypatch.setattr(machine, "read_bandwidth", lambda info: None)


def test_the_table_compares_both_modes(cli, target, draft):
    run = cli("bench", target, "--speculative-model", draft, "--num-prompts", "2", *SHORT)
    rows = [" ".join(line.split()) for line in run.out.splitlines()]
    assert run.status == 0
    assert {"Plain Speculative", "Identical tokens yes", "Read bandwidth not measured on this device"} <= set(rows)


def test_a_target_with_experts_is_measured_in_batches(cli, draft, tmp_path):
    model = tiny.save(tmp_path, families.make_model("granitemoe"))
    run = cli("bench", model, "--speculative-model", draft, "--num-prompts", "2", "--batch-size", "2", *SHORT, "--json")
    report, info = json.loads(run.out), CPUWorker(WorkerConfig(model)).describe()
    assert report["comparison"]["identical"]
    per_step = report["bandwidth"]["streamed_bytes_per_s"] * report["plain"]["decode_s"] / 11
    assert per_step == pytest.approx(info.streamed_bytes + info.expert_bytes * 3 / 5 * 2 / 5)  # three of five experts


def test_dummy_weights_need_only_a_config(cli, target, tmp_path):
    shutil.copy(f"{target}/config.json", tmp_path)
    dummy = ("bench", tmp_path, "--load-format", "dummy", *SHORT)
    report = json.loads(cli(*dummy, "--input-len", "9", "--batch-size", "5", "--rounds", "2", "--json").out)
    count = report["setup"]["num_prompts"]
    assert count % 5 == 0
    assert len(BUILTIN_PROMPTS) <= count < len(BUILTIN_PROMPTS) + 5
    assert (report["plain"]["prompt_tokens"], report["plain"]["output_tokens"]) == (2 * count * 9, 2 * count * 12)
    assert report["speculative"] is report["comparison"] is None
    assert "use --input-len" in cli(*dummy).err


@pytest.mark.parametrize(("flags", "tokens"), [((), len("_user: abc_assistant: ")), (("--no-chat",), len("_abc"))])
def test_first_turns_go_through_the_chat_template(cli, target, tmp_path, flags, tokens):
    (file := tmp_path / "questions.jsonl").write_text('{"question_id": 1, "turns": ["abc", "a second turn"]}\n')
    report = json.loads(cli("bench", target, "--prompts", file, "--json", *flags).out)
    assert report["plain"]["prompt_tokens"] == tokens
    assert [report["setup"][key] for key in ("temperature", "max_tokens", "batch_size")] == [0, 96, 1]


def test_a_prompt_that_is_too_long_is_named(cli, target, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("short\n" + "y" * 300)
    assert "error: prompt 2 of 2: the prompt is too long" in cli("bench", target, "--prompts", file).err


def test_one_token_answers_have_no_decode_rate(cli, target):
    run = cli("bench", target, "--speculative-method", "ngram", "--input-len", "4", "--max-tokens", "1")
    assert "Decode, tokens/s n/a n/a" in [" ".join(line.split()) for line in run.out.splitlines()]


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "abc"}, {"from": "gpt", "value": "the answer"}]},
        {"instruction": "a", "input": "c", "output": "the answer"},
        {
            "custom_id": "1",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {"messages": [{"role": "user", "content": "abc"}]},
        },
    ],
    ids=["sharegpt", "alpaca", "batch"],
)
def test_a_data_set_is_measured_on_its_questions(cli, target, tmp_path, record):
    (file := tmp_path / "data.jsonl").write_text(json.dumps(record) + "\n")
    run = cli("bench", target, "--prompts", file, "--json", *SHORT)
    assert run.status == 0, run.err
    assert json.loads(run.out)["plain"]["prompt_tokens"] == len("_user: abc_assistant: ")


def test_each_of_several_drafts_is_measured(cli, target, draft):
    flags = ("--speculative-model", target, "--speculative-model", draft, "--num-speculative-tokens", "3")
    run = cli("bench", target, *flags, "--num-prompts", "2", "--json", *SHORT)
    itself, other = json.loads(run.out)
    assert [report["setup"]["draft_model"] for report in (itself, other)] == [target, draft]
    assert [report["setup"]["num_speculative_tokens"] for report in (itself, other)] == [3, 3]
    assert itself["comparison"]["acceptance_rate"] == 1 > other["comparison"]["acceptance_rate"]
    assert "warning" not in run.err


def test_several_drafts_end_with_a_row_each(cli, target, draft, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    flags = ("--speculative-model", target, "--speculative-model", draft, "--num-speculative-tokens", "3")
    lines = cli("bench", target, *flags, "--num-prompts", "1", *SHORT).out.strip().splitlines()
    assert [line.partition(", drafting with ")[2] for line in lines if "drafting with" in line] == [target, draft]
    assert [(line.split()[0], "100.0%" in line) for line in lines[-2:]] == [(target, True), (draft, False)]


def test_a_draft_that_cannot_load_does_not_cost_the_earlier_results(cli, target, draft):
    flags = ("--speculative-model", draft, "--speculative-model", "./no/such/folder")
    run = cli("bench", target, *flags, "--num-prompts", "1", "--json", *SHORT)
    assert [report["setup"]["draft_model"] for report in json.loads(run.out)] == [draft]
    assert run.status == 2
    assert "./no/such/folder" in run.err


def test_one_draft_is_freed_before_the_next_loads(cli, target, draft, monkeypatch):
    loaded, alive, load_model = [], [], CPUWorker.load_model

    def noting(worker):
        alive.append(sum(earlier() is not None for earlier in loaded))
        loaded.append(weakref.ref(worker))
        load_model(worker)

    monkeypatch.setattr(CPUWorker, "load_model", noting)
    cli("bench", target, "--speculative-model", target, "--speculative-model", draft, "--num-prompts", "1", *SHORT)
    assert alive == [0, 1, 0, 1]
