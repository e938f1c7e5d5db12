"""What `LLM` and `AsyncLLM` share: starting the engine, and turning a call's arguments into checked requests."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from tqdm.auto import tqdm

from hwspec.config import EngineConfig
from hwspec.engine.core import Engine
from hwspec.engine.loop import EngineLoop
from hwspec.engine.prompts import Prompt
from hwspec.engine.request import Event, Request
from hwspec.errors import InvalidInputError
from hwspec.executor.base import BaseExecutor
from hwspec.options import refusal, refuse_unknown
from hwspec.sampling.params import SamplingParams
from hwspec.text.tokenizer import find_tokenizer
from hwspec.workers.info import WorkerInfo

PromptInput = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
ParamsInput = SamplingParams | Sequence[SamplingParams] | None
Checked = tuple[Prompt, SamplingParams]


class Frontend:
    """An engine on its own thread. A subclass adds the ways to wait for it."""

    @classmethod
    def from_executor(cls, executor: BaseExecutor, **engine_options: Any) -> Self:
        """Run on an executor of your own making, which the new object then owns."""
        if not isinstance(executor, BaseExecutor):
            raise refusal("executor", "a BaseExecutor, such as LocalExecutor(worker)", executor)
        refuse_unknown(engine_options, EngineConfig.names(), f"{cls.__name__}.from_executor")
        if executor.has_owner:
            raise InvalidInputError("this executor already belongs to an LLM; make a new one")
        llm = cls.__new__(cls)
        llm._start(executor, EngineConfig(**engine_options))
        return llm

    def describe(self) -> WorkerInfo:
        """The settings in force, with every default resolved."""
        return self._info

    def get_tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return self._reader.tokenizer("get_tokenizer()")

    def _start(self, executor: BaseExecutor, config: EngineConfig) -> None:
        executor.has_owner = True
        try:
            engine = Engine(executor, config, find_tokenizer(executor.describe().config))
        except BaseException:
            executor.shutdown()
            raise
        self._info, self._reader = engine.info, engine.reader
        self._request_ids = itertools.count()
        self._loop = EngineLoop(engine)
        self._shutdown = weakref.finalize(self, self._loop.shutdown)  # also runs on garbage collection and at exit

    def _read_prompts(self, prompts: object, params: ParamsInput, unknown: Mapping[str, object]) -> list[Checked]:
        _refuse_arguments(unknown, "generate")
        if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping):
            return self._read(list(prompts), self._reader.read, params)
        return self._read([prompts], self._reader.read, params)

    def _read_chats(
        self, messages: Sequence[Any], params: ParamsInput, unknown: Mapping[str, object], *template: Any
    ) -> list[Checked]:
        _refuse_arguments(unknown, "chat")
        many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        return self._read(messages if many else [messages], self._chat_reader(*template), params)

    def _read_streamed(self, prompt: object, params: SamplingParams | None) -> list[Checked]:
        read = self._reader.read
        if isinstance(prompt, list | tuple):
            if any(isinstance(item, str) for item in prompt):
                raise InvalidInputError("stream takes one prompt or one conversation; generate takes several")
            read = partial(self._reader.read_chat, add_generation_prompt=True)
        return self._read([prompt], read, params, numbered=False)

    def _chat_reader(
        self,
        chat_template: str | None,
        add_generation_prompt: bool,
        continue_final_message: bool,
        chat_template_kwargs: Mapping[str, Any] | None,
    ) -> Callable[[object], Prompt]:
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise refusal("chat_template_kwargs", "a dict", chat_template_kwargs)
        options = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }
        if taken := options.keys() & {"self", "messages"}:
            raise InvalidInputError(f"chat_template_kwargs cannot set {min(taken)!r}")
        return partial(self._reader.read_chat, **options)

    def _read(
        self, inputs: Sequence[object], read: Callable[[object], Prompt], params: ParamsInput, numbered: bool = True
    ) -> list[Checked]:
        """Check and tokenize all of `inputs`. With `numbered`, an error names the index of its prompt."""
        self._loop.check_alive()
        each = (
            params
            if isinstance(params, list | tuple)
            else [SamplingParams() if params is None else params] * len(inputs)
        )
        if len(each) != len(inputs):
            raise InvalidInputError(
                f"{len(inputs)} prompts came with {len(each)} sampling_params; give one, or one each"
            )
        checked = []
        for index, (item, item_params) in enumerate(zip(inputs, each, strict=True)):
            try:
                prompt = read(item)
                checked.append((prompt, self._reader.check_params(item_params, prompt)))
            except InvalidInputError as error:
                raise type(error)(f"prompt {index}: {error}" if numbered else str(error)) from error.__cause__
        return checked

    def _requests(
        self, checked: Sequence[Checked], deliver: Callable[[tuple[int, Event]], None], streams: bool
    ) -> list[Request]:
        """The engine's thread will call `deliver` with each event and the index of its prompt."""

        def notify(index: int, event: Event) -> None:
            deliver((index, event))

        return [
            Request(str(next(self._request_ids)), prompt, params, partial(notify, index), streams)
            for index, (prompt, params) in enumerate(checked)
        ]


def progress_bar(total: int, wanted: bool) -> tqdm:
    """A progress bar that is shown only on a terminal."""
    return tqdm(total=total, desc="Generating", unit=" prompts", leave=False, disable=None if wanted else True)


def _refuse_arguments(unknown: Mapping[str, object], method: str) -> None:
    if misplaced := [name for name in unknown if name in SamplingParams.names()]:
        raise InvalidInputError(f"{method} has no option {misplaced[0]!r}; pass SamplingParams({misplaced[0]}=...)")
    refuse_unknown(unknown, ("sampling_params", "use_tqdm"), method)
