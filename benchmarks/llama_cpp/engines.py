"""The engines behind one interface. Each takes token ids, decodes greedily and reports its own clock."""

from __future__ import annotations

import argparse
import http.client
import json
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from hwspec import LLM, SamplingParams
from hwspec.bench.report import Rates

LOOPBACK = "127.0.0.1"
START_SECONDS = 300

Tokens = list[int]


@dataclass(frozen=True)
class Timing:
    """Tokens and seconds. Decoding is what follows each request's first token."""

    prefill: tuple[int, float]
    decode: tuple[int, float]


def run_hwspec(
    llm: LLM, prompts: Sequence[Tokens], max_tokens: int, *, speculative: bool = True, exactly: bool = False
) -> Timing:
    """With `exactly`, no request may end early."""
    params = SamplingParams(
        temperature=0, max_tokens=max_tokens, min_tokens=max_tokens if exactly else 0, speculative=speculative
    )
    rates = Rates.of([llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)])
    return Timing((rates.prompt_tokens, rates.prefill_s), (rates.output_tokens - len(prompts), rates.decode_s))


def llama_version(options: argparse.Namespace) -> str:
    command = [options.llama_bin / "llama-server", "--version"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    if not (found := re.search(r"^version: (.*)", done.stdout, re.MULTILINE)):
        raise SystemExit(f"llama-server did not give its version:\n{done.stdout[-2000:]}")
    return found[1]


class LlamaServer:
    """A llama-server on loopback for the length of a `with` block. Servers with one `folder` can pass a cache on."""

    def __init__(
        self, options: argparse.Namespace, model: Path, flags: str, context: int, folder: Path, slots: int = 1
    ) -> None:
        with socket.create_server((LOOPBACK, 0)) as free:
            self._port = free.getsockname()[1]
        self._command = [
            *(options.llama_bin / "llama-server", "--model", model, "--host", LOOPBACK, "--port", self._port),
            *("--offline", "-t", options.threads, "-np", slots, "-c", context * slots, "--cache-ram", 0),
            *("--load-mode", "mmap+mlock"),  # or its weights could be paged out while it waits for its turn
            *("--slot-save-path", folder, *flags.split()),
            *(("--model-draft", options.draft_gguf) if "draft-simple" in flags else ()),
        ]

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile("w+", errors="replace")
        self._process = subprocess.Popen(list(map(str, self._command)), stdout=self._log, stderr=subprocess.STDOUT)
        try:
            self._await_start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()

    def run(self, prompts: Sequence[Tokens], max_tokens: int, *, exactly: bool = False) -> Timing:
        request = {"prompt": prompts, "n_predict": max_tokens, "temperature": 0, "ignore_eos": exactly}
        reply = self._ask("POST", "/completion", request | {"cache_prompt": True, "samplers": ["top_k"], "top_k": 1})
        timings = [result["timings"] for result in (reply if isinstance(reply, list) else [reply])]
        return Timing(
            (sum(map(len, prompts)), max(timing["prompt_ms"] for timing in timings) / 1000),
            (
                sum(timing["predicted_n"] - 1 for timing in timings),
                max(timing["predicted_ms"] for timing in timings) / 1000,
            ),
        )

    def pass_cache_to(self, other: LlamaServer) -> None:
        """Spare `other` the last prompt. A draft's cache is not passed on, so `other` must have no draft model."""
        self._ask("POST", "/slots/0?action=save", {"filename": "slot"})
        other._ask("POST", "/slots/0?action=restore", {"filename": "slot"})

    def _await_start(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                self._ask("GET", "/health")
                return
            except ConnectionError:
                time.sleep(0.2)
        self._log.seek(0)
        raise SystemExit(f"llama-server did not start:\n{self._log.read()[-2000:]}")

    def _ask(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        connection = http.client.HTTPConnection(LOOPBACK, self._port)
        try:
            connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        finally:
            connection.close()
        if response.status != 200:
            raise ConnectionError(f"llama-server answered {path} with {response.status}: {text[:500]}")
        return json.loads(text)


class Assisted:
    """transformers' assisted generation with its default settings, in the checkpoints' dtype."""

    def __init__(self, options: argparse.Namespace) -> None:
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(options.threads)
        self._target, self._draft = map(
            AutoModelForCausalLM.from_pretrained, (options.model, options.speculative_model)
        )
        self._arrivals: list[tuple[int, float]] = []

    def run(self, prompt: Tokens, max_tokens: int) -> Timing:
        self._arrivals.clear()
        ids = torch.tensor([prompt])
        settings = {"max_new_tokens": max_tokens, "do_sample": False, "attention_mask": torch.ones_like(ids)}
        self._target.generate(ids, assistant_model=self._draft, streamer=self, **settings)
        (_, start), (_, first), *later = self._arrivals
        return Timing((len(prompt), first - start), (sum(count for count, _ in later), self._arrivals[-1][1] - first))

    def put(self, tokens: torch.Tensor) -> None:
        """As a streamer, this gets the prompt and then each step's tokens."""
        self._arrivals.append((tokens.numel(), time.perf_counter()))

    def end(self) -> None:
        """The rest of a streamer's interface."""
