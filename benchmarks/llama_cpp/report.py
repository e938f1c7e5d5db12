"""The results as a Markdown table and as a chart."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from html import escape
from typing import Self

from benchmarks.llama_cpp.inputs import PRECISIONS
from benchmarks.llama_cpp.results import OURS, Results, Round, best_rival, rate
from benchmarks.ratios import interval

CHARTED = {
    "decode": "Decode at batch 1",
    "plain": "Plain decode",
    "prefill": "Prefill of 512 tokens",
    "batch": "Decode at batch 8",
}
TITLES = CHARTED | {"long": "Decode at a long context", "assisted": "Against transformers' assisted generation"}
BLUE, GREY = "#1f6feb", "#8c959f"


@dataclass(frozen=True)
class Comparison:
    """hwspec against the fastest rival of a measure, in tokens per second."""

    ours: float
    theirs: float
    rival: str
    ratios: list[float]  # by round

    @classmethod
    def of(cls, rounds: list[Round]) -> Self | None:
        if not rounds or not rate(rounds, rival := best_rival(rounds)):
            return None
        pairs = [(rate([results], OURS), rate([results], rival)) for results in rounds]
        return cls(rate(rounds, OURS), rate(rounds, rival), rival, [ours / theirs for ours, theirs in pairs if theirs])

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def __str__(self) -> str:
        low, high = interval(self.ratios)
        spread = f"{low:.2f} to {high:.2f}, n = {len(self.ratios)}"
        return f"**{self.ratio:.2f}** ({spread}): {self.ours:.1f} ÷ {self.theirs:.1f}"


def table(results: Results) -> str:
    lines = ["| Tokens/s, hwspec ÷ rival | " + " | ".join(precision.title for precision in PRECISIONS) + " |"]
    lines.append("|---" * (len(PRECISIONS) + 1) + "|")
    rivals = []
    for measure, title in TITLES.items():
        cells = {precision.name: Comparison.of(results.rounds(precision.name, measure)) for precision in PRECISIONS}
        if any(cells.values()):
            lines.append(f"| {title} | " + " | ".join(str(cell or "") for cell in cells.values()) + " |")
            rivals += [f"| {title} | {name} | `{cell.rival}` |" for name, cell in cells.items() if cell]
    if any(gains := [_own_gain(results, precision.name) for precision in PRECISIONS]):
        lines.append("| hwspec with speculation ÷ without | " + " | ".join(gains) + " |")
    divergences = [_divergence(results.rounds(precision.name, "kl")) for precision in PRECISIONS]
    if any(divergences):
        lines.append("| KL divergence in nats (lower is better) | " + " | ".join(divergences) + " |")
    if rivals:
        lines += ["", "| Measure | Precision | Fastest rival |", "|---|---|---|", *rivals]
    lines += ["", "| Setting | Value |", "|---|---|"]
    lines += [f"| {name} | {value} |" for name, value in results.settings.items() if value is not None]
    return "\n".join(lines) + "\n"


def _own_gain(results: Results, precision: str) -> str:
    """Each prompt's plain decoding ran right after its speculative decoding."""
    pairs = zip(results.rounds(precision, "decode"), results.rounds(precision, "plain"), strict=False)
    return str(Comparison.of([{OURS: fast[OURS], "plain": slow[OURS]} for fast, slow in pairs]) or "")


def _divergence(rounds: list[Round]) -> str:
    if not rounds:
        return ""
    (tokens, ours), (_, theirs) = rounds[0][OURS], rounds[0]["llama.cpp"]
    ratio = f"**{ours / theirs:.2f}**: " if theirs > 0 else ""
    return f"{ratio}{ours / tokens:.5f} ÷ {theirs / tokens:.5f} ({tokens} tokens)"


def chart(results: Results, heading: str) -> str:
    """An SVG with a panel for each measure, and in it a pair of bars for each precision."""
    parts = [_text(20, 28, heading, 'font-size="15" font-weight="bold"')]
    for x, colour, name in ((20, BLUE, OURS), (110, GREY, "llama.cpp, at the best of the settings tried")):
        parts += [_bar(x, 40, 13, colour), _text(x + 19, 51, name)]
    for number, (measure, title) in enumerate(CHARTED.items()):
        left, top = 20 + number % 2 * 390, 88 + number // 2 * 150
        cells = {precision.name: Comparison.of(results.rounds(precision.name, measure)) for precision in PRECISIONS}
        measured = {name: cell for name, cell in cells.items() if cell}
        parts.append(_text(left, top, f"{title}, tokens/s", 'font-weight="bold"'))
        for row, (name, cell) in enumerate(measured.items()):
            y, unit = top + 12 + row * 38, 220 / max(max(each.ours, each.theirs) for each in measured.values())
            ours = f"{cell.ours:.1f} ({cell.ratio:.2f}\N{MULTIPLICATION SIGN})"
            parts.append(_text(left, y + 19, name))
            for down, value, colour, label in (
                (0, cell.ours, BLUE, ours),
                (15, cell.theirs, GREY, f"{cell.theirs:.1f}"),
            ):
                parts += [_bar(left + 48, y + down, value * unit, colour)]
                parts += [_text(left + 53 + value * unit, y + down + 11, label)]
    frame = 'xmlns="http://www.w3.org/2000/svg" width="800" height="380" viewBox="0 0 800 380"'
    style = 'font-family="sans-serif" font-size="12" fill="#1f2328"'
    return "\n".join([f"<svg {frame} {style}>", '<rect width="800" height="380" fill="#fff"/>', *parts, "</svg>\n"])


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="13" fill="{colour}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(text)}</text>'
