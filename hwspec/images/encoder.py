"""Encoding pictures on threads of their own, and remembering the results."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hwspec.errors import EngineDeadError, InvalidInputError
from hwspec.images.model import ImageModel

if TYPE_CHECKING:
    from hwspec.images.pictures import Picture

CACHE_BYTES = 512 * 2**20
MAX_TILE_BYTES = 512 * 2**20  # of the tiles that pictures keep between their turns
THREADS = 2  # for decoding, and as many for encoding. Each may have a huge picture in memory.


@dataclass(frozen=True)
class PromptImage:
    """A picture in a prompt, checked and measured but not yet encoded."""

    picture: Picture
    options: Mapping[str, Any]  # `mm_processor_kwargs`
    num_rows: int
    digest: bytes  # of the picture and the options
    is_split: bool = False  # into several tiles


@dataclass(eq=False)
class _Job:
    """The work on one picture. Only one thread has it at a time."""

    image: PromptImage
    key: object
    waiting: dict[Future[np.ndarray], str] = field(default_factory=dict)  # with each caller's name for the picture
    tiles: tuple[torch.Tensor, ...] = ()  # empty while there is no room to keep them
    rows: list[torch.Tensor] = field(default_factory=list)  # of each tile so far


class ImageEncoder:
    """Turns pictures into rows. Any thread may call it.

    A picture is decoded on threads that encode nothing, so a damaged one is refused at once. It then joins the queue of
    the encoding threads, and goes to the back after each tile. A caller asks for one picture at a time, so callers take
    turns. Tiles are never batched, since a tile's rows could then depend on other requests.
    """

    def __init__(self, model: ImageModel) -> None:
        self._model = model
        self._decoders = ThreadPoolExecutor(THREADS, "hwspec-images-decode")
        self._encoders = ThreadPoolExecutor(THREADS, "hwspec-images-encode")
        self._cache = _RowCache()
        self._jobs: dict[object, _Job] = {}
        self._tile_bytes = 0
        self._lock = threading.RLock()  # for the three above, and each job's `waiting`
        self._closed: str | None = None  # why

    @contextmanager
    def encoding(self, image: PromptImage, cache_salt: str | None) -> Iterator[Future[np.ndarray]]:
        """The picture's rows to come, float32 [num_rows, hidden_size]. Leaving the block gives them up.

        Callers with the same picture share the work, which stops when the last of them has left.
        """
        key = image.digest, cache_salt  # Otherwise a quick answer would tell that another user has sent the picture.
        future: Future[np.ndarray] = Future()
        job = _Job(image, key)
        with self._lock:
            if (rows := self._cache.get(key)) is not None:
                future.set_result(rows)
            else:
                if key not in self._jobs:
                    self._decoders.submit(self._take_turn, job, self._scale)
                job = self._jobs.setdefault(key, job)
                job.waiting[future] = image.picture.name
        try:
            yield future
        finally:
            with self._lock:
                job.waiting.pop(future, None)

    def close(self, cause: str = "the LLM was shut down") -> None:
        """Fail each picture at its next tile."""
        self._closed = cause

    def _take_turn(self, job: _Job, work: Callable[[_Job], object]) -> None:
        try:
            with self._lock:
                if not job.waiting:
                    self._end(job, CancelledError())
                    return
            if self._closed:
                raise EngineDeadError(self._closed)
            work(job)
            if self._jobs.get(job.key) is job:  # It has not ended.
                self._encoders.submit(self._take_turn, job, self._encode_tile)
        except BaseException as error:  # Whatever it is, the callers would otherwise wait forever.
            self._end(job, error)

    def _scale(self, job: _Job) -> tuple[torch.Tensor, ...]:
        """The picture's tiles. If there is no room to keep them, it is decoded again at its next turn."""
        tiles = self._model.tiles(job.image.picture, job.image.options)
        num_bytes = sum(tile.nbytes for tile in tiles)
        with self._lock:
            if self._tile_bytes + num_bytes <= MAX_TILE_BYTES:
                self._tile_bytes += num_bytes
                job.tiles = tiles
        return tiles

    def _encode_tile(self, job: _Job) -> None:
        tiles = job.tiles or self._scale(job)
        job.rows.append(self._model.encode(tiles[len(job.rows)]))
        if len(job.rows) == len(tiles):
            self._end(job, _checked(torch.cat(job.rows).numpy(), job.image))

    def _end(self, job: _Job, outcome: np.ndarray | BaseException) -> None:
        with self._lock:
            del self._jobs[job.key]
            self._tile_bytes -= sum(tile.nbytes for tile in job.tiles)
            job.tiles = ()
            if isinstance(outcome, np.ndarray):
                self._cache.put(job.key, outcome)
            waiting = [each for each in job.waiting.items() if each[0].set_running_or_notify_cancel()]
        for future, name in waiting:
            if isinstance(outcome, np.ndarray):
                future.set_result(outcome)
            elif isinstance(outcome, InvalidInputError) and name != job.image.picture.name:
                future.set_exception(InvalidInputError(str(outcome).replace(job.image.picture.name, name)))
            else:
                future.set_exception(outcome)


def _checked(rows: np.ndarray, image: PromptImage) -> np.ndarray:
    if len(rows) != image.num_rows:
        raise InvalidInputError(
            f"{image.picture.name}: the encoder gave {len(rows)} rows for {image.num_rows} tokens; the model's "
            "image processor does not fit its config.json"
        )
    if not np.isfinite(rows).all():
        raise InvalidInputError(f"{image.picture.name}: the encoder gave NaN or infinity; check the checkpoint")
    return rows


class _RowCache:
    """The rows that were used last, up to `CACHE_BYTES`."""

    def __init__(self) -> None:
        self._rows: OrderedDict[object, np.ndarray] = OrderedDict()
        self._num_bytes = 0

    def get(self, key: object) -> np.ndarray | None:
        if key in self._rows:
            self._rows.move_to_end(key)
        return self._rows.get(key)

    def put(self, key: object, rows: np.ndarray) -> None:
        self._rows[key] = rows
        self._num_bytes += rows.nbytes
        while self._num_bytes > CACHE_BYTES:
            self._num_bytes -= self._rows.popitem(last=False)[1].nbytes
