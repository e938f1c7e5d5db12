"""The model's operations on the compiled kernels."""

from __future__ import annotations

import copy
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hwspec.config import QUANTIZATIONS
from hwspec.ops.base import Heads, Norm, Ops
from hwspec.ops.group import Group
from hwspec.ops.window import Window
from hwspec.workers.cpu.kernels import instruction_sets, native, open_device

_FORMATS = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}


class Launch:
    """Where an op gets its buffers and leaves its kernel call. This one runs it at once; a recording keeps it."""

    def __init__(self, device: native.Device, num_tokens: int) -> None:
        self.program = native.Program(device, num_tokens)
        self.num_tokens = num_tokens

    def output(self, width: int) -> Tensor:
        """A new [num_tokens, width] activation."""
        return torch.empty(self.num_tokens, width, dtype=torch.float32, device="cpu")

    def buffer(self, activation: Tensor) -> NDArray[Any]:
        """The memory behind an activation."""
        return _array(activation.contiguous())

    def finish(self, window: Window | None = None) -> None:
        """Called when the op has added its step to `program`."""
        if window is not None and len(window.token_ids) != self.num_tokens:
            raise ValueError(f"the window has {len(window.token_ids)} tokens, but the input has {self.num_tokens}")
        self.program.run(None if window is None else native_window(window))

    def call(self, function: Callable[..., Tensor], width: int, *arguments: Tensor | Window) -> Tensor:
        """An op that is Python and no kernel: `function` makes [num_tokens, width] of activations or the window."""
        return function(*arguments)


# The ops being recorded in this thread, and where their calls go.
_diverted: ContextVar[tuple[KernelOps, Launch] | None] = ContextVar("diverted", default=None)


