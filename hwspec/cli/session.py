"""What the commands share: loading a model, streaming an answer, and the summary line."""

from __future__ import annotations

import gc
import resource
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import hwspec
from hwspec.cli import terminal
from hwspec.engine.outputs import NOT_NUMBERS
from hwspec.models.families.deferring import defer_activations

if TYPE_CHECKING:
    from hwspec.engine.outputs import Delta, Stats
    from hwspec.frontend import Conversation, Frontend
    from hwspec.llm import LLM
    from hwspec.sampling.params import SamplingParams

OPEN_FILES = 65536
OBJECTS_PER_COLLECTION = 1_000_000  # the GC threshold while a model loads: more objects than the imports create


def load(model: str, options: Mapping[str, Any]) -> LLM:
    """Load a model and say where it runs."""
    with collecting_rarely():
        defer_activations()
        llm = hwspec.LLM(model, **options)
    announce(model, llm)
    return llm


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Importing torch and transformers creates many long-lived objects, which the GC would scan again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    try:
        yield
        gc.freeze()
    finally:
        gc.set_threshold(*thresholds)


def announce(model: str, llm: Frontend) -> None:
    info = llm.describe()
    cache = "" if info.config.kv_cache_dtype == "auto" else f", {info.config.kv_cache_dtype} KV cache"
    line = f"{model} ({info.config.quantization or info.dtype}{cache}) on {info.device}"
    if info.tensor_parallel_size > 1:
        line += f", {info.tensor_parallel_size} ranks"
    if speculation := info.speculation:
        sources = list(speculation.proposers)
        if speculation.learns_suffixes and speculation.draft:
            sources.append("suffix")
        if speculation.method != "host":
            sources.append(speculation.draft.config.model if speculation.draft else speculation.method)
        line += f", drafting with {', then '.join(sources)}"
    terminal.note(line)


def allow_many_connections() -> None:
    """The usual limit of 1,024 open files is too low for as many connections as a server's queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        with suppress(ValueError, OSError):  # the system may have a lower limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < OPEN_FILES else OPEN_FILES, hard))


class StreamedAnswer:
    """One answer, written to standard output as it comes. After an interruption `text` holds what was shown."""

    def __init__(self, llm: LLM, prompt: str | Conversation, params: SamplingParams) -> None:
        self.text = ""
        self.failed = False
        self._token_ids: list[int] = []  # without a token that ended the answer
        self._stop_string: str | None = None
        self._llm = llm
        self._deltas: Generator[Delta, None, None] = llm.stream(prompt, params)

    @property
    def for_history(self) -> str:
        """`text`, with its special tokens if the chat template knows any. It may look for a tag such as </think>."""
        tokenizer = self._llm.get_tokenizer()
        added = tokenizer.added_tokens_decoder
        tags = {added[token].content for token in self._token_ids if token in added and added[token].special}
        if not any(tag in str(tokenizer.chat_template) for tag in tags):
            return self.text
        text = tokenizer.decode(self._token_ids, clean_up_tokenization_spaces=False)
        return text.rsplit(self._stop_string, 1)[0] if self._stop_string else text

    def show(self) -> None:
        before, start = self._llm.stats(), time.perf_counter()
        times, num_tokens, finish_reason, error = [], 0, None, None
        try:
            with closing(self._deltas):
                for delta in self._deltas:
                    times.append(time.perf_counter())
                    num_tokens += len(delta.token_ids)
                    finish_reason, error = delta.finish_reason, delta.error
                    self._keep(delta)
                    terminal.write(delta.text)
        finally:
            terminal.write("\n")
        if error:
            self.failed = True
            complain_of(error)
            return
        line = f"{num_tokens} tokens, the first after {times[0] - start:.2f} s"
        if times[-1] > times[0]:
            line += f", then {(num_tokens - 1) / (times[-1] - times[0]):.1f} tokens/s"
        cut = "; stopped at the length limit" if finish_reason == "length" else ""
        terminal.note(line + acceptance_clause(before, self._llm.stats()) + cut)

    def _keep(self, delta: Delta) -> None:
        self.text += delta.text
        self._token_ids += delta.token_ids
        if isinstance(delta.stop_reason, str):
            self._stop_string = delta.stop_reason
        elif delta.finish_reason == "stop":
            self._token_ids.pop()


def complain_of(error: str) -> None:
    """Say why an answer ended with the finish_reason "error"."""
    terminal.complain(f"{error}; check the checkpoint, or try --dtype float32" if error == NOT_NUMBERS else error)


def acceptance_clause(before: Stats, after: Stats) -> str:
    """The end of a summary line, which is empty if nothing was drafted."""
    drafted = after.num_draft_tokens - before.num_draft_tokens
    accepted = after.num_accepted_tokens - before.num_accepted_tokens
    return f"; {accepted / drafted:.0%} of {drafted} draft tokens accepted" if drafted else ""
