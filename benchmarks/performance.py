"""The main figures of docs/performance.md, from one command.

It runs the other benchmarks at smaller sizes, and prints what they print. Run it with nothing else running. The
comparison with llama.cpp is saved in --out after every round, and continues from there.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks import drafts, experts, gguf_files, startup
from benchmarks.arguments import existing
from benchmarks.llama_cpp import __main__ as llama_cpp
from benchmarks.llama_cpp.inputs import PRECISIONS

SIZES = {"max-tokens": 48, "short-tokens": 6, "batch-tokens": 24, "sweep-prompts": 1, "kl-chunks": 2, "rounds": 3}


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.performance", description=__doc__)
    add = parser.add_argument
    add("--llama-bin", type=existing, required=True, help="the folder of llama-server and llama-perplexity")
    for precision in PRECISIONS:
        add(precision.flag, dest=precision.name, type=existing, required=True, metavar="GGUF", help=precision.gguf_type)
    add("--draft-gguf", type=existing, required=True, metavar="GGUF", help="the 135M, as llama.cpp's draft")
    add("--same-files", type=existing, nargs="+", required=True, metavar="GGUF", help="files that both engines run")
    add("--prompts", type=existing, help="a file as for `hwspec bench`; by default its built-in prompts")
    add("--out", type=Path, required=True, help="a folder for the results")
    return parser.parse_args(arguments)


def flags(**values: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    llama, prompts = flags(llama_bin=options.llama_bin), flags(prompts=options.prompts)
    files = [f"{precision.flag}={precision.gguf(options)}" for precision in PRECISIONS]

    print("Against llama.cpp", flush=True)
    measures = ["--measures", "decode", "prefill", "batch", "long", "kl"]
    llama_cpp.main(
        [*llama, *prompts, *files, *flags(draft_gguf=options.draft_gguf, out=options.out, **SIZES), *measures]
    )

    print("The same GGUF files", flush=True)
    gguf_files.main([*map(str, options.same_files), *llama, *flags(rounds=3, measures="speed")])

    print("Experts, with n-gram drafts", flush=True)
    drafts.main([experts.MODEL, '{"method": "ngram"}', *prompts, *flags(rounds=1, max_tokens=48)])
    drafts.main([experts.MODEL, '{"method": "ngram"}', *flags(prompts=experts.EDITS, rounds=1)])

    print("Start-up", flush=True)
    startup.main(flags(rounds=5))


if __name__ == "__main__":
    main()
