"""The compiled extension, which an install without a compiler lacks."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hwspec.workers.cpu import _kernels as native
else:
    try:
        import hwspec.workers.cpu._kernels as native
    except ImportError:
        native = None


def available() -> bool:
    """Whether the extension was built and loads."""
    return native is not None


def instruction_sets() -> list[str]:
    """The forms of the kernels that this machine can run, best first. Empty without the extension."""
    return native.instruction_sets() if available() else []


def open_device(num_threads: int, instruction_set: str | None = None) -> native.Device:
    """The kernels of one instruction set, by default the best."""
    if not available():
        raise RuntimeError("hwspec's CPU kernels are not built. Install a C++ compiler, then install hwspec again.")
    return native.Device(instruction_sets()[0] if instruction_set is None else instruction_set, num_threads)


def read_bandwidth(num_threads: int) -> float:
    """Bytes per second that this many threads can read from memory: the best of several passes over 512 MiB."""
    return open_device(num_threads).read_bandwidth()
