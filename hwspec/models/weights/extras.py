"""The tensors that a checkpoint may hold beside its language model. Any other that would go unused is refused."""

from __future__ import annotations

import re
from collections.abc import Collection

# Buffers that some versions of transformers and Transformer Engine saved. They follow from the config, or are empty.
BUFFERS = r"(.*\.)?(rotary_emb\.((original_)?inv_freq|cos_cached|sin_cached)|position_ids|_extra_state)"
# Networks beside the language model, which its logits for text do not pass through.
_NETWORKS = (
    r"mtp\w*",  # multi-token prediction
    "vision_tower",
    "vision_model",
    "visual",
    "multi_modal_projector",
    "mm_projector",
    "connector",
    "v_head",  # the value head of reinforcement learning
)
_HARMLESS = re.compile(rf"{BUFFERS}|(model\.)*({'|'.join(_NETWORKS)})\..*")
_IN_LAYER = re.compile(r"(?:model\.)*layers\.(\d{1,9})\.(\w+)\..*")
_ONLY_IN_MTP_LAYERS = ("eh_proj", "enorm", "hnorm")


def harmless_extras(names: Collection[str], num_layers: int, num_mtp_layers: object) -> set[str]:
    """Those of `names` that cannot change the logits. `num_mtp_layers` is the config's `num_nextn_predict_layers`.

    Some models store their multi-token head as further layers. Only its own tensors, or that field, tell such a layer
    from one that a wrong `num_hidden_layers` would drop.
    """
    in_layers = [match for name in names if (match := _IN_LAYER.fullmatch(name))]
    mtp_layers: Collection[int] = {int(match[1]) for match in in_layers if match[2] in _ONLY_IN_MTP_LAYERS}
    if not mtp_layers and isinstance(num_mtp_layers, int):
        mtp_layers = range(num_layers, num_layers + num_mtp_layers)
    in_mtp_layers = {match[0] for match in in_layers if int(match[1]) >= num_layers and int(match[1]) in mtp_layers}
    return in_mtp_layers | {name for name in names if _HARMLESS.fullmatch(name)}


def layer_of(name: str) -> int | None:
    return int(match[1]) if (match := _IN_LAYER.fullmatch(name)) else None
