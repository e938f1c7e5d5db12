"""Each type of tensor, against the gguf package's own reading of it."""

import numpy as np
import pytest
import torch

from hwspec import InvalidInputError
from hwspec.models.formats.gguf import tensors
from hwspec.models.formats.gguf.opening import open_gguf
from hwspec.ops.packed import Packed, expanded
from hwspec.source import Source
from tests.gguf_files import Contents, dequantize, quantize

PACKED = ["Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]
EXPANDED = ["Q4_1", "Q5_1", "Q2_K", "Q3_K", "IQ4_XS", "MXFP4", "TQ2_0"]
FLOATS = ["F32", "F16", "BF16"]
WEIGHTS = np.random.default_rng(0).normal(size=(3, 7, 512)).astype(np.float32)
ALL = slice(None)


def opened(path, **stored):
    stored = {f"{name}.weight": tensor for name, tensor in stored.items()}
    return open_gguf(Source(Contents({"general.architecture": "llama"}, stored).write(path / "a.gguf")))


@pytest.mark.parametrize("kind", PACKED + EXPANDED + FLOATS)
def test_every_part_of_a_tensor_has_exactly_the_files_weights(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tensors, "_READ_AT_ONCE", 1024)  # two rows, so that the last piece is shorter
    stack, matrix = quantize(WEIGHTS, kind), quantize(WEIGHTS[0], kind, seed=1)
    file = opened(tmp_path, stack=stack, matrix=matrix)
    parts = [(), (slice(2, 5),), (slice(1, 7, 2),), (slice(7, 7),), (ALL, slice(256, 512)), (slice(3, 4), slice(5, 99))]
    for part in parts:
        assert torch.equal(expanded(file.read("matrix.weight", *part)).float(), torch.tensor(dequantize(matrix)[part]))
        found = expanded(file.read("stack.weight", 2, *part)).float()
        assert torch.equal(found, torch.tensor(dequantize(stack)[2][part]))
    assert torch.equal(file.read("stack.weight").float(), torch.tensor(dequantize(stack)))

    entry, weight = file.entries["stack.weight"], file.read("stack.weight", 1, slice(2, 4), slice(0, 256))
    assert (entry.shape, entry.quantized) == (WEIGHTS.shape, kind not in FLOATS)
    assert isinstance(weight, Packed) == (kind in PACKED)
    assert entry.packing == getattr(weight, "packing", None)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_1"])
def test_a_scale_that_is_not_a_number_is_refused(tmp_path, kind):
    _, data = quantize(WEIGHTS[0], kind)
    data[5, :2] = 0xFF
    with pytest.raises(InvalidInputError, match=r"a\.gguf is damaged: matrix\.weight has a scale"):
        opened(tmp_path, matrix=(kind, data)).read("matrix.weight")


def test_a_type_that_holds_no_weights_is_refused_on_opening(tmp_path):
    with pytest.raises(InvalidInputError, match=r"a\.gguf: matrix\.weight is I32"):
        opened(tmp_path, matrix=np.zeros((2, 32), np.int32))


def test_a_file_that_shrinks_after_it_was_opened_is_refused(tmp_path):
    file = opened(tmp_path, matrix=WEIGHTS[0])
    with (tmp_path / "a.gguf").open("r+b") as data:
        data.truncate(1000)
    with pytest.raises(InvalidInputError, match=r"a\.gguf was cut short"):
        file.read("matrix.weight")
