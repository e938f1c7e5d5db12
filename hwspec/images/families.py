"""What differs between the families that take images: a picture's tokens, and the names of the encoder's parts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from math import ceil
from typing import Any, ClassVar

from hwspec.errors import InvalidInputError
from hwspec.images.options import MAX_EDGE

MAX_PADDED_EDGE = 2**13  # of a picture that the processor pads to a square before it scales it down

Settings = Mapping[str, Any]  # the image processor's, with a request's `mm_processor_kwargs`


class ImageFamily(ABC):
    """A picture's tokens follow from its size alone, so a prompt is measured and checked before anything is decoded."""

    text_module: ClassVar[str]  # the language model, in transformers' model
    networks: ClassVar[tuple[str, ...]]  # the modules beside it
    options: ClassVar[tuple[str, ...]] = ()  # the `mm_processor_kwargs` that it takes
    low_detail: ClassVar[Settings] = {}  # those that OpenAI's "detail": "low" stands for
    fixed_options: ClassVar[Settings] = {}  # for the image processor

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def prompt_text(self, token: str, size: tuple[int, int], settings: Settings) -> str:
        """What stands in a prompt for a picture of this width and height. It has `token` once for each row."""


class Idefics3(ImageFamily):
    """A picture is cut into square tiles, and a last tile shows all of it."""

    text_module = "text_model"
    networks = ("vision_model", "connector")
    options = ("do_image_splitting", "size")
    low_detail: ClassVar[Settings] = {"do_image_splitting": False}
    fixed_options: ClassVar[Settings] = {"do_pad": False}  # One picture's tiles all have the same size.

    _BORDER = "<fake_token_around_image>"

    def prompt_text(self, token: str, size: tuple[int, int], settings: Settings) -> str:
        edge = settings["max_image_size"]["longest_edge"]
        tile = token * (edge // self.config.vision_config.patch_size // self.config.scale_factor) ** 2
        whole = f"{self._BORDER}<global-img>{tile}{self._BORDER}"
        columns, rows = self._grid(self._resized(size, settings), edge)
        if not settings["do_image_splitting"] or columns * rows == 1:
            return whole
        if columns * rows > (MAX_EDGE // 64) ** 2:  # Only a processor that does not resize comes to this.
            raise InvalidInputError(f"it would be cut into {columns * rows:,} tiles; make it smaller")
        lines = [
            "".join(f"{self._BORDER}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        return "\n".join([*lines, "", whole])

    def _resized(self, size: tuple[int, int], settings: Settings) -> tuple[int, int]:
        """The processor scales the long side to `longest_edge`, and rounds the short side down and then up to even."""
        if not settings["do_resize"]:
            return size
        if not (edge := settings["size"].get("longest_edge")):
            return settings["size"]["width"], settings["size"]["height"]
        if edge > MAX_EDGE:
            raise InvalidInputError(f"the image processor's longest_edge is {edge}, and may be {MAX_EDGE}")
        is_wide, short = size[0] >= size[1], _short_side(size, edge)
        short = max(short + short % 2, 1)
        return (edge, short) if is_wide else (short, edge)

    def _grid(self, size: tuple[int, int], edge: int) -> tuple[int, int]:
        """The long side is stretched to whole tiles, and the short side follows it and is then stretched too."""
        along = ceil(max(size) / edge)
        across = ceil(_short_side(size, along * edge) / edge)
        return (along, across) if size[0] >= size[1] else (across, along)


class Llava(ImageFamily):
    """Every picture is scaled to one size, and each of its patches gives a row."""

    text_module = "language_model"
    networks = ("vision_tower", "multi_modal_projector")

    _CLASS_TOKENS: ClassVar[Mapping[str, int]] = {"clip_vision_model": 1, "siglip_vision_model": 0}

    def prompt_text(self, token: str, size: tuple[int, int], settings: Settings) -> str:
        tower = self.config.vision_config
        if tower.model_type not in self._CLASS_TOKENS:
            supported = ", ".join(self._CLASS_TOKENS)
            raise InvalidInputError(f"the vision tower {tower.model_type!r} is not supported; supported: {supported}")
        if settings.get("do_pad") and max(size) > MAX_PADDED_EDGE:
            raise InvalidInputError(f"this model pads it to a square, so a side may have {MAX_PADDED_EDGE} pixels")
        drops_first = self.config.vision_feature_select_strategy == "default"
        num_patches = (tower.image_size // tower.patch_size) ** 2
        return token * (num_patches + self._CLASS_TOKENS[tower.model_type] - drops_first)


FAMILIES: Mapping[str, type[ImageFamily]] = {"idefics3": Idefics3, "llava": Llava}  # by `model_type`


def _short_side(size: tuple[int, int], long_side: int) -> int:
    """The short side of `size`, scaled to this long side. It rounds exactly as the processor's arithmetic does."""
    ratio = size[0] / size[1]
    return int(long_side / ratio) if size[0] >= size[1] else int(long_side * ratio)
