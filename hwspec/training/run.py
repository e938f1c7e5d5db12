"""A training run from start to end: write text, train, export, try the head. All of it within one time budget."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tqdm.auto import tqdm

from hwspec.assembly import with_speculation
from hwspec.config import GIB
from hwspec.errors import InvalidInputError
from hwspec.training.corpus import Corpus
from hwspec.training.export import write_head
from hwspec.training.folder import Folder
from hwspec.training.learner import Learner
from hwspec.training.options import TrainingConfig
from hwspec.training.sources import PromptSource
from hwspec.training.target import Target
from hwspec.training.writing import HELD_OUT_DEPTH, Acceptance, Recording, Writer, started, try_head
from hwspec.workers.model_worker import ModelWorker

DEFAULT_MAX_MODEL_LEN = 2048
WRITING_SHARE = 0.5
FITTING_SHARE = 0.1  # of the training time, at most
TRYING_SHARE, MAX_TRYING_SECONDS = 0.15, 30.0
SAVE_SECONDS = 60.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    """Totals over all runs into the folder, and how the head drafts now."""

    minutes: float
    num_texts: int
    num_answer_tokens: int
    num_steps: int
    epochs: float
    held_out: Acceptance | None  # None if the run was stopped, or had no time left


def train(
    worker: ModelWorker,
    output: Path,
    config: TrainingConfig,
    *,
    interrupted: Callable[[], bool] = lambda: False,
    clock: Callable[[], float] = time.monotonic,
    started_at: float | None = None,
) -> Report:
    """Train a head for the model of `worker`, which has not been started, or go on with the run in `output`.

    Once `interrupted` returns True, the work so far is saved and the call returns.
    """
    started_at = clock() if started_at is None else started_at
    source = PromptSource(config)
    length = worker.config.max_model_len or min(worker.max_model_len, DEFAULT_MAX_MODEL_LEN)
    worker = type(worker)(replace(worker.config, max_model_len=length))
    target = Target(worker, config.kv_sharing_layer)
    settings = {
        "target": target.name,
        "target_fingerprint": target.fingerprint,
        "state_layers": list(target.state_layers),
        "kv_sharing_layer": config.kv_sharing_layer,
        "source": source.name,
        "source_fingerprint": source.fingerprint,
    }
    with closing(Folder(output, settings)) as folder:
        budget = _Budget(folder, 60 * config.minutes, clock, started_at, interrupted)
        with closing(budget):
            return _Run(worker, target, source, folder, config, budget).complete()


class _Budget:
    """The seconds used by this run and the earlier ones, shown as a progress bar."""

    def __init__(
        self, folder: Folder, total: float, clock: Callable[[], float], start: float, interrupted: Callable[[], bool]
    ) -> None:
        self.total, self.interrupted = total, interrupted
        self._clock, self._origin = clock, start - folder.progress.seconds
        self._last = self._saved = self.used()
        self._longest = self._save_seconds = 0.0
        layout = "{desc} {percentage:3.0f}%|{bar}| {n:.1f} of {total:.3g} min{postfix}"
        self._bar = tqdm(total=total / 60, bar_format=layout, leave=False, disable=None)

    def used(self) -> float:
        return self._clock() - self._origin

    def begin(self, phase: str) -> float:
        self._bar.set_description_str(phase)
        self._last, self._longest = self.used(), 0.0
        return self._last

    def allows_step(self, deadline: float) -> bool:
        """Whether one more step, as slow as the slowest of late, would end in time."""
        now = self.used()
        self._last, self._longest = now, max(0.9 * self._longest, now - self._last)
        self._bar.update(min(now, self.total) / 60 - self._bar.n)
        return now + self._longest + self._save_seconds < deadline and not self.interrupted()

    def now_and_then(self, save: Callable[[], None], status: str) -> None:
        """Save once a minute, or less often if that would take over a twentieth of the time."""
        self._bar.set_postfix_str(status, refresh=False)
        if (before := self.used()) - self._saved >= max(SAVE_SECONDS, 20 * self._save_seconds):
            save()
            self._last = self._saved = self.used()
            self._save_seconds = self._saved - before
            if self._bar.disable:
                logger.info("%.1f of %.3g min: %s", self._saved / 60, self.total / 60, status)

    def close(self) -> None:
        self._bar.close()


class _Run:
    def __init__(
        self,
        worker: ModelWorker,
        target: Target,
        source: PromptSource,
        folder: Folder,
        config: TrainingConfig,
        budget: _Budget,
    ) -> None:
        self._worker, self._target, self._source, self._folder = worker, target, source, folder
        self._config, self._budget, self._progress = config, budget, folder.progress
        self._corpus = Corpus(folder, target)

    def complete(self) -> Report:
        budget, corpus, progress = self._budget, self._corpus, self._progress
        if progress.seconds:
            logger.info("resuming after %.1f of %.3g minutes", progress.seconds / 60, self._config.minutes)
        # The end is kept for loading the target again and trying the head.
        end = budget.total - min(TRYING_SHARE * budget.total, MAX_TRYING_SECONDS)
        self._write(end)
        if not len(corpus):
            if budget.interrupted():
                return Report(budget.used() / 60, 0, 0, 0, 0.0, None)
            raise InvalidInputError("the target wrote no text within the limits; raise --minutes or --max-disk")
        held_out, num_steps, num_tokens = None, 0, 0
        if not budget.interrupted():
            num_steps, num_tokens = self._train(end - progress.loading_seconds)
        if budget.used() + progress.loading_seconds < budget.total and not budget.interrupted():
            held_out = self._try()
        self._save_progress()
        epochs = num_tokens / corpus.num_answer_tokens
        return Report(progress.seconds / 60, len(corpus), corpus.num_answer_tokens, num_steps, epochs, held_out)

    def _write(self, end: float) -> None:
        budget, corpus, progress = self._budget, self._corpus, self._progress
        began, earlier = budget.begin("Writing"), progress.writing_seconds
        wanted = WRITING_SHARE * (earlier + progress.training_seconds + end - began) - earlier
        deadline = began + min(wanted, end - began)
        if deadline - began <= (2 * progress.loading_seconds if len(corpus) else 0):
            return
        worker = Recording.of(self._worker, self._target.recorded_layers)
        with started(worker) as engine:
            progress.loading_seconds = budget.begin("Writing") - began
            writer = Writer(engine, worker, self._source, self._config, progress.num_prompts)

            def save() -> None:
                corpus.save()
                progress.num_prompts, progress.writing_seconds = writer.num_prompts, earlier + budget.used() - began
                if len(corpus):
                    self._save_progress()

            try:
                while budget.allows_step(deadline):
                    if (texts := writer.step(self._config.max_disk * GIB - corpus.size_bytes)) is None:
                        break
                    for text in texts:
                        corpus.add(text)
                    budget.now_and_then(save, f"{len(corpus):,} texts")
                for text in writer.finish():
                    corpus.add(text)
            finally:
                save()

    def _train(self, deadline: float) -> tuple[int, int]:
        budget, progress = self._budget, self._progress
        began, earlier = budget.begin("Training"), progress.training_seconds
        fit = partial(budget.allows_step, began + FITTING_SHARE * (deadline - began))
        learner = Learner(self._folder, self._corpus, self._target, self._config.seed, fit)

        def save() -> None:
            learner.save()
            progress.training_seconds = earlier + budget.used() - began
            self._save_progress()

        agreement = None
        budget.begin("Training")
        while budget.allows_step(deadline):
            latest = learner.step(min((earlier + budget.used() - began) / (earlier + deadline - began), 1))
            agreement = latest if agreement is None else 0.9 * agreement + 0.1 * latest
            budget.now_and_then(save, f"step {learner.num_steps:,}, {agreement:.0%} of first tokens right")
        save()
        counts = self._corpus.token_counts
        write_head(self._folder, learner.weights, self._target, counts, self._config.draft_vocab_size)
        return learner.num_steps, learner.num_tokens

    def _try(self) -> Acceptance | None:
        budget = self._budget
        budget.begin("Trying the head")
        speculation = {"model": str(self._folder.path), "num_speculative_tokens": HELD_OUT_DEPTH}
        with started(with_speculation(type(self._worker)(self._worker.config), speculation)) as engine:
            budget.begin("Trying the head")
            return try_head(engine, self._source, lambda: not budget.allows_step(budget.total))

    def _save_progress(self) -> None:
        self._progress.seconds = self._budget.used()
        self._folder.save_progress()
