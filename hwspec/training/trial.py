"""Measuring a finished EAGLE head's acceptance on the held-out prompts."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable

from hwspec.engine.core import Engine
from hwspec.engine.prompts import Prompt
from hwspec.errors import InvalidInputError
from hwspec.sampling.params import SamplingParams
from hwspec.training.folder import Acceptance
from hwspec.training.sources import PromptSource
from hwspec.training.writing import add_request

HELD_OUT_TOKENS, HELD_OUT_DEPTH = 64, 3
AT_ONCE = 4  # with all prompts at once, a slow model could use up the time on prefill and never draft

logger = logging.getLogger(__name__)


def try_head(engine: Engine, source: PromptSource, must_stop: Callable[[], bool]) -> tuple[Acceptance | None, bool]:
    """The acceptance of the EAGLE head in `engine` (None if it made no draft), and whether the trial was cut short."""
    waiting, requests = deque(_prompts(engine, source)), []
    params = SamplingParams(temperature=0, max_tokens=HELD_OUT_TOKENS)
    while (waiting or engine.is_busy) and not must_stop():
        while waiting and len(engine.requests) < AT_ONCE:
            requests.append(add_request(engine, waiting.popleft(), params))
        engine.step()
    stats, cut_short = engine.stats(), bool(waiting) or engine.is_busy
    if not stats.num_drafts:
        return None, cut_short
    shares = [count / stats.num_drafts for count in stats.num_accepted_tokens_per_pos]
    num_prompts = sum(request.num_drafts > 0 for request in requests)
    return Acceptance(num_prompts, stats.num_drafts, shares, 1 + sum(shares)), cut_short


def _prompts(engine: Engine, source: PromptSource) -> list[Prompt]:
    limit, prompts = engine.info.max_model_len, []
    for item in source.held_out:
        try:
            prompt = source.tokenize(item, engine.reader, limit)[0]
        except InvalidInputError as error:
            logger.warning("skipping a held-out prompt: %s", error)
            continue
        prompts.append(Prompt(prompt.token_ids[: min(HELD_OUT_TOKENS, limit // 2)]) if source.is_text else prompt)
    return prompts
