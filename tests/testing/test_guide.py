"""The guide's code runs, and its backends conform."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

from hwspec.testing import check_backend
from hwspec.testing.checks import CHECKS

GUIDE = Path(__file__).parents[2] / "docs/backends.md"


@pytest.fixture
def my_backend(monkeypatch):
    module = ModuleType("my_backend")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for snippet in re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL):
        exec(snippet, vars(module))
    return module


@pytest.mark.parametrize(
    ("name", "checks"),
    [
        ("MyWorker", ["picklable", "tree_mask", "prefix_sharing", "swap", "prompt_embeds"]),
        ("FastWorker", ["reference_logits", "bfloat16"]),
        ("ForeignWorker", ["stops_at_any_stage", "block_count", "bad_counts", "stale_kv", "host_proposer"]),
    ],
)
def test_the_guides_backends_pass(my_backend, name, checks):
    results = check_backend(getattr(my_backend, name), checks=checks)
    assert [result for result in results if result.status != "passed"] == []


def test_the_guide_describes_every_check():
    text = GUIDE.read_text()
    assert [name for name in CHECKS if f"`{name}`" not in text] == []
