"""`hwspec train-head`."""

from __future__ import annotations

import json
import shlex
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hwspec.cli import terminal
from hwspec.cli.flags import SHORTHANDS, ModelArgument, Settings, with_option_flags
from hwspec.config import EngineConfig, WorkerConfig
from hwspec.executor.config import ExecutorConfig
from hwspec.sampling.params import SamplingParams
from hwspec.training.options import DEFAULT_DRAFT_VOCAB_SIZE, TrainingConfig

if TYPE_CHECKING:
    from hwspec.training.run import Report

_OWN_SAMPLING = ("temperature", "max_tokens", "seed")
_UNUSED = {
    *SamplingParams.names(),
    *EngineConfig.names(),
    *ExecutorConfig.names(),
    *SHORTHANDS,
    *("speculative_config", "skip_tokenizer_init", "load_format", "swap_space"),
}
_DEFAULTS = TrainingConfig()


@with_option_flags(without=_UNUSED.difference(_OWN_SAMPLING), **{key: vars(_DEFAULTS)[key] for key in _OWN_SAMPLING})
def train_head(
    settings: Settings,
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="A new folder for the head, or that of a run to go on with.")
    ],
    model_argument: ModelArgument = None,
    minutes: Annotated[
        float, typer.Option(help="The time for everything, earlier runs into DIR included.")
    ] = _DEFAULTS.minutes,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text or JSONL prompts, in place of the built-in ones.")
    ] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Train on this text or JSONL, not on the model's answers.")
    ] = None,
    kv_sharing_layer: Annotated[
        int | None, typer.Option(help="Train the head to take the prompt's KV from this layer of the model.")
    ] = None,
    draft_vocab_size: Annotated[
        int | None,
        typer.Option(
            help="The head drafts among this many of the most frequent tokens.",
            show_default=f"that of the head in DIR, or {DEFAULT_DRAFT_VOCAB_SIZE}",
        ),
    ] = None,
    max_disk: Annotated[float, typer.Option(help="GiB for the training text's hidden states.")] = _DEFAULTS.max_disk,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Train an EAGLE-3 head to draft for a model."""
    started_at = time.monotonic()
    model, options, output = settings.choose_model(model_argument), dict(settings.llm_options), output.expanduser()
    config = TrainingConfig(
        minutes=minutes,
        prompts=prompts,
        text=text,
        kv_sharing_layer=kv_sharing_layer,
        draft_vocab_size=draft_vocab_size,
        max_disk=max_disk,
        **settings.sampling_options,
    )

    from hwspec.training.run import train
    from hwspec.workers.registry import choose_backend

    worker = choose_backend(options.pop("device", "auto"))(WorkerConfig(model, **options))
    with _deferred_signals() as received:
        report = train(worker, output, config, interrupted=lambda: bool(received()), started_at=started_at)
    if number := received():
        terminal.note("stopped; the same command goes on from here")
        raise typer.Exit(128 + number)
    terminal.write(json.dumps(asdict(report), indent=2) + "\n" if as_json else _summary(report, model, output))


@contextmanager
def _deferred_signals() -> Iterator[Callable[[], int]]:
    """The first Ctrl-C or SIGTERM only asks to stop, and the function yielded gives its number. A second stops now."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield lambda: received[0] if received else 0
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _summary(report: Report, model: str, output: Path) -> str:
    opening = "Already finished after" if report.already_finished else "Trained for"
    lines = [
        f"{opening} {report.minutes:.1f} minutes: {_counted(report.num_steps, 'step')}, {report.epochs:.1f} passes "
        f"over {_counted(report.num_answer_tokens, 'token')} in {_counted(report.num_texts, 'text')}."
    ]
    if held_out := report.held_out:
        shares = ", ".join(f"{share:.0%}" for share in held_out.accepted_by_position)
        lines.append(
            f"On {_counted(held_out.num_prompts, 'held-out prompt')}: {held_out.tokens_per_step:.2f} tokens per step, "
            f"from {held_out.num_drafts:,} greedy drafts (accepted by position: {shares})."
        )
        if report.held_out_cut_short:
            lines.append("That trial was cut short, so the figure is rough. More --minutes give it more time.")
    elif report.held_out_cut_short:
        lines.append("The head has no held-out figure, and no time is left for a trial. More --minutes give it time.")
    else:
        lines.append("The head was not measured: no held-out prompt had an answer to draft for.")
    if report.already_finished:
        lines.append("The head is unchanged. To train it further, raise --minutes.")
    lines.append(f"Use it: {shlex.join(['hwspec', 'chat', model, '--speculative-model', str(output)])}")
    return "\n".join(lines) + "\n"
