"""The timed measures of one precision. In each round every contestant runs once, and they take turns to go first."""

from __future__ import annotations

import argparse
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.llama_cpp.engines import Assisted, LlamaServer, Timing, Tokens, run_hwspec
from benchmarks.llama_cpp.inputs import Precision, long_prompt
from benchmarks.llama_cpp.results import OURS, Results, Round, best_rival, rate
from hwspec import LLM
from hwspec.bench.prompt_files import Prompt
from hwspec.bench.workload import tokenized_prompts

BATCH = 8
PREFILL_TOKENS = 512
# New tokens in the run that caches a long prompt. For a short answer, hwspec's draft model would not read the prompt.
LONG_WARM_UP = 256
PLAIN = "--spec-type none"
NO_FLASH = " --flash-attn off"  # on a CPU, either setting can be the faster
PLAINS = [PLAIN, PLAIN + NO_FLASH]


def _draft(most: int, least_probability: float) -> str:
    return f"--spec-draft-n-max {most} --spec-draft-p-min {least_probability}"


def _ngram(match: int, most: int) -> str:
    return f"--spec-ngram-simple-size-n {match} --spec-ngram-simple-size-m {most}"


# No method here remembers earlier requests, which would reward a repeated prompt.
SPECULATION = (
    *(f"--spec-type draft-simple {_draft(*draft)}" for draft in ((3, 0), (3, 0.5), (5, 0.5), (8, 0.5), (8, 0.75))),
    f"--spec-type ngram-simple {_ngram(3, 3)}",
    f"--spec-type ngram-simple,draft-simple {_ngram(3, 3)} {_draft(3, 0.5)}",
    f"--spec-type ngram-simple,draft-simple {_ngram(3, 8)} {_draft(8, 0.5)}",
)


def without_speculation(flags: str) -> str:
    return PLAIN + NO_FLASH * flags.endswith(NO_FLASH)


