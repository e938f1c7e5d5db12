"""A picture as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""

from __future__ import annotations

import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import ExifTags, Image

from hwspec.errors import InvalidInputError
from hwspec.images.slow_files import HeaderReader, refuse_slow
from hwspec.images.sources import file_bytes

MAX_PIXELS = 2**26  # 67 megapixels
MAX_ASPECT_RATIO = 200  # A processor may scale the short side up, and a thin strip would then fill the memory.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow's other decoders never see a caller's bytes.
# These patterns serve only to name a format that is refused.
_OTHER_FORMATS = {
    "HEIC or AVIF": rb"....ftyp",
    "TIFF": rb"II\*\0|MM\0\*",
    "PDF": rb"%PDF",
    "SVG": rb"\s*<(\?xml|svg)",
    "HTML": rb"(?i)\s*<(!doctype|html)",
}
# For each of EXIF's orientations, what makes the picture upright. From 5 on, width and height change places.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Picture:
    """A picture within the limits. A file stays compressed until `decode`."""

    name: str  # for messages, as in "image 2"
    size: tuple[int, int]  # width and height, when upright
    data: bytes = field(repr=False)
    orientation: int | None  # EXIF's, of the file in `data`; None if `data` is upright RGB pixels

    def digest(self) -> bytes:
        digest = hashlib.sha256(repr((self.size, self.orientation)).encode())
        digest.update(self.data)
        return digest.digest()

    def decode(self) -> Image.Image:
        """Of an animation, the first frame."""
        if self.orientation is None:
            return Image.frombytes("RGB", self.size, self.data)
        with _naming(self.name):
            return _as_shown(_open(io.BytesIO(self.data)), self.orientation)


def read_picture(source: object, index: int) -> Picture:
    """Check a PIL image, an array, a file's bytes, a `data:` URL or a `Path`. A file is not decoded."""
    if isinstance(source, Picture):
        return source
    name = f"the image {os.fspath(source)!r}" if isinstance(source, os.PathLike) else f"image {index}"
    with _naming(name):
        if isinstance(source, str | bytes | bytearray | os.PathLike):
            return _of_file(name, file_bytes(source))
        if isinstance(source, np.ndarray | torch.Tensor):
            source = _of_array(source)
        if not isinstance(source, Image.Image):
            raise InvalidInputError(
                f"it must be a PIL image, an array, a file's bytes, a data: URL or a Path, not {type(source).__name__}"
            )
        _check_size(*source.size)
        _load(source)
        shown = _as_shown(source, _orientation(source))
        return Picture(name, shown.size, shown.tobytes(), orientation=None)  # a copy, which its owner cannot change


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"{name}: {error}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidInputError(f"{name}: it has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow reports a damaged file with exceptions of many kinds
        raise InvalidInputError(f"{name}: it is damaged or cut short: {str(error) or type(error).__name__}") from None


def _load(image: Image.Image) -> None:
    file = getattr(image, "fp", None)
    is_closed = file is None or getattr(file, "closed", False)  # That does no harm once the pixels have been read.
    try:
        image.load()
    except Exception:
        if is_closed:
            raise InvalidInputError("its file was closed before its pixels were read; call load() first") from None
        raise


def _of_file(name: str, data: bytes) -> Picture:
    image = _open(HeaderReader(data))
    _check_size(*image.size)
    refuse_slow(image, data)
    if image.format == "PNG" and (exif := _png_exif(data)):
        image.info["exif"] = exif
    orientation = _orientation(image)
    width, height = image.size
    return Picture(name, (height, width) if orientation >= 5 else (width, height), data, orientation)


def _open(file: io.BytesIO) -> Image.Image:
    try:
        return Image.open(file, formats=FORMATS)
    except Image.UnidentifiedImageError:
        data = file.getvalue()
        other = next((name for name, start in _OTHER_FORMATS.items() if re.match(start, data[:64], re.DOTALL)), None)
        what = "empty" if not data else f"a file in {other}" if other else "damaged, or in an unknown format"
        raise InvalidInputError(f"it is {what}; the formats are {', '.join(FORMATS)}") from None


def _png_exif(data: bytes) -> bytes:
    """The EXIF chunk may follow the pixels, where Pillow finds it only by decoding them. Its checksum identifies it."""
    start = data.rfind(b"eXIf")
    end = start + 4 + int.from_bytes(data[start - 4 : start])
    is_chunk = start > 0 and zlib.crc32(data[start:end]).to_bytes(4) == data[end : end + 4]
    return data[start + 4 : end] if is_chunk else b""


def _orientation(image: Image.Image) -> int:
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # A PNG's own method would decode it.
    except Exception:  # Viewers too show a picture with damaged EXIF as it is stored.
        return 1
    return int(orientation) if isinstance(orientation, int) and orientation in _TURNS else 1


def _of_array(given: np.ndarray | torch.Tensor) -> Image.Image:
    """Channels may come last, as in NumPy, or first, as in torch."""
    array = given.numpy(force=True) if isinstance(given, torch.Tensor) else given
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[2] not in channels:
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in channels)):
        raise InvalidInputError(
            f"an array must be uint8, with 1, 3 or 4 channels, not {array.dtype} of shape {list(given.shape)}"
        )
    _check_size(array.shape[1], array.shape[0])
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InvalidInputError(f"it has {width} x {height} pixels, and may have from 1 to {MAX_PIXELS:,}")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidInputError(
            f"it has {width} x {height} pixels, and one side may be at most {MAX_ASPECT_RATIO} times the other"
        )


def _as_shown(image: Image.Image, orientation: int) -> Image.Image:
    if image.mode in ("I", "F"):
        raise InvalidInputError(f"its mode {image.mode!r} does not say which value is white; convert it to 8 bits")
    if image.mode.startswith("I;16"):
        image = _with_8_bits(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _with_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip each value at 255, and leave nearly all of the picture white."""
    values = np.asarray(grey)
    is_clear = values == grey.info.get("transparency", -1)
    return Image.fromarray(np.where(is_clear, 255, values >> 8).astype(np.uint8))
