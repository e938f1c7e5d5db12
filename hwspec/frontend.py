"""What `LLM` and `AsyncLLM` share: starting the engine, and turning a call's arguments into checked requests."""

from __future__ import annotations

import itertools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from tqdm.auto import tqdm

from hwspec import vllm_options
from hwspec.assembly import assemble
from hwspec.config import EngineConfig
from hwspec.engine.core import Engine
from hwspec.engine.loop import EngineLoop
from hwspec.engine.params import check_pair, read_params
from hwspec.engine.prompts import Prompt, Room
from hwspec.engine.request import Event, Request
from hwspec.errors import InvalidInputError
from hwspec.executor.base import BaseExecutor
from hwspec.images.encoder import ImageEncoder, PromptImage
from hwspec.images.options import ImageConfig
from hwspec.options import is_integer, refusal, refuse_unknown
from hwspec.sampling.grammars.params import structure_of
from hwspec.sampling.params import SamplingParams
from hwspec.text.answers.form import AnswerForm
from hwspec.text.tokenizer import find_tokenizer
from hwspec.text.tools.toolset import Toolset, read_toolset
from hwspec.workers.info import WorkerInfo

PromptInput = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
ParamsInput = SamplingParams | Sequence[SamplingParams] | None
Checked = tuple[Prompt, SamplingParams]
Read = Callable[[object, Room], Prompt]
Tools = Sequence[Mapping[str, Any] | Callable[..., Any]]
ToolChoice = str | Mapping[str, Any]

MAX_WAVE_BYTES = 2**30  # of the images' rows that one call has in the engine at a time

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChatOptions:
    """The arguments of `chat` that say how a conversation becomes a prompt."""

    chat_template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    tools: object = None
    tool_choice: object = None
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False
    mm_processor_kwargs: Mapping[str, Any] | None = None

    def toolset(self) -> Toolset | None:
        return read_toolset(self.tools, self.tool_choice, self.parallel_tool_calls)

    def for_template(self) -> dict[str, Any]:
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise refusal("chat_template_kwargs", "a dict", self.chat_template_kwargs)
        options = {
            "chat_template": self.chat_template,
            "add_generation_prompt": self.add_generation_prompt and not self.continue_final_message,
            "continue_final_message": self.continue_final_message,
            **(self.chat_template_kwargs or {}),
        }
        reserved = {"self", "cls", "messages", "room", "tokenizer", "add_special_tokens", "mm_processor_kwargs"}
        if taken := options.keys() & (reserved | {"tools"} if self.tools else reserved):
            raise InvalidInputError(f"chat_template_kwargs cannot set {min(taken)!r}")
        return options


