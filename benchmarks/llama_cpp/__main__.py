"""Compare hwspec with llama.cpp and with transformers' assisted generation, on the same CPU threads.

Each GGUF file that is given adds its precision. Results are saved in --out after every round, with the table and the
chart at the end; run the command again to continue it, or to add measures, precisions or rounds.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import tempfile
from pathlib import Path

from benchmarks.arguments import existing, positive
from benchmarks.llama_cpp.divergence import divergences
from benchmarks.llama_cpp.engines import llama_version
from benchmarks.llama_cpp.inputs import PRECISIONS, UNQUANTIZED, Precision
from benchmarks.llama_cpp.measures import Contest
from benchmarks.llama_cpp.report import chart, table
from benchmarks.llama_cpp.results import Results
from hwspec import LLM
from hwspec.bench.builtin_prompts import BUILTIN_PROMPTS
from hwspec.bench.prompt_files import Prompt, read_prompts
from hwspec.errors import InvalidInputError
from hwspec.workers.host import usable_cores

MEASURES = ("decode", "prefill", "batch", "long", "assisted", "kl")
SIXTEEN_BIT_ONLY = ("long", "assisted")
COUNTS = {
    "threads": (usable_cores(), "for every engine"),
    "rounds": (3, "of prefill, batch and long; decode has a round for each prompt"),
    "sweep_prompts": (3, "prompts on which each of llama.cpp's settings is tried"),
    "max_tokens": (96, "new tokens in decode"),
    "short_tokens": (16, "new tokens in plain decoding, whose rate does not depend on the text"),
    "batch_tokens": (40, "new tokens in the sweep, batch, long and assisted"),
    "long_context": (4000, "prompt tokens in long"),
    "kl_chunks": (4, "chunks of 512 tokens, of which 255 are scored"),
}


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama_cpp", description=__doc__)
    add = parser.add_argument
    add("--llama-bin", type=existing, required=True, help="the folder of llama-server and llama-perplexity")
    for precision in PRECISIONS:
        meaning = f"the target as {precision.gguf_type}"
        add(precision.flag, dest=precision.name, type=existing, metavar="GGUF", help=meaning)
    add("--draft-gguf", type=existing, required=True, metavar="GGUF", help="llama.cpp's draft")
    add("--out", type=Path, required=True, help="a folder for the results")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--speculative-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--prompts", type=existing, help="a file as for `hwspec bench`; by default its built-in prompts")
    add("--measures", nargs="+", choices=MEASURES, default=MEASURES, help="long and assisted are for 16 bits only")
    add("--llama-flags", help="llama-server's speculation flags, in place of the sweep; write --llama-flags='...'")
    for name, (default, meaning) in COUNTS.items():
        add("--" + name.replace("_", "-"), type=positive, default=default, metavar="N", help=f"{meaning} ({default})")
    options = parser.parse_args(arguments)
    if not any(precision.gguf(options) for precision in PRECISIONS):
        parser.error("give at least one of " + ", ".join(precision.flag for precision in PRECISIONS))
    if min(options.max_tokens, options.short_tokens, options.batch_tokens) < 2:
        parser.error("decoding starts after the first token, so every count of new tokens must be at least 2")
    if "kl" in options.measures and not UNQUANTIZED.gguf(options):
        parser.error("the measure kl needs --16-bit as llama.cpp's reference; give it, or choose --measures")
    for program in ["llama-server", *["llama-perplexity"] * ("kl" in options.measures)]:
        if not (options.llama_bin / program).is_file():
            parser.error(f"{options.llama_bin} has no {program}")
    return options


def settings(options: argparse.Namespace, prompts: list[Prompt]) -> dict[str, object]:
    """What must stay the same for rounds to be comparable."""
    names = ("model", "speculative_model", "llama_flags", *(name for name in COUNTS if name != "rounds"))
    files = {f"{each.name} GGUF": each.gguf(options) for each in PRECISIONS} | {"draft GGUF": options.draft_gguf}
    return {
        **{name: getattr(options, name) for name in names},
        **{name: f"{path.name}, {path.stat().st_size:,} bytes" for name, path in files.items() if path},
        "llama.cpp": llama_version(options),
        "prompts": hashlib.sha256(json.dumps(prompts).encode()).hexdigest(),
    }


def run(options: argparse.Namespace, precision: Precision, prompts: list[Prompt], results: Results) -> None:
    skipped = ("kl", *(SIXTEEN_BIT_ONLY if precision.quantization else ()))
    if timed := [measure for measure in options.measures if measure not in skipped]:
        threads = {"device": "cpu", "device_options": {"num_threads": options.threads}}
        draft = {"model": options.speculative_model, **threads}
        with (
            LLM(options.model, quantization=precision.quantization, speculative_config=draft, **threads) as llm,
            tempfile.TemporaryDirectory() as folder,
        ):
            contest = Contest(options, precision, llm, prompts, results, Path(folder))
            for measure in timed:
                getattr(contest, measure)()
    if "kl" in options.measures and precision.quantization and not results.rounds(precision.name, "kl"):
        results.add(precision.name, "kl", divergences(options, precision))


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    prompts = read_prompts(options.prompts) if options.prompts else list(BUILTIN_PROMPTS)
    options.out.mkdir(parents=True, exist_ok=True)
    results = Results(options.out / "results.json", settings(options, prompts))
    try:
        for precision in PRECISIONS:
            if precision.gguf(options):
                run(options, precision, prompts, results)
    finally:
        heading = f"{Path(options.model).name} on {options.threads} CPU threads"
        (options.out / "chart.svg").write_text(chart(results, heading), "utf-8")
        (options.out / "table.md").write_text(table(results), "utf-8")
        print(table(results), end="")


if __name__ == "__main__":
    try:
        main()
    except InvalidInputError as error:
        raise SystemExit(str(error)) from None
