"""hwspec against llama.cpp on the same GGUF files: speed, KL divergence from the 16-bit model, and memory.

Run `python -m benchmarks.gguf_files` on Linux, with nothing else running. It fails if a goal is missed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import random
import re
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from benchmarks.arguments import existing, positive
from benchmarks.llama_cpp.divergence import CHUNK, divergence, logprobs, perplexity, read_chunks
from benchmarks.llama_cpp.engines import LlamaServer, run_hwspec
from benchmarks.llama_cpp.inputs import LONG_TEXT
from benchmarks.ratios import in_turn, report
from hwspec import LLM, WorkerConfig
from hwspec.workers.cpu import CPUWorker
from hwspec.workers.host import usable_cores

LLAMA_FLAGS = ("--flash-attn on", "--flash-attn off")  # on a CPU, either can be the faster
# For each timed measure: the prompt's tokens, and the new ones.
LENGTHS = {"decode": (16, 48), "prefill": (512, 1)}
MOST_DIVERGENCE, MOST_MEMORY = 1.05, 1.15


def speed(options: argparse.Namespace, file: Path, folder: Path) -> bool:
    """Prompts are random tokens, which no cache holds. llama.cpp counts with the flags that suit each measure best."""
    draw, met = random.Random(0), []
    with ExitStack() as stack:
        llm = stack.enter_context(LLM(file, device="cpu", device_options={"num_threads": options.threads}))
        servers = [stack.enter_context(LlamaServer(options, file, flags, 1024, folder)) for flags in LLAMA_FLAGS]
        engines = [partial(run_hwspec, llm), *(server.run for server in servers)]
        for measure, (prompt_tokens, new_tokens) in LENGTHS.items():
            rounds = []
            for index in range(options.rounds + 1):
                prompt = [draw.randrange(100, 1000) for _ in range(prompt_tokens)]
                timings = in_turn([partial(run, [prompt], new_tokens, exactly=True) for run in engines], index)
                rounds.append([tokens / seconds for tokens, seconds in (getattr(each, measure) for each in timings)])
            ours, *theirs = zip(*rounds[1:], strict=True)  # The first round warms up.
            best = max(theirs, key=statistics.median)
            rates = f"{statistics.median(ours):.1f} against {statistics.median(best):.1f} tokens/s"
            met.append(report(f"{file.name} {measure}, {rates}", [a / b for a, b in zip(ours, best, strict=True)], 1.0))
    return all(met)


def kl(options: argparse.Namespace, file: Path, folder: Path) -> bool:
    """Each engine's divergence is from its own logits for the 16-bit file."""
    their_logits, our_logits = folder / "llama.cpp.logits", folder / "hwspec.logits"

    def ours(model: Path) -> list[torch.Tensor]:
        return list(logprobs(argparse.Namespace(model=model, threads=options.threads), None, read_chunks(their_logits)))

    if not our_logits.exists():
        text = ("--file", LONG_TEXT, "--chunks", options.kl_chunks)
        perplexity(options, options.reference, *text, "--save-all-logits", their_logits)
        torch.save(ours(options.reference), our_logits)
    log = perplexity(options, file, "--kl-divergence-base", their_logits, "--kl-divergence")
    theirs = float(re.findall(r"Mean\s+KLD:\s+(\S+)", log)[0])
    own = float(torch.cat(list(map(divergence, torch.load(our_logits), ours(file)))).mean())
    print(f"{file.name} KL, {own:.5f} against {theirs:.5f} nats: {own / theirs:.2f}, goal at most {MOST_DIVERGENCE}")
    return own / theirs <= MOST_DIVERGENCE


def memory(options: argparse.Namespace, file: Path, folder: Path) -> bool:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        weights, resident, peak = (size / file.stat().st_size for size in pool.submit(loading_bytes, file).result())
    print(
        f"{file.name} memory ÷ the file's size: weights {weights:.2f}, goal at most {MOST_MEMORY}; "
        f"the process grew by {resident:.2f} in loading, and by {peak:.2f} at its peak"
    )
    return weights <= MOST_MEMORY


def loading_bytes(file: Path) -> tuple[int, int, int]:
    """The weights, and the growth of resident memory after loading and at its peak. It needs a new process."""
    worker = CPUWorker(WorkerConfig(file, max_model_len=CHUNK))
    worker.init_device()
    before = _process_bytes("VmRSS")
    worker.load_model()
    return worker.describe().weight_bytes, _process_bytes("VmRSS") - before, _process_bytes("VmHWM") - before


def _process_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


def main(arguments: list[str] | None = None) -> int:
    measures = {measure.__name__: measure for measure in (speed, kl, memory)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gguf_files", description=__doc__)
    add = parser.add_argument
    add("files", type=existing, nargs="+", help="quantized GGUF files of one model")
    add("--reference", type=existing, metavar="GGUF", help="that model in 16 bits, for kl")
    add("--llama-bin", type=existing, required=True, help="the folder of llama-server and llama-perplexity")
    add("--measures", nargs="+", choices=measures, default=list(measures))
    add("--threads", type=positive, default=usable_cores())
    add("--rounds", type=positive, default=7)
    add("--kl-chunks", type=positive, default=4, help="chunks of 512 tokens, of which 255 are scored")
    options = parser.parse_args(arguments)
    if "kl" in options.measures and not options.reference:
        parser.error("the measure kl needs --reference; give it, or choose --measures")
    with tempfile.TemporaryDirectory() as folder:
        met = [measures[name](options, file, Path(folder)) for name in options.measures for file in options.files]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
