"""The time from starting a process to its first token, with warm files.

Run `python -m benchmarks.startup` with nothing else running. It fails if a goal is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.arguments import built_checkout
from benchmarks.ratios import in_turn, report

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROMPT = "Why is the sky blue?"
CHECKOUT = Path(__file__).resolve().parents[1]
# It is timed to its first byte, as `generate` is. Its exit takes most of a second, which would lower the ratios.
SCRIPT = f"import torch; from transformers import AutoTokenizer; AutoTokenizer.from_pretrained({SMALL!r}); print('ok')"
# The most that the first run's time may be, as a multiple of the second's.
GOALS = {("generate", "script"): 1.3, ("serve", "script"): 1.3, ("with draft", "baseline with draft"): 1.0}


def measure(rounds: int, baseline: Path | None = None) -> dict[str, list[float]]:
    """Each round's seconds, under the names in `GOALS`. The runs with a draft need `baseline`, a built checkout."""
    seconds = _interleaved(
        {
            "script": partial(_first_byte, ["-u", "-c", SCRIPT], CHECKOUT),
            "generate": partial(_first_byte, _generating(SMALL), CHECKOUT),
            "serve": _first_streamed_token,
        },
        rounds,
    )
    if baseline:
        run_in = partial(_first_byte, _generating(LARGE, "--speculative-model", SMALL))
        runs = {"with draft": partial(run_in, CHECKOUT), "baseline with draft": partial(run_in, baseline)}
        seconds |= _interleaved(runs, rounds)
    return seconds


def _interleaved(runs: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    for run in runs.values():  # This fills the disk cache, and has Python write its bytecode.
        run()
    results = [in_turn(list(runs.values()), index) for index in range(rounds)]
    return {name: [result[column] for result in results] for column, name in enumerate(runs)}


def _generating(model: str, *flags: str) -> list[str]:
    return ["-m", "hwspec", "generate", model, PROMPT, "--chat", "--temperature", "0", "--max-tokens", "2", *flags]


def _start(arguments: list[str], checkout: Path, errors: int) -> subprocess.Popen[bytes]:
    """Python, with the hwspec of `checkout`. The Hub is not asked, since its delay would be timed too."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "HF_HUB_OFFLINE": "1"}
    environment.pop("HWSPEC_API_KEY", None)
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, stderr=errors)


def _first_byte(arguments: list[str], checkout: Path) -> float:
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with _start(arguments, checkout, log.fileno()) as process:
            text, took = process.stdout.read(1), time.perf_counter() - start
            process.communicate()
        if process.returncode or not text:
            log.seek(0)
            raise SystemExit(f"python {subprocess.list2cmdline(arguments)} failed in {checkout}:\n{log.read()}")
    return took


def _first_streamed_token() -> float:
    arguments = ["-m", "hwspec", "serve", SMALL, "--host", "127.0.0.1", "--port", "0"]
    start = time.perf_counter()
    with _start(arguments, CHECKOUT, subprocess.STDOUT) as process:
        try:
            _await_text(_await_port(process))
            return time.perf_counter() - start
        finally:
            process.terminate()
            process.communicate()


def _await_port(server: subprocess.Popen[bytes]) -> int:
    log = ""
    for line in map(bytes.decode, server.stdout):
        if line.startswith("serving "):
            return urlsplit(line.split()[-1]).port
        log += line
    raise SystemExit(f"hwspec serve failed:\n{log}")


def _await_text(port: int) -> None:
    """A chat's first chunk holds only the role, and may come before any token."""
    body = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0, "max_tokens": 2, "stream": True}
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        chunks = (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))
        if not any(choice["delta"].get("content") for chunk in chunks for choice in chunk.get("choices", ())):
            raise SystemExit(f"hwspec serve answered {response.status} with no text")


def meets_goals(seconds: dict[str, list[float]]) -> bool:
    """Print the times of `measure` and their ratios."""
    for name, times in seconds.items():
        print(f"{name}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
    met = []
    for (name, other), goal in GOALS.items():
        if name in seconds:
            ratios = [ours / theirs for ours, theirs in zip(seconds[name], seconds[other], strict=True)]
            report(f"{name} ÷ {other}, at most {goal}", ratios)
            met.append(statistics.median(ratios) <= goal)
    return all(met)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="The models must be in the Hugging Face cache.")
    parser.add_argument("--rounds", type=int, choices=range(1, 101), default=7, metavar="N")
    parser.add_argument(
        "--baseline", type=built_checkout, metavar="FOLDER", help="to compare with, on the 1.7B with its draft"
    )
    options = parser.parse_args(arguments)
    return 0 if meets_goals(measure(options.rounds, options.baseline)) else 1


if __name__ == "__main__":
    sys.exit(main())
