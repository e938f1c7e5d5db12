"""The measures of one precision. In each round every engine runs once, and they take turns to go first."""

from __future__ import annotations

import argparse
import random
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.baseline.processes import Answer, EngineProcess, Tokens
from benchmarks.llama_cpp.engines import LlamaServer
from benchmarks.llama_cpp.inputs import Precision, chat_tokens, long_prompt
from benchmarks.llama_cpp.measures import BATCH, LONG_WARM_UP, PLAINS, PREFILL_TOKENS
from benchmarks.ratios import in_turn, report
from hwspec import WorkerConfig
from hwspec.bench.builtin_prompts import BUILTIN_PROMPTS
from hwspec.bench.prompt_files import as_conversation, read_prompts
from hwspec.text.tokenizer import find_tokenizer

MEASURES = ("decode", "batch", "prefill", "long")
CHECKOUT = Path(__file__).resolve().parents[2]
PLAIN_TOKENS, BATCH_TOKENS, LONG_CONTEXT = 12, 20, 4000


class Comparer:
    """Each name in `MEASURES` is a method. Ratios are this checkout's rate over the other's."""

    def __init__(self, options: argparse.Namespace, precision: Precision) -> None:
        self._options, self._precision = options, precision
        self._tokenizer = find_tokenizer(WorkerConfig(options.model))
        prompts = read_prompts(options.prompts) if options.prompts else BUILTIN_PROMPTS
        self._prompts = [chat_tokens(self._tokenizer, as_conversation(prompt)) for prompt in prompts]

    def run(self) -> None:
        with self._engine(CHECKOUT) as self._ours, self._engine(self._options.baseline) as self._theirs:
            print(f"{self._precision.name} weights: {self._ours.weight_bytes / self._theirs.weight_bytes:.3f}")
            for measure in self._options.measures:
                getattr(self, measure)()

    def decode(self) -> None:
        """Speculative and then plain decoding of each prompt. Plain decoding's rate does not depend on the text."""
        fast, slow = [], []
        for index, prompt in enumerate(self._prompts):
            fast.append(self._both(index, [prompt], max_tokens=self._options.max_tokens))
            slow.append(self._both(index, [prompt], max_tokens=PLAIN_TOKENS, speculative=False))
        in_full = self._ours.run(self._prompts, max_tokens=self._options.max_tokens, speculative=False)
        _require_same([ours.token_ids[0] for ours, _ in fast], in_full.token_ids)
        self._report_decoding("speculative", fast)
        self._report_decoding("plain", slow)

    def batch(self) -> None:
        """The shortest prompts together, all decoding for the whole time."""
        prompts = sorted(self._prompts * BATCH if len(self._prompts) < BATCH else self._prompts, key=len)[:BATCH]
        run = partial(self._both, prompts=prompts, max_tokens=BATCH_TOKENS, min_tokens=BATCH_TOKENS)
        run(0)  # Once they are cached, the prompts all get their first token in one step.
        self._report_decoding(f"batch {BATCH}", [run(index) for index in range(self._options.rounds)])

    def prefill(self) -> None:
        """Prompts of random tokens, which no cache holds. llama.cpp counts with the faster of its two attentions."""
        options, gguf = self._options, self._precision.gguf(self._options)
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            each_flags = PLAINS if options.llama_bin and gguf else []
            servers = [stack.enter_context(LlamaServer(options, gguf, flags, 1024, folder)) for flags in each_flags]
            runs = [partial(_prefill_seconds, engine) for engine in (self._ours, self._theirs, *servers)]
            rounds = []
            for index in range(options.rounds):
                prompt = random.Random(index).choices(range(100, 1000), k=PREFILL_TOKENS)
                rounds.append(in_turn([partial(run, prompt) for run in runs], index))
        ours, theirs, *rivals = zip(*rounds, strict=True)
        for name, seconds in {"baseline": theirs, "llama.cpp": min(rivals, key=median, default=())}.items():
            if seconds:
                rates = f"{PREFILL_TOKENS / median(ours):.1f} ÷ {PREFILL_TOKENS / median(seconds):.1f} tokens/s"
                ratios = [other / own for own, other in zip(ours, seconds, strict=True)]
                report(f"{self._precision.name} prefill ÷ {name}, {rates}", ratios)

    def long(self) -> None:
        """Only at 16 bits: decoding after a long prompt, also with the int8 cache against the other's default.

        That cache may lead to another text, which drafts may fit better or worse. Its tokens a step show that.
        """
        if self._precision.quantization:
            return
        prompts, tokens = [long_prompt(self._tokenizer, LONG_CONTEXT)], self._options.max_tokens
        with self._engine(CHECKOUT, kv_cache_dtype="int8") as with_int8:
            engines = self._ours, with_int8, self._theirs
            runs = [partial(engine.run, prompts, max_tokens=tokens, min_tokens=tokens) for engine in engines]
            for run in runs:
                run(max_tokens=LONG_WARM_UP, min_tokens=LONG_WARM_UP)
            rounds = [in_turn(runs, index) for index in range(self._options.rounds)]
            _require_same(rounds[0][1].token_ids, runs[1](speculative=False).token_ids)
        _require_same(rounds[0][0].token_ids, rounds[0][2].token_ids)
        self._report_decoding("long", [(ours, theirs) for ours, _, theirs in rounds])
        self._report_decoding("long with the int8 cache", [(ours, theirs) for _, ours, theirs in rounds])

    def _engine(self, checkout: Path, **more: Any) -> EngineProcess:
        options, device_options = self._options, {"num_threads": self._options.threads}
        if options.instruction_set:
            device_options["instruction_set"] = options.instruction_set
        return EngineProcess(
            checkout,
            model=options.model,
            quantization=self._precision.quantization,
            speculative_config={"model": options.speculative_model},
            device_options=device_options,
            **more,
        )

    def _both(self, index: int, prompts: list[Tokens], **params: Any) -> list[Answer]:
        answers = in_turn([partial(engine.run, prompts, **params) for engine in (self._ours, self._theirs)], index)
        _require_same(*(answer.token_ids for answer in answers))
        return answers

    def _report_decoding(self, name: str, rounds: Sequence[Sequence[Answer]]) -> None:
        rounds = [answers for answers in rounds if answers[0].num_decoded]
        ours, theirs = (_summary(answers) for answers in zip(*rounds, strict=True))
        ratios = [own.decode_rate / other.decode_rate for own, other in rounds]
        report(f"{self._precision.name} {name}, {ours} ÷ {theirs}", ratios)


def _summary(answers: Sequence[Answer]) -> str:
    tokens, accepted = sum(each.num_decoded for each in answers), sum(each.num_accepted for each in answers)
    rate, steps = tokens / sum(each.decode_seconds for each in answers), tokens - accepted
    return f"{rate:.1f} tokens/s at {tokens / steps:.2f} a step"


def _prefill_seconds(engine: EngineProcess | LlamaServer, prompt: Tokens) -> float:
    if isinstance(engine, LlamaServer):
        return engine.run([prompt], 1).prefill[1]
    return engine.run([prompt], max_tokens=1, speculative=False).prefill_seconds


def _require_same(tokens: object, others: object) -> None:
    if tokens != others:
        raise SystemExit(f"the tokens differ:\n{tokens}\n{others}")
