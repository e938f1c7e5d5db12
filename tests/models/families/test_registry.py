"""A new family is found by its file, and its author's mistakes are named."""

import sys

import pytest
from transformers import AutoConfig, LlamaConfig

from hwspec import InvalidInputError
from hwspec.models import families
from hwspec.models.families import registry
from hwspec.models.families.reading import read_spec
from tests import tiny

FILE = """
from dataclasses import replace
from hwspec.models.families.base import Family
from hwspec.models.layout import Layout

class Mine(Family):
    architecture = "MineForCausalLM"
    {}
"""
NAMED = 'model_type = "mine"\n    '


class MineConfig(LlamaConfig):
    model_type = "mine"


@pytest.fixture
def read_with(tmp_path, monkeypatch):
    """Reads a checkpoint of a family that hwspec lacks, once a file with this class body is in the package."""

    def read(body):
        (tmp_path / "mine.py").write_text(FILE.format(body))
        registry.all_families.cache_clear()
        return read_spec(tmp_path)

    AutoConfig.register("mine", MineConfig, exist_ok=True)
    MineConfig(**tiny.SIZES, architectures=["MineForCausalLM"]).save_pretrained(tmp_path)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    yield read
    sys.modules.pop(f"{families.__name__}.mine", None)
    registry.all_families.cache_clear()


def test_one_file_is_enough(read_with):
    spec = read_with(NAMED + "layout = Layout(interleaved_rope=True)")
    assert (spec.model_type, spec.layout.interleaved_rope) == ("mine", True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("", "mine.Mine must set its model_type"),
        ('model_type = "llama"', "mine.Mine and hwspec.models.families.llama have the same model_type"),
        (NAMED + "layouts = Layout()", "'layouts'.*'layout'"),
        (NAMED + "layout = Layout(renamed={'mlp_norm': 'norm'})", "names the role 'mlp_norm'"),
        (NAMED + "def spec(self, config): pass", "families.mine failed to read it: AttributeError"),
        (
            NAMED + "def spec(self, config): return replace(super().spec(config), sliding_windows=(7,))",
            "one entry for each of the 2 layers",
        ),
    ],
)
def test_a_mistake_in_it_is_named(read_with, body, message):
    with pytest.raises(InvalidInputError, match=message):
        read_with(body)
