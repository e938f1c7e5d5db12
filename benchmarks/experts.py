"""What n-gram drafts gain or cost on a model with experts, where each draft token brings more weights to read.

Run `python -m benchmarks.experts` with nothing else running. It fails if a goal is missed, or if speculation changes a
token.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from benchmarks.drafts import gains
from benchmarks.ratios import report
from hwspec.bench.builtin_prompts import BUILTIN_PROMPTS
from hwspec.bench.prompt_files import read_prompts

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
EDITS = Path(__file__).parent / "prompts/edit.jsonl"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=Path, help="mixed prompts, as for `hwspec bench`; by default its own")
    parser.add_argument("--max-tokens", type=int, choices=range(2, 4097), default=128, metavar="N")
    parser.add_argument("--rounds", type=int, choices=range(1, 101), default=6, metavar="N")
    options = parser.parse_args()
    mixed = read_prompts(options.prompts) if options.prompts else list(BUILTIN_PROMPTS)
    goals = [("mixed prompts", mixed, 0.97), ("edits", read_prompts(EDITS), 1.3)]
    met = []
    for name, prompts, goal in goals:
        rounds = gains(options.model, {"method": "ngram"}, prompts, options.max_tokens, options.rounds)
        met.append(report(name, [each.overall for each in rounds], goal))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
