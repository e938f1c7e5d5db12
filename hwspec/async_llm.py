"""The Python API for asyncio."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Never, Self, TypeVar

from hwspec.engine.core import Engine
from hwspec.engine.outputs import Delta, RequestOutput, Stats
from hwspec.engine.prompts import Prompt
from hwspec.engine.request import Event
from hwspec.frontend import (
    ChatOptions,
    Checked,
    Conversation,
    Frontend,
    ParamsInput,
    PromptInput,
    ToolChoice,
    Tools,
    progress_bar,
)
from hwspec.sampling.params import SamplingParams

T = TypeVar("T")


class AsyncLLM(Frontend):
    """`LLM` for asyncio, with the same options. Concurrent calls join one batch, and cancelling one aborts it.

    >>> async with AsyncLLM(model) as llm:
    ...     async for delta in llm.stream("Once upon a time"):
    ...         print(delta.text, end="")

    The constructor loads the model before it returns. Steps, tokenizing and image encoding run on other threads.
    """

    _mailbox: _Mailbox | None = None

    def __init__(self, model: str, **options: Any) -> None:
        self._load(model, options)

    async def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: ParamsInput = None,
        *,
        use_tqdm: bool = False,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **unknown: Never,
    ) -> list[RequestOutput]:
        """Complete one prompt or many, each a string, a list of token ids or a dict. Outputs are in input order."""
        checked = await asyncio.to_thread(self._read_prompts, prompts, sampling_params, tokenization_kwargs, unknown)
        return await self._complete(checked, use_tqdm)

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsInput = None,
        *,
        use_tqdm: bool = False,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **unknown: Never,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, each a list of {"role": ..., "content": ...}."""
        options = ChatOptions(
            chat_template,
            add_generation_prompt,
            continue_final_message,
            chat_template_kwargs,
            tools,
            tool_choice,
            parallel_tool_calls,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        checked = await asyncio.to_thread(self._read_chats, messages, sampling_params, unknown, options)
        return await self._complete(checked, use_tqdm)

    async def stream(
        self,
        prompt: PromptInput | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """Yield the output for one prompt or conversation as it comes. Closing or dropping the iterator aborts it."""
        options = ChatOptions(
            chat_template_kwargs=chat_template_kwargs,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        checked = await asyncio.to_thread(self._read_streamed, prompt, sampling_params, options)
        async with aclosing(self._run(await self._encode_images(checked), streams=True)) as events:
            async for _, event in events:
                if isinstance(event, Delta):
                    yield event

    async def stats(self) -> Stats:
        """Counts since the start, and the cache's use now. Waits for a step in progress."""
        return await self._call(Engine.stats)

    async def check_health(self) -> None:
        """Raise `EngineDeadError` unless every rank can take a step. Waits for a step in progress."""
        await self._call(Engine.check_health)

    async def shutdown(self) -> None:
        """Release the model. Open and later calls raise `EngineDeadError`. Safe to call twice."""
        await asyncio.to_thread(self._shutdown)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.shutdown()

    async def _complete(self, checked: Sequence[Checked], use_tqdm: bool) -> list[RequestOutput]:
        outputs: dict[int, RequestOutput] = {}
        with progress_bar(len(checked), use_tqdm) as bar:
            for wave in self._waves(checked):
                first = len(outputs)
                async with aclosing(self._run(await self._encode_images(wave), streams=False)) as events:
                    async for index, output in events:
                        assert isinstance(output, RequestOutput)
                        outputs[first + index] = output
                        bar.update()
        return [outputs[index] for index in range(len(checked))]

    async def _encode_images(self, checked: Sequence[Checked]) -> list[Checked]:
        return [(await self._encoded(prompt) if prompt.images else prompt, params) for prompt, params in checked]

    async def _encoded(self, prompt: Prompt) -> Prompt:
        rows = []
        for image in prompt.images:
            with self._encoding(prompt, image) as future:
                rows.append(await asyncio.wrap_future(future))
        return await asyncio.to_thread(self._with_rows, prompt, rows)

    async def _run(
        self, checked: Sequence[Checked], streams: bool, events: asyncio.Queue[tuple[int, Event]] | None = None
    ) -> AsyncGenerator[tuple[int, Delta | RequestOutput], None]:
        """Start the requests together, and yield each event with the index of its prompt. Closing aborts them.

        A caller that passes its own `events` queue can end the run by putting an exception on it.
        """
        events = asyncio.Queue() if events is None else events
        requests = self._requests(checked, self._sender(events), streams)
        unfinished = len(requests)
        try:
            self._loop.add(requests)
            while unfinished:
                self._loop.check_process()
                index, event = await events.get()
                if isinstance(event, Exception):
                    raise event
                unfinished -= isinstance(event, RequestOutput)
                yield index, event
        finally:
            if unfinished:
                self._loop.abort(requests)

    async def _call(self, function: Callable[[Engine], T]) -> T:
        answer: asyncio.Queue[T | Exception] = asyncio.Queue()
        self._loop.ask(function, self._sender(answer))
        if isinstance(result := await answer.get(), Exception):
            raise result
        return result

    def _sender(self, queue: asyncio.Queue[T]) -> Callable[[T], None]:
        """A function with which the engine's thread can add to a queue of the running event loop."""
        loop, mailbox = asyncio.get_running_loop(), self._mailbox
        if mailbox is None or mailbox.loop is not loop:
            mailbox = self._mailbox = _Mailbox(loop)
        return partial(mailbox.post, queue)


class _Mailbox:
    """Carries items from the engine's thread to an event loop, with one wake-up for all the items of a step.

    A wake-up for each item would pass the GIL back and forth once for every request in the batch.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._items: deque[tuple[asyncio.Queue[Any], Any]] = deque()
        self._is_due = False

    def post(self, queue: asyncio.Queue[T], item: T) -> None:
        self._items.append((queue, item))
        if not self._is_due:
            self._is_due = True
            with suppress(RuntimeError):  # the event loop has closed, so nothing waits for the item
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        # Cleared before draining: an item posted after the loop below ends must schedule another wake-up.
        self._is_due = False
        while self._items:
            queue, item = self._items.popleft()
            queue.put_nowait(item)
