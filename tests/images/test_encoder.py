"""How pictures share the encoder's threads. With one thread of each kind, the order is fixed."""

import threading
from contextlib import ExitStack

import pytest
import torch

from hwspec import InvalidInputError
from hwspec.images import encoder
from hwspec.images.pictures import Picture


class Model:
    """A picture's bytes are its tiles, and a tile's row is that byte. No tile is encoded before `release`."""

    def __init__(self):
        self.decoded, self.encoded = [], []
        self.started, self.release = threading.Event(), threading.Event()

    def tiles(self, picture, options):
        self.decoded.append(picture.data)
        if not picture.data:
            raise InvalidInputError(f"{picture.name}: it is empty")
        return torch.tensor([*picture.data], dtype=torch.uint8)[:, None].split(1)

    def encode(self, tile):
        self.started.set()
        assert self.release.wait(10)
        self.encoded.append(tile.item())
        return tile.float()


@pytest.fixture
def model():
    yield (model := Model())
    model.release.set()


@pytest.fixture
def ask(model, monkeypatch):
    """Gives the future of a picture's rows. Closing `stack` gives them up."""
    monkeypatch.setattr(encoder, "THREADS", 1)
    image_encoder = encoder.ImageEncoder(model)
    with ExitStack() as to_the_end:

        def ask(data, salt=None, name="image 0", stack=to_the_end):
            image = encoder.PromptImage(Picture(name, (1, 1), data, None), {}, len(data), data)
            return stack.enter_context(image_encoder.encoding(image, salt))

        yield ask


def rows(future):
    return bytes(int(value) for value in future.result(10)[:, 0])


def finish(model, ask, *pictures):
    """Encode pictures that all come during the first one's first tile."""
    futures = [ask(pictures[0])]
    assert model.started.wait(10)
    futures += map(ask, pictures[1:])
    with pytest.raises(InvalidInputError, match="it is empty"):  # This waits for no tile.
        ask(b"").result(5)
    model.release.set()
    assert tuple(map(rows, futures)) == pictures


def test_pictures_take_turns_tile_by_tile(model, ask):
    finish(model, ask, b"abc", b"ABC", b"1")
    assert bytes(model.encoded) == b"aA1bBcC"
    assert model.decoded == [b"abc", b"ABC", b"1", b""]


def test_a_picture_with_no_room_for_its_tiles_drops_them_and_keeps_its_turn(model, ask, monkeypatch):
    monkeypatch.setattr(encoder, "MAX_TILE_BYTES", 4)
    finish(model, ask, b"ab", b"ABCD")
    assert bytes(model.encoded) == b"aAbBCD"
    assert model.decoded.count(b"ABCD") == 3  # on arrival, for A, and for B, by when there is room


def test_requests_with_one_salt_share_a_picture_and_one_may_leave(model, ask):
    with ExitStack() as stack:
        first = ask(b"abc", stack=stack)
        assert model.started.wait(10)
        second, salted = ask(b"abc"), ask(b"abc", "salt")
        first.cancel()
    model.release.set()
    assert rows(second) == rows(salted) == b"abc"
    assert sorted(model.encoded) == sorted(b"abc" * 2)


def test_a_shared_failure_has_each_requests_name_for_the_picture(model, ask):
    model.encode = lambda tile: model.release.wait(10) and torch.full((1, 1), torch.nan)
    futures = {name: ask(b"a", name=name) for name in ("image 0", "image 7")}
    model.release.set()
    for name, future in futures.items():
        assert str(future.exception(10)).startswith(f"{name}: the encoder gave NaN")
