"""Where a checkpoint says how it is quantized, and which `Method` reads that."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hwspec.models.formats.quantized.awq import Awq
from hwspec.models.formats.quantized.compressed import CompressedTensors
from hwspec.models.formats.quantized.fields import Fields
from hwspec.models.formats.quantized.fp8 import Fp8
from hwspec.models.formats.quantized.gptq import Gptq
from hwspec.models.formats.quantized.method import Method
from hwspec.models.formats.quantized.mxfp4 import Mxfp4
from hwspec.source import read_json

_METHODS: dict[str, type[Method]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp4": Mxfp4,
}
# Before transformers had `quantization_config`, each writer kept its own file. {file: its method}
OLD_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def method_in_config(config: dict[str, Any], path: Path) -> Method | None:
    """`compression_config` is what early compressed-tensors wrote."""
    text_config = config.get("text_config")
    places = {
        "quantization_config": config.get("quantization_config"),
        "text_config.quantization_config": isinstance(text_config, dict) and text_config.get("quantization_config"),
        "compression_config": config.get("compression_config"),
    }
    for name, stated in places.items():
        if stated:
            return _method(Fields(stated, f"{path}: {name}"))
    return None


def method_in_old_file(folder: Path) -> Method | None:
    """Only a file that is already there counts, so that no other model waits for the Hub to say that it has none."""
    for file, usual in OLD_FILES.items():
        if (folder / file).is_file():
            return _method(Fields(read_json(folder / file), str(folder / file) + ": config"), usual)
    return None


def _method(fields: Fields, default: str | None = None) -> Method:
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):  # Its oldest configs have no quant_method.
        default = "bitsandbytes"
    fields.raw = fields.raw | {"quant_method": fields.get("quant_method", default)}
    return _METHODS[fields.choice("quant_method", _METHODS)](fields)
