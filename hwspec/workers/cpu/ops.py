"""The model's operations on the compiled kernels."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hwspec.config import QUANTIZATIONS
from hwspec.ops.base import Heads, Norm, Ops
from hwspec.ops.experts import Experts
from hwspec.ops.features import DENSE_FEATURES, EXPERT_FEATURES, RECURRENT_FEATURES
from hwspec.ops.group import Group
from hwspec.ops.packed import Packed, Packing, Weight, expanded
from hwspec.ops.recurrence import Recurrence, RecurrenceShape
from hwspec.ops.window import Window
from hwspec.workers.cpu.kernels import instruction_sets, native, open_device
from hwspec.workers.cpu.launch import (
    Launch,
    as_array,
    as_dense,
    as_floats,
    native_experts,
    native_heads,
    native_norm,
    native_recurrence,
    native_shape,
)
from hwspec.workers.cpu.memory import lazy_tensor
from hwspec.workers.cpu.packing import first_run, kernel_format, repacked

_FORMATS = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}


# The ops being recorded in this thread, and where their calls go.
_diverted: ContextVar[tuple[KernelOps, Launch] | None] = ContextVar("diverted", default=None)


class KernelOps(Ops):
    """`Ops` on the CPU kernels, with float32 activations. Weights are kept as `dtype`, or as grouped integers.

    On one instruction set, a token's results have the same bits in any batch, at any block size and thread count.
    Bad shapes, token ids, block ids and recurrent rows raise `ValueError` before anything is written.
    """

    model_features = (*DENSE_FEATURES, *EXPERT_FEATURES, *RECURRENT_FEATURES, "block_attention")

    def __init__(
        self,
        dtype: torch.dtype,
        *,
        quantization: str | None,
        num_threads: int,
        instruction_set: str | None = None,
        compress_weights: bool | None = None,
        int8_cache: bool = False,
    ) -> None:
        """`compress_weights` keeps bfloat16 in 12 bits, with the same results. None does so where that is faster."""
        if dtype not in _FORMATS:
            raise ValueError(f"the CPU kernels take float32, bfloat16 or float16, not {dtype}")
        if quantization not in (None, *QUANTIZATIONS):
            raise ValueError(f"the CPU kernels take quantization None or one of {QUANTIZATIONS}, not {quantization!r}")
        super().__init__(torch.device("cpu"), dtype)
        self.native_device = open_device(num_threads, instruction_set)
        self.num_threads = num_threads
        self.instruction_set = instruction_set or instruction_sets()[0]
        self.int8_cache = int8_cache
        compresses = self.native_device.codes_weights if compress_weights is None else compress_weights
        self._format = quantization or ("coded" if compresses and dtype == torch.bfloat16 else _FORMATS[dtype])

    @contextmanager
    def diverted(self, launch: Launch) -> Iterator[None]:
        """Send this thread's forward-pass ops to `launch`. `cutoff` and `sample` still run at once."""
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
        sources = [as_array(part.to(dtype).contiguous()) for part in parts]
        return native.Matrix(self.native_device, self._format, sources, None if bias is None else as_floats(bias))

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        return self.native_device.matrix_bytes(self._format, outputs, inputs)

    def packed_matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> native.Matrix:
        kept = [part if isinstance(part, Packed) and kernel_format(part.packing) else expanded(part) for part in parts]
        first = first_run(kept)
        outputs = sum(part.shape[0] for part in first)
        own_bias, other_bias = (None, None) if bias is None else (bias[:outputs], bias[outputs:])
        is_packed = isinstance(first[0], Packed)
        top = repacked(self.native_device, first, own_bias) if is_packed else self.joined_matrix(first, own_bias)
        others = kept[len(first) :]
        return top.above(self.packed_matrix(others, other_bias)) if others else top

    def packed_bytes(self, packing: Packing, outputs: int, inputs: int) -> int | None:
        if (name := kernel_format(packing)) is None:
            return None
        return self.native_device.matrix_bytes(name, outputs, inputs) + 4 * inputs * packing.reordered

    def for_routers(self) -> Ops:
        return self._with_format(_FORMATS[self.dtype])

    def for_vocabulary(self) -> Ops:
        return self._with_format("int8") if self._format == "int4" else self

    def _with_format(self, name: str) -> KernelOps:
        other = copy.copy(self)
        other._format = name
        return other

    def vector(self, weight: Tensor) -> Tensor:
        return weight.detach().to(self.device, torch.float32, copy=True).contiguous()

    def new_cache(self, num_blocks: int, block_size: int, heads: Heads) -> Tensor:
        # csrc/cache_blocks.h has the layout within each [block_size, entry size].
        entry_size = native.int8_entry_bytes(heads.head_dim) if self.int8_cache else heads.head_dim
        shape = (num_blocks, heads.num_kv_heads, 2, block_size, entry_size)
        return lazy_tensor(shape, torch.int8 if self.int8_cache else self.dtype, "a cache")

    def move_kv(self, cache: Tensor, sources: Tensor, destinations: Tensor) -> None:
        native.move_kv(as_array(cache), sources.tolist(), destinations.tolist())

    def recurrent_row_bytes(self, shape: RecurrenceShape, max_unsettled: int) -> int:
        return 4 * native.recurrent_row_size(native_shape(shape), max_unsettled)

    def new_recurrent_state(self, num_rows: int, shape: RecurrenceShape, max_unsettled: int) -> Tensor:
        size = native.recurrent_row_size(native_shape(shape), max_unsettled)
        return lazy_tensor((num_rows, size), torch.float32, "a recurrent state")

    def copy_recurrent_row(self, state: Tensor, source: int, destination: int) -> None:
        for row in (source, destination):
            if not 0 <= row < len(state):
                raise ValueError(f"recurrent row {row} is out of range: it must be from 0 to {len(state) - 1}")
        memory = as_array(state)  # torch would wake its threads for a copy this large
        memory[destination] = memory[source]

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
        launch = self._launch(parts[0].shape[0])
        out = launch.output(sum(part.shape[1] for part in parts))
        launch.program.concat([launch.buffer(part) for part in parts], launch.buffer(out))
        launch.finish()
        return out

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
        launch.program.norm(launch.buffer(x), extra, native_norm(norm), launch.buffer(out))
        launch.finish()
        return out

    def activation(self, gate_up: Tensor) -> Tensor:
        return self._activation(gate_up, gelu=False)

    def gelu_activation(self, gate_up: Tensor) -> Tensor:
        return self._activation(gate_up, gelu=True)

    def _activation(self, gate_up: Tensor, gelu: bool) -> Tensor:
        launch = self._launch(gate_up.shape[0])
        out = launch.output(gate_up.shape[-1] // 2)
        launch.program.activation(launch.buffer(gate_up), gelu, launch.buffer(out))
        launch.finish()
        return out

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        launch = self._launch(x.shape[0])
        out = launch.output(x.shape[-1])
        launch.program.experts(
            launch.buffer(x), launch.buffer(router_logits), native_experts(experts), launch.buffer(out)
        )
        launch.finish()
        return out

    def add_gated(self, x: Tensor, shared: Tensor, gate: Tensor) -> Tensor:
        launch = self._launch(x.shape[0])
        out = launch.output(x.shape[-1])
        launch.program.add_gated(*map(launch.buffer, (x, shared, gate, out)))
        launch.finish()
        return out

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        launch = self._launch(x.shape[0])
        out = launch.output(x.shape[-1])
        launch.program.sigmoid_gate(*map(launch.buffer, (x, gate, out)))
        launch.finish()
        return out

    def add(self, x: Tensor, residual: Tensor) -> Tensor:
        launch = self._launch(x.shape[0])
        out = launch.output(x.shape[-1])
        launch.program.add(launch.buffer(x), launch.buffer(residual), launch.buffer(out))
        launch.finish()
        return out

    def multiply(self, x: Tensor, factor: float) -> Tensor:
        launch = self._launch(x.shape[0])
        out = launch.output(x.shape[-1])
        launch.program.multiply(launch.buffer(x), factor, launch.buffer(out))
        launch.finish()
        return out

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        launch = self._launch(x.shape[0])
        out = launch.output(x.shape[-1])
        launch.program.softcap(launch.buffer(x), cap, launch.buffer(out))
        launch.finish()
        return out

    def full_width_norm(self, qkv: Tensor, heads: Heads, q_norm: Norm, k_norm: Norm, group: Group) -> Tensor:
        return self._launch(qkv.shape[0]).call(partial(_full_width_norm, (q_norm, k_norm), group), qkv.shape[1], qkv)

    def rotate_and_cache(self, qkv: Tensor, rotary: Tensor, heads: Heads, cache: Tensor, window: Window) -> Tensor:
        launch = self._launch(qkv.shape[0])
        out = launch.output(heads.num_heads * heads.head_dim)
        launch.program.rotate_and_cache(
            launch.buffer(qkv), as_floats(rotary), native_heads(heads), as_array(cache), launch.buffer(out)
        )
        launch.finish(window)
        return out

    def attention(self, q: Tensor, heads: Heads, cache: Tensor, window: Window) -> Tensor:
        launch = self._launch(q.shape[0])
        out = launch.output(q.shape[-1])
        launch.program.attention(launch.buffer(q), native_heads(heads), as_array(cache), launch.buffer(out))
        launch.finish(window)
        return out

    def recurrence(self, qkvz: Tensor, gates: Tensor, layer: Recurrence, state: Tensor, window: Window) -> Tensor:
        launch = self._launch(qkvz.shape[0])
        out = launch.output(layer.shape.value_width)
        launch.program.recurrence(
            launch.buffer(qkvz), launch.buffer(gates), native_recurrence(layer), as_array(state), launch.buffer(out)
        )
        launch.finish(window)
        return out

    def cutoff(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        out = scores.new_empty(scores.shape[0])
        self.native_device.cutoff(as_dense(scores), as_dense(top_k), as_dense(top_p), out.numpy())
        return out

    def sample(self, scores: Tensor, noisy: Tensor | None, seeds: Tensor, positions: Tensor) -> Tensor:
        out = scores.new_empty(scores.shape[0], dtype=torch.int64)
        flags = None if noisy is None else as_dense(noisy)
        self.native_device.sample(as_dense(scores), flags, as_dense(seeds), as_dense(positions), out.numpy())
        return out


# These use NumPy, since a large torch op would wake torch's threads, which then spin beside the kernels' own.
def _columns(columns: range, window: Window) -> Tensor:
    assert window.states is not None
    return torch.from_numpy(window.states.float().numpy()[:, columns.start : columns.stop].copy())


def _full_width_norm(norms: tuple[Norm, Norm], group: Group, qkv: Tensor) -> Tensor:
    """NumPy also sums each row in one fixed order, so a token's bits do not depend on the batch."""
    out, (q_width, kv_width) = qkv.numpy().copy(), (len(norm.weight) for norm in norms)
    parts = out[:, :q_width], out[:, q_width : q_width + kv_width]
    with np.errstate(all="ignore"):  # NaN and infinity fail only their own request, later, at sampling
        own_means = np.stack([np.square(part).mean(axis=1) for part in parts], axis=1)
        mean_squares = group.all_reduce(torch.from_numpy(own_means)).numpy() / group.size
        for part, norm, mean_square in zip(parts, norms, mean_squares.T, strict=True):
            part /= np.sqrt(mean_square + norm.eps)[:, None]
            part *= norm.weight.numpy()
    return torch.from_numpy(out)