class Contest:
    """Each public method is a measure, and runs the rounds that `results` lacks. Contestants of llama.cpp are named by
    their flags."""

    def __init__(
        self,
        options: argparse.Namespace,
        precision: Precision,
        llm: LLM,
        prompts: list[Prompt],
        results: Results,
        folder: Path,
    ) -> None:
        self.options, self.precision, self.llm, self.results, self.folder = options, precision, llm, results, folder
        self.prompts = tokenized_prompts(llm, prompts, len(prompts))
        self.context = max(map(len, self.prompts)) + options.max_tokens + 32  # with room for a draft

    def decode(self) -> None:
        """Speculative and then plain decoding of each prompt."""
        if not self._missing("plain", len(self.prompts)):
            return
        options, best = self.options, self._best_flags()
        with self._servers([best, *PLAINS], self.context) as servers:
            for index in self._missing("plain", len(self.prompts)):
                prompt = [self.prompts[index]]
                runs = {OURS: partial(run_hwspec, self.llm), best: servers[best].run}
                fast = self._play(index, runs, prompt, options.max_tokens)
                servers[best].pass_cache_to(servers[without_speculation(best)])
                runs = {OURS: partial(run_hwspec, self.llm, speculative=False)}
                runs |= {flags: servers[flags].run for flags in PLAINS}
                slow = self._play(index, runs, prompt, options.short_tokens)
                if index in self._missing("decode", len(self.prompts)):
                    self._save("decode", slow | fast)
                self._save("plain", slow)

    def prefill(self) -> None:
        """Prompts of random tokens, which no cache holds, and no draft on either side."""
        if not (missing := self._missing("prefill", self.options.rounds)):
            return
        with self._servers(PLAINS, 2 * PREFILL_TOKENS) as servers:
            runs = {OURS: partial(run_hwspec, self.llm, speculative=False)}
            runs |= {flags: server.run for flags, server in servers.items()}
            for index in missing:
                prompt = random.Random(index).choices(range(self.llm.describe().vocab_size), k=PREFILL_TOKENS)
                self._save("prefill", self._play(index, runs, [prompt], 1, phase="prefill"))

    def batch(self) -> None:
        """The shortest prompts together, all decoding for the whole time."""
        if not (missing := self._missing("batch", self.options.rounds)):
            return
        prompts = sorted(self.prompts * -(-BATCH // len(self.prompts)), key=len)[:BATCH]
        rivals = [self._best_flags(), *PLAINS, *(flags + " --kv-unified" for flags in PLAINS)]
        tokens = self.options.batch_tokens
        with self._servers(rivals, len(prompts[-1]) + tokens + 32, BATCH) as servers:
            runs = {OURS: partial(run_hwspec, self.llm, exactly=True)}
            runs |= {flags: partial(server.run, exactly=True) for flags, server in servers.items()}
            self._play(0, runs, prompts, 2)  # cached, the prompts all get their first token in one step
            for index in missing:
                self._save("batch", self._play(index, runs, prompts, tokens))

    def long(self) -> None:
        """Decoding after a long prompt, against llama.cpp's best and its plain decoding with either attention."""
        if not (missing := self._missing("long", self.options.rounds)):
            return
        prompt, tokens = [long_prompt(self.llm.get_tokenizer(), self.options.long_context)], self.options.batch_tokens
        runs: dict[str, Callable[..., Timing]] = {OURS: partial(run_hwspec, self.llm, exactly=True)}
        runs[OURS](prompt, min(LONG_WARM_UP, self.llm.describe().max_model_len - len(prompt[0])))
        flash = self._best_flags().removesuffix(NO_FLASH)
        with ExitStack() as stack:
            for best in (flash, flash + NO_FLASH):
                plain = without_speculation(best)
                servers = stack.enter_context(self._servers([best, plain], len(prompt[0]) + tokens + 32))
                servers[best].run(prompt, 2)
                servers[best].pass_cache_to(servers[plain])
                runs |= {flags: partial(server.run, exactly=True) for flags, server in servers.items()}
            for index in missing:
                self._save("long", self._play(index, runs, prompt, tokens))

    def assisted(self) -> None:
        """Against transformers, which is slow enough to get only the sweep's prompts."""
        prompts = self._sweep_prompts()
        if not (missing := self._missing("assisted", len(prompts))):
            return
        rival = Assisted(self.options)
        runs = {OURS: partial(run_hwspec, self.llm), "transformers": lambda batch, count: rival.run(batch[0], count)}
        for index in missing:
            self._save("assisted", self._play(index, runs, [prompts[index]], self.options.batch_tokens))

    def _best_flags(self) -> str:
        """Sweep the kinds of speculation, and then the winner's two kinds of attention."""
        if self.options.llama_flags:
            return str(self.options.llama_flags)
        best = self._sweep("sweep", list(SPECULATION))
        return self._sweep("attention", [best, best + NO_FLASH])

    def _sweep(self, measure: str, candidates: list[str]) -> str:
        def run(flags: str, prompts: list[Tokens], max_tokens: int) -> Timing:
            with self._servers([flags], len(prompts[0]) + max_tokens + 32) as servers:  # not all fit in memory at once
                return servers[flags].run(prompts, max_tokens)

        prompts, runs = self._sweep_prompts(), {flags: partial(run, flags) for flags in candidates}
        for index in self._missing(measure, len(prompts)):
            self._save(measure, self._play(index, runs, [prompts[index]], self.options.batch_tokens))
        return best_rival(self.results.rounds(self.precision.name, measure))

    def _sweep_prompts(self) -> list[Tokens]:
        """Spread over the file, without its longest quarter."""
        limit = sorted(map(len, self.prompts))[len(self.prompts) * 3 // 4]
        short = [prompt for prompt in self.prompts if len(prompt) <= limit]
        count = min(self.options.sweep_prompts, len(short))
        return [short[(2 * i + 1) * len(short) // (2 * count)] for i in range(count)]

    @contextmanager
    def _servers(self, each_flags: list[str], context: int, slots: int = 1) -> Iterator[dict[str, LlamaServer]]:
        model = self.precision.gguf(self.options)
        with ExitStack() as stack:
            yield {
                flags: stack.enter_context(LlamaServer(self.options, model, flags, context, self.folder, slots))
                for flags in dict.fromkeys(each_flags)
            }

    def _missing(self, measure: str, count: int) -> range:
        return range(len(self.results.rounds(self.precision.name, measure)), count)

    def _save(self, measure: str, results: Round) -> None:
        self.results.add(self.precision.name, measure, results)
        for name in results:
            print(f"{self.precision.name} {measure}: {rate([results], name):5.1f} tokens/s, {name}", file=sys.stderr)

    @staticmethod
    def _play(
        index: int, runs: dict[str, Callable[..., Timing]], prompts: list[Tokens], tokens: int, phase: str = "decode"
    ) -> Round:
        names, first = list(runs), index % len(runs)
        timings = {name: runs[name](prompts, tokens) for name in names[first:] + names[:first]}
        return {name: getattr(timings[name], phase) for name in names}
