"""Seeded pictures, and crops of the bundled photos."""

import io

import numpy as np
from PIL import Image

from mlx_batch.jobs.tasks import SAMPLE


def noise(width, height, seed=0):
    pixels = np.random.RandomState(seed).randint(256, size=(height, width, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def photo(name, box=None):
    with Image.open(SAMPLE / f"{name}.jpg") as image:
        return image.convert("RGB").crop(box)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png(seed=0, width=40, height=30):
    return encoded(noise(width, height, seed))
