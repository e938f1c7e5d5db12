"""Tracing a function of a model and its inputs to a graph of ATen operators, without running it."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from hwspec.models.decoder import Decoder
from hwspec.ops.base import Ops

# Dispatch modes save and restore flags that threads share, and two workers may start at once.
_TRACING = threading.Lock()


class UnsupportedGraphError(RuntimeError):
    """A function needs an operator, a dtype or a shape that the compiler is not known to take."""


@dataclass(frozen=True)
class Outline:
    """Everything about a nested value but the contents of its tensors: all that a graph of it can depend on."""

    structure: Hashable
    tensors: tuple[tuple[torch.Size, torch.dtype], ...]

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        """Rebuild the value with other tensors in place of its own."""
        return _fill(self.structure, tensors)


@dataclass(frozen=True)
class _Hole:
    index: int


@dataclass(frozen=True)
class _Branch:
    kind: type
    children: tuple[tuple[Hashable, Hashable], ...]  # (index, key or attribute name; what it holds)


def take_apart(value: object) -> tuple[Outline, list[Tensor]]:
    """A value's outline and its tensors. One that occurs twice, as a tied embedding does, is listed once."""
    found: dict[int, tuple[_Hole, Tensor]] = {}
    structure = _outline(value, found)
    tensors = [tensor for _, tensor in found.values()]
    return Outline(structure, tuple((tensor.shape, tensor.dtype) for tensor in tensors)), tensors


@functools.lru_cache(maxsize=128)
def trace(function: Callable[[Any, Any], Tensor], state: Outline, inputs: Outline, device: torch.device) -> GraphModule:
    """The graph of `function(state, inputs)`. It takes the tensors of `state`, then those of `inputs`.

    Weights are arguments and a graph holds no data, so workers whose models have the same shape share one.
    """
    count = len(state.tensors)
    with _TRACING, torch.no_grad(), FakeTensorMode():
        fakes = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in state.tensors + inputs.tensors]
        arguments = state.fill(fakes[:count]), inputs.fill(fakes[count:])
        try:
            with _Recorder(fakes) as recorder:
                result = function(*arguments)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            message = f"a traced graph cannot depend on a tensor's values, as {error.func} does"
            raise UnsupportedGraphError(message) from error
    return recorder.finish(result)


class _Recorder(TorchDispatchMode):
    """Records this thread's operators. `make_fx` takes twice as long, and patches `nn.Module` for all threads."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._graph = Graph()
        self._nodes: dict[int, Node] = {}  # by the id of the tensor, which the node keeps alive
        for index, tensor in enumerate(inputs):
            self._bind(tensor, self._graph.placeholder(f"input_{index}"))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.detach.default:  # torch adds one to each new tensor, such as that of `arange`
            func = torch.ops.aten.alias.default
        if func is not torch.ops.prim.device.default:  # how a fake tensor is asked for its device
            self._bind(result, self._graph.call_function(func, *map_aggregate((args, kwargs or {}), self._argument)))
        return result

    def finish(self, result: Tensor) -> GraphModule:
        self._graph.output(self._argument(result))
        return GraphModule({}, self._graph)

    def _bind(self, value: Any, node: Node) -> None:
        node.meta["val"] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
        elif isinstance(value, list | tuple):
            for index, part in enumerate(value):
                self._bind(part, self._graph.call_function(operator.getitem, (node, index)))

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            raise UnsupportedGraphError("a traced graph is shared between workers, so every tensor must be an input")
        return self._nodes[id(value)]


def _outline(value: Any, found: dict[int, tuple[_Hole, Tensor]]) -> Hashable:
    if isinstance(value, Tensor):
        return found.setdefault(id(value), (_Hole(len(found)), value))[0]
    children: dict[Any, Any]
    if type(value) in (list, tuple):
        children = dict(enumerate(value))
    elif type(value) is dict:
        children = value
    # Fields that equality ignores, such as where an EAGLE head's weights came from, do not affect the graph.
    elif is_dataclass(value):
        ignored = {field.name for field in fields(value) if not field.compare}
        children = {name: child for name, child in vars(value).items() if name not in ignored}
    elif isinstance(value, Decoder | Ops):
        children = vars(value)
    else:
        return value
    return _Branch(type(value), tuple((key, _outline(child, found)) for key, child in children.items()))


def _fill(structure: Hashable, tensors: Sequence[Tensor]) -> Any:
    if isinstance(structure, _Hole):
        return tensors[structure.index]
    if not isinstance(structure, _Branch):
        return structure
    children: dict[Any, Any] = {key: _fill(child, tensors) for key, child in structure.children}
    if structure.kind is dict:
        return children
    if structure.kind in (list, tuple):
        return structure.kind(children.values())
    value: object = object.__new__(structure.kind)
    vars(value).update(children)
    return value
