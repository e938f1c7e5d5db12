"""What n-gram drafts gain or cost on a model with experts, where each draft token brings more weights to read.

Run `python -m benchmarks.experts` with nothing else running. It fails if a goal is missed, or if speculation changes a
token.
"""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path

from benchmarks.ratios import decode_rate, decode_seconds, in_turn, report, same_tokens
from hwspec import LLM, RequestOutput, SamplingParams
from hwspec.bench.builtin_prompts import BUILTIN_PROMPTS
from hwspec.bench.prompt_files import Prompt, as_conversation, read_prompts

EDITS = Path(__file__).parent / "prompts/edit.jsonl"


def gains(options: argparse.Namespace, prompts: list[Prompt]) -> list[float]:
    """For each round: the decode rate over all prompts with drafts, over that without.

    Each round loads both engines again. One load can be several percent faster than the next for as long as it lasts.
    """
    load = partial(LLM, options.model, device="cpu")
    params, found = SamplingParams(temperature=0, max_tokens=options.max_tokens), []
    for round_index in range(options.rounds):
        plain, drafting = in_turn([load, partial(load, speculative_config={"method": "ngram"})], round_index)
        with plain, drafting:
            pairs = [
                same_tokens(in_turn([partial(answer, llm, prompt, params) for llm in (plain, drafting)], turn))
                for turn, prompt in enumerate(prompts, round_index)
            ]
        without, with_drafts = (sum(map(decode_seconds, outputs)) for outputs in zip(*pairs, strict=True))
        found.append(without / with_drafts)
        each = " ".join(f"{decode_rate(on) / decode_rate(off):.2f}" for off, on in pairs if decode_seconds(on))
        print(f"round {round_index + 1}: {found[-1]:.3f}; by prompt: {each}", flush=True)
    return found


def answer(llm: LLM, prompt: Prompt, params: SamplingParams) -> RequestOutput:
    return llm.chat(as_conversation(prompt), params, use_tqdm=False)[0]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--prompts", type=Path, help="mixed prompts, as for `hwspec bench`; by default its own")
    parser.add_argument("--max-tokens", type=int, choices=range(2, 4097), default=128, metavar="N")
    parser.add_argument("--rounds", type=int, choices=range(1, 101), default=6, metavar="N")
    options = parser.parse_args()
    mixed = read_prompts(options.prompts) if options.prompts else list(BUILTIN_PROMPTS)
    goals = [("mixed prompts", mixed, 0.97), ("edits", read_prompts(EDITS), 1.3)]
    met = [report(name, gains(options, prompts), goal) for name, prompts, goal in goals]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
