"""What hwspec costs beside the model: how time grows with the number of requests.

Run `python -m benchmarks.overheads` with nothing else running. It fails if the goal is missed.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from hwspec import LLM, SamplingParams
from hwspec.bench.workload import random_prompts

GOAL_GROWTH = 11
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


def scaling(rounds: int) -> bool:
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
            pairs = [(seconds(FEW, 2 * i + 1), seconds(MANY, 2 * i + 2)) for i in range(rounds)]
    ratios = [many / few for few, many in pairs]
    few, many = map(statistics.median, zip(*pairs, strict=True))
    print(f"{FEW} requests: {few:.2f} s; {MANY}: {many:.2f} s; ratio {spread(ratios)}, goal {GOAL_GROWTH}")
    return statistics.median(ratios) <= GOAL_GROWTH


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 101), default=3, metavar="N")
    return 0 if scaling(parser.parse_args(arguments).rounds) else 1


if __name__ == "__main__":
    sys.exit(main())
