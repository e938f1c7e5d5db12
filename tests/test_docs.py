"""The docs' links lead somewhere, and the guides to proposers and families agree with the code."""

import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

from hwspec.models.families.glm import Glm
from hwspec.models.families.registry import all_families
from tests import tiny

ROOT = Path(__file__).parents[1]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_guides_proposer_prints_what_the_guide_says(monkeypatch, capsys, target):
    proposer, script, *_ = snippets("proposers.md")
    monkeypatch.setitem(sys.modules, "my_proposer", ModuleType("my_proposer"))
    exec(proposer, vars(sys.modules["my_proposer"]))
    exec(script.replace(f'"{tiny.SMOL}"', repr(target)), {})
    assert capsys.readouterr().out.split() == list(re.search(r"# (\d+), then (\d+)", script).groups())


def test_the_guide_to_families_lists_each_one_and_shows_a_real_file():
    page = (ROOT / "docs/families.md").read_text()
    assert [name for name in all_families() if f"`{name}`" not in page] == []
    assert inspect.getsource(Glm) in snippets("families.md")[0]
