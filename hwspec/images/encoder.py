"""Encoding pictures on threads of their own, and remembering the results."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hwspec.errors import EngineDeadError, InvalidInputError
from hwspec.images.model import ImageModel

if TYPE_CHECKING:
    from hwspec.images.pictures import Picture

CACHE_BYTES = 512 * 2**20
THREADS = 2  # With one, a picture of many tiles would hold up all others. Each more may decode a huge picture at once.


@dataclass(frozen=True)
class PromptImage:
    """A picture in a prompt, checked and measured but not yet encoded."""

    picture: Picture
    options: Mapping[str, Any]  # `mm_processor_kwargs`
    num_rows: int
    digest: bytes  # of the picture and the options


class ImageEncoder:
    """Turns pictures into rows, in the order that they come. Any thread may call it.

    A caller asks for one picture at a time, so callers take turns however many pictures each has.
    """

    def __init__(self, model: ImageModel) -> None:
        self._model = model
        self._threads = ThreadPoolExecutor(THREADS, "hwspec-images")
        self._cache = _RowCache()
        self._closed: str | None = None  # why

    @contextmanager
    def encoding(self, image: PromptImage, cache_salt: str | None) -> Iterator[Future[np.ndarray]]:
        """The picture's rows to come, float32 [num_rows, hidden_size]. Leaving the block gives them up."""
        key = image.digest, cache_salt  # Otherwise a quick answer would tell that another user has sent the picture.
        abandoned = threading.Event()
        future: Future[np.ndarray] = Future()
        if (rows := self._cache.get(key)) is None:
            future = self._threads.submit(self._encode, image, key, abandoned)
        else:
            future.set_result(rows)
        try:
            yield future
        finally:
            abandoned.set()
            future.cancel()

    def close(self, cause: str = "the LLM was shut down") -> None:
        """Fail each picture at its next tile."""
        self._closed = cause

    def _encode(self, image: PromptImage, key: object, abandoned: threading.Event) -> np.ndarray:
        if (rows := self._cache.get(key)) is not None:  # Another request may have brought it while this one waited.
            return rows
        self._check_wanted(abandoned)
        parts = []
        for tile in self._model.tiles(image.picture, image.options):
            self._check_wanted(abandoned)
            parts.append(self._model.encode(tile))
        rows = torch.cat(parts).numpy()
        if len(rows) != image.num_rows:
            raise InvalidInputError(
                f"{image.picture.name}: the encoder gave {len(rows)} rows for {image.num_rows} tokens; the model's "
                "image processor does not fit its config.json"
            )
        if not np.isfinite(rows).all():
            raise InvalidInputError(f"{image.picture.name}: the encoder gave NaN or infinity; check the checkpoint")
        self._cache.put(key, rows)
        return rows

    def _check_wanted(self, abandoned: threading.Event) -> None:
        if self._closed:
            raise EngineDeadError(self._closed)
        if abandoned.is_set():
            raise CancelledError


class _RowCache:
    """The rows that were used last, up to `CACHE_BYTES`."""

    def __init__(self) -> None:
        self._rows: OrderedDict[object, np.ndarray] = OrderedDict()
        self._num_bytes = 0
        self._lock = threading.Lock()

    def get(self, key: object) -> np.ndarray | None:
        with self._lock:
            if key in self._rows:
                self._rows.move_to_end(key)
            return self._rows.get(key)

    def put(self, key: object, rows: np.ndarray) -> None:
        with self._lock:
            if key not in self._rows:
                self._rows[key] = rows
                self._num_bytes += rows.nbytes
            while self._num_bytes > CACHE_BYTES:
                self._num_bytes -= self._rows.popitem(last=False)[1].nbytes
