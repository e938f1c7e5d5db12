"""What one request asks for."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self, TypeVar

from hwspec import vllm_options
from hwspec.errors import InvalidInputError
from hwspec.options import Options, is_integer, refusal, refuse_unknown
from hwspec.sampling.grammars.compiler import Grammar
from hwspec.sampling.grammars.params import StructuredOutputsParams, checked_structure

MAX_CHOICES = 16384
MAX_LOGPROBS = 256
MAX_STOP_STRINGS = 256
MAX_STOP_STRING_CHARS = 4096
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARS = 256
MAX_LOGIT_BIAS = 1e9
MAX_PREDICTION_CHARS = 2**20
# Lower temperatures count as greedy: dividing by them could overflow, and noise would only break exact ties.
GREEDY_BELOW = 1e-6

P = TypeVar("P", bound="SamplingParams")


@dataclass(frozen=True)
class TokenRules:
    """What a request means in token ids, where only the tokenizer can say."""

    eos_token_ids: tuple[int, ...] = ()  # the tokenizer's own included, which a worker does not know
    bad_words: tuple[tuple[int, ...], ...] = ()  # the tokens of each way to write a bad word
    stop_string_tokens: frozenset[int] = frozenset()  # the special tokens that are spelled out in a stop string
    special_stop_tokens: tuple[int, ...] = ()  # those of `stop_token_ids` that have no text, which no grammar knows
    grammar: Grammar | None = None
    prediction: tuple[int, ...] = ()


@dataclass(kw_only=True)
class SamplingParams(Options, metaclass=vllm_options.TakesVllmOptions):
    """How to choose a request's tokens and when to stop. Names and defaults follow vLLM's; see `docs/api.md`.

    >>> params = SamplingParams(temperature=0.7, seed=1)
    >>> params.max_tokens = 128

    A request checks the fields again and keeps a copy, so a later change does not reach it.
    """

    _rules: ClassVar[TokenRules] = TokenRules()  # A request's copy has its own. As a field, `asdict` would show it.

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1: no limit
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16  # None: up to the context limit
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None  # a tuple once checked
    stop_token_ids: Sequence[int] | None = None  # a tuple once checked
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None  # a tuple once checked
    bad_words: Sequence[str] | None = None  # a tuple once checked
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None  # -1: as many as fit
    speculative: bool = True
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None  # never a dict once checked
    prediction: str | None = None  # what the answer will mostly be; it only gives drafts

    def __post_init__(self) -> None:
        self._check_integer("n", 1, MAX_CHOICES)
        self._check_number("temperature", 0, 1e6)
        self._check_number("top_p", 0, 1, above_low=True)
        self._check_integer("top_k", -1)
        self._check_number("min_p", 0, 1)
        self._check_integer("seed")
        if self.max_tokens is not None:
            self._check_integer("max_tokens", 1)
        self._check_integer("min_tokens", 0, self.max_tokens or math.inf)
        self._check_number("presence_penalty", -2, 2)
        self._check_number("frequency_penalty", -2, 2)
        self._check_number("repetition_penalty", 1e-6, 1e6)
        self._check_integer("logprobs", 0, MAX_LOGPROBS)
        self._check_integer("prompt_logprobs", 0, MAX_LOGPROBS)
        self._check_flags("include_stop_str_in_output", "ignore_eos", "skip_special_tokens", "speculative")
        self._set("stop", _stop_strings(self.stop))
        self._set("stop_token_ids", token_id_tuple("stop_token_ids", self.stop_token_ids))
        self._set("logit_bias", _logit_bias(self.logit_bias))
        self._set("allowed_token_ids", _allowed_token_ids(self.allowed_token_ids))
        self._set("bad_words", _bad_words(self.bad_words))
        if self.truncate_prompt_tokens == 0:
            raise refusal("truncate_prompt_tokens", "an integer of at least 1, or -1", 0)
        self._check_integer("truncate_prompt_tokens", -1)
        self._set("structured_outputs", checked_structure(self.structured_outputs))
        if not isinstance(self.prediction, str | None) or len(self.prediction or "") > MAX_PREDICTION_CHARS:
            raise refusal("prediction", f"a string of at most {MAX_PREDICTION_CHARS:,} characters", self.prediction)

    @staticmethod
    def _vllm_no_ops(given: Mapping[str, Any]) -> vllm_options.NoOps:
        return {**vllm_options.OF_SAMPLING_PARAMS, "best_of": (given.get("n", 1),)}

    def __setattr__(self, name: str, value: object) -> None:
        """A misspelled field is refused, since setting it would change nothing."""
        if name not in self.__dataclass_fields__:
            refuse_unknown(
                vllm_options.without_no_ops({name: value}, vllm_options.OF_SAMPLING_PARAMS),
                self.names(),
                type(self).__name__,
            )
        super().__setattr__(name, value)

    def __hash__(self) -> int:
        return hash(tuple(_hashable(getattr(self, name)) for name in self.names()))

    def clone(self) -> Self:
        """A copy that can be changed without changing this one."""
        twin = shallow_clone(self)
        twin.structured_outputs = copy.deepcopy(self.structured_outputs)
        return twin

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    def ending_token_ids(self, eos_token_ids: Collection[int]) -> frozenset[int]:
        """The tokens that end a choice."""
        eos = () if self.ignore_eos else (*eos_token_ids, *self._rules.eos_token_ids)
        return frozenset(self.stop_token_ids or ()).union(eos)


def shallow_clone(params: P) -> P:
    """A copy of each field. It shares a schema, which may be large, and which nothing reads once it is compiled."""
    twin = copy.copy(params)
    for name in params.names():
        twin._set(name, copy.copy(getattr(params, name)))
    return twin


def checked_copy(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise refusal("sampling_params", "a SamplingParams", params)
    return replace(params)


def set_rules(params: SamplingParams, rules: TokenRules) -> None:
    """Complete a request's own copy, which then takes the rules along to every rank."""
    params._set("_rules", rules)


