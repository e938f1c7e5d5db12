"""Refusing files that are small, and yet would take Pillow minutes."""

from __future__ import annotations

import io
import re

from PIL import Image

from hwspec.errors import InvalidInputError

MAX_SCANS = 64  # Each is a pass over all pixels. A progressive JPEG has about 10.
MAX_PIECES = 2**14  # Pillow reads a header in Python, and a usual one takes it about 100 reads.
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # the end of the image, or the start of a segment with a length
_END_OF_IMAGE, _START_OF_SCAN = b"\xff\xd9", b"\xff\xda"
_RUN_LENGTH = (1, 2)  # BMP's compressions, which Pillow decodes in Python
_TOO_MANY_PIECES = f"its metadata is in more than {MAX_PIECES:,} pieces; save it again without the metadata"


class HeaderReader(io.BytesIO):
    """A file that can be read only so many times."""

    _num_reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._num_reads += 1
        if self._num_reads > MAX_PIECES:
            raise InvalidInputError(_TOO_MANY_PIECES)
        return super().read(size)


def refuse_slow(image: Image.Image, data: bytes) -> None:
    """`image` is the file in `data`, opened but not decoded."""
    if image.format == "BMP" and image.info.get("compression") in _RUN_LENGTH:
        raise InvalidInputError("it is a compressed BMP; save it as a PNG, or without compression")
    if image.format in ("JPEG", "MPO"):
        _check_scans(data)


def _check_scans(jpeg: bytes) -> None:
    """Go from segment to segment as the decoder does, so that a thumbnail or a video at the end does not count."""
    position = num_scans = 0
    for _ in range(MAX_PIECES):
        marker = _JPEG_MARKER.search(jpeg, position)
        if marker is None or (marker[0] == _END_OF_IMAGE and num_scans):  # Before a scan, it ends only the tables.
            return
        num_scans += marker[0] == _START_OF_SCAN
        if num_scans > MAX_SCANS:
            raise InvalidInputError(f"it is a JPEG with more than the limit of {MAX_SCANS} scans; save it again")
        position = marker.end()
        if marker[0] != _END_OF_IMAGE:
            position += int.from_bytes(jpeg[position : position + 2])
    raise InvalidInputError(_TOO_MANY_PIECES)
