"""`/tokenize`, `/detokenize` and `/v1/messages/count_tokens`. They run on a thread."""

from __future__ import annotations

from typing import Any

from hwspec.engine.prompts import MAX_CHARS_PER_TOKEN, Room
from hwspec.server.adapters.messages_request import CountTokensRequest
from hwspec.server.errors import ApiError
from hwspec.server.logprobs import Speller
from hwspec.server.model import ServedLLM
from hwspec.server.protocol import DetokenizeRequest, TokenizeRequest

# Clients count a text's tokens in order to cut it, so it may be longer than the context.
MIN_TOKENS, MIN_CHARS = 2**17, 2**20


def tokenize(body: TokenizeRequest, llm: ServedLLM, chat_template: str | None, speller: Speller) -> dict[str, Any]:
    token_ids = llm.tokenize(body, chat_template, _room(llm))
    return {
        "count": len(token_ids),
        "max_model_len": llm.describe().max_model_len,
        "tokens": token_ids,
        "token_strs": [speller.name(token) for token in token_ids] if body.return_token_strs else None,
    }


def count(body: CountTokensRequest, llm: ServedLLM, chat_template: str | None) -> dict[str, Any]:
    return {"input_tokens": len(llm.tokenize(body.as_chat(), chat_template, _room(llm)))}


def detokenize(body: DetokenizeRequest, llm: ServedLLM) -> dict[str, Any]:
    if len(body.tokens) > (room := _room(llm)).num_tokens:
        raise ApiError(400, f"{len(body.tokens)} tokens {room.reason}", "tokens")
    return {"prompt": llm.detokenize(body.tokens)}


def _room(llm: ServedLLM) -> Room:
    context = llm.describe().max_model_len
    tokens, chars = max(MIN_TOKENS, 2 * context), max(MIN_CHARS, MAX_CHARS_PER_TOKEN * context)
    return Room(tokens, chars, f"are beyond this route's limit of {tokens} tokens and {chars} characters")
