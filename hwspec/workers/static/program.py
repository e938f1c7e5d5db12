"""A function that is compiled for a closed set of shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from hwspec.workers.static.tracing import Outline, take_apart, trace

Compiler = Callable[[GraphModule], Callable[..., Tensor]]


class Program:
    """Runs `function(state, inputs)`, where `state` stays on the device and `inputs` are moved there.

    Only `warm_up` compiles. A call with any other shape raises, since compiling then would stall every request.
    """

    def __init__(
        self, function: Callable[[Any, Any], Tensor], state: object, device: torch.device, compiler: Compiler
    ) -> None:
        self._function, self._device, self._compiler = function, device, compiler
        self._state, self._resident = take_apart(state)
        self._compiled: dict[Outline, Callable[..., Tensor]] = {}

    def __len__(self) -> int:
        return len(self._compiled)

    def warm_up(self, inputs: object) -> None:
        """Compile for the shape of `inputs`, and run them to the end, since a runtime may compile in the background."""
        outline, _ = take_apart(inputs)
        self._compiled[outline] = self._compiler(trace(self._function, self._state, outline, self._device))
        self(inputs).cpu()

    @torch.no_grad()
    def __call__(self, inputs: object) -> Tensor:
        """The result, on the device. Any operator on it but `cpu()` would be compiled for its shape."""
        outline, tensors = take_apart(inputs)
        if (compiled := self._compiled.get(outline)) is None:
            shapes = ", ".join(f"{dtype}{list(shape)}" for shape, dtype in outline.tensors)
            raise RuntimeError(f"no graph was compiled at start for inputs of {shapes}")
        return compiled(*self._resident, *(tensor.to(self._device) for tensor in tensors))
