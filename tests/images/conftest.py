import pytest

from hwspec import LLM
from hwspec.images.model import ImageModel
from tests.images import models


@pytest.fixture(scope="session")
def idefics3(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("idefics3"), "idefics3")


@pytest.fixture(scope="session")
def llava(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture(params=["idefics3", "llava"])
def seeing(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def llm(idefics3):
    with LLM(idefics3.folder, device="cpu") as llm:
        yield llm


@pytest.fixture
def encoded(monkeypatch):
    """The pictures that are scaled for the encoder from here on."""
    pictures, tiles = [], ImageModel.tiles

    def noting(self, picture, options):
        pictures.append(picture)
        return tiles(self, picture, options)

    monkeypatch.setattr(ImageModel, "tiles", noting)
    return pictures
