"""The model as the server needs it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from weakref import WeakSet

from hwspec.async_llm import AsyncLLM
from hwspec.engine.outputs import Delta, RequestOutput, Stats
from hwspec.engine.prompts import Room, checked_salt
from hwspec.engine.request import Event
from hwspec.errors import EngineDeadError
from hwspec.frontend import ChatOptions, Checked, Read
from hwspec.server.protocol import ChatRequest, CompletionRequest, TokenizeRequest
from hwspec.text.vocabulary import Vocabulary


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
        self._chat_reader(ChatOptions(chat_template))([{"role": "user", "content": "Hello"}], self._reader.room())

    def read(self, body: CompletionRequest | ChatRequest, chat_template: str | None) -> list[Checked]:
        """Check and tokenize a request's prompts, on the caller's thread. They still lack their grammars."""
        inputs, salt = body.inputs, checked_salt(body.cache_salt)
        checked = self._tokenize(inputs, self._reader_of(body, chat_template), body.sampling_params(), len(inputs) > 1)
        return [(replace(prompt, cache_salt=salt), params) for prompt, params in checked]

    def compile(self, checked: Sequence[Checked]) -> list[Checked]:
        return self._with_grammars(checked, numbered=False)

    def load_image_processor(self) -> None:
        self._reader.images.load_processor()

    def image_bytes(self, checked: Sequence[Checked]) -> int:
        """The memory of the prompts' image files, and of their rows."""
        files = sum(len(image.picture.data) for prompt, _ in checked for image in prompt.images)
        return files + sum(self._image_bytes(prompt) for prompt, _ in checked)

    async def encode_images(self, checked: Sequence[Checked]) -> list[Checked]:
        return await self._encode_images(checked)

    def tokenize(self, body: TokenizeRequest | ChatRequest, chat_template: str | None, room: Room) -> Sequence[int]:
        """The ids that the same text or conversation has as a prompt."""
        text = body.prompt if isinstance(body, TokenizeRequest) else None
        if text == "":  # It is refused as a prompt, but has a count.
            return self._reader.encoder("/tokenize").with_special_tokens([]) if body.adds_special_tokens else []
        return self._reader_of(body, chat_template)(body.conversation or text, room).token_ids

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._reader.encoder("/detokenize").vocabulary.decode_known(self._reader.check_ids("tokens", token_ids))

    def events(self, checked: list[Checked]) -> AsyncGenerator[tuple[int, Delta | RequestOutput], None]:
        """Each prompt's deltas and then its output, with its index. Closing aborts them."""
        queue: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._queues.add(queue)
        return self._run(checked, streams=True, events=queue)

    def fail_open_calls(self, cause: str) -> None:
        """Fail every open `events` stream now, where the engine would first finish its step. Call on the event loop."""
        if self._image_encoder:
            self._image_encoder.close(cause)
        for queue in self._queues:
            queue.put_nowait((0, EngineDeadError(cause)))

    def close(self) -> None:
        """`shutdown`, for a thread that has no event loop."""
        self._shutdown()

    def _reader_of(self, body: CompletionRequest | ChatRequest | TokenizeRequest, chat_template: str | None) -> Read:
        if isinstance(body, CompletionRequest) or not body.messages:
            return partial(self._reader.read, add_special_tokens=body.adds_special_tokens)
        self._reader.template_advice = "use /v1/completions, or start the server with --chat-template"
        return self._chat_reader(body.chat_options(chat_template))

    @cached_property
    def _queues(self) -> WeakSet[asyncio.Queue[tuple[int, Event]]]:
        return WeakSet()
