"""A training run within one time budget: generate text, train, export, and measure the EAGLE head."""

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
from hwspec.models.drafters.eagle.config import HeadConfig
from hwspec.training.corpus import Corpus
from hwspec.training.export import write_head
from hwspec.training.folder import Acceptance, Folder, Result
from hwspec.training.learner import Learner
from hwspec.training.options import DEFAULT_DRAFT_VOCAB_SIZE, TrainingConfig
from hwspec.training.sources import PromptSource
from hwspec.training.target import Target
from hwspec.training.trial import HELD_OUT_DEPTH, try_head
from hwspec.training.writing import Recording, Writer, started
from hwspec.workers.model_worker import ModelWorker

DEFAULT_MAX_MODEL_LEN = 2048
WRITING_SHARE = 0.5
FITTING_SHARE = 0.1  # of the training time, at most
TRYING_SECONDS, MIN_TRYING_SHARE, MAX_TRYING_SHARE = 30.0, 0.05, 0.15
SAVE_SECONDS = 60.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    """Totals over all runs into the folder, and how well the EAGLE head drafts now."""

    minutes: float
    num_texts: int
    num_answer_tokens: int
    num_steps: int
    epochs: float
    held_out: Acceptance | None  # None if the head has made no draft
    held_out_cut_short: bool
    already_finished: bool  # an earlier run made the head, and this one left it as it was


def train(
    worker: ModelWorker,
    output: Path,
    config: TrainingConfig,
    *,
    interrupted: Callable[[], bool] = lambda: False,
    clock: Callable[[], float] = time.monotonic,
    started_at: float | None = None,
) -> Report:
    """Train an EAGLE head for the model of `worker`, which has not been started, or resume the run in `output`.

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
        """Whether one more step, as slow as the slowest recent one, would end in time."""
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
        self._fault: str | None = None
        # An existing EAGLE head keeps its draft vocabulary's size unless another is asked for.
        had = HeadConfig(folder.path / "config.json").size("draft_vocab_size") if folder.has_head else None
        self._vocab_size = min(config.draft_vocab_size or had or DEFAULT_DRAFT_VOCAB_SIZE, target.spec.vocab_size)
        self._resizes = config.draft_vocab_size is not None and self._vocab_size != had

    def complete(self) -> Report:
        budget, corpus, folder, progress = self._budget, self._corpus, self._folder, self._progress
        earlier = folder.result
        if earlier is None or self._config.minutes > earlier.minutes:
            self._write_and_train()
        if earlier and folder.result is earlier and not budget.interrupted():
            self._revisit(earlier)
        result, has_time = folder.result, budget.used() + progress.loading_seconds < budget.total
        if result and result.cut_short and has_time and not budget.interrupted():
            self._try(result)
        num_steps, num_tokens = folder.saved_counts()
        return Report(
            minutes=progress.seconds / 60,
            num_texts=len(corpus),
            num_answer_tokens=corpus.num_answer_tokens,
            num_steps=num_steps,
            epochs=num_tokens / max(corpus.num_answer_tokens, 1),
            held_out=result.held_out if result else None,
            held_out_cut_short=not result or result.cut_short,
            already_finished=earlier is not None and result is earlier,
        )

    def _write_and_train(self) -> None:
        budget, progress = self._budget, self._progress
        if progress.seconds:
            logger.info("resuming after %.1f of %.3g minutes", progress.seconds / 60, self._config.minutes)
        # Reserve the end of the budget for loading the target again and measuring the EAGLE head.
        end = budget.total - min(max(TRYING_SECONDS, MIN_TRYING_SHARE * budget.total), MAX_TRYING_SHARE * budget.total)
        self._write(end)
        if budget.interrupted():
            return
        if not len(self._corpus):
            advice = f"prompts were skipped: {self._fault}" if self._fault else "raise --minutes or --max-disk"
            raise InvalidInputError(f"the target wrote no text within the limits; {advice}")
        self._train(end - progress.loading_seconds)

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
            writer = Writer(
                engine, worker, self._source, self._config, progress.num_prompts, progress.unfinished_prompts
            )

            def save() -> None:
                corpus.save()
                progress.num_prompts, progress.unfinished_prompts = writer.num_prompts, writer.unfinished
                progress.writing_seconds = earlier + budget.used() - began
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
            self._fault = writer.fault

    def _train(self, deadline: float) -> None:
        budget, progress = self._budget, self._progress
        began, earlier = budget.begin("Training"), progress.training_seconds
        fit = partial(budget.allows_step, began + FITTING_SHARE * (deadline - began))
        learner = Learner(self._folder, self._corpus, self._target, self._config.seed, fit)

        def save() -> None:
            learner.save()
            progress.training_seconds = earlier + budget.used() - began
            self._save_progress()

        agreement, first_step = None, learner.num_steps
        budget.begin("Training")
        while budget.allows_step(deadline):
            latest = learner.step(min((earlier + budget.used() - began) / (earlier + deadline - began), 1))
            agreement = latest if agreement is None else 0.9 * agreement + 0.1 * latest
            budget.now_and_then(save, f"step {learner.num_steps:,}, {agreement:.0%} of first tokens right")
        stopped = budget.interrupted()
        save()
        # A finished EAGLE head is replaced only by another finished one, because weights from the middle of the
        # learning rate schedule draft worse.
        if not (kept := self._folder.result) or (learner.num_steps > first_step and not stopped):
            self._export(learner, None if stopped else Result(self._config.minutes, learner.num_steps))
        elif not stopped:  # so that the same command does not spend time on this again
            kept.minutes = self._config.minutes
            self._save_progress()

    def _revisit(self, result: Result) -> None:
        """Handle a run that finds a finished EAGLE head and does not finish a new one."""
        num_steps, _ = self._folder.saved_counts()
        if self._resizes:
            if not num_steps or num_steps != result.num_steps:
                raise InvalidInputError(
                    "the checkpoint does not hold the finished head's weights, so a new --draft-vocab-size needs "
                    "more training; raise --minutes"
                )
            learner = Learner(self._folder, self._corpus, self._target, self._config.seed, lambda: False)
            self._export(learner, Result(result.minutes, num_steps))
        elif num_steps > result.num_steps:
            logger.warning(
                "the head is that of step %d, and training stopped at step %d; raise --minutes to finish a new head",
                result.num_steps,
                num_steps,
            )

    def _export(self, learner: Learner, result: Result | None) -> None:
        write_head(self._folder, learner.weights, self._target, self._corpus.token_counts, self._vocab_size)
        self._folder.result = result
        self._save_progress()

    def _try(self, result: Result) -> None:
        budget = self._budget
        budget.begin("Trying the head")
        speculation = {"model": str(self._folder.path), "num_speculative_tokens": HELD_OUT_DEPTH}
        with started(with_speculation(type(self._worker)(self._worker.config), speculation)) as engine:
            budget.begin("Trying the head")
            held_out, cut_short = try_head(engine, self._source, lambda: not budget.allows_step(budget.total))
        if not result.held_out or (held_out and (not cut_short or held_out.num_drafts > result.held_out.num_drafts)):
            result.held_out, result.cut_short = held_out, cut_short
        self._save_progress()

    def _save_progress(self) -> None:
        self._progress.seconds = self._budget.used()
        self._folder.save_progress()
