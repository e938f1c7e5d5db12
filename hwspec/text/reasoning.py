"""The tags that a model puts around its reasoning, and whether a prompt leaves it any to do."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Reasoning:
    """An answer may begin with reasoning between these tags."""

    opening: str
    closing: str
    num_line_feeds: int  # that follow `closing`, and are no part of the answer
    is_open: bool = False  # The prompt has written `opening`.

    def after(self, prompt_end: str, is_continued: bool) -> Reasoning | None:
        """How it stands after a prompt; None if it is over. For a continued message, `prompt_end` is that message."""
        text = prompt_end.strip()
        if is_continued and text:
            is_open = text.startswith(self.opening) and self.closing not in text
            return replace(self, is_open=True) if is_open else None
        return None if text.endswith(self.closing) else replace(self, is_open=text.endswith(self.opening))


_THINK = Reasoning("<think>", "</think>", 2)
# By vLLM's names for `reasoning_parser`.
PARSERS = {"deepseek_r1": _THINK, "mistral": Reasoning("[THINK]", "[/THINK]", 0), "qwen3": _THINK, "none": None}


def find_reasoning(parser: str | None, template: str, added_tokens: Collection[str]) -> Reasoning | None:
    """The tags that `parser` names, or else those that the template or the tokenizer has."""
    if parser:
        return PARSERS[parser]
    known = filter(None, PARSERS.values())
    return next(
        (
            tags
            for tags in known
            if tags.opening in template or tags.closing in template or tags.closing in added_tokens
        ),
        None,
    )