class Frontend:
    """An engine on its own thread. A subclass adds the ways to wait for it."""

    @classmethod
    def from_executor(cls, executor: BaseExecutor, **engine_options: Any) -> Self:
        """Run on an executor of your own making, which the new object then owns."""
        if not isinstance(executor, BaseExecutor):
            raise refusal("executor", "a BaseExecutor, such as LocalExecutor(worker)", executor)
        images, engine_options = ImageConfig.split_off(engine_options)
        engine_options = vllm_options.without_no_ops(engine_options, vllm_options.OF_LLM)
        refuse_unknown(engine_options, [*EngineConfig.names(), *images.names()], f"{cls.__name__}.from_executor")
        if executor.has_owner:
            raise InvalidInputError("this executor already belongs to an LLM; make a new one")
        llm = cls.__new__(cls)
        llm._start(executor, EngineConfig(**engine_options), images)
        return llm

    def describe(self) -> WorkerInfo:
        """The settings in force, with every default resolved."""
        return self._info

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of a request that brings none, to change and pass. A checkpoint supplies no defaults."""
        return SamplingParams()

    def get_tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return self._reader.tokenizer("get_tokenizer()")

    def _load(self, model: str, options: Mapping[str, Any]) -> None:
        images, options = ImageConfig.split_off(options)
        self._start(*assemble(model, options), images, has_files=True)

    def _start(
        self, executor: BaseExecutor, config: EngineConfig, images: ImageConfig, has_files: bool = False
    ) -> None:
        executor.has_owner = True
        try:
            engine = Engine(executor, config, find_tokenizer(executor.describe().config), images)
            if has_files and (error := engine.reader.images.config_error):
                raise error
        except BaseException:
            executor.shutdown()
            raise
        self._info, self._reader = engine.info, engine.reader
        self._constraints = engine.constraints
        self._has_logged_prediction = False
        self._request_ids = itertools.count()
        self._loop = EngineLoop(engine)
        self._image_encoder = ImageEncoder(model) if (model := self._reader.images.model) else None
        # This also runs on garbage collection and at exit.
        self._shutdown = weakref.finalize(self, _shut_down, self._loop, self._image_encoder)

    def _read_prompts(
        self, prompts: object, params: ParamsInput, tokenization: object, unknown: Mapping[str, object]
    ) -> list[Checked]:
        _refuse_arguments(vllm_options.without_no_ops(unknown, vllm_options.OF_GENERATE), "generate")
        read = partial(self._reader.read, add_special_tokens=_adds_special_tokens(tokenization))
        if _is_token_ids(prompts) or isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            return self._read([prompts], read, params)
        return self._read(list(prompts), read, params)

    def _read_chats(
        self, messages: Sequence[Any], params: ParamsInput, unknown: Mapping[str, object], options: ChatOptions
    ) -> list[Checked]:
        _refuse_arguments(vllm_options.without_no_ops(unknown, vllm_options.OF_CHAT), "chat")
        many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        return self._read(messages if many else [messages], self._chat_reader(options), params)

    def _read_streamed(self, prompt: object, params: SamplingParams | None, options: ChatOptions) -> list[Checked]:
        read: Read = self._reader.read
        if isinstance(prompt, list | tuple) and not _is_token_ids(prompt):
            if any(isinstance(item, str | list | tuple) for item in prompt):
                raise InvalidInputError("stream takes one prompt or one conversation; generate takes several")
            read = self._chat_reader(options)
        elif options != ChatOptions():
            raise InvalidInputError(
                "tools and chat_template_kwargs need a conversation, not a plain prompt; such a prompt takes "
                "mm_processor_kwargs as a key"
            )
        return self._read([prompt], read, params, numbered=False)

    def _chat_reader(self, options: ChatOptions) -> Read:
        toolset = options.toolset()
        read = partial(
            self._reader.read_chat,
            add_special_tokens=options.add_special_tokens,
            mm_processor_kwargs=options.mm_processor_kwargs,
            **options.for_template(),
        )
        return lambda messages, room: read(messages, room, toolset)

    def _read(self, inputs: Sequence[object], read: Read, params: ParamsInput, numbered: bool = True) -> list[Checked]:
        """Make all of `inputs` ready to run. With `numbered`, an error names the index of its prompt."""
        checked = self._tokenize(inputs, read, params, numbered)
        if len(checked) > 1:  # Images are encoded wave by wave, and a damaged one must show before anything runs.
            _decode_images(checked)
        return self._with_grammars(checked, numbered)

    def _tokenize(self, inputs: Sequence[object], read: Read, params: ParamsInput, numbered: bool) -> list[Checked]:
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
        copies: dict[int, SamplingParams] = {}  # by the `id` of what was given, which many prompts may share
        for index, (item, item_params) in enumerate(zip(inputs, each, strict=True)):
            with _naming_prompt(index if numbered else None):
                if id(item_params) not in copies:
                    copies[id(item_params)] = read_params(item_params, self._reader, self._info)
                copy = copies[id(item_params)]
                prompt = read(item, self._reader.room(copy))
                check_pair(prompt, copy)
            if structure := structure_of(copy.structured_outputs):
                prompt = replace(prompt, form=prompt.form.structured(structure.json))
            checked.append((prompt, copy))
        if any(copy.prediction for copy in copies.values()):
            self._note_prediction()
        return checked

    def _with_grammars(self, checked: Sequence[Checked], numbered: bool) -> list[Checked]:
        constrained: dict[tuple[int, AnswerForm], SamplingParams] = {}
        for index, (prompt, params) in enumerate(checked):
            if (id(params), prompt.form) not in constrained:
                with _naming_prompt(index if numbered else None):
                    constrained[id(params), prompt.form] = self._constraints.apply(params, prompt.form)
        return [(prompt, constrained[id(params), prompt.form]) for prompt, params in checked]

    def _image_bytes(self, prompt: Prompt) -> int:
        """The memory that a prompt's images take once they are encoded."""
        return 4 * self._info.hidden_size * sum(image.num_rows for image in prompt.images)

    def _waves(self, checked: Sequence[Checked]) -> Iterator[list[Checked]]:
        """The prompts in groups that run one after another, since the rows of a data set's images would fill memory."""
        wave: list[Checked] = []
        num_bytes = 0
        for prompt, params in checked:
            if num_bytes and num_bytes + self._image_bytes(prompt) > MAX_WAVE_BYTES:
                yield wave
                wave, num_bytes = [], 0
            wave.append((prompt, params))
            num_bytes += self._image_bytes(prompt)
        yield wave

    def _encoding(self, prompt: Prompt, image: PromptImage) -> AbstractContextManager[Future[np.ndarray]]:
        assert self._image_encoder is not None  # otherwise the prompt would have been refused
        return self._image_encoder.encoding(image, prompt.cache_salt)

    def _with_rows(self, prompt: Prompt, rows: Sequence[np.ndarray]) -> Prompt:
        """The prompt with these rows in place of its images."""
        return replace(prompt, images=(), embeds=self._reader.images.embeds(prompt.token_ids, rows)) if rows else prompt

    def _note_prediction(self) -> None:
        if not (self._info.speculation or self._has_logged_prediction):
            self._has_logged_prediction = True
            logger.warning("A prediction goes unused without a speculative_config, such as {'method': 'free'}.")

    def _requests(
        self, checked: Sequence[Checked], deliver: Callable[[tuple[int, Event]], None], streams: bool
    ) -> list[Request]:
        """The engine's thread will call `deliver` with each event and the index of its prompt."""

        def notify(index: int, event: Event) -> None:
            deliver((index, event))

        caller = object()
        return [
            Request(str(next(self._request_ids)), prompt, params, partial(notify, index), streams, caller)
            for index, (prompt, params) in enumerate(checked)
        ]


