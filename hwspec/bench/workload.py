"""Prompts as token ids. All are checked before the first runs, so that a long benchmark cannot fail at its end."""

from __future__ import annotations

import random
from collections.abc import Sequence
from itertools import cycle, islice

from hwspec.bench.prompt_files import Prompt, as_conversation
from hwspec.engine.prompts import PromptReader
from hwspec.errors import InvalidInputError
from hwspec.llm import LLM
from hwspec.sampling.params import SamplingParams


def tokenized_prompts(
    llm: LLM, prompts: Sequence[Prompt], count: int, *, chat: bool | None = None, params: SamplingParams | None = None
) -> list[list[int]]:
    """The first `count` prompts, repeated if there are fewer. By default text goes through a chat template, if any."""
    try:
        tokenizer = llm.get_tokenizer()
    except InvalidInputError:
        raise InvalidInputError("text prompts need a tokenizer; give --tokenizer, or use --input-len") from None
    reader = PromptReader(llm.describe(), tokenizer)
    chat = bool(tokenizer.chat_template) if chat is None else chat
    tokenized = []
    for number, prompt in enumerate(prompts[:count], 1):
        try:
            if chat or not isinstance(prompt, str):
                checked = reader.read_chat(as_conversation(prompt), reader.room(params), add_generation_prompt=True)
            else:
                checked = reader.read(prompt, reader.room(params))
        except InvalidInputError as error:
            raise InvalidInputError(f"prompt {number} of {len(prompts)}: {error}") from None
        tokenized.append(list(checked.token_ids))
    return list(islice(cycle(tokenized), count))


def random_prompts(llm: LLM, count: int, length: int, *, seed: int = 0) -> list[list[int]]:
    """Prompts of uniformly random tokens, which need no tokenizer. They leave out the token for an image."""
    info = llm.describe()
    if length >= info.max_model_len:
        raise InvalidInputError(f"prompts of {length} tokens leave no room in max_model_len={info.max_model_len}")
    generator, images = random.Random(seed), llm._reader.images.model
    token_ids = [each for each in range(info.vocab_size) if not (images and each == images.token_id)]
    return [generator.choices(token_ids, k=length) for _ in range(count)]
