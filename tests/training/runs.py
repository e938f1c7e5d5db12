"""Training runs on a clock that counts its own readings, so that their work does not depend on the machine."""

import itertools
import json

from safetensors.torch import load_file

from hwspec import WorkerConfig
from hwspec.training.options import TrainingConfig
from hwspec.training.run import train
from hwspec.workers.cpu import CPUWorker


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        self.now += 0.25
        return self.now


def worker(model, **options):
    return CPUWorker(WorkerConfig(model, **{"max_num_seqs": 16, "device_options": {"num_threads": 1}} | options))


def run(model, output, minutes, stop_at=float("inf"), clock=None, max_num_seqs=16, limits=None, **options):
    """`stop_at` is the second at which Ctrl-C comes, and `limits` are for the worker."""
    clock = clock or Clock()
    config = TrainingConfig(minutes=minutes, **{"max_tokens": 16} | options)
    chosen = worker(model, max_num_seqs=max_num_seqs, **limits or {})
    return train(chosen, output, config, clock=clock, interrupted=lambda: clock.now >= stop_at)


def prompt_file(path, count=200):
    words = itertools.product("abcdefghij", repeat=3)
    path.write_text("\n".join("".join(word) for word in itertools.islice(words, count)))
    return path


def progress(output):
    return json.loads((output / "training/run.json").read_text())["progress"]


def texts(output):
    files = map(load_file, sorted(output.glob("training/text-*")))
    return [text.tolist() for file in files for text in file["token_ids"].split(file["lengths"].tolist())]


def head_files(output):
    return [(output / name).read_bytes() for name in ("config.json", "model.safetensors")]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
