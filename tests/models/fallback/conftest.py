import functools

import pytest

from tests import fallback, tiny


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives an architecture's model and its folder. Neither may be changed."""

    @functools.cache
    def save(name):
        model = fallback.make_model(name)
        return model, tiny.save(tmp_path_factory.mktemp(name), model)

    return save
