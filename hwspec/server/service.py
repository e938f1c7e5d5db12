"""Running the requests that the routes receive, and watching the engine."""

from __future__ import annotations

import asyncio
import logging
import reprlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from starlette.types import Send

from hwspec.engine.outputs import Stats
from hwspec.errors import EngineDeadError
from hwspec.server import tokens
from hwspec.server.adapters.messages_request import CountTokensRequest
from hwspec.server.admission import QueueLimits, Ticket
from hwspec.server.encoding import encode
from hwspec.server.errors import ApiError
from hwspec.server.gate import Call
from hwspec.server.generation import GenerationBody, Job, Run, read_job
from hwspec.server.lanes import Lanes
from hwspec.server.logprobs import Speller
from hwspec.server.logs import Reading, stats_line
from hwspec.server.memory import Tidier
from hwspec.server.metrics import Metrics
from hwspec.server.model import ServedLLM
from hwspec.server.options import ServerOptions
from hwspec.server.parsing import cost_of, parse
from hwspec.server.protocol import DetokenizeRequest, TokenizeRequest
from hwspec.server.sending import send_events, send_whole

WATCH_SECONDS = 0.25  # each poll takes the GIL from the engine's thread
PING_SECONDS = 3  # for idle ranks to answer

T = TypeVar("T")

logger = logging.getLogger(__name__)


class Service:
    """A loaded model under its served names. Only the server's event loop may call it."""

    def __init__(self, llm: ServedLLM, options: ServerOptions) -> None:
        self.llm, self.names, self.created = llm, options.names, int(time.time())
        self._chat_template, self._stats_seconds = options.chat_template, options.stats_seconds
        if options.chat_template:  # fail at start, where the operator sees it, and not in each client's request
            llm.check_template(options.chat_template)
        llm.load_image_processor()
        self._queue = QueueLimits(llm.describe().max_num_seqs + options.max_queued)
        self._num_responses = 0  # not yet sent to their end
        self._speller = Speller(llm.vocabulary)
        self._readers, self._writers = Lanes("hwspec-read"), Lanes("hwspec-write")
        self._compilers = Lanes("hwspec-compile")  # so that a slow grammar holds up no request without one
        self._tidier = Tidier()
        self.metrics = Metrics(self.names[0], self._snapshot)

    def check_model(self, name: str | None) -> str:
        if name and name not in self.names:
            message = f"the model {reprlib.repr(name)} does not exist; this server has {self.names[0]!r}"
            raise ApiError(404, message, "model", "model_not_found")
        return name or self.names[0]

    async def generate(self, kind: type[GenerationBody], call: Call, send: Send) -> None:
        """Send the answer to a call, unless an error is raised first. Cancelling aborts it."""
        arrival = time.perf_counter()
        with self._responding(), Ticket(self._queue) as ticket:
            job = await self._read(kind, call, ticket)
            run = Run(job, call, ticket, arrival, self.llm, self.metrics, self._writers)
            if job.streams:
                await send_events(run.chunks(), job.answer.last_chunks, call, send)
            else:
                await send_whole(await run.whole(), send)

    async def convert(
        self, kind: type[TokenizeRequest | DetokenizeRequest | CountTokensRequest], call: Call, send: Send
    ) -> None:
        """Answer `/tokenize`, `/detokenize` or `/v1/messages/count_tokens`."""

        def answer() -> bytes:
            body = parse(kind, call.body)
            self.check_model(body.model)
            if isinstance(body, DetokenizeRequest):
                return encode(tokens.detokenize(body, self.llm))
            if isinstance(body, CountTokensRequest):
                return encode(tokens.count(body, self.llm, self._chat_template))
            return encode(tokens.tokenize(body, self.llm, self._chat_template, self._speller))

        with self._responding():
            with Ticket(self._queue) as ticket:
                data = await self._in_lane(answer, call, ticket)
            call.answer_claim.add(len(data))
            await send_whole([data], send)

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
        chores = [asyncio.create_task(chore) for chore in (self._log_stats(), self._tidier.run())]
        try:
            while (end := deadline()) is None or (self._num_responses and time.monotonic() < end):
                if (await asyncio.wait([health], timeout=WATCH_SECONDS))[0]:
                    self.llm.fail_open_calls(str(health.result()))
                    raise health.result()
        finally:
            for task in (health, *chores):
                task.cancel()
        if self._num_responses:
            logger.warning("ending %d requests that are still open", self._num_responses)
            self.llm.fail_open_calls("the server was shut down")

    @contextmanager
    def _responding(self) -> Iterator[None]:
        self._num_responses += 1
        try:
            yield
        finally:
            self._num_responses -= 1

    async def _read(self, kind: type[GenerationBody], call: Call, ticket: Ticket) -> Job:
        """Parse and tokenize in one turn of a lane, since a parsed body that waited could take 20 times its size."""

        def read() -> Job:
            body = parse(kind, call.body)
            model = self.check_model(body.model)
            self._queue.check_room(body.num_choices, held=1)
            return read_job(body, model, self.llm, self._chat_template, self._speller)

        job = await self._in_lane(read, call, ticket)
        ticket.set_choices(sum(params.n for _, params in job.checked))
        ticket.set_tokens(job.num_queued_tokens)
        call.answer_claim.add(job.num_echo_bytes)
        ticket.set_image_bytes(self.llm.image_bytes(job.checked))
        if job.needs_grammar:
            job = await self._compilers.run(job.num_grammar_chars, partial(job.compiled, self.llm))
        return replace(job, checked=await self.llm.encode_images(job.checked))

    async def _in_lane(self, read_body: Callable[[], T], call: Call, ticket: Ticket) -> T:
        """A request counts as one choice until its body has been read."""
        ticket.set_choices(1)
        try:
            return await self._readers.run(cost_of(call.body), read_body)
        finally:
            self._tidier.note_body(len(call.body))
            call.drop_body()

    async def _await_death(self) -> EngineDeadError:
        while True:
            try:
                self.llm.check_alive()
                if not self.llm.is_busy:
                    await self.llm.check_health()
            except EngineDeadError as error:
                return error
            await asyncio.sleep(WATCH_SECONDS)

    async def _log_stats(self) -> None:
        def read() -> Reading:
            metrics = self.metrics
            return Reading(time.perf_counter(), metrics.num_prompt_tokens, metrics.num_new_tokens, self._snapshot())

        now = read()
        while self._stats_seconds:
            await asyncio.sleep(self._stats_seconds)
            before, now = now, read()
            if line := stats_line(before, now):
                logger.info("%s", line)

    def _snapshot(self) -> Stats:
        """Stats that also count as waiting the requests being tokenized or that came during this step."""
        stats = self.llm.snapshot()
        return replace(stats, num_waiting=max(self._queue.num_choices - stats.num_running, 0))
