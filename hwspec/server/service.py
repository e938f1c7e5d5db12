"""Running the requests that the routes receive: the queue's limit, parsing and tokenizing, health and shutdown."""

from __future__ import annotations

import asyncio
import logging
import reprlib
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace

from starlette.responses import Response
from starlette.types import Send

from hwspec.engine.outputs import Delta, RequestOutput, Stats
from hwspec.errors import EngineDeadError
from hwspec.frontend import Checked
from hwspec.server.answers import Answer, ChatAnswer, CompletionAnswer
from hwspec.server.errors import ApiError
from hwspec.server.logprobs import Speller
from hwspec.server.metrics import Metrics, Observer
from hwspec.server.model import ServedLLM
from hwspec.server.parsing import parse
from hwspec.server.protocol import CompletionRequest, Generation
from hwspec.server.streaming import send_events

LARGE_BODY_BYTES = 64 * 1024
MAX_ECHOED_LOGPROBS = 2**22  # n choices each repeat the prompt's logprobs, so a cheap request can have a huge answer
WATCH_SECONDS = 0.25  # each poll takes the GIL from the engine's thread
PING_SECONDS = 3  # for idle ranks to answer

logger = logging.getLogger(__name__)


class Service:
    """A loaded model under its served names. Only the server's event loop may call it."""

    def __init__(self, llm: ServedLLM, names: Sequence[str], max_queued: int, chat_template: str | None) -> None:
        self.llm, self.names, self.created = llm, names, int(time.time())
        self._chat_template = chat_template
        if chat_template:  # fail at start, where the operator sees it, and not in each client's request
            llm.check_template(chat_template)
        self._capacity = llm.describe().max_num_seqs + max_queued
        self._num_choices = 0  # admitted and not yet finished
        self._num_responses = 0  # not yet sent to their end
        self._speller = Speller(llm.vocabulary)
        # Large bodies are parsed one at a time, so that they neither delay small ones nor all take memory at once.
        self._large_lane = ThreadPoolExecutor(1, "hwspec-large")
        self.metrics = Metrics(names[0], self._snapshot)

    def check_model(self, name: str | None) -> str:
        if name and name not in self.names:
            message = f"the model {reprlib.repr(name)} does not exist; this server has {self.names[0]!r}"
            raise ApiError(404, message, "model", "model_not_found")
        return name or self.names[0]

    async def respond(self, kind: type[Generation], data: bytes, send: Send) -> Response | None:
        """The response to a body; or None, once it has been streamed. Cancelling aborts it."""
        arrival = time.perf_counter()
        self._num_responses += 1
        try:
            if len(data) <= LARGE_BODY_BYTES:
                return await self._answer(parse(kind, data), arrival, None, send)
            return await self._answer(await self._parse_large(kind, data), arrival, self._large_lane, send)
        finally:
            self._num_responses -= 1

    async def check_health(self) -> None:
        """Ping the ranks only if they are idle. A step in progress fails by itself if a rank dies."""
        self.llm.check_alive()
        if not self.llm.is_busy:
            try:
                await asyncio.wait_for(self.llm.check_health(), PING_SECONDS)
            except TimeoutError:
                if not self.llm.is_busy:
                    raise ApiError(503, f"the ranks did not all answer within {PING_SECONDS} s") from None

    async def watch(self, deadline: Callable[[], float | None]) -> None:
        """Run until a `deadline` is set, and then until it passes or all is sent. Raises if the engine dies."""
        health = asyncio.create_task(self._await_death())
        try:
            while (end := deadline()) is None or (self._num_responses and time.monotonic() < end):
                if (await asyncio.wait([health], timeout=WATCH_SECONDS))[0]:
                    self.llm.fail_open_calls(str(health.result()))
                    raise health.result()
        finally:
            health.cancel()
        if self._num_responses:
            logger.warning("ending %d requests that are still open", self._num_responses)
            self.llm.fail_open_calls("the server was shut down")

    async def _parse_large(self, kind: type[Generation], data: bytes) -> Generation:
        self._take_room(1)  # bodies that wait to be parsed count toward the queue's limit too
        try:
            return await asyncio.get_running_loop().run_in_executor(self._large_lane, parse, kind, data)
        finally:
            self._num_choices -= 1

    async def _answer(self, body: Generation, arrival: float, lane: Executor | None, send: Send) -> Response | None:
        model, unfinished = self.check_model(body.model), body.num_choices
        self._take_room(unfinished)
        outputs: dict[int, RequestOutput] = {}

        def release(count: int) -> None:
            nonlocal unfinished
            unfinished -= count
            self._num_choices -= count

        async def deltas() -> AsyncGenerator[tuple[int, Delta], None]:
            observer = Observer(self.metrics, arrival, [len(prompt.token_ids) for prompt, _ in checked])
            try:
                async with aclosing(self.llm.events(checked)) as events:
                    async for index, event in events:
                        if isinstance(event, RequestOutput):
                            observer.output(event)
                            outputs[index] = event
                            continue
                        observer.delta(index, event)
                        release(event.finish_reason is not None)
                        if event.finish_reason == "error":
                            logger.warning("a request failed: the model's logits were not numbers")
                            raise ApiError(500, "the model's logits were not numbers", code="invalid_logits")
                        yield index, event
            finally:
                self.metrics.ended["abort"].inc(unfinished)
                release(unfinished)

        async def chunks() -> AsyncGenerator[bytes, None]:
            async with aclosing(deltas()) as events:
                async for index, delta in events:
                    made: Iterable[bytes] = answer.chunks(index, delta)
                    if answer.scores_prompts:  # a choice's first chunk then has the whole prompt's logprobs
                        made = await asyncio.to_thread(list, made)
                    for chunk in made:
                        yield chunk
            if body.stream_options.include_usage:
                yield answer.usage_chunk(list(outputs.values()))

        try:
            checked, answer = await asyncio.get_running_loop().run_in_executor(lane, self._read, body, model)
            if body.stream:
                await send_events(chunks(), send)
                return None
            async for _ in deltas():
                pass
            ordered = [outputs[index] for index in range(len(checked))]
            return Response(await asyncio.to_thread(answer.whole, ordered), media_type="application/json")
        finally:
            release(unfinished)

    async def _await_death(self) -> EngineDeadError:
        while True:
            try:
                self.llm.check_alive()
                if not self.llm.is_busy:
                    await self.llm.check_health()
            except EngineDeadError as error:
                return error
            await asyncio.sleep(WATCH_SECONDS)

    def _take_room(self, count: int) -> None:
        if count > self._capacity:
            raise ApiError(400, f"prompts times n is {count}, and this server holds at most {self._capacity}", "n")
        if self._num_choices + count > self._capacity:
            raise ApiError(429, "the queue is full; try again shortly", code="queue_full", headers={"Retry-After": "1"})
        self._num_choices += count

    def _read(self, body: Generation, model: str) -> tuple[list[Checked], Answer]:
        """Runs on a thread, since it tokenizes."""
        checked = self.llm.read(body, self._chat_template)
        prompts = [prompt for prompt, _ in checked]
        longest, limit = max(len(prompt.token_ids) for prompt in prompts), self.llm.describe().max_model_len
        if longest + (body.token_limit or 0) > limit:
            raise ApiError(
                400,
                f"this model's maximum context length is {limit} tokens, but the prompt has {longest} and max_tokens "
                f"asks for {reprlib.repr(body.token_limit)} more",
                "max_tokens",
                "context_length_exceeded",
            )
        if not isinstance(body, CompletionRequest):
            return checked, ChatAnswer(body, model, prompts, self._speller)
        if body.echo and body.logprobs is not None:
            count = body.n * sum(len(prompt.token_ids) for prompt in prompts) * (body.logprobs + 1)
            if count > MAX_ECHOED_LOGPROBS:
                message = f"echo would return {count:,} logprobs, and the limit is {MAX_ECHOED_LOGPROBS:,}"
                raise ApiError(400, f"{message}; lower n or logprobs, or send fewer prompts", "echo")
        return checked, CompletionAnswer(body, model, prompts, self._speller)

    def _snapshot(self) -> Stats:
        """Stats that also count as waiting the requests being tokenized or that came during this step."""
        stats = self.llm.snapshot()
        return replace(stats, num_waiting=max(self._num_choices - stats.num_running, 0))
