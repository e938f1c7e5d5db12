"""From what callers pass to checked token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hwspec.engine.embeds import read_embeds
from hwspec.errors import InvalidInputError, PromptTooLongError
from hwspec.options import refusal, refuse_unknown
from hwspec.sampling.params import SamplingParams, token_id_tuple
from hwspec.text.chat import ChatRenderer
from hwspec.text.detokenizer import Vocabulary
from hwspec.workers.info import WorkerInfo
from hwspec.workers.messages import PromptEmbeds

# Text with more characters than this per token of max_model_len is refused without spending time on tokenizing it.
MAX_CHARS_PER_TOKEN = 256
MAX_CHOICE_TOKENS = 2**24  # limits n times the prompt's length, since each choice has its own copy of the prompt


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    text: str | None = None
    embeds: PromptEmbeds | None = None


class PromptReader:
    """Checks and tokenizes prompts and conversations. Nothing that passes here can fail in the engine."""

    def __init__(self, info: WorkerInfo, tokenizer: Any | None) -> None:
        self._info, self._tokenizer = info, tokenizer
        self.vocabulary = None if tokenizer is None else Vocabulary(tokenizer)
        special = self.vocabulary.special.values() if self.vocabulary else ()
        self._chat = ChatRenderer(tokenizer, special, self._check_size)

    def tokenizer(self, needed_for: str) -> Any:
        if self._tokenizer is None:
            config = self._info.config
            why = "skip_tokenizer_init is set" if config.skip_tokenizer_init else "the model has none: pass tokenizer="
            raise InvalidInputError(f"{needed_for} needs a tokenizer, but {why}")
        return self._tokenizer

    def read(self, prompt: object) -> Prompt:
        """A string, {"prompt": string} or {"prompt_token_ids": ids}, or a dict with "prompt_embeds"."""
        if isinstance(prompt, Mapping):
            if "role" in prompt:
                raise InvalidInputError("this is a chat message; pass the conversation to chat")
            refuse_unknown(prompt, ("prompt", "prompt_token_ids", "prompt_embeds", "embeds_mask"), "a prompt")
            if "prompt_embeds" in prompt or "embeds_mask" in prompt:
                token_ids, embeds = read_embeds(prompt, self._info)
                return replace(self._checked(token_ids, None), embeds=embeds)
            if "prompt_token_ids" in prompt:
                return self._checked(token_id_tuple("prompt_token_ids", prompt["prompt_token_ids"]), None)
            prompt = prompt.get("prompt")
        if not isinstance(prompt, str):
            raise refusal("a prompt", "a string or {'prompt_token_ids': [...]} or {'prompt_embeds': rows}", prompt)
        return self._checked(self._encode(prompt, add_special_tokens=True) if prompt else (), prompt)

    def read_chat(self, messages: object, **template_options: Any) -> Prompt:
        """A conversation, through the tokenizer's chat template, which alone writes BOS and other special tokens."""
        tokenizer = self.tokenizer("chat")
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise refusal("a conversation", "a non-empty list of {'role': ..., 'content': ...}", messages)
        if not (template_options.get("chat_template") or tokenizer.chat_template):
            raise InvalidInputError(f"{self._info.config.model!r} has no chat template; pass one, or use generate")
        pieces = self._chat.render(messages, template_options)
        self._check_size(text := "".join(pieces))
        # Each piece is at least one token and costs a call of the tokenizer, so too many are refused before encoding.
        if len(pieces) > (limit := self._info.max_model_len):
            raise PromptTooLongError(f"the conversation is too long for max_model_len={limit} tokens")
        return self._checked(
            [token for piece in pieces for token in self._encode(piece, add_special_tokens=False)], text
        )

    def check_params(self, params: object, prompt: Prompt) -> SamplingParams:
        if not isinstance(params, SamplingParams):
            raise refusal("sampling_params", "a SamplingParams", params)
        if params.n * len(prompt.token_ids) > MAX_CHOICE_TOKENS:
            raise InvalidInputError(f"n times the prompt's tokens may be at most {MAX_CHOICE_TOKENS:,}; lower n")
        self._check_ids("stop_token_ids", params.stop_token_ids or ())
        self._check_ids("logit_bias", list(params.logit_bias or ()))
        if params.prompt_logprobs is not None and prompt.embeds and not prompt.embeds.has_token_ids:
            raise InvalidInputError("prompt_logprobs needs token ids; give prompt_token_ids and embeds_mask too")
        if params.stop:
            self.tokenizer("a stop string")
        return params

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        tokenizer = self.tokenizer("a text prompt")
        self._check_size(text)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInputError(f"the text is not valid Unicode at character {error.start}") from None
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _check_size(self, text: str) -> None:
        limit = self._info.max_model_len
        if len(text) > limit * MAX_CHARS_PER_TOKEN:
            raise PromptTooLongError(f"{len(text):,} characters are too long for max_model_len={limit} tokens")

    def _checked(self, token_ids: Sequence[int], text: str | None) -> Prompt:
        limit = self._info.max_model_len
        if not token_ids:
            raise InvalidInputError("the prompt is empty")
        if len(token_ids) >= limit:
            raise PromptTooLongError(
                f"the prompt is too long: its {len(token_ids)} tokens leave no room for output in max_model_len={limit}"
            )
        self._check_ids("the prompt", token_ids)
        return Prompt(tuple(token_ids), text)

    def _check_ids(self, where: str, token_ids: Sequence[int]) -> None:
        for token in token_ids:
            if not 0 <= token < self._info.vocab_size:
                raise InvalidInputError(
                    f"token id {token} in {where} is outside the vocabulary of {self._info.vocab_size}"
                )
