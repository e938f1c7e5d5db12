"""Checking a request's `SamplingParams` against the model, and finding what its words mean in tokens."""

from __future__ import annotations

import math

from hwspec.engine.prompts import Prompt, PromptReader
from hwspec.errors import InvalidInputError
from hwspec.sampling.bad_words import MAX_BAD_WORD_TOKENS
from hwspec.sampling.params import SamplingParams, TokenRules, checked_copy, rules_of, set_rules
from hwspec.workers.info import WorkerInfo

MAX_CHOICE_TOKENS = 2**24  # limits n times the prompt's length, since each choice has its own copy of the prompt
_PREDICTED_CHARS_PER_TOKEN = 16  # A prediction is cut to this many characters for each token of max_model_len.


def read_params(given: object, reader: PromptReader, info: WorkerInfo) -> SamplingParams:
    """A request's own copy of `given`, with its `TokenRules`."""
    params = checked_copy(given)
    reader.check_ids("stop_token_ids", params.stop_token_ids or ())
    reader.check_ids("logit_bias", list(params.logit_bias or ()))
    if params.allowed_token_ids:
        params.allowed_token_ids = reader.check_ids("allowed_token_ids", params.allowed_token_ids)
    rules = TokenRules(
        eos_token_ids=info.eos_token_ids,
        bad_words=_bad_words(params, reader),
        stop_string_tokens=_stop_string_tokens(params, reader),
        prediction=_prediction(params, reader, info),
    )
    set_rules(params, rules)
    _check_that_a_token_is_left(params)
    return params


def check_pair(prompt: Prompt, params: SamplingParams) -> None:
    if params.n * len(prompt.token_ids) > MAX_CHOICE_TOKENS:
        raise InvalidInputError(f"n times the prompt's tokens may be at most {MAX_CHOICE_TOKENS:,}; lower n")
    if params.prompt_logprobs is not None and prompt.embeds and not prompt.embeds.has_token_ids:
        raise InvalidInputError("prompt_logprobs needs token ids; give prompt_token_ids and embeds_mask too")


def _bad_words(params: SamplingParams, reader: PromptReader) -> tuple[tuple[int, ...], ...]:
    """A word has other tokens after a space than at the start of a line, so both are banned."""
    spellings: dict[tuple[int, ...], None] = {}
    room = MAX_BAD_WORD_TOKENS
    for word in params.bad_words or ():
        bare = word.lstrip(" ")
        for text in (bare, f" {bare}") if bare else (word,):
            for token_ids in reader.encoder("bad_words").spellings(text):
                room -= 0 if token_ids in spellings else len(token_ids)
                spellings[reader.check_ids("bad_words", token_ids)] = None
        if room < 0:
            raise InvalidInputError(
                f"bad_words may have at most {MAX_BAD_WORD_TOKENS:,} tokens, counted with and without a leading space"
            )
    return tuple(spellings)


def _stop_string_tokens(params: SamplingParams, reader: PromptReader) -> frozenset[int]:
    if not params.stop:
        return frozenset()
    vocabulary = reader.encoder("a stop string").vocabulary
    spelled = {text for stop in params.stop for text in vocabulary.special_pattern.findall(stop)}
    return frozenset(vocabulary.special_ids[text] for text in spelled)


def _prediction(params: SamplingParams, reader: PromptReader, info: WorkerInfo) -> tuple[int, ...]:
    """It only gives drafts, so nothing in its text is a fault."""
    if not (params.prediction and params.speculative and info.speculation):
        return ()
    text = params.prediction[: _PREDICTED_CHARS_PER_TOKEN * info.max_model_len].encode(errors="replace").decode()
    token_ids = reader.encoder("prediction").encode(text)
    return reader.check_ids("prediction", [token for token in token_ids if token < info.vocab_size])


def _check_that_a_token_is_left(params: SamplingParams) -> None:
    if not params.allowed_token_ids:
        return
    banned = {word[0] for word in rules_of(params).bad_words if len(word) == 1}
    banned |= {token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf}
    if params.min_tokens:
        banned |= params.ending_token_ids(())
    if banned.issuperset(params.allowed_token_ids):
        raise InvalidInputError("allowed_token_ids has no token that bad_words, logit_bias and min_tokens leave")
