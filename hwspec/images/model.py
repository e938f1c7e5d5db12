"""The side of a model that takes images."""

from __future__ import annotations

import copy
import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hwspec.config import WorkerConfig
from hwspec.errors import InvalidInputError
from hwspec.images.families import FAMILIES
from hwspec.images.network import load_network
from hwspec.models.families.fields import checked_fields
from hwspec.models.opening import open_checkpoint, read_config
from hwspec.source import Source, read_json
from hwspec.source.adapter import source_with
from hwspec.source.gguf.finding import holds_gguf
from hwspec.text.adapter_template import template_in

if TYPE_CHECKING:
    from hwspec.images.pictures import Picture

MAX_ROWS = 2**16  # of one tile; far above any published model
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")  # The first counts if there are both.

logger = logging.getLogger(__name__)


class ImageModel:
    """A checkpoint's image processor and encoder. Each is loaded at its first use, so text pays for neither."""

    def __init__(
        self, config: WorkerConfig, source: Source, fields: Mapping[str, Any], hidden_size: int, dtype: str
    ) -> None:
        self._config, self._source, self._dtype = config, source, dtype
        self.family = FAMILIES[fields["model_type"]](_encoder_config(fields, hidden_size))
        self._vision_fields = fields.get("vision_config") or {}
        self._network: Any = None
        self._loading = threading.Lock()

    @staticmethod
    def find(config: WorkerConfig, hidden_size: int, dtype: str) -> ImageModel | None:
        """None for a model that takes no images."""
        source = Source(config.model, config.revision, config.download_dir)
        if holds_gguf(source):
            return None
        fields = read_config(source)
        takes_images = str(fields.get("model_type")) in FAMILIES
        return ImageModel(config, source, fields, hidden_size, dtype) if takes_images else None

    @property
    def token_id(self) -> int:
        return self.family.config.image_token_id

    def chat_template(self) -> str | None:
        """The processor's template, if it is in the older file that tokenizers do not read."""
        source = source_with(self._source, *_TEMPLATE_FILES)
        if source is not self._source and template_in(self._source):  # An adapter's own comes before its base's.
            return None
        folder = source.fetch(*_TEMPLATE_FILES)
        newer, older = (folder / name for name in _TEMPLATE_FILES)
        return read_json(older).get("chat_template") if older.exists() and not newer.exists() else None

    def prompt_text(self, token: str, picture: Picture, options: Mapping[str, Any]) -> str:
        """What stands for a picture in a prompt. `options` are checked `mm_processor_kwargs`."""
        settings = self.settings | dict(options)
        try:
            return self.family.prompt_text(token, picture.size, settings)
        except InvalidInputError as error:
            raise InvalidInputError(f"{picture.name}: {error}") from None

    def tiles(self, picture: Picture, options: Mapping[str, Any]) -> tuple[Tensor, ...]:
        """Decode and scale a picture. The encoder takes each of the results by itself."""
        image, options = picture.decode(), {**options, **self.family.fixed_options}
        with self._failing_to(f"process {picture.name}"):
            pixels = self._processor(image, return_tensors="pt", **options)["pixel_values"]
        return pixels.split(1, dim=-4)

    def encode(self, tile: Tensor) -> Tensor:
        """float32 [rows, hidden_size]."""
        network = self._loaded_network()
        with self._failing_to("encode a picture"), torch.inference_mode():
            rows = network.get_image_features(pixel_values=tile.to(network.dtype), return_dict=True).pooler_output
            return torch.cat(list(rows)).float()

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The image processor's. Asking for them loads it."""
        with self._failing_to("read its vision_config"):
            checked_fields(self._vision_fields)
            tower = self.family.config.vision_config
            if not 0 < (tower.image_size // tower.patch_size) ** 2 <= MAX_ROWS:
                raise ValueError(f"image_size and patch_size must give from 1 to {MAX_ROWS} patches")
        return self._processor.to_dict()

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoImageProcessor

        folder = source_with(self._source, *_PROCESSOR_FILES).fetch(*_PROCESSOR_FILES)
        with self._failing_to("load its image processor"):
            if not any((folder / name).exists() for name in _PROCESSOR_FILES):
                raise ValueError(f"it has neither {' nor '.join(_PROCESSOR_FILES)}")
            return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)

    def _loaded_network(self) -> Any:
        with self._loading, self._failing_to("load its image encoder"):
            if self._network is None:
                checkpoint = None if self._config.load_format == "dummy" else open_checkpoint(self._source)
                self._network = load_network(self.family, checkpoint, self._dtype)
                logger.info("loaded the image encoder on the CPU: %d MiB", self._network.get_memory_footprint() >> 20)
            return self._network

    @contextmanager
    def _failing_to(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers reports a wrong setting with exceptions of many kinds
            cause = " ".join(str(error).split())
            raise InvalidInputError(f"model {self._config.model!r} cannot {action}: {cause}") from error


def _encoder_config(fields: Mapping[str, Any], hidden_size: int) -> Any:
    """The model's config with a stub for its language model, of which only the width matters to the encoder."""
    from transformers import AutoConfig

    stub = {"model_type": "llama", "hidden_size": hidden_size, "num_hidden_layers": 1, "num_attention_heads": 1}
    kept = {name: value for name, value in fields.items() if name != "quantization_config"}
    return AutoConfig.for_model(**copy.deepcopy(checked_fields(kept)) | {"text_config": stub})
