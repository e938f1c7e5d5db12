"""The arithmetic of benchmarks/llama_cpp, on figures that can be worked out on paper."""

import math
from xml.etree import ElementTree

import pytest
import torch

from benchmarks.llama_cpp.divergence import divergence
from benchmarks.llama_cpp.report import chart, table
from benchmarks.llama_cpp.results import Results


@pytest.fixture
def results(tmp_path):
    results = Results(tmp_path / "results.json", {"threads": 2})
    results.add("int8", "decode", {"hwspec": (30, 1.0), "plain": (10, 1.0), "draft": (20, 1.0)})
    results.add("int8", "decode", {"hwspec": (30, 2.0), "plain": (10, 1.0), "draft": (20, 4.0)})
    results.add("int4", "kl", {"hwspec": (100, 3.0), "llama.cpp": (100, 4.0)})
    return results


def test_the_table_compares_with_the_rival_that_is_fastest_over_all_rounds(results):
    lines = table(results).splitlines()
    assert "| Decode at batch 1 |  | **2.25** (1.50 to 3.00, n = 2): 20.0 ÷ 10.0 |  |" in lines
    assert "| Decode at batch 1 | int8 | `plain` |" in lines
    assert "| KL divergence in nats (lower is better) |  |  | **0.75**: 0.03000 ÷ 0.04000 (100 tokens) |" in lines


def test_the_charts_bars_are_in_proportion(results):
    heading, *_, ours, _, theirs, _, _, _, _ = list(ElementTree.fromstring(chart(results, "a <b> & c")))[1:]
    assert heading.text == "a <b> & c"
    assert float(ours.get("width")) == 2 * float(theirs.get("width")) > 0


def test_a_run_continues_only_with_the_same_settings(results, tmp_path):
    assert table(Results(tmp_path / "results.json", {"threads": 2})) == table(results)
    with pytest.raises(SystemExit, match="another threads"):
        Results(tmp_path / "results.json", {"threads": 4})


def test_a_setting_that_one_run_leaves_out_still_binds_the_next(results, tmp_path):
    for settings in ({"threads": 2, "int4 GGUF": "a"}, {"threads": 2}):
        Results(tmp_path / "results.json", settings).add("int4", "plain", {"hwspec": (1, 1.0), "plain": (1, 1.0)})
    assert "| int4 GGUF | a |" in table(Results(tmp_path / "results.json", {}))
    with pytest.raises(SystemExit, match="another int4 GGUF"):
        Results(tmp_path / "results.json", {"int4 GGUF": "b"})


def test_a_rival_with_no_divergence_gives_no_ratio(results):
    results.add("int8", "kl", {"hwspec": (100, 3.0), "llama.cpp": (100, 0.0)})
    assert "| 0.03000 ÷ 0.00000 (100 tokens) |" in table(results)


def test_divergence_is_from_the_reference():
    reference, other = torch.tensor([[0.5, 0.5, 0.0]]).log(), torch.tensor([[0.25, 0.5, 0.25]]).log()
    assert divergence(reference, other).item() == pytest.approx(math.log(2) / 2)
