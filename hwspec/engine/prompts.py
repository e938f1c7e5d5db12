"""From what callers pass to checked token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NotRequired, TypedDict

from hwspec import vllm_options
from hwspec.config import EngineConfig
from hwspec.engine.embeds import read_embeds
from hwspec.engine.images import ImageReader, images_in, shortening_advice
from hwspec.errors import InvalidInputError, PromptTooLongError
from hwspec.images.encoder import PromptImage
from hwspec.images.options import ImageConfig
from hwspec.options import refusal, refuse_unknown
from hwspec.sampling.params import SamplingParams, token_id_tuple
from hwspec.text.answers.form import AnswerForm
from hwspec.text.conversations import Renderer
from hwspec.text.encoder import Encoder
from hwspec.text.image_parts import ImagePart, ImagePlaceholders, count_images
from hwspec.text.tools.toolset import Toolset
from hwspec.text.vocabulary import Vocabulary
from hwspec.workers.info import WorkerInfo
from hwspec.workers.messages import PromptEmbeds

# Text with more characters than this per token of max_model_len is refused without spending time on tokenizing it.
MAX_CHARS_PER_TOKEN = 256
MAX_SALT_CHARS = 1024
_PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "prompt_embeds",
    "embeds_mask",
    "cache_salt",
    "multi_modal_data",
    "mm_processor_kwargs",
)


class TextPrompt(TypedDict):
    """A prompt as text: `TextPrompt(prompt="Once upon a time")`."""

    prompt: str
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    mm_processor_kwargs: NotRequired[Mapping[str, Any]]


class TokensPrompt(TypedDict):
    """A prompt as token ids: `TokensPrompt(prompt_token_ids=[504, 3575])`."""

    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    mm_processor_kwargs: NotRequired[Mapping[str, Any]]


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    text: str | None = None  # as it was given, even if it has been truncated since
    embeds: PromptEmbeds | None = None
    cache_salt: str | None = None  # only prompts with the same salt share blocks
    is_continued: bool = True  # False if the output is a message of its own, with no space from the prompt before it
    is_truncated: bool = False
    form: AnswerForm = field(default_factory=AnswerForm)
    images: tuple[PromptImage, ...] = ()  # until they are encoded, and become `embeds`


@dataclass(frozen=True)
class Room:
    """How many tokens a prompt may have."""

    num_tokens: int
    num_chars: int
    reason: str  # completes "the prompt is too long: its 300 tokens ..."
    keep_last: int | None = None  # if set, a prompt is cut to this many tokens first


class PromptReader:
    """Checks and tokenizes prompts and conversations. Nothing that passes here can fail in the engine."""

    template_advice = "pass one, or use generate"  # what the caller can do if the model has no chat template

    def __init__(
        self,
        info: WorkerInfo,
        tokenizer: Any | None,
        config: EngineConfig | None = None,
        images: ImageConfig | None = None,
    ) -> None:
        self._info, self._tokenizer = info, tokenizer
        self._ids = list(range(info.vocab_size))
        self.images = ImageReader(info, tokenizer, images or ImageConfig())
        self.vocabulary: Vocabulary | None = None
        if tokenizer is not None:
            self.vocabulary = Vocabulary(tokenizer)
            self._encoder = Encoder(tokenizer, self.vocabulary)
            self._renderer = Renderer(tokenizer, self.vocabulary, config or EngineConfig())

    def tokenizer(self, needed_for: str) -> Any:
        if self._tokenizer is None:
            config = self._info.config
            why = "skip_tokenizer_init is set" if config.skip_tokenizer_init else "the model has none: pass tokenizer="
            raise InvalidInputError(f"{needed_for} needs a tokenizer, but {why}")
        return self._tokenizer

    def encoder(self, needed_for: str) -> Encoder:
        self.tokenizer(needed_for)
        return self._encoder

    def room(self, params: SamplingParams | None = None) -> Room:
        """The room of a prompt that is to be answered with these checked `params`."""
        limit = self._info.max_model_len
        keep_last = params.truncate_prompt_tokens if params else None
        if params and keep_last == -1 and (keep_last := limit - (params.max_tokens or 1)) < 1:
            raise InvalidInputError(
                f"truncate_prompt_tokens=-1 keeps the tokens that fit beside max_tokens, and {params.max_tokens} "
                f"leaves room for none in max_model_len={limit}"
            )
        return Room(
            limit - 1, limit * MAX_CHARS_PER_TOKEN, f"leave no room for output in max_model_len={limit}", keep_last
        )

    def read(self, prompt: object, room: Room | None = None, *, add_special_tokens: bool = True) -> Prompt:
        """A string, a list of token ids, or a dict with "prompt", "prompt_token_ids" or "prompt_embeds"."""
        room = room or self.room()
        fields = _prompt_fields(prompt)
        salt = checked_salt(fields.pop("cache_salt", None))
        parts = images_in(fields.pop("multi_modal_data", None))
        options = self.images.options(fields.pop("mm_processor_kwargs", None))
        if parts:
            self.images.check_count(len(parts))
        checked = self._read_fields(fields, _uncut(room) if parts else room, add_special_tokens)
        if parts:
            checked = self._with_images(checked, parts, options, room)
        elif "prompt_embeds" not in fields:  # whose rows may be an image's
            self.images.check_absent(checked.token_ids, checked.text)
        return replace(checked, cache_salt=salt)

    def _read_fields(self, fields: Mapping[str, Any], room: Room, add_special_tokens: bool) -> Prompt:
        if "prompt_embeds" in fields or "embeds_mask" in fields:
            token_ids, embeds = read_embeds(fields, self._info)
            if room.keep_last and len(token_ids) > room.keep_last:
                raise InvalidInputError("truncate_prompt_tokens cannot cut a prompt with prompt_embeds")
            checked = replace(self._fit(token_ids, room), embeds=embeds)
        elif "prompt_token_ids" in fields:
            checked = self._fit(token_id_tuple("prompt_token_ids", fields["prompt_token_ids"]), room)
        elif not isinstance(text := fields.get("prompt"), str):
            raise refusal("a prompt", "a string or {'prompt_token_ids': [...]} or {'prompt_embeds': rows}", text)
        else:
            checked = self._read_text(text, None, room, add_special_tokens=add_special_tokens and bool(text))
        return checked

    def read_chat(
        self,
        messages: object,
        room: Room | None = None,
        toolset: Toolset | None = None,
        /,
        *,
        add_special_tokens: bool = False,
        mm_processor_kwargs: object = None,
        **template_options: Any,
    ) -> Prompt:
        """A conversation, through the tokenizer's chat template, which itself writes BOS and other special tokens."""
        tokenizer, room = self.tokenizer("chat"), room or self.room()
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise refusal("a conversation", "a non-empty list of {'role': ..., 'content': ...}", messages)
        options, num_images = self.images.options(mm_processor_kwargs), count_images(messages)
        images = ImagePlaceholders(self.images.check_count(num_images)) if num_images else None
        if not (template_options.get("chat_template") or tokenizer.chat_template):
            raise InvalidInputError(f"{self._info.config.model!r} has no chat template; {self.template_advice}")
        check_size = partial(self._check_size, room=room, noun="the conversation")
        chat, form = self._renderer.render(messages, toolset, template_options, check_size, images)
        if self.images.model:  # A processor's template may leave BOS to the tokenizer, as transformers then adds it.
            add_special_tokens |= not chat.text.startswith(tokenizer.bos_token or "")
        text_room = _uncut(room) if images else room
        prompt = self._read_text(chat.text, chat.typed, text_room, add_special_tokens=add_special_tokens)
        self.images.check_chat(prompt.token_ids, num_images)
        if images:
            prompt = self._with_images(prompt, images.in_order, options, room)
        return replace(prompt, is_continued=bool(template_options.get("continue_final_message")), form=form)

    def check_ids(self, where: str, token_ids: Sequence[int]) -> tuple[int, ...]:
        """The same ids as objects that all requests share, which takes a fifth of the memory."""
        size = self._info.vocab_size
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < size:
            token = next(token for token in token_ids if not 0 <= token < size)
            raise InvalidInputError(f"token id {token} in {where} is outside the vocabulary of {size}")
        return tuple(map(self._ids.__getitem__, token_ids))

    def _read_text(self, text: str, typed: frozenset[int] | None, room: Room, *, add_special_tokens: bool) -> Prompt:
        """`typed` is None for a plain prompt."""
        encoder, noun = self.encoder("a text prompt"), "the prompt" if typed is None else "the conversation"
        self._check_size(text, room, noun)
        # A text with far too many tokens is never tokenized whole.
        start = max(len(text) - room.num_chars, 0)
        start += encoder.start_of_tail(text[start:], room.num_tokens)
        is_far_too_long = start or len(typed or ()) > room.num_tokens
        if is_far_too_long and not (room.keep_last and room.keep_last <= room.num_tokens):
            raise PromptTooLongError(f"{noun} is too long: its tokens, more than {room.num_tokens}, {room.reason}")
        token_ids = encoder.encode(text[start:], typed and {place - start for place in typed})
        if add_special_tokens:
            token_ids = encoder.with_special_tokens(token_ids)
        return replace(self._fit(token_ids, room), text=text)

    def _with_images(
        self, prompt: Prompt, parts: Sequence[ImagePart], options: Mapping[str, Any], room: Room
    ) -> Prompt:
        if prompt.embeds:
            raise InvalidInputError("give either prompt_embeds or multi_modal_data")
        token_ids, images = self.images.expand(prompt.token_ids, parts, options, self._encoder)
        if room.keep_last and len(token_ids) > room.keep_last:
            raise InvalidInputError("truncate_prompt_tokens cannot cut a prompt with images")
        if len(token_ids) > room.num_tokens:
            of_images = sum(image.num_rows for image in images)
            raise PromptTooLongError(
                f"the prompt is too long: its {len(token_ids)} tokens, {of_images} of them for images, {room.reason}"
                + shortening_advice(images)
            )
        return replace(prompt, token_ids=self.check_ids("the prompt", token_ids), images=images)

    def _check_size(self, text: str, room: Room, noun: str) -> None:
        if len(text) > room.num_chars and not room.keep_last:
            raise PromptTooLongError(f"{noun}'s {len(text):,} characters are too long: they {room.reason}")

    def _fit(self, token_ids: Sequence[int], room: Room) -> Prompt:
        kept = token_ids[-room.keep_last :] if room.keep_last else token_ids
        if not kept:
            raise InvalidInputError("the prompt is empty")
        if len(kept) > room.num_tokens:
            raise PromptTooLongError(f"the prompt is too long: its {len(kept)} tokens {room.reason}")
        return Prompt(self.check_ids("the prompt", kept), is_truncated=len(kept) < len(token_ids))


def checked_salt(salt: object) -> str | None:
    """An empty salt is refused: it is likely a variable that was not set, and would keep nothing apart."""
    if salt is None or (isinstance(salt, str) and 0 < len(salt) <= MAX_SALT_CHARS):
        return salt
    raise refusal("cache_salt", f"a string of 1 to {MAX_SALT_CHARS} characters", salt)


def _uncut(room: Room) -> Room:
    return replace(room, keep_last=None)


def _prompt_fields(prompt: object) -> dict[str, Any]:
    if not isinstance(prompt, Mapping):
        is_ids = isinstance(prompt, list | tuple) or getattr(prompt, "ndim", None) == 1
        return {"prompt_token_ids" if is_ids else "prompt": prompt}
    if "role" in prompt:
        raise InvalidInputError("this is a chat message; pass the conversation to chat")
    fields = vllm_options.without_no_ops(prompt, vllm_options.OF_PROMPT)
    refuse_unknown(fields, _PROMPT_KEYS, "a prompt")
    return fields
