"""The pictures of a prompt: checking them, and giving each its tokens."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from hwspec.errors import InvalidInputError
from hwspec.images.encoder import PromptImage
from hwspec.images.model import ImageModel
from hwspec.images.options import ImageConfig, processor_options
from hwspec.options import refusal, refuse_unknown
from hwspec.text.encoder import Encoder
from hwspec.text.image_parts import PRIVATE_USE, ImagePart
from hwspec.workers.info import WorkerInfo
from hwspec.workers.messages import PromptEmbeds

if TYPE_CHECKING:
    from hwspec.images.pictures import Picture


class ImageReader:
    """Checks a prompt's pictures against the model and the limits. It decodes no file."""

    def __init__(self, info: WorkerInfo, tokenizer: Any | None, config: ImageConfig) -> None:
        self._info, self._config, self._has_tokenizer = info, config, tokenizer is not None
        self._pictures: WeakValueDictionary[bytes, Picture] = WeakValueDictionary()  # those in use, by their digests
        self.model: ImageModel | None = None
        self.config_error: InvalidInputError | None = None  # why it is not known whether the model takes images
        try:
            if tokenizer is not None:
                self.model = ImageModel.find(info.config, info.hidden_size, info.dtype)
        except InvalidInputError as error:  # An executor of the user's own may name a model that has no files.
            self.config_error = error
        self.token: str | None = None  # stands for an image in a prompt's text, as "<image>" does
        if self.model and tokenizer is not None:
            if 0 <= self.model.token_id < info.vocab_size:
                self.token = tokenizer.convert_ids_to_tokens(self.model.token_id)
            if not (info.config.tokenizer and tokenizer.chat_template):
                tokenizer.chat_template = self.model.chat_template() or tokenizer.chat_template
        self.options(config.mm_processor_kwargs)

    def check_count(self, count: int) -> str:
        """Raise unless a prompt may have this many images. Returns their token."""
        model, most = self._model("an image"), min(self._config.max_images, len(PRIVATE_USE))
        if not self._info.capabilities.prompt_embeds:
            raise InvalidInputError(f"the backend on {self._info.device} lacks prompt_embeds, which images need")
        if count > most:
            raise InvalidInputError(f"limit_mm_per_prompt allows {most} images, and the prompt has {count}")
        if self.token is None:
            raise InvalidInputError(f"the model's image token, {model.token_id}, is not in its vocabulary")
        return self.token

    def check_absent(self, token_ids: Sequence[int], text: str | None) -> None:
        """Raise if a prompt without images has their token."""
        if self.model and self.token and (self.model.token_id in token_ids or self.token in (text or "")):
            raise InvalidInputError(f"the prompt has {self.token!r}, but no image in multi_modal_data")

    def check_chat(self, token_ids: Sequence[int], num_images: int) -> None:
        """Raise unless a rendered conversation has the image token once for each of its images."""
        if not (self.model and self.token) or (found := token_ids.count(self.model.token_id)) == num_images:
            return
        cause = "the chat template leaves an image out" if found < num_images else "remove it from the messages' text"
        raise InvalidInputError(f"the conversation has {num_images} images, but {self.token!r} {found} times: {cause}")

    def options(self, given: object) -> dict[str, Any]:
        """The `mm_processor_kwargs` of the `LLM`, with those of a request."""
        options = {**(self._config.mm_processor_kwargs or {}), **processor_options(given)}
        if options:
            taken = self._model("mm_processor_kwargs").family.options
            refuse_unknown(options, taken, "this model's mm_processor_kwargs")
        return options

    def expand(
        self, token_ids: Sequence[int], parts: Sequence[ImagePart], options: Mapping[str, Any], encoder: Encoder
    ) -> tuple[list[int], tuple[PromptImage, ...]]:
        """The prompt with each image's tokens in place of its one token, and the images.

        A prompt from transformers' processor already has all those tokens, and stays as it is.
        """
        token, token_id = self.check_count(len(parts)), self._model("an image").token_id
        measured = [self._measure(index, part, options, token) for index, part in enumerate(parts)]
        images, num_found = tuple(image for image, _ in measured), token_ids.count(token_id)
        if num_found == len(images):
            texts = iter(text for _, text in measured)
            pieces = [encoder.encode(next(texts)) if each == token_id else (each,) for each in token_ids]
            token_ids = [each for piece in pieces for each in piece]
        if token_ids.count(token_id) != sum(image.num_rows for image in images):
            raise InvalidInputError(
                f"the prompt needs {token!r} once for each of its {len(images)} images, and has it {num_found} times"
            )
        return list(token_ids), images

    def embeds(self, token_ids: Sequence[int], rows: Sequence[np.ndarray]) -> PromptEmbeds:
        """`rows` are those of each image of a prompt from `expand`."""
        positions = np.flatnonzero(np.array(token_ids) == self._model("an image").token_id)
        return PromptEmbeds(positions, rows[0] if len(rows) == 1 else np.concatenate(rows), has_token_ids=True)

    def load_processor(self) -> None:
        """Load it now, and not while a request waits. If that fails, text still works, and an image gets the error."""
        if self.model and self._config.max_images:
            with suppress(InvalidInputError):
                _ = self.model.settings

    def _measure(self, index: int, part: ImagePart, options: Mapping[str, Any], token: str) -> tuple[PromptImage, str]:
        from hwspec.images.pictures import read_picture

        model, picture = self._model("an image"), read_picture(part.source, index)
        content = picture.digest()
        if (first := self._pictures.setdefault(content, picture)) is not picture:
            picture = replace(picture, data=first.data)  # A picture that is in many prompts is held once.
        options = {**options, **(model.family.low_detail if part.is_low_detail else {})}
        text = model.prompt_text(token, picture, options)
        is_split = text != model.prompt_text(token, picture, {**options, **model.family.low_detail})
        digest = hashlib.sha256(content + repr(sorted(options.items())).encode()).digest()
        return PromptImage(picture, options, text.count(token), digest, is_split), text

    def _model(self, needed_for: str) -> ImageModel:
        if not self._has_tokenizer:
            raise InvalidInputError(f"{needed_for} needs the model's tokenizer, and none is loaded")
        if self.config_error:
            raise InvalidInputError(f"{needed_for} needs the model's config.json: {self.config_error}")
        if self.model is None:
            raise InvalidInputError(
                f"{needed_for} is not supported by this model: hwspec runs no image encoder for it. "
                "Images need an Idefics3 (SmolVLM) or a LLaVA, in transformers' files"
            )
        return self.model


def shortening_advice(images: Sequence[PromptImage]) -> str:
    """An ending for the message that a prompt with these images is too long."""
    if not any(image.is_split for image in images):
        return ""
    return "; an image takes fewer tokens with do_image_splitting set to false in mm_processor_kwargs"


def images_in(data: object) -> list[ImagePart]:
    """Those of a prompt's `multi_modal_data`."""
    if not isinstance(data, Mapping | None):
        raise refusal("multi_modal_data", "a dict such as {'image': picture}", data)
    refuse_unknown(data or (), ["image"], "multi_modal_data")
    if (given := (data or {}).get("image")) is None:
        return []
    return [ImagePart(each) for each in (given if isinstance(given, list | tuple) else [given])]
