"""AWQ and GPTQ as AutoRound exports them. `autoround/make.py` wrote the files."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hwspec.models.opening import open_checkpoint, read_model
from hwspec.ops.packed import expanded
from hwspec.source import Source


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_the_weights_are_those_that_autoround_meant(method):
    folder = Path(__file__).parent / "autoround" / method
    source, expected = Source(str(folder)), load_file(folder / "expected.safetensors")
    spec, checkpoint = read_model(source), open_checkpoint(source)
    assert (spec.formats, len(spec.quantized), len(expected), checkpoint.notice) == ((method,), 7, 7, None)
    for name, weights in expected.items():
        assert torch.equal(expanded(checkpoint.read(name)).half(), weights), name
