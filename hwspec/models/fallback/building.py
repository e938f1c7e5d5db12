"""From transformers' model on the host to a checked one on a backend's ops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch

from hwspec.errors import InvalidInputError
from hwspec.models.fallback.linears import move_linears
from hwspec.models.fallback.model import FallbackModel
from hwspec.models.fallback.self_check import TEXT_LENGTH, self_check
from hwspec.models.fallback.spec import FallbackSpec
from hwspec.ops.base import Ops


def build_fallback(spec: FallbackSpec, ops: Ops, model: Any, max_model_len: int, block_size: int) -> FallbackModel:
    """A refusal gives only its cause."""
    fallback = FallbackModel(spec, ops, model.to(ops.device), max(max_model_len, TEXT_LENGTH))
    self_check(fallback, block_size)  # before the linear layers move, since `quantization` changes the logits
    move_linears(model, spec, ops)
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.is_cpu:
            tensor.data = tensor.data.clone()  # It may be mapped from a file, which could change or go away.
    return fallback


@contextmanager
def refusing(title: str) -> Iterator[None]:
    """Put `title` before the cause of a refusal. A model whose code fails on a trial pass is refused too."""
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"{title}: {error}") from None
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers' configs and models raise many kinds
        raise InvalidInputError(
            f"{title}: it fails with {type(error).__name__}: {' '.join(str(error).split())}"
        ) from error
