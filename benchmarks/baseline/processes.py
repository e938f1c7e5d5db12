"""An engine in a process of its own, so that two versions of hwspec can take turns."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

Tokens = list[int]


@dataclass(frozen=True)
class Answer:
    """Decoding is what follows the first tokens."""

    token_ids: list[Tokens]
    prefill_seconds: float
    decode_seconds: float
    num_accepted: int

    @property
    def num_decoded(self) -> int:
        return sum(len(tokens) - 1 for tokens in self.token_ids)

    @property
    def decode_rate(self) -> float:
        return self.num_decoded / self.decode_seconds


class EngineProcess:
    """`LLM(**options)` on the CPU, with the hwspec of a built checkout, for the length of a `with` block."""

    def __init__(self, checkout: Path, **options: Any) -> None:
        self._checkout, self._options = checkout, {"device": "cpu", **options}

    def __enter__(self) -> Self:
        command = [sys.executable, str(Path(__file__).with_name("served.py")), json.dumps(self._options, default=str)]
        environment = os.environ | {"PYTHONPATH": str(self._checkout)}
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.weight_bytes: int = self._reply()
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.communicate()

    def run(self, prompts: Sequence[Tokens], **params: Any) -> Answer:
        """Greedy, with any other `SamplingParams`."""
        print(json.dumps({"prompts": prompts, "params": params}), file=self._process.stdin, flush=True)
        return Answer(**self._reply())

    def _reply(self) -> Any:
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"the engine in {self._checkout} has stopped")
        return json.loads(line)
