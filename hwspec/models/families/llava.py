"""The language model of LLaVA. `hwspec.images` runs the image encoder."""

from __future__ import annotations

from typing import Any

from hwspec.models.families.base import Family
from hwspec.models.families.wrappers import inner_config, inner_spec
from hwspec.models.spec import ModelSpec

# Each version of transformers has saved the language model under another prefix.
_PREFIXES = {
    "model.language_model.model.": "model.",
    "model.language_model.lm_head.": "lm_head.",
    "model.language_model.": "model.",
    "language_model.model.model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "language_model.": "model.",
}


class Llava(Family):
    model_type = "llava"
    architecture = "LlavaForConditionalGeneration"

    def text_config(self, config: Any) -> Any:
        return inner_config(config)

    def spec(self, config: Any) -> ModelSpec:
        return inner_spec(config, self.model_type, _PREFIXES)
