"""Running the target: to write training text while its states are kept, and to try a finished head."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hwspec.config import EngineConfig
from hwspec.engine.core import Engine
from hwspec.engine.prompts import Prompt
from hwspec.engine.request import Request
from hwspec.errors import InvalidInputError
from hwspec.executor.local import LocalExecutor
from hwspec.models.tokenizer import find_tokenizer
from hwspec.models.window import Window
from hwspec.sampling.params import SamplingParams
from hwspec.training.corpus import Text
from hwspec.training.options import TrainingConfig
from hwspec.training.sources import PromptSource
from hwspec.workers.base import BaseWorker
from hwspec.workers.messages import Step
from hwspec.workers.model_worker import ModelWorker

HELD_OUT_TOKENS, HELD_OUT_DEPTH = 64, 3
MAX_SKIPPED = 100  # in a row

logger = logging.getLogger(__name__)


class Recording(ModelWorker):
    """Goes before a backend among a class's bases, and copies what `forward` returns into each sequence's buffer."""

    buffers: dict[int, Tensor]  # by sequence id: [tokens, width] on the host
    _sequence_ids: dict[int, int]  # by slot
    _rows: list[int]  # the sequence ids of the step in progress

    @staticmethod
    def of(worker: ModelWorker, state_layers: tuple[int, ...]) -> Recording:
        """A new worker like this one."""
        recording = type(type(worker).__name__, (Recording, type(worker)), {})(worker.config)
        recording.state_layers, recording.buffers, recording._sequence_ids, recording._rows = state_layers, {}, {}, []
        return recording

    def submit(self, step: Step) -> None:
        self._sequence_ids |= {admit.slot: admit.sequence_id for admit in step.admit}
        self._rows = [self._sequence_ids[item.slot] for item in step.work]
        super().submit(step)

    def forward(self, window: Window) -> Tensor:
        hidden = super().forward(window)
        if self._rows:  # a backend may also call this to warm up
            states = torch.as_tensor(hidden).to("cpu", torch.bfloat16).split(window.query_lens)
            for sequence_id, end, rows in zip(self._rows, window.context_lens.tolist(), states, strict=True):
                self.buffers[sequence_id][end - len(rows) : end] = rows
        return hidden[:, : self.spec.hidden_size]


@contextmanager
def started(worker: BaseWorker) -> Iterator[Engine]:
    """An engine to step in this thread, so that a deadline or Ctrl-C can stop it between any two steps."""
    executor = LocalExecutor(worker)
    try:
        # A prefix hit would skip tokens whose states are wanted.
        config = EngineConfig(enable_prefix_caching=False, async_scheduling=False)
        yield Engine(executor, config, find_tokenizer(executor.describe().config))
    finally:
        executor.shutdown()


class Writer:
    """Keeps the target's batch full of prompts, and hands over each text as it ends."""

    def __init__(
        self, engine: Engine, worker: Recording, source: PromptSource, config: TrainingConfig, num_prompts: int
    ) -> None:
        self._engine, self._worker, self._source, self._config = engine, worker, source, config
        self._tokenizer = engine.reader.tokenizer("training a head")
        self._open: list[Request] = []
        self._skipped = 0  # since the last prompt that could be used
        self._warned = False
        self.num_prompts = num_prompts  # taken from the source, in earlier runs too

    def step(self, free_bytes: float) -> list[Text] | None:
        """The texts that one step ended, or None once the source is used up or their states would not fit."""
        source, buffers = self._source, self._worker.buffers
        repeats_add_nothing = len(source) and (source.is_text or not self._config.temperature)
        while len(self._open) < self._engine.info.max_num_seqs:
            if repeats_add_nothing and self.num_prompts >= len(source):
                break
            if not self._start_next(free_bytes - sum(buffer.nbytes for buffer in buffers.values())):
                break
        if not self._open:
            return None
        self._engine.step()
        return self._close([request for request in self._open if not request.num_unfinished])

    def finish(self) -> list[Text]:
        """The texts in progress, as far as they have come."""
        if self._source.is_text:  # pieces are computed in order, and those that were not are for the next run
            self.num_prompts -= len(self._open)
        return self._close(list(self._open))

    def _start_next(self, free_bytes: float) -> bool:
        config, source, limit = self._config, self._source, self._engine.info.max_model_len
        try:
            prompt = source.tokenize(source.prompt(self.num_prompts), self._engine.reader)
        except InvalidInputError as error:
            self._skip(error)
            return True
        prompt, max_tokens = Prompt(prompt.token_ids[: limit - 1]), 1 if source.is_text else config.max_tokens
        width = self._worker.spec.hidden_size * (1 + len(self._worker.state_layers))
        buffer = torch.empty(min(len(prompt.token_ids) + max_tokens, limit), width, dtype=torch.bfloat16)
        if buffer.nbytes > free_bytes:
            return False
        seed = (config.seed * 2**32 + self.num_prompts) % 2**63
        request = _add(self._engine, prompt, temperature=config.temperature, max_tokens=max_tokens, seed=seed)
        self._worker.buffers[request.choices[0].sequence.id] = buffer
        self._open.append(request)
        self.num_prompts, self._skipped = self.num_prompts + 1, 0
        return True

    def _skip(self, error: InvalidInputError) -> None:
        self.num_prompts, self._skipped = self.num_prompts + 1, self._skipped + 1
        if self._skipped >= (len(self._source) or MAX_SKIPPED):
            raise InvalidInputError(f"none of the prompts can be used: {error}")
        if not self._warned:
            logger.warning("skipping prompts that cannot be used, such as this one: %s", error)
        self._warned = True

    def _close(self, requests: list[Request]) -> list[Text]:
        texts = []
        for request in requests:
            self._open.remove(request)
            self._engine.abort(request)
            sequence = request.choices[0].sequence
            if request.choices[0].finish_reason == "error":
                raise InvalidInputError("the target's logits were not numbers; check the checkpoint, or try float32")
            states, token_ids = self._worker.buffers.pop(sequence.id), sequence.token_ids[:-1]  # the last has no state
            prompt_len = sequence.num_prompt_tokens
            if self._source.is_text and not request.num_unfinished:
                prompt_len = 1 + len(token_ids) // 8
            if len(token_ids) > prompt_len:
                texts.append(Text(torch.tensor(token_ids), states[: len(token_ids)], prompt_len))
                self._source.answers.append(self._tokenizer.decode(token_ids[prompt_len:], skip_special_tokens=True))
        return texts


