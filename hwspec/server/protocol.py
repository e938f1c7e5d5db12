"""Each route's body. Types are checked here, and the ranges of sampling fields by `SamplingParams`."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from hwspec.errors import InvalidInputError
from hwspec.frontend import ChatOptions
from hwspec.sampling.params import MAX_BAD_WORDS, SamplingParams
from hwspec.server.body import MAX_LISTED_TOKENS, Body, JsonObject
from hwspec.server.errors import ApiError, wrong

MAX_N = 128
MAX_PROMPTS = 1024
MAX_MESSAGES = 16384
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_ALLOWED_TOKENS = 2**19
NO_SEED = -1  # as llama.cpp's clients send it

# Without fail_fast, a long list of wrong items costs an error object for each.
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]

_CONTENT_UNLESS_ASSISTANT: dict[str, Any] = {
    "anyOf": [
        {"required": ["content"], "properties": {"content": {"type": ["string", "array"]}}},
        {"properties": {"role": {"const": "assistant"}}},
    ]
}


class StreamOptions(JsonObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class TextPart(JsonObject):
    type: Literal["text"]
    text: str


class RefusalPart(JsonObject):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(JsonObject):
    url: str = Field(description="a data: URL")
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(JsonObject):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class Prediction(JsonObject):
    type: Literal["content"] = "content"
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Message(JsonObject):
    """Other fields, such as `name` and `tool_calls`, go to the chat template."""

    model_config = ConfigDict(extra="allow", json_schema_extra=_CONTENT_UNLESS_ASSISTANT)

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[list[TextPart | RefusalPart | ImagePart], Field(fail_fast=True)] | None = Field(
        None, description="a string or a list of text parts and image_url parts"
    )

    def for_template(self) -> dict[str, Any]:
        content = [_fields_of(part) for part in self.content] if isinstance(self.content, list) else self.content
        role = "system" if self.role == "developer" else self.role  # OpenAI's newer name, which few templates know
        return {**(self.model_extra or {}), "role": role, "content": content}


def _fields_of(part: JsonObject) -> dict[str, Any]:
    return part.model_dump() if isinstance(part, ImagePart) else vars(part)


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
_MESSAGES = f"a list of 1 to {MAX_MESSAGES} messages"


class _Text(Body):
    """A body with text to tokenize."""

    add_special_tokens: bool | None = None

    @property
    def adds_special_tokens(self) -> bool:
        return self.add_special_tokens is not False


class _Conversation(_Text):
    """A body that may have messages."""

    messages: Messages | None = Field(None, description=_MESSAGES)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # Only booleans: a string would reach the template with its special tokens intact, and could forge a turn or replace
    # the template.
    chat_template_kwargs: dict[str, bool] | None = Field(None, description="an object of true or false values")
    reasoning_effort: Effort | None = None
    tools: list[Any] | None = Field(None, description="a list of tools")
    tool_choice: str | dict[str, Any] | None = Field(None, description="'none', 'auto', 'required' or a function")
    parallel_tool_calls: bool = True
    mm_processor_kwargs: dict[str, Any] | None = Field(None, description="an object")

    @model_validator(mode="after")
    def _only_an_assistant_needs_no_content(self) -> Self:
        for index, message in enumerate(self.messages or ()):
            if message.content is None and message.role != "assistant":
                raise ApiError(400, f"messages[{index}].content is required", f"messages[{index}].content")
        return self

    @property
    def conversation(self) -> list[dict[str, Any]]:
        return [message.for_template() for message in self.messages or ()]

    def chat_options(self, chat_template: str | None) -> ChatOptions:
        effort = self.reasoning_effort
        thinking = {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}
        return ChatOptions(
            chat_template=chat_template,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs={**thinking, **(self.chat_template_kwargs or {})},
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            add_special_tokens=self.adds_special_tokens,
            mm_processor_kwargs=self.mm_processor_kwargs,
        )

    @property
    def adds_special_tokens(self) -> bool:
        """A chat template writes its own, so for messages they are added only if asked for."""
        return not self.messages if self.add_special_tokens is None else self.add_special_tokens


class TokenizeRequest(_Conversation):
    prompt: str | None = None
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError(400, "give either prompt or messages", "prompt")
        if self.tools and not self.messages:
            raise ApiError(400, "tools needs messages", "tools")
        return self


class DetokenizeRequest(Body):
    tokens: TokenIds = Field(description="a list of token ids")


class Generation(_Text):
    """What both routes that generate take."""

    default_max_tokens: ClassVar[int | None]

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str | None = None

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
    allowed_token_ids: Annotated[TokenIds, Field(max_length=MAX_ALLOWED_TOKENS)] | None = Field(
        None, description=f"a list of at most {MAX_ALLOWED_TOKENS} token ids"
    )
    bad_words: Annotated[list[str], Field(max_length=MAX_BAD_WORDS, fail_fast=True)] | None = Field(
        None, description=f"a list of at most {MAX_BAD_WORDS} strings"
    )
    truncate_prompt_tokens: int | None = None
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS, description=f"an integer from 0 to {MAX_LOGPROBS}")
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    speculative: bool | None = None
    structured_outputs: dict[str, Any] | None = Field(None, description="an object such as {'json': schema}")
    response_format: dict[str, Any] | None = Field(None, description="an object with a type")
    prediction: Prediction | str | None = Field(None, description="{'type': 'content', 'content': text}")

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

    @property
    def logprobs_per_prompt_token(self) -> dict[str, int]:
        """How many logprobs the answer has for each token of a prompt, by the field that asks for them."""
        return {} if self.prompt_logprobs is None else {"prompt_logprobs": self.prompt_logprobs + 1}

    def sampling_params(self) -> SamplingParams:
        given = {name: getattr(self, name) for name in SamplingParams.names() if name in self.model_fields_set}
        given["logit_bias"] = {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        given["max_tokens"] = self.default_max_tokens if self.token_limit is None else self.token_limit
        given["structured_outputs"] = self._structure()
        given["prediction"] = self.prediction.text if isinstance(self.prediction, Prediction) else self.prediction
        if self.seed == NO_SEED:
            del given["seed"]
        if self.top_p == 0:  # OpenAI allows it. It keeps the likeliest token alone, so the request is made greedy.
            del given["top_p"]
        try:
            params = SamplingParams(**given | self._own_params())
        except InvalidInputError as error:  # its message starts with the field's name
            name = str(error).partition(" ")[0].partition(".")[0]
            raise ApiError(400, str(error), name if name in given else None) from None
        if self.top_p == 0:
            params.temperature = 0
        return params

    def _structure(self) -> dict[str, Any] | None:
        """`structured_outputs`, or `response_format` in its terms."""
        given = {name: value for name, value in (self.structured_outputs or {}).items() if value is not None}
        match self.response_format:
            case None | {"type": "text"}:
                return given or None
            case {"type": "json_object"}:
                own = {"json_object": True}
            case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
                own = {"json": schema}
            case other:
                expected = "of the type 'text', 'json_object', or 'json_schema' with json_schema.schema"
                raise wrong("response_format", expected, other)
        if given.keys() - {"whitespace_pattern", "disable_any_whitespace"}:
            raise ApiError(400, "give either response_format or structured_outputs", "response_format")
        return given | own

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

    @property
    def logprobs_per_prompt_token(self) -> dict[str, int]:
        return {name: (top + 1) * self.n for name, top in self._prompt_tops.items()}

    @property
    def _prompt_tops(self) -> dict[str, int]:
        tops = {"echo": self.logprobs if self.echo else None, "prompt_logprobs": self.prompt_logprobs}
        return {name: top for name, top in tops.items() if top is not None}

    def _own_params(self) -> dict[str, Any]:
        own = {"prompt_logprobs": max(self._prompt_tops.values(), default=None)}
        # The engine cannot end a request without a token. So for max_tokens=0 it generates one, for one choice, which
        # is left out of the answer.
        return own | {"max_tokens": 1, "n": 1, "logprobs": None} if self.max_tokens == 0 else own


class ChatRequest(_Conversation, Generation):
    default_max_tokens = None

    messages: Messages = Field(description=_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1, description="an integer of at least 1")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS, description=f"an integer from 0 to {MAX_LOGPROBS}")

    @property
    def inputs(self) -> list[Any]:
        return [self.conversation]

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def _own_params(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return {"logprobs": self.top_logprobs if self.logprobs else None}
