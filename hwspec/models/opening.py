"""From a model's name to its spec and its tensors, whatever form it is stored in."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hwspec.models.families.reading import SPEC_FILES, read_spec
from hwspec.models.formats.gguf.opening import open_gguf, read_gguf_config, read_gguf_spec
from hwspec.models.formats.lora.opening import config_with_adapter, merged, with_adapter
from hwspec.models.formats.quantized.opening import unquantized, with_quantization
from hwspec.models.spec import ModelSpec
from hwspec.models.weights.checkpoint import Checkpoint
from hwspec.models.weights.finding import has_weights
from hwspec.models.weights.tensors import Tensors
from hwspec.source import Source, read_json
from hwspec.source.adapter import adapter_base
from hwspec.source.gguf.finding import holds_gguf


def read_model(source: Source, model_impl: str = "auto") -> ModelSpec:
    """The model's spec. It takes a GGUF file or an adapter's weights to read, but no other weights."""
    if holds_gguf(source):
        return read_gguf_spec(source, model_impl)
    base = adapter_base(source)
    full = base or source
    spec = with_quantization(read_spec(full.fetch(*SPEC_FILES), model_impl), full)
    return with_adapter(spec, source) if base else spec


def read_config(source: Source) -> dict[str, Any]:
    """What the model's config.json holds, or would hold if it had one."""
    if holds_gguf(source):
        return read_gguf_config(source)
    base = adapter_base(source)
    config = read_json((base or source).fetch("config.json") / "config.json")
    return config_with_adapter(config, source) if base else config


def open_checkpoint(source: Source) -> Tensors:
    """Download the model's weights, and check their files' headers."""
    if holds_gguf(source):
        return open_gguf(source)
    base = adapter_base(source)
    tensors = unquantized(Checkpoint(base or source))
    return merged(tensors, source) if base else tensors


def has_local_weights(source: Source) -> bool:
    """Whether `open_checkpoint` has weights to open, and would download none."""
    if holds_gguf(source):
        return True  # Reading its spec took the whole file.
    full = adapter_base(source) or source
    return all(Path(each.name).expanduser().is_dir() for each in (source, full)) and has_weights(full)
