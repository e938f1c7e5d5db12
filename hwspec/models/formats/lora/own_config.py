"""The config.json that some trainers save beside an adapter. The base model's is used in its place."""

from __future__ import annotations

import copy
import re
from pathlib import Path
from typing import Any

from hwspec.source import read_json

# RoPE, windows and the context's length. Training may change these, and no tensor's shape would show it.
_OF_POSITIONS = re.compile(r"rope|rotary|sliding_window|layer_types|attention_chunk|max_position|n_positions")


def unused_config_notice(folder: Path, base_config: dict[str, Any]) -> str | None:
    """None unless the adapter's folder has a config that treats positions differently from the base model's."""
    if not (path := folder / "config.json").exists():
        return None
    try:
        if (config := read_json(path)) == base_config:
            return None
        own, base = _position_fields(config), _position_fields(base_config)
    except Exception as error:  # transformers reports a bad field with exceptions of many kinds
        return f"{path} is not used, and could not be compared with the base model's ({str(error)[:200]!r})."
    if not (names := sorted(name for name in own | base if own.get(name) != base.get(name))):
        return None
    differences = "; ".join(f"{name} is {own.get(name)} there, and {base.get(name)} in the base" for name in names)
    return (
        f"{path} is not used, although it differs from the base model's: {differences}. If the adapter was trained "
        "with these values, set them in a copy of the base model, and name that as base_model_name_or_path."
    )


def _position_fields(config: dict[str, Any]) -> dict[str, Any]:
    """transformers supplies the defaults, and settles the spellings of its versions."""
    from transformers import CONFIG_MAPPING

    whole = CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))  # It edits nested fields.
    fields = {name: value for name, value in whole.get_text_config().to_dict().items() if _OF_POSITIONS.search(name)}
    (fields.get("rope_parameters") or {}).pop("type", None)  # the older name of rope_type, which stays beside it
    return fields
