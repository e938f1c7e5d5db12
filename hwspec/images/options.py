"""The options of `LLM` that concern images. They have vLLM's names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from hwspec.errors import InvalidInputError
from hwspec.options import Options, is_integer, refusal, refuse_unknown

DEFAULT_MAX_IMAGES = 64
MAX_EDGE = 4096  # transformers' processor scales no picture beyond this


@dataclass(frozen=True, kw_only=True)
class ImageConfig(Options):
    limit_mm_per_prompt: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self._set("limit_mm_per_prompt", _limits(self.limit_mm_per_prompt))
        self._set("mm_processor_kwargs", processor_options(self.mm_processor_kwargs))

    @classmethod
    def split_off(cls, options: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """The config that `options` ask for, and the options that are left."""
        own = {name: value for name, value in options.items() if name in cls.names()}
        return cls(**own), {name: value for name, value in options.items() if name not in own}

    @property
    def max_images(self) -> int:
        return (self.limit_mm_per_prompt or {}).get("image", DEFAULT_MAX_IMAGES)


def processor_options(given: object) -> dict[str, Any]:
    """A checked copy of `mm_processor_kwargs`. Whether the model takes them is checked later."""
    if not isinstance(given, Mapping | None):
        raise refusal("mm_processor_kwargs", "a dict", given)
    options = dict(given or {})
    refuse_unknown(options, ("do_image_splitting", "size"), "mm_processor_kwargs")
    if not isinstance(splits := options.get("do_image_splitting", True), bool):
        raise refusal("do_image_splitting in mm_processor_kwargs", "True or False", splits)
    if "size" in options:
        size = options["size"]
        edge = size.get("longest_edge") if isinstance(size, Mapping) and len(size) == 1 else None
        if edge is None or not (is_integer(edge) and 0 < edge <= MAX_EDGE):
            raise refusal("size in mm_processor_kwargs", f"{{'longest_edge': N}} with N from 1 to {MAX_EDGE}", size)
        options["size"] = {"longest_edge": int(edge)}
    return options


def _limits(given: object) -> dict[str, int]:
    if not isinstance(given, Mapping | None):
        raise refusal("limit_mm_per_prompt", "a dict such as {'image': 4}", given)
    refuse_unknown(given or (), ("image", "video", "audio"), "limit_mm_per_prompt")
    limits = {}
    for modality, value in (given or {}).items():
        # Beside a count, vLLM takes a width and a height. Those only size its trial run.
        count = value.get("count") if isinstance(value, Mapping) else value
        if count is None or not (is_integer(count) and count >= 0):
            raise refusal(f"{modality!r} in limit_mm_per_prompt", "an integer of at least 0", value)
        if count and modality != "image":
            raise InvalidInputError(f"{modality!r} in limit_mm_per_prompt is not supported; remove it, or give 0")
        limits[modality] = int(count)
    return limits
