"""What hwspec costs beside the model: time to start, and how time grows with the number of requests.

Run `python -m benchmarks.overheads` with nothing else running. It fails if a goal is missed.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hwspec import LLM, SamplingParams
from hwspec.bench.workload import random_prompts

GOAL_SECONDS, GOAL_GROWTH = 10, 11
FEW, MANY = 100, 1000
TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}


def scaling(options: argparse.Namespace) -> bool:
    """On a tiny model of random weights, whose own time hides nothing."""
    params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(TINY))
        with LLM(folder, device="cpu", load_format="dummy", skip_tokenizer_init=True) as llm:

            def seconds(count: int, seed: int) -> float:
                prompts = [{"prompt_token_ids": prompt} for prompt in random_prompts(llm, count, 32, seed=seed)]
                start = time.perf_counter()
                llm.generate(prompts, params, use_tqdm=False)
                return time.perf_counter() - start

            seconds(FEW, 0)
            pairs = [(seconds(FEW, 2 * i + 1), seconds(MANY, 2 * i + 2)) for i in range(options.rounds)]
    ratios = [many / few for few, many in pairs]
    few, many = map(statistics.median, zip(*pairs, strict=True))
    print(f"{FEW} requests: {few:.2f} s; {MANY}: {many:.2f} s; ratio {spread(ratios)}, goal {GOAL_GROWTH}")
    return statistics.median(ratios) <= GOAL_GROWTH


def startup(options: argparse.Namespace) -> bool:
    """From starting `hwspec generate` to its first byte of text. A first run warms the disk cache."""
    command = [sys.executable, "-m", "hwspec", "generate", options.model, "Why is the sky blue?", "--chat"]
    command += ["--max-tokens", "2", *options.flags]

    def seconds() -> float:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            text, took = process.stdout.read(1), time.perf_counter() - start
            process.communicate()
        if process.returncode or not text:
            raise SystemExit(f"this command failed: {subprocess.list2cmdline(command)}")
        return took

    seconds()
    times = [seconds() for _ in range(options.rounds)]
    print(f"Seconds to the first token: {spread(times)}, goal {GOAL_SECONDS}")
    return statistics.median(times) <= GOAL_SECONDS


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main(arguments: list[str] | None = None) -> int:
    measures = {"scaling": scaling, "startup": startup}
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `hwspec generate`.")
    parser.add_argument("--measures", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rounds", type=int, choices=range(1, 101), default=3, metavar="N")
    options, flags = parser.parse_known_args(arguments)
    options.flags = flags
    met = [measures[name](options) for name in options.measures]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