def rules_of(params: SamplingParams) -> TokenRules:
    return params._rules


def token_id_tuple(name: str, ids: object) -> tuple[int, ...]:
    """Plain integers from a list, array or tensor of token ids."""
    if ids is None:
        return ()
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, str | bytes | Mapping) or not isinstance(ids, Collection) or not all(map(is_integer, ids)):
        raise refusal(name, "a list of token ids", ids)
    return tuple(map(int, ids))


def _stop_strings(stop: object) -> tuple[str, ...]:
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, Collection) or not all(isinstance(string, str) and string for string in strings):
        raise refusal("stop", "a non-empty string or a list of them", stop)
    if len(strings) > MAX_STOP_STRINGS or any(len(string) > MAX_STOP_STRING_CHARS for string in strings):
        raise InvalidInputError(f"stop takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_STRING_CHARS} characters")
    return tuple(strings)


def _allowed_token_ids(ids: object) -> tuple[int, ...] | None:
    if ids is None:
        return None
    if not (allowed := token_id_tuple("allowed_token_ids", ids)):
        raise refusal("allowed_token_ids", "a list of at least one token id", ids)
    return tuple(dict.fromkeys(allowed))


def _bad_words(words: object) -> tuple[str, ...]:
    words = () if words is None else words
    if isinstance(words, str) or not isinstance(words, Collection):
        raise refusal("bad_words", "a list of strings", words)
    if not all(isinstance(word, str) and word for word in words):
        raise refusal("bad_words", "a list of non-empty strings", words)
    if len(words) > MAX_BAD_WORDS or any(len(word) > MAX_BAD_WORD_CHARS for word in words):
        raise InvalidInputError(f"bad_words takes at most {MAX_BAD_WORDS} words of {MAX_BAD_WORD_CHARS} characters")
    return tuple(words)


def _hashable(value: object) -> object:
    if isinstance(value, Mapping | set):
        return frozenset(value)
    return tuple(value) if isinstance(value, list) else value


def _logit_bias(bias: object) -> dict[int, float] | None:
    if not isinstance(bias, Mapping | None):
        raise refusal("logit_bias", "a dict of token id to number", bias)
    for token, value in (bias or {}).items():
        if not is_integer(token):
            raise refusal("each key of logit_bias", "an integer token id", token)
        if not isinstance(value, Real) or not (-MAX_LOGIT_BIAS <= value <= MAX_LOGIT_BIAS or value == -math.inf):  # type: ignore[operator]
            raise refusal(f"logit_bias[{token}]", f"-inf or a number within ±{MAX_LOGIT_BIAS:g}", value)
    return {int(token): float(value) for token, value in bias.items()} if bias else None
