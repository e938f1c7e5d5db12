"""`hwspec bench --url`."""

import json
import socket

import pytest

from hwspec.bench.client import Exchange
from hwspec.bench.serving import ServingReport
from hwspec.cli import main
from tests.server.process import NAME

pytestmark = pytest.mark.xdist_group("server")


def test_it_reports_what_the_server_counted(server, capsys):
    before = server.metrics()
    flags = ["--input-len", "7", "--max-tokens", "9", "--concurrency", "3", "--num-prompts", "6", "--json"]
    assert main(["bench", "--url", server.url.removesuffix("/v1"), *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [report[key] for key in ("model", "num_requests", "prompt_tokens", "output_tokens")] == [NAME, 6, 42, 54]
    assert server.metrics()["generation_tokens_total"] - before["generation_tokens_total"] == 54 + 9  # the warm-up
    assert 0 < report["time_to_first_token"]["p50"] < report["request_latency"]["p50"]
    assert 0 < report["acceptance_rate"] < 1


def test_failed_requests_are_counted_and_named(server, capsys, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("short\n" + "long" * 100)
    assert main(["bench", "--url", server.url, "--prompts", str(file), "--max-tokens", "4"]) == 1
    out, err = capsys.readouterr()
    assert "requests: 4, failed: 2" in out
    assert "Time to first token" in out
    cause = "the request exceeds the model's maximum context length: the prompt is too long: its 419 tokens"
    assert f"answered 400: {cause}" in err  # with the chat template's


def test_figures_follow_from_the_times():
    exchanges = [
        Exchange(0, 4, [1, 2, 4], {"completion_tokens": 7}),
        Exchange(1, 6, [4, 6]),  # with no usage, a chunk counts as a token
        Exchange(2, 10, error="refused"),
    ]
    report = ServingReport.of("", "", 2, exchanges)
    assert (report.output_tokens_per_s, report.requests_per_s, report.first_error) == (0.9, 0.2, "refused")
    assert (report.time_to_first_token.p50, report.time_to_first_token.p90) == (2, pytest.approx(2.8))
    assert (report.inter_token_latency.mean, report.time_per_output_token.mean) == (5 / 3, 1.25)


def test_mistakes_are_named(capsys):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unanswered.getsockname()[1]}"
        for arguments, status, cause in [
            (["--url", f"http://{address}"], 1, "cannot reach"),
            (["--url", address], 2, "--url must look like"),
            (["--url", f"http://{address}", "--dtype", "float32"], 2, "--dtype does not go with --url"),
            (["--url", f"http://{address}", "--batch-size", "2"], 2, "use --concurrency"),
            (["./model", "--concurrency", "2"], 2, "needs --url"),
        ]:
            assert main(["bench", *arguments]) == status
            assert cause in capsys.readouterr().err
