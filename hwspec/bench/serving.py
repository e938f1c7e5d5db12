"""A benchmark of a server, and its report."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from hwspec.bench.client import Endpoint, Exchange, RequestError, request_body, run_load
from hwspec.bench.prompt_files import Prompt

RANDOM_IDS = range(3, 256)  # ids that every vocabulary has, since a server does not report its vocabulary size


@dataclass(frozen=True)
class Latency:
    """In seconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @staticmethod
    def of(seconds: Sequence[float]) -> Latency | None:
        if not seconds:
            return None
        return Latency(float(np.mean(seconds)), *np.percentile(seconds, (50, 90, 99, 100)).tolist())


@dataclass(frozen=True)
class ServingReport:
    """Tokens and latencies are those of the requests that succeeded. `seconds` covers all requests."""

    url: str
    model: str
    concurrency: int
    num_requests: int
    num_failed: int
    first_error: str | None
    seconds: float
    prompt_tokens: int | None
    output_tokens: int
    requests_per_s: float
    output_tokens_per_s: float
    acceptance_rate: float | None
    time_to_first_token: Latency | None
    inter_token_latency: Latency | None  # between chunks, of which one may bring several tokens
    time_per_output_token: Latency | None
    request_latency: Latency | None

    @staticmethod
    def of(url: str, model: str, concurrency: int, exchanges: Sequence[Exchange]) -> ServingReport:
        good = [exchange for exchange in exchanges if exchange.error is None]
        timed = [exchange for exchange in good if exchange.chunk_times]
        seconds = max(exchange.end for exchange in exchanges) - min(exchange.start for exchange in exchanges)
        tokens = sum(exchange.num_tokens for exchange in good)
        details = [exchange.usage.get("completion_tokens_details") or {} for exchange in good]
        accepted = sum(each.get("accepted_prediction_tokens") or 0 for each in details)
        drafted = accepted + sum(each.get("rejected_prediction_tokens") or 0 for each in details)
        return ServingReport(
            url=url,
            model=model,
            concurrency=concurrency,
            num_requests=len(exchanges),
            num_failed=len(exchanges) - len(good),
            first_error=next((exchange.error for exchange in exchanges if exchange.error), None),
            seconds=seconds,
            prompt_tokens=sum(exchange.usage.get("prompt_tokens") or 0 for exchange in good) or None,
            output_tokens=tokens,
            requests_per_s=len(good) / seconds,
            output_tokens_per_s=tokens / seconds,
            acceptance_rate=accepted / drafted if drafted else None,
            time_to_first_token=Latency.of([each.chunk_times[0] - each.start for each in timed]),
            inter_token_latency=Latency.of([b - a for each in timed for a, b in pairwise(each.chunk_times)]),
            time_per_output_token=Latency.of(
                [(each.end - each.chunk_times[0]) / (each.num_tokens - 1) for each in timed if each.num_tokens > 1]
            ),
            request_latency=Latency.of([each.end - each.start for each in good]),
        )


def random_token_ids(count: int, length: int, seed: int) -> list[list[int]]:
    generator = random.Random(seed)
    return [generator.choices(RANDOM_IDS, k=length) for _ in range(count)]


def benchmark_server(
    endpoint: Endpoint,
    model: str | None,
    prompts: Sequence[Prompt | list[int]],
    sampling: Mapping[str, Any],
    *,
    concurrency: int,
    chat: bool | None,
) -> ServingReport:
    """By default the model is the first that the server lists, and text goes to the chat route if that takes it."""
    model = model or endpoint.first_model()
    warm_up: Prompt | list[int] = "Hello"  # not a real prompt, which would stay in the server's prefix cache
    if isinstance(prompts[0], list) and isinstance(prompts[0][0], int):
        warm_up, chat = [RANDOM_IDS[0]], False

    def try_route(chat: bool) -> bool:
        with closing(endpoint.connect()) as connection:
            endpoint.stream(connection, request_body(model, warm_up, chat, sampling))
        return chat

    try:
        chat = try_route(chat is not False)
    except RequestError as error:
        if chat is not None or error.status not in (400, 404):
            raise
        chat = try_route(False)
    bodies = [request_body(model, prompt, chat, sampling) for prompt in prompts]
    with tqdm(total=len(bodies), desc="Requests", leave=False, disable=None) as bar:
        return ServingReport.of(endpoint.url, model, concurrency, run_load(endpoint, bodies, concurrency, bar.update))
