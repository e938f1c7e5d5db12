"""The language model of Idefics3 and SmolVLM. `hwspec.images` runs the image encoder."""

from __future__ import annotations

from typing import Any

from hwspec.models.families.base import Family
from hwspec.models.families.wrappers import inner_config, inner_spec
from hwspec.models.spec import ModelSpec

_PREFIXES = {"model.text_model.": "model.", "model.model.text_model.": "model.", "text_model.": "model."}


class Idefics3(Family):
    model_type = "idefics3"
    architecture = "Idefics3ForConditionalGeneration"

    def text_config(self, config: Any) -> Any:
        return inner_config(config)

    def spec(self, config: Any) -> ModelSpec:
        return inner_spec(config, self.model_type, _PREFIXES)
