"""Writing text from users and models so that a terminal never acts on escape sequences in it."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def visible(text: str) -> str:
    """Escape control characters one by one, which also handles an escape sequence split across two writes."""
    return text.translate(_CONTROLS)


def write(text: str) -> None:
    """Send results to standard output at once. A pipe or a file gets the text unchanged."""
    sys.stdout.write(visible(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def note(message: str) -> None:
    """Send one line to standard error."""
    print(visible(" ".join(message.split("\n"))), file=sys.stderr, flush=True)


def complain(message: str) -> None:
    note(f"error: {message}")


@contextmanager
def showing_logs() -> Iterator[None]:
    """Show hwspec's log, from INFO up, on standard error."""
    logger, handler = logging.getLogger("hwspec"), _NoteHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        note(prefix + record.getMessage())
