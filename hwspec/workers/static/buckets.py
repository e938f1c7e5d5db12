"""The shapes that are compiled, and how a window is divided among them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from hwspec.options import is_integer, refusal

OPTIONS = ("batch_buckets", "width_buckets", "context_buckets")
DEFAULT_WIDTHS = (1, 8, 128)  # a decode, a draft to verify, a prefill chunk


class Shape(NamedTuple):
    """The size of one compiled pass."""

    batch: int  # rows
    width: int  # tokens in each row
    context: int  # cache entries that each row reads


class Piece(NamedTuple):
    """Consecutive tokens of one sequence, which fill one row of a pass."""

    sequence: int  # its index in the window
    first_token: int  # the index of its first token in the window
    width: int
    end: int  # the sequence's cache entries, up to and including these


@dataclass(frozen=True)
class Buckets:
    """The sizes that each dimension is padded to, in ascending order."""

    batches: Mapping[int, tuple[int, ...]]  # by width, since fewer wide rows fit in a pass
    contexts: tuple[int, ...]

    @classmethod
    def choose(cls, options: Mapping[str, Any], max_num_seqs: int, max_tokens: int, max_model_len: int) -> Buckets:
        """The buckets of `device_options` or the defaults, cut down to what a step within these limits can fill."""
        batches = _clip(options.get("batch_buckets") or _times_four(1, max_num_seqs), max_num_seqs)
        widths = _clip(options.get("width_buckets") or DEFAULT_WIDTHS, min(max_tokens, max_model_len))
        contexts = options.get("context_buckets") or _times_four(512, max_model_len)
        return cls(
            {width: tuple(size for size in batches if size * width <= max_tokens) or batches[:1] for width in widths},
            _clip((*contexts, max_model_len), max_model_len),  # unlike a batch or a width, a context cannot be split
        )

    def shapes(self) -> list[Shape]:
        return [
            Shape(batch, width, context)
            for width, batches in self.batches.items()
            for batch in batches
            for context in self.contexts
        ]

    def narrowest(self, count: int) -> Buckets:
        """Only the first `count` widths. They still compute any window, in more rows."""
        return Buckets(dict(islice(self.batches.items(), count)), self.contexts)

    def logit_rows(self, most: int) -> tuple[int, ...]:
        """The row counts to compile `lm_head` for: each pass's tokens, capped at the `most` that a step needs."""
        return _clip((shape.batch * shape.width for shape in self.shapes()), most)

    def plan(self, query_lens: Sequence[int], context_lens: Sequence[int]) -> Iterator[tuple[Shape, list[Piece]]]:
        """The passes that compute a window, in the order that they must run.

        Each layer writes all of a pass's rows before it reads any, so a sequence's pieces may share a pass. But a piece
        must never run before an earlier piece of its sequence. Sorting by widest first, then by shortest context,
        ensures that.
        """
        widths = tuple(self.batches)
        waiting = sorted(
            self._cut(query_lens, context_lens), key=lambda piece: (-round_up(piece.width, widths), piece.end)
        )
        while waiting:
            width = round_up(waiting[0].width, widths)
            batches = self.batches[width]
            pieces = [piece for piece in waiting[: batches[-1]] if round_up(piece.width, widths) == width]
            shape = Shape(round_up(len(pieces), batches), width, round_up(pieces[-1].end, self.contexts))
            # Rows that would be padding carry narrower pieces for free, which often saves a pass over the weights.
            narrower = (piece for piece in waiting[len(pieces) :] if piece.end <= shape.context)
            pieces += islice(narrower, shape.batch - len(pieces))
            yield shape, pieces
            placed = set(pieces)
            waiting = [piece for piece in waiting if piece not in placed]

    def _cut(self, query_lens: Sequence[int], context_lens: Sequence[int]) -> Iterator[Piece]:
        first_token = 0
        for sequence, (count, end) in enumerate(zip(query_lens, context_lens, strict=True)):
            done, widest = 0, count
            while done < count:
                widest = min(widest, self._row_width(count - done))
                width = min(widest, count - done)
                yield Piece(sequence, first_token + done, width, end - count + done + width)
                done += width
            first_token += count

    def _row_width(self, count: int) -> int:
        """The width of the rows to cut `count` tokens into: narrower ones where a wide one would be mostly padding."""
        widths = tuple(self.batches)
        wide = round_up(min(count, widths[-1]), widths)
        narrow = max((width for width in widths if 1 < width < wide), default=None)
        return narrow if narrow and count <= min(wide // 4, narrow * self.batches[narrow][-1]) else wide


def check_options(options: Mapping[str, Any]) -> None:
    """Raise if a list of buckets in `device_options` is malformed."""
    for name in OPTIONS:
        sizes = options.get(name)
        if sizes is None:
            continue
        if not (isinstance(sizes, list | tuple) and sizes and all(is_integer(size) and size > 0 for size in sizes)):
            raise refusal(name, "a list of one or more positive integers", sizes)


def round_up(size: int, buckets: Sequence[int]) -> int:
    """The smallest of the ascending `buckets` that holds `size`."""
    for bucket in buckets:
        if size <= bucket:
            return bucket
    raise ValueError(f"{size} exceeds the largest bucket, {buckets[-1]}")


def _clip(sizes: Iterable[int], most: int) -> tuple[int, ...]:
    return tuple(sorted({min(int(size), most) for size in sizes}))


def _times_four(size: int, most: int) -> Iterator[int]:
    while size < most:
        yield size
        size *= 4
    yield most
