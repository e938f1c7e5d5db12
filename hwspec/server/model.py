"""The model as the server needs it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from functools import cached_property
from weakref import WeakSet

from hwspec.async_llm import AsyncLLM
from hwspec.engine.outputs import Delta, RequestOutput, Stats
from hwspec.engine.prompts import Prompt
from hwspec.engine.request import Event
from hwspec.errors import EngineDeadError
from hwspec.frontend import Checked
from hwspec.server.protocol import ChatRequest, Generation
from hwspec.text.detokenizer import Vocabulary


class ServedLLM(AsyncLLM):
    """An `AsyncLLM` with what a server needs and the public API lacks.

    It checks prompts before they run, yields deltas together with outputs, and reports its state without waiting for a
    step.
    """

    @property
    def vocabulary(self) -> Vocabulary | None:
        return self._reader.vocabulary

    @property
    def is_busy(self) -> bool:
        """Whether `check_health` may have to wait for a step."""
        return self._loop.is_busy

    def check_alive(self) -> None:
        """Raise if the engine is known to have ended. No rank is asked."""
        self._loop.check_alive()

    def snapshot(self) -> Stats:
        return self._loop.snapshot()

    def check_template(self, chat_template: str) -> None:
        self._chat_reader(chat_template, True, False, None)([{"role": "user", "content": "Hello"}])

    def read(self, body: Generation, chat_template: str | None) -> list[Checked]:
        """Check and tokenize a request's prompts, on the caller's thread."""
        inputs = body.inputs
        read: Callable[[object], Prompt] = self._reader.read
        if isinstance(body, ChatRequest):
            options = body.add_generation_prompt, body.continue_final_message, body.chat_template_kwargs
            read = self._chat_reader(chat_template, *options)
        return self._read(inputs, read, body.sampling_params(), numbered=len(inputs) > 1)

    def events(self, checked: list[Checked]) -> AsyncGenerator[tuple[int, Delta | RequestOutput], None]:
        """Each prompt's deltas and then its output, with its index. Closing aborts them."""
        queue: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._queues.add(queue)
        return self._run(checked, streams=True, events=queue)

    def fail_open_calls(self, cause: str) -> None:
        """Fail every open `events` stream now, where the engine would first finish its step. Call on the event loop."""
        for queue in self._queues:
            queue.put_nowait((0, EngineDeadError(cause)))

    def close(self) -> None:
        """`shutdown`, for a thread that has no event loop."""
        self._shutdown()

    @cached_property
    def _queues(self) -> WeakSet[asyncio.Queue[tuple[int, Event]]]:
        return WeakSet()
