"""transformers' image encoder and projector, without the language model."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.images.families import ImageFamily
from hwspec.models.weights.files import FLOATS
from hwspec.models.weights.tensors import Tensors
from hwspec.ops.packed import expanded

# A buffer that older versions saved, and SigLIP's pooling head, which the rows do not pass through.
_HARMLESS = re.compile(r".*\.position_ids|vision_tower\.head\..*")


def load_network(family: ImageFamily, checkpoint: Tensors | None, model_dtype: str) -> Any:
    """A model on the CPU, of which only `get_image_features` works. Without a checkpoint, its weights are random."""
    model = _without_weights(family)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    dtype = _dtype(model_dtype)
    if checkpoint is None:
        weights = {name: _random(name, shape).to(dtype) for name, shape in shapes.items()}
    else:
        stored = _stored_names(checkpoint, shapes, family.networks)
        # A copy, since a tensor that is mapped from its file would change with the file.
        weights = {name: expanded(checkpoint.read(stored[name])).to(dtype, copy=True) for name in shapes}
    model.load_state_dict(weights, assign=True)
    for module in model.modules():
        if (positions := getattr(module, "position_ids", None)) is not None:  # the only buffer, which no file holds
            module.position_ids = torch.arange(positions.shape[-1])[None]
    return model.eval().requires_grad_(False)


def _without_weights(family: ImageFamily) -> Any:
    """It is built in float32. For another dtype transformers would change torch's default, which all threads share."""
    from transformers import AutoModel

    with torch.device("meta"):
        model = AutoModel.from_config(family.config, dtype=torch.float32)
    delattr(model, family.text_module)
    return model


def _dtype(model_dtype: str) -> torch.dtype:
    """Without instructions for it, a CPU computes far more slowly in 16 bits than in 32."""
    has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if model_dtype == "bfloat16" and has_bfloat16 else torch.float32


def _stored_names(
    checkpoint: Tensors, shapes: Mapping[str, tuple[int, ...]], networks: tuple[str, ...]
) -> dict[str, str]:
    """Where each tensor is stored. Raises unless each has its shape, and no other belongs to these networks."""
    found = {name: stored for name, stored in checkpoint.stored_names(_usual).items() if name.startswith(networks)}
    names = {}
    for name, shape in shapes.items():
        if (stored := found.pop(_usual(name), None)) is None:
            raise InvalidInputError(f"the checkpoint has no tensor {name!r}")
        entry, names[name] = checkpoint.entries[stored], stored
        if entry.dtype not in FLOATS:
            raise InvalidInputError(f"{stored!r} in {entry.file} is {entry.dtype}; only {', '.join(FLOATS)} load")
        if entry.shape != shape:
            raise InvalidInputError(f"{stored!r} in {entry.file} has shape {entry.shape}; config.json implies {shape}")
    if unused := [stored for name, stored in found.items() if not _HARMLESS.fullmatch(name)]:
        raise InvalidInputError(f"the checkpoint has the tensor {unused[0]!r}, which its config.json would leave out")
    return names


def _usual(name: str) -> str:
    """Versions of transformers differ in these two levels of a name."""
    return name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")


def _random(name: str, shape: tuple[int, ...]) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator) * torch.Size(shape[1:]).numel() ** -0.5
