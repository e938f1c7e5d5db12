"""What `kv_cache_dtype="int8"` adds to the KL divergence late in a long text. It fails above the goal."""

from __future__ import annotations

import argparse
import sys

import torch
from torch import Tensor

from benchmarks.llama_cpp.divergence import divergence
from benchmarks.llama_cpp.inputs import LONG_TEXT
from hwspec import WorkerConfig
from hwspec.ops.window import Window
from hwspec.text.tokenizer import find_tokenizer
from hwspec.workers.cpu import CPUWorker

CHUNK, LENGTH = 500, 4000  # The last chunk is scored.
MOST_NATS = 0.005


def late_logprobs(model: str, kv_cache_dtype: str, tokens: Tensor) -> Tensor:
    """[CHUNK, vocabulary]."""
    worker = CPUWorker(WorkerConfig(model, kv_cache_dtype=kv_cache_dtype, max_model_len=LENGTH))
    worker.init_device()
    worker.load_model()
    table = torch.arange(-(-LENGTH // worker.block_size))[None]
    worker.initialize_cache(table.numel(), 0)
    for rows in torch.arange(LENGTH).split(CHUNK):
        end = int(rows[-1]) + 1
        window = Window(tokens[rows], rows, rows, torch.tensor([0, CHUNK]), torch.tensor([end]), table, (CHUNK,), end)
        hidden = worker.forward(window)
    logprobs = worker.logits(hidden).log_softmax(1)
    worker.shutdown()
    return logprobs


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kv_cache", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    model = parser.parse_args(arguments).model
    tokens = torch.tensor(find_tokenizer(WorkerConfig(model)).encode(LONG_TEXT.read_text("utf-8"), verbose=False))
    nats = float(divergence(*(late_logprobs(model, dtype, tokens) for dtype in ("auto", "int8"))).mean())
    print(f"KL divergence at positions {LENGTH - CHUNK} to {LENGTH}: {nats:.5f} nats, goal at most {MOST_NATS}")
    return int(nats > MOST_NATS)


if __name__ == "__main__":
    sys.exit(main())