class KernelOps(Ops):
    """`Ops` on the CPU kernels, with float32 activations. Weights are kept as `dtype`, or as grouped integers.

    On one instruction set, a token's results have the same bits in any batch, at any block size and thread count.
    Bad shapes, token ids and block ids raise `ValueError` before anything is written.
    """

    def __init__(
        self, dtype: torch.dtype, *, quantization: str | None, num_threads: int, instruction_set: str | None = None
    ) -> None:
        if dtype not in _FORMATS:
            raise ValueError(f"the CPU kernels take float32, bfloat16 or float16, not {dtype}")
        if quantization not in (None, *QUANTIZATIONS):
            raise ValueError(f"the CPU kernels take quantization None or one of {QUANTIZATIONS}, not {quantization!r}")
        super().__init__(torch.device("cpu"), dtype)
        self.native_device = open_device(num_threads, instruction_set)
        self.num_threads = num_threads
        self.instruction_set = instruction_set or instruction_sets()[0]
        self._format = quantization or _FORMATS[dtype]

    @contextmanager
    def diverted(self, launch: Launch) -> Iterator[None]:
        """Send this thread's ops, up to `attention`, to `launch`."""
        token = _diverted.set((self, launch))
        try:
            yield
        finally:
            _diverted.reset(token)

    def _launch(self, num_tokens: int) -> Launch:
        diverted = _diverted.get()
        return diverted[1] if diverted and diverted[0] is self else Launch(self.native_device, num_tokens)

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> native.Matrix:
        return self.joined_matrix([weight], bias)

    def joined_matrix(self, parts: Sequence[Tensor], bias: Tensor | None = None) -> native.Matrix:
        dtype = parts[0].dtype
        dtype = dtype if dtype in _FORMATS and all(part.dtype == dtype for part in parts) else torch.float32
        sources = [_array(part.to(dtype).contiguous()) for part in parts]
        return native.Matrix(self.native_device, self._format, sources, None if bias is None else _floats(bias))

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        return self.native_device.matrix_bytes(self._format, outputs, inputs)

    def for_vocabulary(self) -> Ops:
        if self._format != "int4":
            return self
        wider = copy.copy(self)
        wider._format = "int8"
        return wider

    def vector(self, weight: Tensor) -> Tensor:
        return weight.detach().to(self.device, torch.float32, copy=True).contiguous()

    def new_cache(self, num_blocks: int, block_size: int, heads: Heads) -> Tensor:
        # The kernels read each [block_size, head_dim] of keys as its transpose.
        shape = (num_blocks, heads.num_kv_heads, 2, block_size, heads.head_dim)
        if min(shape) < 0:
            raise ValueError(f"a cache cannot have the shape {shape}")
        if min(shape) == 0:
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        # A mapping of its own takes memory only as blocks are used. Huge pages spare attention a TLB miss per block.
        memory = mmap.mmap(-1, math.prod(shape) * self.dtype.itemsize, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # a kernel built without huge pages does not know the advice
                memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=self.dtype).view(shape)

    def move_kv(self, cache: Tensor, sources: Tensor, destinations: Tensor) -> None:
        blocks, heads, _, size, dim = cache.shape
        memory = _array(cache)  # NumPy indexes a few rows several times faster than torch
        keys, values = memory.reshape(blocks, heads, 2, dim, size)[:, :, 0].swapaxes(2, 3), memory[:, :, 1]
        (read, read_offsets), (written, offsets) = (divmod(rows.numpy(), size) for rows in (sources, destinations))
        for part in (keys, values):
            part[written, :, offsets] = part[read, :, read_offsets]

    def embed(self, table: native.Matrix, window: Window) -> Tensor:
        launch = self._launch(len(window.token_ids))
        out = launch.output(table.inputs)
        launch.program.embed(table, launch.buffer(out))
        launch.finish(window)
        return out

    def embed_part(self, table: native.Matrix, window: Window, token_ids: range) -> Tensor:
        embed = partial(super().embed_part, table, token_ids=token_ids)
        return self._launch(len(window.token_ids)).call(embed, table.inputs, window)

    def given_embeds(self, x: Tensor, window: Window) -> Tensor:
        return self._launch(x.shape[0]).call(super().given_embeds, x.shape[1], x, window)

    def given_states(self, window: Window, columns: range) -> Tensor:
        return self._launch(len(window.token_ids)).call(partial(_columns, columns), len(columns), window)

    def concat(self, *parts: Tensor) -> Tensor:
        return self._launch(parts[0].shape[0]).call(_concat, sum(part.shape[1] for part in parts), *parts)

    def all_reduce(self, x: Tensor, group: Group) -> Tensor:
        return self._launch(x.shape[0]).call(group.all_reduce, x.shape[1], x)

    def linear(self, x: Tensor, matrix: native.Matrix) -> Tensor:
        launch = self._launch(x.shape[0])
        out = launch.output(matrix.outputs)
        launch.program.linear(launch.buffer(x), matrix, launch.buffer(out))
        launch.finish()
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if x.dim() != 2:
            return self.norm(x.reshape(-1, x.shape[-1]), norm).view(x.shape)
        return self._norm(x, None, norm)

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        residual = residual.contiguous()
        return self._norm(residual, x, norm), residual

    def _norm(self, x: Tensor, addend: Tensor | None, norm: Norm) -> Tensor:
        launch = self._launch(x.shape[0])
        out = launch.output(x.shape[-1])
        extra = None if addend is None else launch.buffer(addend)
        launch.program.norm(launch.buffer(x), extra, _native_norm(norm), launch.buffer(out))
        launch.finish()
        return out

    def activation(self, gate_up: Tensor) -> Tensor:
        launch = self._launch(gate_up.shape[0])
        out = launch.output(gate_up.shape[-1] // 2)
        launch.program.activation(launch.buffer(gate_up), launch.buffer(out))
        launch.finish()
        return out

    def rotate_and_cache(self, qkv: Tensor, rotary: Tensor, heads: Heads, cache: Tensor, window: Window) -> Tensor:
        launch = self._launch(qkv.shape[0])
        out = launch.output(heads.num_heads * heads.head_dim)
        launch.program.rotate_and_cache(
            launch.buffer(qkv), _floats(rotary), _native_heads(heads), _array(cache), launch.buffer(out)
        )
        launch.finish(window)
        return out

    def attention(self, q: Tensor, heads: Heads, cache: Tensor, window: Window) -> Tensor:
        launch = self._launch(q.shape[0])
        out = launch.output(q.shape[-1])
        launch.program.attention(launch.buffer(q), _native_heads(heads), _array(cache), launch.buffer(out))
        launch.finish(window)
        return out

    def cutoff(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        out = scores.new_empty(scores.shape[0])
        self.native_device.cutoff(_dense(scores), _dense(top_k), _dense(top_p), out.numpy())
        return out

    def sample(self, scores: Tensor, noisy: Tensor | None, seeds: Tensor, positions: Tensor) -> Tensor:
        out = scores.new_empty(scores.shape[0], dtype=torch.int64)
        flags = None if noisy is None else _dense(noisy)
        self.native_device.sample(_dense(scores), flags, _dense(seeds), _dense(positions), out.numpy())
        return out


def native_window(window: Window) -> native.Window:
    """A checked copy of a window, for `Program.run`."""
    return native.Window(
        _dense(window.token_ids),
        _dense(window.positions),
        _dense(window.cache_rows),
        _dense(window.query_starts),
        _dense(window.context_lens),
        _dense(window.block_tables),
        None if window.tree_mask is None else _dense(window.tree_mask),
    )


# NumPy does these copies, since a large one would wake torch's threads, which then spin beside the kernels' own.
def _columns(columns: range, window: Window) -> Tensor:
    assert window.states is not None
    return torch.from_numpy(window.states.float().numpy()[:, columns.start : columns.stop].copy())


def _concat(*parts: Tensor) -> Tensor:
    return torch.from_numpy(np.concatenate([part.numpy() for part in parts], axis=1))


def _array(tensor: Tensor) -> NDArray[Any]:
    """The tensor's own memory. NumPy has no bfloat16, so the extension takes that as int16."""
    tensor = tensor.detach()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _dense(tensor: Tensor) -> NDArray[Any]:
    return tensor.contiguous().numpy()


def _floats(tensor: Tensor) -> NDArray[Any]:
    return _array(tensor.float().contiguous())


def _native_norm(norm: Norm) -> native._Norm:
    return _floats(norm.weight), norm.eps


def _native_heads(heads: Heads) -> native._Heads:
    q_norm, k_norm = (None if norm is None else _native_norm(norm) for norm in (heads.q_norm, heads.k_norm))
    return heads.num_heads, heads.num_kv_heads, heads.head_dim, heads.sliding_window, q_norm, k_norm
