"""Checking a prompt that brings embeddings of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hwspec.errors import InvalidInputError
from hwspec.sampling.params import token_id_tuple
from hwspec.workers.info import WorkerInfo
from hwspec.workers.messages import PromptEmbeds

PLACEHOLDER = 0  # the token id of each position of a prompt that is only embeddings


def read_embeds(prompt: Mapping[str, Any], info: WorkerInfo) -> tuple[tuple[int, ...], PromptEmbeds | None]:
    """The prompt's token ids, and a copy of its embeddings unless the mask marks none."""
    if not info.capabilities.prompt_embeds:
        raise InvalidInputError(f"the backend on {info.device} does not take prompt_embeds")
    if set(prompt) not in ({"prompt_embeds"}, {"prompt_embeds", "prompt_token_ids", "embeds_mask"}):
        raise InvalidInputError(
            f"prompt_embeds comes alone, or with both prompt_token_ids and embeds_mask; got {', '.join(prompt)}"
        )
    rows = _tensor(prompt, "prompt_embeds", 2)
    if rows.dim() != 2 or rows.shape[1] != info.hidden_size or not rows.is_floating_point():
        raise InvalidInputError(
            f"prompt_embeds must be floats of shape [tokens, {info.hidden_size}], not {_kind(rows)}"
        )
    has_token_ids = "prompt_token_ids" in prompt
    if has_token_ids:
        token_ids = token_id_tuple("prompt_token_ids", _tensor(prompt, "prompt_token_ids", 1).tolist())
        positions = _marked(_tensor(prompt, "embeds_mask", 1), len(token_ids))
        given = set(positions.tolist())  # multimodal processors put ids outside the vocabulary here, such as -200
        token_ids = tuple(
            PLACEHOLDER if index in given and not 0 <= token < info.vocab_size else token
            for index, token in enumerate(token_ids)
        )
    else:
        token_ids, positions = (PLACEHOLDER,) * len(rows), torch.arange(len(rows))
    if len(rows) not in (len(positions), len(token_ids)):
        raise InvalidInputError(
            f"prompt_embeds has {len(rows)} rows; give one for each of the {len(positions)} positions that embeds_mask "
            f"marks, or for each of the {len(token_ids)} tokens"
        )
    if not len(positions) or len(token_ids) >= info.max_model_len:  # `PromptReader` refuses a prompt that long
        return token_ids, None
    rows = rows.to("cpu")[positions if len(rows) == len(token_ids) else torch.arange(len(rows))].float()
    if not rows.to(getattr(torch, info.dtype)).isfinite().all():
        raise InvalidInputError(f"prompt_embeds holds NaN, or values that are infinite in {info.dtype}")
    return token_ids, PromptEmbeds(positions.numpy(), rows.numpy(), has_token_ids)


def _tensor(prompt: Mapping[str, Any], name: str, dimensions: int) -> torch.Tensor:
    """A field of the prompt as a tensor, without the batch dimension of size 1 that transformers may have added."""
    value = prompt[name]
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
            value = torch.stack(value)
        tensor = value.detach() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        raise InvalidInputError(f"{name} must be a tensor or an array of numbers, not {type(value).__name__}") from None
    return tensor[0] if tensor.dim() == dimensions + 1 and len(tensor) == 1 else tensor


def _marked(mask: torch.Tensor, num_tokens: int) -> torch.Tensor:
    if mask.shape != (num_tokens,) or not ((mask == 0) | (mask == 1)).all():
        raise InvalidInputError(
            f"embeds_mask must be True or False for each of the {num_tokens} prompt_token_ids; got {_kind(mask)}"
        )
    return mask.to("cpu").nonzero()[:, 0]


def _kind(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"
