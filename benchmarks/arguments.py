"""Types for the benchmarks' command-line arguments."""

from __future__ import annotations

import argparse
from pathlib import Path


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def built_checkout(text: str) -> Path:
    """With any other folder, Python would fall back to the installed hwspec, and compare it with itself."""
    if not any(Path(text, "hwspec/workers/cpu").glob("_kernels*.so")):
        raise argparse.ArgumentTypeError(f"{text} is not a checkout of hwspec with its kernels built in place")
    return Path(text).absolute()
