"""One name for a parameter, however a checkpoint or an adapter spells it.

An adapter's names follow the model in memory, under the version of transformers that trained it. A checkpoint's often
follow an older one. Both are brought to a common name, such as "layers.0.self_attn.q_proj.weight".
"""

from __future__ import annotations

import re
from typing import NamedTuple

from hwspec.models.weights.tensors import Entry, Tensors

EMBEDDING, LM_HEAD = "embed_tokens.weight", "lm_head.weight"
_RENAMINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"^((model|language_model|text_model|transformer|gpt_neox|decoder)\.)+": "",
        r"^vision_tower\.vision_model\.": "vision_tower.",
        r"^(wte|embed_in|word_embeddings|tok_embeddings)\.": "embed_tokens.",
        r"^embed_out\.": "lm_head.",
        r"\.block_sparse_moe\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
        r"\.block_sparse_moe\.output_linear\.weight$": ".mlp.experts.down_proj",
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.router\.layer\.": ".router.",
        r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
        r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
        r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
    }.items()
]
_OF_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})\.(gate|up|down)_proj\.weight")


class Piece(NamedTuple):
    """A stored tensor that holds a parameter, or some rows of one expert in it."""

    stored: str
    expert: int | None = None
    first_row: int = 0


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    pieces: list[Piece]


def common_name(name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        name = pattern.sub(replacement, name)
    return name


def find_parameters(base: Tensors) -> dict[str, Parameter]:
    """The base model's parameters by common name. Experts that are stored one by one are also there as stacks."""
    parameters: dict[str, Parameter] = {}
    for stored, entry in base.entries.items():
        name = common_name(stored)
        parameters.setdefault(name, Parameter(entry.shape, [])).pieces.append(Piece(stored))
        if (match := _OF_ONE_EXPERT.fullmatch(name)) and len(entry.shape) == 2:
            _add_to_stack(parameters, match, stored, entry)
    return parameters


def _add_to_stack(parameters: dict[str, Parameter], name: re.Match[str], stored: str, entry: Entry) -> None:
    """transformers 5 holds a layer's experts in two stacks. One has each gate's rows, then the up projection's."""
    module, expert, kind, (rows, columns) = name[1], int(name[2]), name[3], entry.shape
    stack = f"{module}.down_proj" if kind == "down" else f"{module}.gate_up_proj"
    shape, pieces = parameters.get(stack, Parameter((0,), []))
    pieces.append(Piece(stored, expert, rows if kind == "up" else 0))
    parameters[stack] = Parameter((max(shape[0], expert + 1), rows if kind == "down" else 2 * rows, columns), pieces)
