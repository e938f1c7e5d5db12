"""Where training and held-out prompts come from: the built-in ones, a file of prompts, or a file of text."""

from __future__ import annotations

import hashlib
import itertools
import json
import random
import re
from collections import deque
from pathlib import Path

from hwspec.bench.prompt_files import Prompt, as_conversation, read_documents, read_prompts
from hwspec.engine import prompts as engine_prompts
from hwspec.errors import InvalidInputError
from hwspec.training.builtin_prompts import builtin_prompt
from hwspec.training.options import TrainingConfig

MAX_HELD_OUT = 16
_PIECE = re.compile(r"\S.{0,1500}(?=\s|\Z)|\S{1,1500}", re.DOTALL)  # a few hundred tokens, cut between words


class PromptSource:
    """Numbered training prompts, and held-out ones that are never among them."""

    def __init__(self, config: TrainingConfig) -> None:
        self.is_text = config.text is not None  # the prompts are themselves the training text
        self.answers: deque[str] = deque(maxlen=256)  # recent ones, for built-in tasks that work on a text
        self._seed = config.seed
        self._items: list[Prompt] = []
        self.held_out: list[Prompt]
        if not (path := config.text or config.prompts):
            self.name = self.fingerprint = "built-in"
            self.held_out = [builtin_prompt(f"held out {index}", held_out=True) for index in range(MAX_HELD_OUT)]
            return
        items = [*_pieces(path)] if self.is_text else read_prompts(path)
        distinct = list({json.dumps(as_conversation(item), sort_keys=True): item for item in items}.values())
        if len(distinct) < 2:
            needed = "more than 1,500 characters" if self.is_text else "at least two different prompts"
            raise InvalidInputError(f"{path} needs {needed}, since a part is held out")
        self.name = path.name
        self.fingerprint = hashlib.sha256(json.dumps([self.is_text, distinct]).encode()).hexdigest()
        random.Random(0).shuffle(distinct)  # the same split whatever the seed
        count = min(MAX_HELD_OUT, -(-len(distinct) // 10))
        self.held_out, self._items = distinct[:count], distinct[count:]

    def __len__(self) -> int:
        """The number of prompts before they repeat; 0 if they never do."""
        return len(self._items)

    def prompt(self, number: int) -> Prompt:
        if self._items:
            return self._items[number % len(self._items)]
        tries = (builtin_prompt(f"{self._seed} {number} {attempt}", self.answers) for attempt in itertools.count())
        return next(prompt for prompt in tries if prompt not in self.held_out)

    def tokenize(self, prompt: Prompt, reader: engine_prompts.PromptReader, limit: int) -> list[engine_prompts.Prompt]:
        """A prompt, through the chat template if there is one, or all of a piece in windows shorter than `limit`."""
        tokenizer = reader.tokenizer("training a head")
        if self.is_text:
            return _windows(tuple(tokenizer.encode(prompt, verbose=False)), tokenizer.bos_token_id, limit)
        if tokenizer.chat_template or not isinstance(prompt, str):
            return [reader.read_chat(as_conversation(prompt), add_generation_prompt=True)]
        return [reader.read(prompt)]


def _pieces(path: Path) -> list[str]:
    return [piece.rstrip() for document in read_documents(path) for piece in _PIECE.findall(document)]


def _windows(token_ids: tuple[int, ...], bos: int | None, limit: int) -> list[engine_prompts.Prompt]:
    """Of even lengths, so that none is too short to learn from. If the text begins with BOS, each window does."""
    start = token_ids[:1] if token_ids[:1] == (bos,) else ()
    rest, room = token_ids[len(start) :], limit - 1 - len(start)
    if room < 3:
        raise InvalidInputError(f"max_model_len={limit} leaves no room for text")
    if not (count := -(-len(rest) // room)):
        raise InvalidInputError("the text has no tokens")
    cuts = [len(rest) * index // count for index in range(count + 1)]
    return [engine_prompts.Prompt(start + rest[low:high]) for low, high in itertools.pairwise(cuts)]
