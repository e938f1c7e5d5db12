"""Pictures as people save them give what a viewer shows, or a message with the cause."""

import base64
import io
import struct
import zlib
from contextlib import suppress
from random import Random
from urllib.parse import quote

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps

from hwspec import InvalidInputError
from hwspec.images import sources
from hwspec.images.pictures import read_picture
from tests.images.models import file_of, picture, url_of

IMAGE = picture(0, 6, 5)
RGB = np.asarray(IMAGE)
GREY = np.repeat(RGB[..., :1], 3, axis=2)


def shown(source):
    checked = read_picture(source, 0)
    image = checked.decode()
    assert (image.mode, image.size) == ("RGB", checked.size)
    return np.asarray(image)


def opened(data):
    return Image.open(io.BytesIO(data))


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_header(width, height):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"")


def test_each_kind_of_source_gives_the_same_pixels(tmp_path):
    (path := tmp_path / "a.bmp").write_bytes(file_of(IMAGE, "BMP"))
    data = file_of(IMAGE)
    urls = [url_of(data), "DATA:image/jpeg;base64," + base64.encodebytes(data).decode()]
    urls.append("data:;base64," + base64.urlsafe_b64encode(data).decode().rstrip("="))
    urls.append("data:;base64," + quote(base64.encodebytes(data), safe=""))
    arrays = [RGB, torch.tensor(RGB).permute(2, 0, 1)]
    for source in IMAGE, path, data, file_of(IMAGE, "WEBP", lossless=True), *urls, *arrays:
        assert np.array_equal(shown(source), RGB)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_a_picture_upright(format):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = file_of(IMAGE, format, exif=exif)
        expected = np.asarray(ImageOps.exif_transpose(opened(data)))
        assert np.array_equal(shown(data), expected)
        assert np.array_equal(shown(opened(data)), expected)


def test_exif_may_follow_the_pixels_of_a_png_or_be_damaged():
    exif, data = Image.Exif(), file_of(IMAGE)
    exif[0x0112] = 6
    late = data[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + data[-12:]
    assert np.array_equal(shown(late), np.rot90(RGB, -1))
    assert np.array_equal(shown(data[:-12] + chunk(b"eXIf", b"nonsense") + data[-12:]), RGB)


def test_every_mode_gives_its_colours_on_white():
    is_clear = np.arange(30).reshape(5, 6) == 7
    alpha, on_white = np.where(is_clear, 0, 255).astype(np.uint8), lambda rgb: np.where(is_clear[..., None], 255, rgb)
    palette = Image.fromarray(np.arange(30, dtype=np.uint8).reshape(5, 6))
    palette.putpalette(RGB.tobytes())
    cases = [
        (file_of(Image.fromarray(np.dstack([RGB, alpha]))), on_white(RGB)),
        (file_of(Image.fromarray(np.dstack([GREY[..., 0], alpha]))), on_white(GREY)),
        (file_of(palette, transparency=7), on_white(RGB)),
        (file_of(palette, "GIF", save_all=True, append_images=[picture(1, 6, 5)]), RGB),
        (file_of(Image.fromarray(GREY[..., 0])), GREY),
        (file_of(Image.fromarray(GREY[..., 0].astype(np.uint16) * 256 + 128)), GREY),
    ]
    for data, expected in cases:
        assert np.array_equal(shown(data), expected)
        assert np.array_equal(shown(opened(data)), expected)
    cyan = file_of(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG")
    assert np.abs(shown(cyan) - np.array([0, 255, 255])).max() <= 2


def test_a_file_that_would_take_minutes_is_refused():
    jpeg, bmp, gif = file_of(IMAGE, "JPEG", progressive=True), file_of(IMAGE.convert("P"), "BMP"), file_of(IMAGE, "GIF")
    scans, frame = jpeg[jpeg.rindex(b"\xff\xda") : -2] * 60, gif.index(b",\0\0\0\0")
    for data, message in [
        (jpeg[:-2] + scans + jpeg[-2:], "limit of 64 scans"),
        (jpeg[:2] + b"\xff\xd9" + jpeg[:-2] + scans, "limit of 64 scans"),
        (jpeg[:-2] + b"\xff\xfe\0\2" * 20000, "16,384 pieces"),
        (gif[:frame] + b"!\xfe" + b"\1a" * 20000 + b"\0" + gif[frame:], "16,384 pieces"),
        (bmp[:30] + b"\1" + bmp[31:], "compressed BMP"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            read_picture(data, 0)


def test_only_the_scans_of_the_picture_itself_count():
    jpeg, markers = file_of(IMAGE, "JPEG", progressive=True), b"\xff\xda\0\2" * 100
    with_thumbnail = jpeg[:2] + b"\xff\xe5" + struct.pack(">H", len(markers) + 2) + markers + jpeg[2:]
    mpo = file_of(IMAGE, "MPO", progressive=True, save_all=True, append_images=[IMAGE] * 70)
    for data in with_thumbnail, jpeg + markers, mpo:
        assert np.array_equal(shown(data), shown(jpeg))


def test_a_closed_image_is_refused_unless_it_was_loaded(tmp_path):
    IMAGE.save(path := tmp_path / "a.png")
    with Image.open(path) as unread, Image.open(path) as loaded:
        loaded.load()
    assert np.array_equal(shown(loaded), RGB)
    with pytest.raises(InvalidInputError, match="its file was closed"):
        shown(unread)


def test_a_picture_that_changes_later_is_not_changed_in_the_prompt():
    image = IMAGE.copy()
    checked = read_picture(image, 0)
    image.putpixel((0, 0), (1, 2, 3))
    assert np.array_equal(np.asarray(checked.decode()), RGB)
    assert checked.digest() != read_picture(image, 0).digest()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (png_header(9000, 9000), "9000 x 9000 pixels"),
        (png_header(12000, 12000), "12000 x 12000 pixels"),
        (png_header(10**6, 10**6), "more pixels than the limit"),
        (png_header(1, 201), "at most 200 times"),
        (file_of(IMAGE, "TIFF"), "a file in TIFF; the formats are PNG"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC"),
        (b"<svg/>", "SVG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "unknown format"),
        (b"", "empty"),
        (bytes(1001), "larger than the limit"),
        (url_of(bytes(1100)), "larger than the limit"),
        ("cat.png", "not a data: URL.*pathlib.Path"),
        ("file:cat.png", "not a data: URL"),
        ("data:image/png,abc", "must be in base64"),
        ("data:image/png;base64,a*é", "valid base64"),
        (RGB / 255, "must be uint8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_picture_is_refused_without_decoding(monkeypatch, source, message):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 1000)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("it was decoded"))
    with pytest.raises(InvalidInputError, match=f"^image 3: .*{message}"):
        read_picture(source, 3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_cut_file_is_refused_and_a_spoiled_one_raises_nothing_else(format):
    data, random = file_of(picture(), format), Random(0)
    for length in 20, len(data) // 2, len(data) - 40:
        with pytest.raises(InvalidInputError, match=r"^image 0: it is damaged"):
            shown(data[:length])
    for _ in range(40):
        spoiled = bytearray(data)
        spoiled[random.randrange(200)] = random.randrange(256)
        with suppress(InvalidInputError):
            shown(spoiled)
