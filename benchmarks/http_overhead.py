"""Compare throughput over HTTP, streamed, with the offline API's. The client shares the server's cores.

Run `python -m benchmarks.http_overhead` with nothing else running. It fails if the goal is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice

from hwspec import LLM, SamplingParams
from hwspec.bench.builtin_prompts import BUILTIN_PROMPTS
from hwspec.bench.client import Endpoint, request_body, run_load
from hwspec.bench.prompt_files import as_conversation

GOAL_RATIO = 0.9


@contextmanager
def serving(model: str, speculation: str | None) -> Iterator[Endpoint]:
    command = [sys.executable, "-m", "hwspec", "serve", model, "--port", "0", "--no-enable-prefix-caching"]
    command += ["--speculative-config", speculation] if speculation else []
    environment = {name: value for name, value in os.environ.items() if name != "HWSPEC_API_KEY"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if line.startswith("serving "):
                    yield Endpoint(line.split()[-1])
                    return
            raise SystemExit("the server did not start")
        finally:
            server.terminate()


def compare(llm: LLM, endpoint: Endpoint, concurrency: int, duration: float, max_tokens: int) -> bool:
    """Each batch of prompts runs both ways back to back, and the ways take turns to go first."""
    sampling = {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True}
    model, prompts = endpoint.first_model(), cycle(BUILTIN_PROMPTS)

    def offline(batch: list[str]) -> list[str]:
        outputs = llm.chat(list(map(as_conversation, batch)), SamplingParams(**sampling), use_tqdm=False)
        return [output.outputs[0].text for output in outputs]

    def over_http(batch: list[str]) -> list[str]:
        exchanges = run_load(endpoint, [request_body(model, prompt, True, sampling) for prompt in batch], concurrency)
        return [exchange.error or exchange.text for exchange in exchanges]

    seconds = {offline: [], over_http: []}
    for way in seconds:
        way(["Warm up."])
    same, pairs, end = True, 0, time.perf_counter() + duration
    while pairs % 2 or time.perf_counter() < end:
        batch, texts = list(islice(prompts, concurrency)), []
        for way in (offline, over_http) if pairs % 2 else (over_http, offline):
            start = time.perf_counter()
            texts.append(way(batch))
            seconds[way].append(time.perf_counter() - start)
        same &= texts[0] == texts[1]
        pairs += 1
    ratios = [a / b for a, b in zip(seconds[offline], seconds[over_http], strict=True)]
    offline_rate, http_rate = (pairs * concurrency * max_tokens / sum(each) for each in seconds.values())
    print(
        f"Concurrency {concurrency}: {offline_rate:.1f} tokens/s offline, {http_rate:.1f} over HTTP; ratio "
        f"{http_rate / offline_rate:.2f} (goal {GOAL_RATIO}; {pairs} pairs from {min(ratios):.2f} to "
        f"{max(ratios):.2f}, median {statistics.median(ratios):.2f}); texts {'identical' if same else 'DIFFER'}",
        flush=True,
    )
    return same and http_rate / offline_rate >= GOAL_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--speculative-config", help="JSON")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--seconds", type=float, default=60, help="for each concurrency")
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()
    speculation = arguments.speculative_config
    with (
        serving(arguments.model, speculation) as endpoint,
        LLM(arguments.model, enable_prefix_caching=False, speculative_config=json.loads(speculation or "null")) as llm,
    ):
        met = [compare(llm, endpoint, each, arguments.seconds, arguments.max_tokens) for each in arguments.concurrency]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
