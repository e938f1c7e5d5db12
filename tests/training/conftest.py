import shutil

import pytest

from tests.training.runs import prompt_file, run


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    return prompt_file(tmp_path_factory.mktemp("prompts") / "prompts.txt")


@pytest.fixture(scope="session")
def finished(target, prompts, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished")
    run(target, output, 0.3, prompts=prompts, draft_vocab_size=200)
    return output


@pytest.fixture
def output(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "head")
