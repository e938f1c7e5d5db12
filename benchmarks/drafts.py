"""What a draft gains or costs beside an engine that has none: a head, say, or a draft of random weights.

    python -m benchmarks.drafts MODEL '{"model": "my-head", "allow_lookup": false}'

Run it with nothing else running. It fails if speculation changes a token.
"""

from __future__ import annotations

import argparse
import json
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from benchmarks.arguments import existing, positive
from benchmarks.ratios import decode_seconds, in_turn, report, same_tokens
from hwspec import LLM, RequestOutput, SamplingParams
from hwspec.bench.builtin_prompts import BUILTIN_PROMPTS
from hwspec.bench.prompt_files import Prompt, as_conversation, read_prompts


@dataclass(frozen=True)
class Gain:
    """The decode rate with the draft over that without."""

    overall: float
    by_prompt: list[float]
    tokens_per_step: float

    @classmethod
    def of(cls, pairs: list[list[RequestOutput]]) -> Self:
        without, with_draft = (sum(map(decode_seconds, outputs)) for outputs in zip(*pairs, strict=True))
        tokens = sum(len(on.outputs[0].token_ids) - 1 for _, on in pairs)
        steps = tokens - sum(on.metrics.num_accepted_tokens for _, on in pairs)
        by_prompt = [decode_seconds(off) / decode_seconds(on) for off, on in pairs if len(on.outputs[0].token_ids) > 1]
        return cls(without / with_draft, by_prompt, tokens / steps)

    def __str__(self) -> str:
        each = " ".join(f"{ratio:.2f}" for ratio in self.by_prompt)
        return f"{self.overall:.3f} at {self.tokens_per_step:.2f} tokens a step; by prompt: {each}"


def gains(model: str, speculation: dict[str, Any], prompts: list[Prompt], max_tokens: int, rounds: int) -> list[Gain]:
    """One for each round, in which the two engines answer each prompt in turn.

    Each round loads both engines again, so what the policy loses while it learns is counted. One load can also be
    several percent faster than the next for as long as it lasts.
    """
    load, params = partial(LLM, model, device="cpu"), SamplingParams(temperature=0, max_tokens=max_tokens)
    found = []
    for round_index in range(rounds):
        plain, drafting = in_turn([load, partial(load, speculative_config=speculation)], round_index)
        with plain, drafting:
            pairs = [
                same_tokens(in_turn([partial(_answer, llm, prompt, params) for llm in (plain, drafting)], turn))
                for turn, prompt in enumerate(prompts, round_index)
            ]
        found.append(Gain.of(pairs))
        print(f"round {round_index + 1}: {found[-1]}", flush=True)
    return found


def _answer(llm: LLM, prompt: Prompt, params: SamplingParams) -> RequestOutput:
    return llm.chat(as_conversation(prompt), params, use_tqdm=False)[0]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drafts", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("speculative_config", type=json.loads)
    parser.add_argument(
        "--prompts", type=existing, help="a file as for `hwspec bench`; by default its built-in prompts"
    )
    parser.add_argument("--max-tokens", type=positive, default=96)
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args(arguments)
    prompts = read_prompts(options.prompts) if options.prompts else list(BUILTIN_PROMPTS)
    rounds = gains(options.model, options.speculative_config, prompts, options.max_tokens, options.rounds)
    report("over all prompts, by round", [each.overall for each in rounds])
    report("by prompt", [ratio for each in rounds for ratio in each.by_prompt])


if __name__ == "__main__":
    main()