def progress_bar(total: int, wanted: bool) -> tqdm:
    """A progress bar that is shown only on a terminal."""
    return tqdm(total=total, desc="Generating", unit=" prompts", leave=False, disable=None if wanted else True)


def _shut_down(loop: EngineLoop, image_encoder: ImageEncoder | None) -> None:
    if image_encoder:
        image_encoder.close()
    loop.shutdown()


def _decode_images(checked: Sequence[Checked]) -> None:
    seen = set()
    for index, (prompt, _) in enumerate(checked):
        for image in prompt.images:
            if image.digest not in seen:
                seen.add(image.digest)
                with _naming_prompt(index):
                    image.picture.decode()


@contextmanager
def _naming_prompt(index: int | None) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise type(error)(str(error) if index is None else f"prompt {index}: {error}") from error.__cause__


def _is_token_ids(value: Any) -> bool:
    """Whether it is one prompt's ids, and not several prompts."""
    if isinstance(value, list | tuple):
        return bool(value) and is_integer(value[0])
    return getattr(value, "ndim", None) == 1 and _is_token_ids(value[:1].tolist())


def _adds_special_tokens(tokenization_kwargs: object) -> bool:
    if not isinstance(tokenization_kwargs, Mapping | None):
        raise refusal("tokenization_kwargs", "a dict", tokenization_kwargs)
    refuse_unknown(tokenization_kwargs or (), ["add_special_tokens"], "tokenization_kwargs")
    adds = (tokenization_kwargs or {}).get("add_special_tokens", True)
    if not isinstance(adds, bool):
        raise refusal("add_special_tokens", "True or False", adds)
    return adds


def _refuse_arguments(unknown: Mapping[str, object], method: str) -> None:
    if misplaced := [name for name in unknown if name in SamplingParams.names()]:
        raise InvalidInputError(f"{method} has no option {misplaced[0]!r}; pass SamplingParams({misplaced[0]}=...)")
    refuse_unknown(unknown, ("sampling_params", "use_tqdm"), method)
