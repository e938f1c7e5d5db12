"""The KL divergence of each engine's quantized model from its own 16-bit model, on the same tokens.

llama-perplexity cuts a text into chunks and scores the second half of each. hwspec takes the tokens from the file of
logits that it writes, and scores the same positions in the same way.
"""

from __future__ import annotations

import argparse
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.llama_cpp.inputs import LONG_TEXT, UNQUANTIZED, Precision
from hwspec import WorkerConfig
from hwspec.ops.window import Window
from hwspec.workers.cpu import CPUWorker

CHUNK = 512
SCORED = slice(CHUNK // 2, CHUNK - 1)
LEAST_LOGPROB = -16  # llama.cpp leaves less likely tokens out of its sum


def divergences(options: argparse.Namespace, precision: Precision) -> dict[str, tuple[int, float]]:
    """For each engine, the tokens scored and the sum of their divergences. The 16-bit logits stay in `options.out`."""
    theirs, ours = options.out / "llama.cpp.logits", options.out / "hwspec.logits"
    if not ours.exists():
        text, partial = ("--file", LONG_TEXT, "--chunks", options.kl_chunks), options.out / "partial.logits"
        perplexity(options, UNQUANTIZED.gguf(options), *text, "--save-all-logits", theirs)
        torch.save(list(logprobs(options, None, read_chunks(theirs))), partial)
        partial.rename(ours)
    log = perplexity(options, precision.gguf(options), "--kl-divergence-base", theirs, "--kl-divergence")
    mean = float(re.findall(r"Mean\s+KLD:\s+(\S+)", log)[0])
    pairs = zip(torch.load(ours), logprobs(options, precision.quantization, read_chunks(theirs)), strict=True)
    values = torch.cat([divergence(reference, quantized) for reference, quantized in pairs])
    return {"hwspec": (len(values), float(values.sum())), "llama.cpp": (len(values), mean * len(values))}


def divergence(reference: Tensor, other: Tensor) -> Tensor:
    """Two [tokens, vocabulary] of logprobs to [tokens], in nats."""
    return torch.where(reference > LEAST_LOGPROB, reference.exp() * (reference - other), 0).sum(1, dtype=torch.float64)


def perplexity(options: argparse.Namespace, model: Path | None, *flags: object) -> str:
    program = options.llama_bin / "llama-perplexity"
    command = [program, "--model", model, "--offline", "-t", options.threads, "-c", CHUNK, "-b", CHUNK, *flags]
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    if done.returncode:
        raise SystemExit(f"llama-perplexity failed:\n{done.stdout[-2000:]}")
    return done.stdout


def read_chunks(path: Path) -> Tensor:
    """[chunks, CHUNK] token ids. The file starts with 8 bytes of magic, three sizes and the tokens."""
    length, _, count = np.fromfile(path, np.int32, 3, offset=8)
    return torch.from_numpy(np.fromfile(path, np.int32, count * length, offset=20)).long().view(count, length)


def logprobs(options: argparse.Namespace, quantization: str | None, chunks: Tensor) -> Iterator[Tensor]:
    """[scored positions, vocabulary] for each chunk."""
    config = WorkerConfig(
        options.model,
        quantization=quantization,
        max_model_len=CHUNK,
        max_num_batched_tokens=CHUNK,
        device_options={"num_threads": options.threads},
    )
    worker = CPUWorker(config)
    worker.init_device()
    worker.load_model()
    table, rows = torch.arange(CHUNK // worker.block_size)[None], torch.arange(CHUNK)
    worker.initialize_cache(table.numel(), 0)
    for tokens in chunks:
        window = Window(tokens, rows, rows, torch.tensor([0, CHUNK]), torch.tensor([CHUNK]), table, (CHUNK,), CHUNK)
        yield worker.logits(worker.forward(window)[SCORED]).log_softmax(1)
    worker.shutdown()
