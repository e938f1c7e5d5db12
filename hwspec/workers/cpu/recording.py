"""Recording a forward pass, the CPU's counterpart of a CUDA graph."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from hwspec.ops.window import Window
from hwspec.workers.cpu.kernels import native
from hwspec.workers.cpu.launch import Launch, native_window
from hwspec.workers.cpu.ops import KernelOps


class RecordedForward:
    """Runs a whole pass in one native call, so that a small model does not spend its time in Python.

        forward = RecordedForward(ops, lambda window: decoder.forward(window, caches), max_tokens=512)
        hidden = forward(window)

    `forward` is called once for each kind of window, with placeholders. It may only hand the window and each op's
    result to other ops of `ops`. The weights and caches that it uses are kept alive. A result has the bits that
    `forward` would give, and the next call overwrites it, so one object serves one thread at a time. An op written in
    Python, such as a collective, ends one native call and starts another.
    """

    def __init__(self, ops: KernelOps, forward: Callable[[Window], Tensor], max_tokens: int) -> None:
        if max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, not {max_tokens}")
        self._ops, self._forward, self._max_tokens = ops, forward, max_tokens
        self._passes = {_Kind(): self._record(_Kind())}

    def __call__(self, window: Window) -> Tensor:
        """[T, width]: the result of `forward` for a window of up to `max_tokens` tokens."""
        kind = _Kind(window.embeds is not None, window.own_states, window.kv_only)
        recording, result = self._passes.get(kind) or self._passes.setdefault(kind, self._record(kind))
        checked, count = native_window(window), window.token_ids.shape[0]
        for call in recording.python_calls:
            call.before.run(checked)
            arguments = (window if source is None else torch.from_numpy(source[:count]) for source in call.sources)
            call.result[:count] = call.function(*arguments).numpy()
        recording.program.run(checked)
        return result[:count]

    def _record(self, kind: _Kind) -> tuple[_Recording, Tensor]:
        recording = _Recording(self._ops, self._max_tokens, kind)
        with self._ops.diverted(recording):
            return recording, torch.from_numpy(recording.buffer(self._forward(recording.window)))


class _Kind(NamedTuple):
    """The properties of a window that `forward` may branch on. Each combination has its own recording."""

    has_embeds: bool = False
    own_states: bool = False
    kv_only: bool = False


@dataclass(frozen=True)
class _PythonCall:
    """A call to Python within a pass, with the kernels that run between the previous such call and this one."""

    before: native.Program
    function: Callable[..., Tensor]
    sources: list[NDArray[Any] | None]  # its arguments: [max_tokens, any width], or None for the window
    result: NDArray[Any]  # [max_tokens, width]


class _Recording(Launch):
    """Gives ops placeholders, which have a shape and no data, and collects their calls in one program.

    A placeholder's buffer is used again once `forward` has dropped it, so all layers share a few buffers, which stay in
    the CPU's cache.
    """

    def __init__(self, ops: KernelOps, max_tokens: int, kind: _Kind) -> None:
        super().__init__(ops.native_device, max_tokens)
        tokens = torch.empty(max_tokens, dtype=torch.int64, device="meta")
        starts, lens, tables = (tokens.new_empty(shape) for shape in ((2,), (1,), (1, 1)))
        self.window = replace(
            Window(tokens, tokens, tokens, starts, lens, tables, (max_tokens,), max_tokens),
            embeds=tokens if kind.has_embeds else None,
            own_states=kind.own_states,
            kv_only=kind.kv_only,
        )
        self.python_calls: list[_PythonCall] = []
        self._device = ops.native_device
        self._live: dict[int, NDArray[Any]] = {}  # by the id of the placeholder
        self._free: defaultdict[int, list[NDArray[Any]]] = defaultdict(list)  # by width

    def output(self, width: int) -> Tensor:
        with torch.inference_mode(False):  # inference tensors lack the `_version` counter that `buffer` checks
            placeholder = torch.empty(self.num_tokens, width, dtype=torch.float32, device="meta")
        free = self._free[width]
        self._live[id(placeholder)] = free.pop() if free else super().output(width).numpy()
        weakref.finalize(placeholder, self._release, id(placeholder))
        return placeholder

    def _release(self, key: int) -> None:
        buffer = self._live.pop(key)
        self._free[buffer.shape[1]].append(buffer)

    def buffer(self, activation: Tensor) -> NDArray[Any]:
        if id(activation) not in self._live or activation._version:
            raise ValueError("a recorded function must pass on each op's result unchanged: torch's ops do not replay")
        return self._live[id(activation)]

    def call(self, function: Callable[..., Tensor], width: int, *arguments: Tensor | Window) -> Tensor:
        self.finish(next((argument for argument in arguments if isinstance(argument, Window)), None))
        sources = [self.buffer(argument) if isinstance(argument, Tensor) else None for argument in arguments]
        out = self.output(width)
        self.python_calls.append(_PythonCall(self.program, function, sources, self.buffer(out)))
        self.program = native.Program(self._device, self.num_tokens)
        return out

    def finish(self, window: Window | None = None) -> None:
        if window is not None and window is not self.window:
            raise ValueError("a recorded function must pass on its window unchanged")
