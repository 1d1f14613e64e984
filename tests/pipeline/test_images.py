"""From an image cell to its picture."""

import base64
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

from mlx_batch.pipeline.preprocess.images import Picture
from tests.pictures import encoded, noise, png


def decoded(data):
    picture = Picture.of(data)
    image = picture.decode()
    assert (image.mode, image.size) == ("RGB", picture.size())
    return np.asarray(image)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_turned_upright(orientation, format):
    image = noise(5, 3)
    image.getexif()[0x0112] = orientation
    data = encoded(image, format, exif=image.getexif(), lossless=True)
    assert np.array_equal(decoded(data), ImageOps.exif_transpose(image))


def test_clear_pixels_are_white():
    image = Image.fromarray(np.array([[[255, 0, 0, 0], [0, 0, 255, 255]]], np.uint8))
    assert decoded(encoded(image)).tolist() == [[[255, 255, 255], [0, 0, 255]]]


def test_sixteen_bit_grey_is_scaled():
    image = Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16))
    assert decoded(encoded(image))[0, :, 0].tolist() == [0, 128, 255]


def test_public_exif_examples_agree(shared):
    upright, *others = (decoded(path.read_bytes()) for path in sorted(shared.glob("exif/*.jpg")))
    assert len(others) == 7
    for other in others:
        assert np.abs(other.astype(int) - upright).mean() < 5


def test_public_png_examples_decode(shared):
    paths = sorted(shared.glob("pngsuite/*.png"))
    assert len(paths) > 100
    for path in paths:
        pixels = decoded(path.read_bytes())
        assert pixels.size == 3 or pixels.min() < 255, path.name


def test_every_cell_layout_gives_the_same_answer(answers):
    data = png()
    text = base64.b64encode(data).decode()
    Path("a picture.png").write_bytes(data)
    columns = [
        pa.array([data], pa.large_binary()),
        pa.array([data], pa.binary_view()),
        pa.array([data]).dictionary_encode(),
        pa.array([[data]], pa.large_list(pa.binary())),
        [{"bytes": data, "path": "elsewhere.png"}],
        [{"bytes": None, "path": "a picture.png"}],
        [[{"bytes": data}]],
        ["a picture.png"],
        [text],
        [f"data:image/png;base64,{text}"],
    ]
    found = [answers({"image": column}, "job=caption")[0] for column in [[data], *columns]]
    assert len({tuple(row["token_logprobs"]) for row in found}) == 1
    assert found[0]["logprob"] != answers({"image": [png(1)]}, "job=caption")[0]["logprob"]


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        (png(), png()[:200], "Cannot decode"),
        (png(), b"<html>Not found</html>", "<html>"),
        (png(), b"", "empty"),
        (png(), None, "no image"),
        ("good.png", "absent.png", "no image file"),
        ("good.png", "http://127.0.0.1:9/a.png", "URL"),
        ("good.png", "data:image/png;base64,A", "base64"),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_a_bad_image_fails_its_row_alone(answers, good, bad, cause):
    Path("good.png").write_bytes(png())
    before, failed, after = answers({"image": [good, bad, good]}, "job=caption")
    assert (failed["finish_reason"], failed["text"]) == ("error", None)
    assert cause in failed["error"]
    assert before["completion_tokens"] == after["completion_tokens"] == 4


def test_a_null_image_is_no_image_in_generate(answers):
    found = answers({"image": [None, png()], "prompt": ["Hi", "Hi"]})
    assert found[0]["token_ids"] == answers({"prompt": ["Hi"]})[0]["token_ids"]
