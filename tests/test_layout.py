"""Where names may stand in the package, and what it exports. import-linter checks the direction of imports."""

import re
from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest

import hwspec
from hwspec import Delta, SpecDecodeWorker, Stats, WorkerConfig
from hwspec.workers import HeadSpec
from hwspec.workers.cpu import CPUWorker
from hwspec.workers.role import role_of
from tests import tiny
from tests.heads import make_head
from tests.scripted import greedy

PACKAGE = Path(hwspec.__file__).parent
MAY_NAME_FAMILIES = [f"models/{name}" for name in ("families", "drafters", "formats", "weights")]
MAY_NAME_FAMILIES += ["text", "images", "testing"]
FAMILY = r"llama(?![._]cpp)|mi[sx]tral|gpt.oss|qwen|gemma|\bphi-?\d|olmo|granite|smollm|\bglm"


def lines_with(pattern, folder, allowed=()):
    files = [path for path in folder.rglob("*") if path.suffix in (".py", ".pyi", ".cpp", ".h")]
    return [
        f"{path.relative_to(PACKAGE)}: {line.strip()}"
        for path in files
        if not any(path.is_relative_to(PACKAGE / each) for each in allowed)
        for line in path.read_text().splitlines()
        if re.search(pattern, line, re.IGNORECASE)
    ]


def test_only_the_code_that_reads_checkpoints_names_a_family():
    assert lines_with(FAMILY, PACKAGE / "models/families")
    assert lines_with(FAMILY, PACKAGE, MAY_NAME_FAMILIES) == []


def test_the_engine_knows_no_kind_of_proposer():
    assert lines_with(r"eagle|(?<![a-z])heads?(?![a-z])|look_?s?_?up|n-?gram", PACKAGE / "engine") == []


def test_the_types_that_users_get_are_exported(plain):
    assert {type(delta) for delta in plain.stream("a", greedy())} == {Delta}
    assert type(plain.stats()) is Stats


def test_a_worker_has_its_whole_role_before_it_loads_and_keeps_it(make_llm, target, tmp_path):
    class Noting(CPUWorker):
        def init_device(self, group=None):
            self.first_role = role_of(self)
            super().init_device(group)

    pair = [Noting(WorkerConfig(model)) for model in (target, make_head(tmp_path, tiny.make_model()).folder)]
    make_llm(SpecDecodeWorker.create(*pair, num_speculative_tokens=3, topk=2)).generate("a", greedy())
    assert [role_of(worker) is worker.first_role for worker in pair] == [True, True]
    assert [(worker.is_draft, worker.tree_columns, len(worker.state_layers)) for worker in pair] == [
        (False, 6, 3),
        (True, 6, 0),
    ]
    assert isinstance(pair[1].spec, HeadSpec)
    with pytest.raises(FrozenInstanceError):
        role_of(pair[0]).is_draft = True


def test_the_released_attributes_can_still_be_set(target):
    worker, other = CPUWorker(WorkerConfig(target)), CPUWorker(WorkerConfig(target))
    worker.state_layers, worker.tree_columns, worker.is_draft = (1,), 4, True
    assert (worker.state_layers, worker.tree_columns, worker.is_draft) == ((1,), 4, True)
    assert (other.state_layers, other.tree_columns, other.is_draft) == ((), 0, False)


def test_a_backend_may_declare_those_attributes_again_and_use_role_for_its_own(make_llm, target, draft):
    class Own(CPUWorker):
        role, is_draft, tree_columns = "decode", False, 0

    pair = [Own(WorkerConfig(model)) for model in (target, draft)]
    make_llm(SpecDecodeWorker.create(*pair, num_speculative_tokens=3, topk=2))
    assert (pair[1].role, pair[1].is_draft, pair[1].tree_columns) == ("decode", True, 6)
