"""One request for text, from its checked prompts to its last delta."""

from __future__ import annotations

import asyncio
import logging
import reprlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from hwspec.engine.images import shortening_advice
from hwspec.engine.outputs import NOT_NUMBERS, Delta, RequestOutput
from hwspec.engine.prompts import Prompt
from hwspec.errors import InvalidInputError
from hwspec.frontend import Checked
from hwspec.sampling.params import SamplingParams
from hwspec.server.adapters.body import AdaptedBody
from hwspec.server.admission import Ticket
from hwspec.server.answers import Answer, ChoicesAnswer
from hwspec.server.encoding import Pieces
from hwspec.server.errors import ApiError
from hwspec.server.formats import ChatFormat, CompletionFormat
from hwspec.server.gate import Call
from hwspec.server.lanes import Lanes
from hwspec.server.logprobs import Speller
from hwspec.server.metrics import Metrics, Observer
from hwspec.server.model import ServedLLM
from hwspec.server.protocol import ChatRequest, CompletionRequest

MAX_PROMPT_LOGPROBS = 2**22  # n choices each repeat the prompt's logprobs, so a cheap request can have a huge answer
_LOGPROB_COST = 4  # Serializing a logprob takes about as long as tokenizing this many bytes.
_SCHEMA_FIELD = "response_format.json_schema.schema"

GenerationBody = CompletionRequest | ChatRequest | AdaptedBody

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """All that is kept of a request once it has been read. Its body, which may be far larger, is not."""

    checked: list[Checked]
    answer: Answer
    num_echo_bytes: int
    streams: bool
    n: int
    has_output: bool  # False for max_tokens=0
    num_grammar_chars: int  # of the schemas and the like that it holds
    schema_field: str | None  # where the client put the answer's schema, if not in `structured_outputs`

    @property
    def num_queued_tokens(self) -> int:
        params = self.checked[0][1]
        others = len(params.allowed_token_ids or ()) + len(params.prediction or "") // 4 + self.num_grammar_chars
        return self.answer.num_prompt_tokens * params.n + others

    @property
    def needs_grammar(self) -> bool:
        return self.checked[0][0].form.needs_grammar

    def compiled(self, llm: ServedLLM) -> Job:
        """It takes long for some grammars, so it runs on a thread."""
        with _naming_schema(self.schema_field):
            return replace(self, checked=llm.compile(self.checked))


def read_job(given: GenerationBody, model: str, llm: ServedLLM, chat_template: str | None, speller: Speller) -> Job:
    """Check and tokenize a request. It takes long for a large one, so it runs on a thread."""
    body, schema_field = (
        (given.as_chat(), given.schema_field) if isinstance(given, AdaptedBody) else (given, _SCHEMA_FIELD)
    )
    field = schema_field if body.response_format else None
    with _naming_schema(field):
        checked = llm.read(body, chat_template)
    lengths = [len(prompt.token_ids) for prompt, _ in checked]
    _check_context(checked[lengths.index(max(lengths))][0], body.token_limit or 0, llm.describe().max_model_len)
    _check_prompt_logprobs(body, sum(lengths))
    answer = _answer_to(given, model, speller)
    num_echo_bytes = answer.add_prompts([prompt for prompt, _ in checked])
    checked = [(replace(prompt, text=None), params) for prompt, params in checked]
    return Job(
        checked=checked,
        answer=answer,
        num_echo_bytes=num_echo_bytes,
        streams=body.stream,
        n=body.n,
        has_output=body.token_limit != 0,
        num_grammar_chars=_num_grammar_chars(*checked[0]),
        schema_field=field,
    )


def _answer_to(body: GenerationBody, model: str, speller: Speller) -> Answer:
    if isinstance(body, AdaptedBody):
        return body.answer(model)
    format = ChatFormat(body, speller) if isinstance(body, ChatRequest) else CompletionFormat(body, speller)
    return ChoicesAnswer(body, model, format)


def _num_grammar_chars(prompt: Prompt, params: SamplingParams) -> int:
    of_tools = prompt.form.toolset.num_chars if prompt.form.toolset else 0
    return of_tools + (len(repr(params.structured_outputs)) if params.structured_outputs else 0)


@contextmanager
def _naming_schema(field: str | None) -> Iterator[None]:
    """Let an error name the schema as the client knows it."""
    try:
        yield
    except (ApiError, InvalidInputError) as error:
        message = ApiError.of(error).message
        if field and message.startswith("structured_outputs.json"):
            raise ApiError(
                400, field + message.removeprefix("structured_outputs.json"), field.partition(".")[0]
            ) from None
        raise


