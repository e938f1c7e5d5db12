"""The bytes of an image file, from a `data:` URL or a path. No URL is fetched, and no string is taken for a path."""

from __future__ import annotations

import base64
import os
import reprlib

from hwspec.errors import InvalidInputError

MAX_FILE_BYTES = 64 * 2**20


def file_bytes(source: str | bytes | bytearray | os.PathLike[str]) -> bytes:
    if isinstance(source, os.PathLike):
        source = _read_file(source)
    elif isinstance(source, str):
        source = _read_data_url(source)
    _check_size(len(source))
    return bytes(source)


def _read_file(path: os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInputError(f"it cannot be read: {error.strerror}") from None


def _read_data_url(url: str) -> bytes:
    """The URL's media type is not used: clients often get it wrong, and the bytes tell the format."""
    if url[:5].lower() != "data:":
        raise InvalidInputError(
            f"{reprlib.repr(url)} is not a data: URL. hwspec fetches no URL and takes no string for a path, so send "
            "the picture itself, as in 'data:image/png;base64,...'. In Python, give a file as a pathlib.Path"
        )
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise InvalidInputError("its data: URL must be in base64, as in 'data:image/png;base64,...'")
    for character in "+/= \t\r\n":  # those that get percent-encoded; `unquote` would take seconds for a large file
        escape = f"%{ord(character):02x}"
        payload = payload.replace(escape, character).replace(escape.upper(), character)
    _check_size(len(payload) * 3 // 4)
    try:
        digits = payload.encode("ascii").translate(None, b" \t\r\n")  # The base64 tool breaks lines.
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise InvalidInputError("its data: URL does not hold valid base64") from None


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_FILE_BYTES:
        raise InvalidInputError(f"it is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