@dataclass(frozen=True)
class Acceptance:
    """Greedy chains of `HELD_OUT_DEPTH` tokens on the held-out prompts."""

    num_prompts: int
    num_drafts: int
    accepted_by_position: list[float]  # the share of drafts whose token i was accepted
    tokens_per_step: float


def try_head(engine: Engine, source: PromptSource, must_stop: Callable[[], bool]) -> Acceptance | None:
    """Answer the held-out prompts on an engine that drafts with the head. None if it stopped before any draft."""
    requests = []
    for item in source.held_out:
        try:
            prompt = source.tokenize(item, engine.reader)
        except InvalidInputError:
            continue
        if source.is_text:
            prompt = replace(prompt, token_ids=prompt.token_ids[: min(HELD_OUT_TOKENS, engine.info.max_model_len // 2)])
        requests.append(_add(engine, prompt, temperature=0, max_tokens=HELD_OUT_TOKENS))
    while engine.is_busy and not must_stop():
        engine.step()
    stats = engine.stats()
    if not stats.num_drafts:
        return None
    shares = [count / stats.num_drafts for count in stats.num_accepted_tokens_per_pos]
    return Acceptance(sum(request.num_drafts > 0 for request in requests), stats.num_drafts, shares, 1 + sum(shares))


def _add(engine: Engine, prompt: Prompt, **params: float) -> Request:
    request = Request("", prompt, SamplingParams(**params), lambda event: None)  # type: ignore[arg-type]
    engine.add(request)
    return request
