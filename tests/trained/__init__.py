"""Drawn scenes, and a tiny Qwen3-VL that has memorised their boxes: a test of the plumbing."""

import random
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

WEIGHTS = Path(__file__).with_name("model.safetensors")
COLOURS = ["red", "green", "blue"]


class Scene(NamedTuple):
    image: Image.Image
    boxes: dict  # Corners in pixels, by colour.


def scenes():
    rng, drawn = random.Random(0), []
    for index in range(32):
        width, height = [(150, 90), (84, 170), (200, 70), (110, 130)][index % 4]
        image, boxes = Image.new("RGB", (width, height), "white"), {}
        for colour in rng.sample(COLOURS, 2):
            x, y = rng.randrange(width * 2 // 3), rng.randrange(height * 2 // 3)
            box = boxes[colour] = [
                x,
                y,
                x + rng.randint(20, width // 3),
                y + rng.randint(20, height // 3),
            ]
            ImageDraw.Draw(image).rectangle([*box[:2], box[2] - 1, box[3] - 1], colour)
        drawn.append(Scene(image, boxes))
    return drawn
