"""The output folder: the EAGLE head, and under `training/` all that a later run needs to resume.

`docs/train-head.md` states the format. Every release must read the versions before it.
"""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.options import is_integer
from hwspec.source import read_json

FORMAT, VERSION = "hwspec-head-training", 1
_PARTIAL = "partial.tmp"
_MISMATCHES = {
    "target_fingerprint": "for another target, {target!r}",
    "state_layers": "on the states of layers {state_layers}",
    "kv_sharing_layer": "with kv_sharing_layer={kv_sharing_layer}",
    "source_fingerprint": "on other prompts or text ({source})",
}


@dataclass
class Progress:
    """Totals over all runs into one folder."""

    seconds: float = 0.0  # in all phases
    writing_seconds: float = 0.0
    training_seconds: float = 0.0
    loading_seconds: float = 0.0  # how long the target last took to start
    num_prompts: int = 0  # taken from the source
    unfinished_prompts: list[int] = field(default_factory=list)  # the numbers of the prompts to retry


@dataclass(frozen=True)
class Acceptance:
    """The acceptance of greedy chain drafts on the held-out prompts."""

    num_prompts: int
    num_drafts: int
    accepted_by_position: list[float]  # the share of drafts whose token i was accepted
    tokens_per_step: float


@dataclass
class Result:
    """The finished EAGLE head in a folder: one whose training used its whole time budget."""

    minutes: float  # the budget that was asked for
    num_steps: int
    held_out: Acceptance | None = None
    cut_short: bool = True  # the trial has not run to its end


class Folder:
    """Holds a folder for one run. Nothing is written to it until there is work to keep."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        """Take a new or empty folder, or one whose run has the same `settings`."""
        self.path, self.training = path, path / "training"
        self._settings, self._run_file = settings, self.training / "run.json"
        self.checkpoint = self.training / "state.safetensors"
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path, os.O_RDONLY)
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InvalidInputError(f"cannot use {path} as the output folder: {cause}") from None
        try:
            self.progress, self.result = self._claim()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._lock)

    @property
    def has_head(self) -> bool:
        return all((self.path / name).exists() for name in ("config.json", "model.safetensors"))

    def saved_counts(self) -> tuple[int, int]:
        """The steps and the tokens that the checkpoint was trained for."""
        if not self.checkpoint.exists():
            return 0, 0
        with open_tensors(self.checkpoint) as file:
            return int(file.get_tensor("steps")), int(file.get_tensor("tokens"))

    def save_progress(self) -> None:
        run = {"format": FORMAT, "version": VERSION, "settings": self._settings, "progress": asdict(self.progress)}
        self.write_json(self._run_file, run | {"result": self.result and asdict(self.result)})

    def write_json(self, path: Path, content: Mapping[str, Any]) -> None:
        self._write(path, (json.dumps(content, indent=2) + "\n").encode())

    def write_tensors(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        if not self._run_file.exists():  # first, since it marks the folder as a run's
            self.save_progress()
        dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        self._write(path, save(dense, {"format": "pt"}))

    def _write(self, path: Path, data: bytes) -> None:
        """Write atomically: after a crash of the process or machine, `path` holds its old content or all of `data`."""
        self.training.mkdir(exist_ok=True)
        partial = self.training / _PARTIAL
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            raise OSError(f"cannot write {path}: {error.strerror}; what was saved before is kept") from error
        finally:
            partial.unlink(missing_ok=True)

    def _claim(self) -> tuple[Progress, Result | None]:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidInputError(f"another run is training into {self.path}") from None
        if not os.access(self.path, os.W_OK):
            raise InvalidInputError(f"cannot use {self.path} as the output folder: it is read-only")
        run = read_json(self._run_file) if self._run_file.exists() else {}
        if run.get("format") == FORMAT:
            return self._resume(run)
        if any(entry not in (self.training, self.training / _PARTIAL) for entry in self.path.rglob("*")):
            raise InvalidInputError(f"{self.path} is not empty and holds no training run; choose a new folder")
        return Progress(), None

    def _resume(self, run: Mapping[str, Any]) -> tuple[Progress, Result | None]:
        if is_integer(version := run.get("version")) and run["version"] > VERSION:
            raise InvalidInputError(
                f"{self._run_file} has format version {version}, and this release reads up to {VERSION}; upgrade hwspec"
            )
        try:
            settings = run["settings"]
            changed = [
                how.format(**settings) for key, how in _MISMATCHES.items() if settings[key] != self._settings[key]
            ]
            progress, result = _progress(run["progress"]), _result(run["result"]) if run.get("result") else None
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InvalidInputError(f"{self._run_file} is damaged ({error!r})") from None
        if changed:
            raise InvalidInputError(
                f"the run in {self.path} trains {changed[0]}; give the same, or choose a new folder"
            )
        if not self.has_head:
            return progress, None
        if "result" not in run:  # with no record either way, treat the EAGLE head as finished so that it is kept
            result = Result(0.0, self.saved_counts()[0])
        return progress, result


def _progress(stored: Mapping[str, Any]) -> Progress:
    return Progress(
        seconds=float(stored["seconds"]),
        writing_seconds=float(stored["writing_seconds"]),
        training_seconds=float(stored["training_seconds"]),
        loading_seconds=float(stored["loading_seconds"]),
        num_prompts=int(stored["num_prompts"]),
        unfinished_prompts=[int(number) for number in stored.get("unfinished_prompts", ())],
    )


def _result(stored: Mapping[str, Any]) -> Result:
    held_out = None
    if trial := stored["held_out"]:
        shares, tokens = [float(share) for share in trial["accepted_by_position"]], float(trial["tokens_per_step"])
        held_out = Acceptance(int(trial["num_prompts"]), int(trial["num_drafts"]), shares, tokens)
    return Result(float(stored["minutes"]), int(stored["num_steps"]), held_out, bool(stored["cut_short"]))


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """One of the run's safetensors files."""
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise InvalidInputError(f"{path} is damaged ({error}); delete it to go on without it") from None