@dataclass(frozen=True)
class Run:
    """A job on its way through the engine. Closing either generator aborts it."""

    job: Job
    call: Call
    ticket: Ticket
    arrival: float
    llm: ServedLLM
    metrics: Metrics
    lanes: Lanes

    async def whole(self) -> Pieces:
        async with aclosing(self._deltas()) as deltas:
            async for prompt, delta in deltas:
                self.call.answer_claim.add(self.job.answer.add_delta(prompt, delta))
        await asyncio.sleep(0)  # If the last delta made the request give way, it ends here, while it can get a 429.
        return self.job.answer.whole()

    async def chunks(self) -> AsyncGenerator[Pieces, None]:
        async with aclosing(self._deltas()) as deltas:
            async for prompt, delta in deltas:
                for chunk in self.job.answer.chunks(prompt, delta):
                    yield chunk

    async def _deltas(self) -> AsyncGenerator[tuple[int, Delta], None]:
        """Each delta with its prompt's index, once the answer has that prompt's logprobs.

        Those come with the prompt's first choice, so earlier deltas of its other choices are held until then.
        """
        job = self.job
        unscored = set() if job.checked[0][1].prompt_logprobs is None else set(range(len(job.checked)))
        held: defaultdict[int, list[Delta]] = defaultdict(list)
        async with aclosing(self._engine_deltas()) as deltas:
            async for prompt, delta in deltas:
                held[prompt] += self._as_answered(delta)
                if delta.prompt_logprobs is not None:
                    await self._add_prompt_logprobs(prompt, delta)
                    unscored.remove(prompt)
                if prompt not in unscored:
                    for each in held.pop(prompt):
                        yield prompt, each

    async def _engine_deltas(self) -> AsyncGenerator[tuple[int, Delta], None]:
        job, ticket, exchange = self.job, self.ticket, self.call.exchange
        observer = Observer(self.metrics, self.arrival, [len(prompt.token_ids) for prompt, _ in job.checked])
        exchange.num_prompt_tokens = job.answer.num_prompt_tokens
        try:
            async with aclosing(self.llm.events(job.checked)) as events:
                async for prompt, event in events:
                    if isinstance(event, RequestOutput):
                        observer.output(event)
                        job.answer.add_output(event)
                        continue
                    observer.delta(prompt, event)
                    exchange.num_new_tokens += len(event.token_ids) * job.has_output
                    if event.finish_reason:
                        ticket.set_choices(ticket.num_choices - 1)
                    if event.finish_reason == "error":
                        raise self._failure(event.error)
                    yield prompt, event
        finally:
            self.metrics.ended["abort"].inc(ticket.num_choices)
            ticket.close()

    def _as_answered(self, delta: Delta) -> Iterable[Delta]:
        """With max_tokens=0 all choices are the same, so the engine ran one, and its one token is left out."""
        if self.job.has_output:
            return (delta,)
        return (Delta(index, "", [], [], "length", None) for index in range(self.job.n))

    async def _add_prompt_logprobs(self, prompt: int, delta: Delta) -> None:
        (checked, params), rows = self.job.checked[prompt], delta.prompt_logprobs or []
        add = partial(self.job.answer.add_prompt_logprobs, prompt, checked.token_ids, rows)
        cost = _LOGPROB_COST * len(rows) * (1 + (params.prompt_logprobs or 0))
        self.call.answer_claim.add(await self.lanes.run(cost, add))
        rows.clear()  # The delta lives on until the next one comes.

    def _failure(self, cause: str | None) -> ApiError:
        if cause and cause != NOT_NUMBERS:
            return ApiError(400, cause, code="no_token_left")
        params = self.job.checked[0][1]
        if params.bad_words and params.allowed_token_ids:
            return ApiError(400, "bad_words left none of allowed_token_ids to go on with", "bad_words", "no_token_left")
        logger.warning("request %s failed: %s", self.call.exchange.id, NOT_NUMBERS)
        return ApiError(500, NOT_NUMBERS, code="invalid_logits")


def _check_context(prompt: Prompt, max_tokens: int, limit: int) -> None:
    if (length := len(prompt.token_ids)) + max_tokens > limit:
        raise ApiError(
            400,
            f"this model's maximum context length is {limit} tokens, but the prompt has {length} and max_tokens "
            f"asks for {reprlib.repr(max_tokens)} more{shortening_advice(prompt.images)}",
            "max_tokens",
            "context_length_exceeded",
        )


def _check_prompt_logprobs(body: CompletionRequest | ChatRequest, num_tokens: int) -> None:
    count = 0
    for name, per_token in body.logprobs_per_prompt_token.items():
        if (count := count + per_token * num_tokens) > MAX_PROMPT_LOGPROBS:
            message = f"{name} would return {count:,} logprobs, and the limit is {MAX_PROMPT_LOGPROBS:,}"
            raise ApiError(400, f"{message}; lower n or logprobs, or send fewer prompts", name)
