"""What one request asks for."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from hwspec.errors import InvalidInputError
from hwspec.options import Options, is_integer, refusal

MAX_CHOICES = 16384
MAX_LOGPROBS = 256
MAX_STOP_STRINGS = 256
MAX_STOP_STRING_CHARS = 4096
MAX_LOGIT_BIAS = 1e9
# Lower temperatures count as greedy: dividing by them could overflow, and noise would only break exact ties.
GREEDY_BELOW = 1e-6


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Options):
    """How to choose a request's tokens and when to stop. Names and defaults follow vLLM's; see `docs/api.md`.

    >>> SamplingParams(temperature=0.7, seed=1, max_tokens=128)
    """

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
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    speculative: bool = True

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

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    def ending_token_ids(self, eos_token_ids: Collection[int]) -> frozenset[int]:
        """The tokens that end a choice."""
        return frozenset(self.stop_token_ids or ()).union(() if self.ignore_eos else eos_token_ids)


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


def _logit_bias(bias: object) -> dict[int, float] | None:
    if not isinstance(bias, Mapping | None):
        raise refusal("logit_bias", "a dict of token id to number", bias)
    for token, value in (bias or {}).items():
        if not is_integer(token):
            raise refusal("each key of logit_bias", "an integer token id", token)
        if not isinstance(value, Real) or not (-MAX_LOGIT_BIAS <= value <= MAX_LOGIT_BIAS or value == -math.inf):  # type: ignore[operator]
            raise refusal(f"logit_bias[{token}]", f"-inf or a number within ±{MAX_LOGIT_BIAS:g}", value)
    return {int(token): float(value) for token, value in bias.items()} if bias else None
