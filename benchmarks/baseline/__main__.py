"""This checkout against a built checkout of another commit.

Run `python -m benchmarks.baseline FOLDER` with nothing else running. It fails if the tokens of two runs differ that
must be the same.
"""

from __future__ import annotations

import argparse

from benchmarks.arguments import built_checkout, existing, positive
from benchmarks.baseline.measures import MEASURES, Comparer
from benchmarks.llama_cpp.inputs import PRECISIONS
from hwspec.workers.host import usable_cores


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.baseline", description=__doc__)
    add, names = parser.add_argument, [precision.name for precision in PRECISIONS]
    add("baseline", type=built_checkout, metavar="FOLDER")
    add("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    add("--precisions", nargs="+", choices=names, default=names, help="16-bit takes the model as it is stored")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--speculative-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--prompts", type=existing, help="a file as for `hwspec bench`; by default its built-in prompts")
    add("--max-tokens", type=positive, default=96)
    add("--rounds", type=positive, default=5, help="of batch, long and prefill; decode has a round for each prompt")
    add("--threads", type=positive, default=usable_cores())
    add("--instruction-set")
    add("--llama-bin", type=existing, help="adds llama.cpp to prefill, at each precision that has a GGUF file")
    for precision in PRECISIONS:
        add(precision.flag, dest=precision.name, type=existing, metavar="GGUF")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    for precision in PRECISIONS:
        if precision.name in options.precisions:
            Comparer(options, precision).run()


if __name__ == "__main__":
    main()
