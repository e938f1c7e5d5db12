"""Showing the parser the tags that are special tokens, which an answer's text may lack or may only spell."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping

_FIRST_STAND_IN = 0xD801  # No decoded text has a lone surrogate.


class Tags:
    """Gives each special tag one character to stand for it, and puts those into one answer's text.

    Stop strings hold text back, so a tag is noted when its token comes, and put in once the text has reached its place.
    """

    def __init__(self, tags: Iterable[str], special_ids: Mapping[str, int]) -> None:
        special = [tag for tag in dict.fromkeys(tags) if tag in special_ids]
        self._stand_ins = {tag: chr(_FIRST_STAND_IN + index) for index, tag in enumerate(special)}
        self._by_token = {special_ids[tag]: tag for tag in special}
        self._spellings = {ord(character): tag for tag, character in self._stand_ins.items()}
        self._waiting: deque[tuple[int, int, str]] = deque()  # where each starts and ends in the text, and its stand-in
        self._num_decoded = self._num_shown = self._skip_to = 0  # characters

    def __getitem__(self, tag: str) -> str:
        """How the parser sees a tag."""
        return self._stand_ins.get(tag, tag)

    def spelled(self, text: str) -> str:
        """A text that the parser saw, with each stand-in spelled out."""
        return text.translate(self._spellings) if self._spellings else text

    def note(self, token: int, decoded: str) -> None:
        """Called for each token, with the text that it added."""
        self._num_decoded += len(decoded)
        if tag := self._by_token.get(token):
            start = self._num_decoded - (len(tag) if decoded.endswith(tag) else 0)
            self._waiting.append((start, self._num_decoded, self._stand_ins[tag]))

    def put_into(self, shown: str) -> str:
        """The next piece of the answer's text, as the parser sees it."""
        offset, pieces = self._num_shown, []
        self._num_shown += len(shown)
        while self._waiting and self._waiting[0][0] <= self._num_shown:
            start, end, stand_in = self._waiting.popleft()
            pieces += [shown[max(self._skip_to - offset, 0) : max(start - offset, 0)], stand_in]
            self._skip_to = end
        return "".join(pieces) + shown[max(self._skip_to - offset, 0) :]
