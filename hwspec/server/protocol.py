"""The bodies of requests. Types are checked here, and the ranges of sampling fields by `SamplingParams`."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from hwspec.errors import InvalidInputError
from hwspec.sampling.params import SamplingParams
from hwspec.server.errors import ApiError

MAX_N = 128
MAX_PROMPTS = 1024
MAX_MESSAGES = 16384
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids

# Fields that are accepted and ignored, since they cannot change the answer.
_IGNORED = frozenset(
    """metadata parallel_tool_calls prediction prompt_cache_key prompt_cache_options prompt_cache_retention
    safety_identifier service_tier store user""".split()  # noqa: SIM905
)
# Fields that would change the answer. Each is refused unless it has one of these values, which have no effect.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "add_special_tokens": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
}

# Without fail_fast, a long list of wrong items costs an error object for each.
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]


class _Object(BaseModel):
    """A field's `description` completes the sentence "It must be ...", in the schema and in errors."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None and cls._keeps(name, value)}

    @classmethod
    def _keeps(cls, name: str, value: object) -> bool:
        return True


class StreamOptions(_Object):
    include_usage: bool = False


class TextPart(_Object):
    type: Literal["text"]
    text: str


class Message(_Object):
    """Other fields, such as `name`, go to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = Field(
        description="a string or a list of text parts"
    )

    @model_validator(mode="before")
    @classmethod
    def _a_tool_call_needs_no_content(cls, fields: Any) -> Any:
        calls_a_tool = isinstance(fields, dict) and fields.get("tool_calls") and fields.get("content") is None
        return fields | {"content": ""} if calls_a_tool else fields

    def for_template(self) -> dict[str, Any]:
        parts = self.content
        content = parts if isinstance(parts, str) else [{"type": "text", "text": part.text} for part in parts]
        role = "system" if self.role == "developer" else self.role  # OpenAI's newer name, which few templates know
        return {**(self.model_extra or {}), "role": role, "content": content}


class Generation(_Object):
    """What both routes take."""

    model_config = ConfigDict(extra="forbid")
    default_max_tokens: ClassVar[int | None]

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    n: int = Field(1, ge=1, le=MAX_N, description=f"an integer from 1 to {MAX_N}")
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)] | None = Field(
        None, description=f"a string of 1 to {MAX_STOP_CHARS} characters, or a list of at most {MAX_STOPS} of them"
    )
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_LISTED_TOKENS)] | None = Field(
        None, description=f"a list of at most {MAX_LISTED_TOKENS} token ids"
    )
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,18}$")], float] | None = Field(
        None,
        max_length=MAX_LISTED_TOKENS,
        description=f"an object from at most {MAX_LISTED_TOKENS} token ids to numbers",
    )
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    speculative: bool | None = None

    @classmethod
    def _keeps(cls, name: str, value: object) -> bool:
        if name in cls.model_fields:
            if isinstance(value, dict) and len(value) > MAX_LISTED_TOKENS:  # or pydantic may build an error for each
                raise ApiError(400, f"{name} may have at most {MAX_LISTED_TOKENS} entries", name)
            return True
        if name in _IGNORED or value in _UNSUPPORTED.get(name, ()):
            return False
        name = name[:100]
        nearest = [] if name in _UNSUPPORTED else difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=0.8)
        hint = f"did you mean {nearest[0]!r}?" if nearest else "remove it"
        raise ApiError(400, f"the field {name!r} is not supported; {hint}", name, "unsupported_parameter")

    @property
    def inputs(self) -> list[Any]:
        """The prompts, or the one conversation, as `LLM` takes them."""
        raise NotImplementedError

    @property
    def num_choices(self) -> int:
        return self.n

    @property
    def token_limit(self) -> int | None:
        """The most new tokens, if the client said."""
        return self.max_tokens

    def sampling_params(self) -> SamplingParams:
        given = {name: getattr(self, name) for name in SamplingParams.names() if name in self.model_fields_set}
        given["logit_bias"] = {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        given["max_tokens"] = self.default_max_tokens if self.token_limit is None else self.token_limit
        try:
            return SamplingParams(**given | self._own_params())
        except InvalidInputError as error:  # its message starts with the field's name
            name = str(error).partition(" ")[0]
            raise ApiError(400, str(error), name if name in given else None) from None

    def _own_params(self) -> dict[str, Any]:
        raise NotImplementedError


class CompletionRequest(Generation):
    default_max_tokens = 16

    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(max_length=MAX_PROMPTS, fail_fast=True)]
        | Annotated[list[TokenIds], Field(max_length=MAX_PROMPTS, fail_fast=True)]
    ) = Field(description=f"a string, a list of token ids, or a list of at most {MAX_PROMPTS} of either")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS, description=f"an integer from 0 to {MAX_LOGPROBS}")
    max_tokens: int | None = Field(None, ge=0, description="an integer of at least 0")

    @property
    def inputs(self) -> list[Any]:
        return [prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt} for prompt in self._prompts]

    @property
    def num_choices(self) -> int:
        return self.n * len(self._prompts)

    @property
    def _prompts(self) -> list[Any]:
        prompt = self.prompt
        return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]

    def _own_params(self) -> dict[str, Any]:
        own = {"prompt_logprobs": self.logprobs if self.echo else None}
        # The engine cannot end a request without a token, so for max_tokens=0 one is generated and left out of the
        # answer.
        return own | {"max_tokens": 1} if self.max_tokens == 0 else own


class ChatRequest(Generation):
    default_max_tokens = None

    messages: list[Message] = Field(
        min_length=1, max_length=MAX_MESSAGES, fail_fast=True, description=f"a list of 1 to {MAX_MESSAGES} messages"
    )
    max_completion_tokens: int | None = Field(None, ge=1, description="an integer of at least 1")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS, description=f"an integer from 0 to {MAX_LOGPROBS}")
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # Only booleans: a string would reach the template with its special tokens intact, and could forge a turn or replace
    # the template.
    chat_template_kwargs: dict[str, bool] | None = Field(None, description="an object of true or false values")

    @property
    def inputs(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def _own_params(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return {"logprobs": self.top_logprobs if self.logprobs else None}
