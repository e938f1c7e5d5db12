"""Results, saved round by round so that a run can be continued."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

OURS = "hwspec"

Round = dict[str, tuple[int, float]]  # for each contestant, its tokens and their seconds (or nats, for a divergence)


class Results:
    """One JSON file. A round is saved whole or not at all, so its contestants always ran back to back."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        """A setting may be left out, or given for the first time, but may not differ from the saved one."""
        saved = json.loads(path.read_text("utf-8")) if path.exists() else {"settings": settings, "rounds": {}}
        if changed := [name for name, value in settings.items() if saved["settings"].get(name, value) != value]:
            raise SystemExit(f"{path} was measured with another {', '.join(changed)}; choose another --out")
        self._path, self.settings = path, saved["settings"] | settings
        self._rounds: dict[str, list[Round]] = saved["rounds"]

    def rounds(self, precision: str, measure: str) -> list[Round]:
        return self._rounds.get(f"{precision} {measure}", [])

    def add(self, precision: str, measure: str, results: Round) -> None:
        self._rounds.setdefault(f"{precision} {measure}", []).append(results)
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps({"settings": self.settings, "rounds": self._rounds}), "utf-8")
        partial.replace(self._path)


def rate(rounds: Sequence[Round], contestant: str) -> float:
    """Tokens per second over all rounds, or 0 if it wrote none."""
    tokens, seconds = map(sum, zip(*(results[contestant] for results in rounds), strict=True))
    return tokens / seconds if tokens else 0.0


def best_rival(rounds: Sequence[Round]) -> str:
    return max((name for name in rounds[0] if name != OURS), key=lambda name: rate(rounds, name))
