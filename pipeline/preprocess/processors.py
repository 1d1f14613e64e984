"""How a family takes a picture to its part of the prompt, and to its encoder's input."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from mlx_batch.mlx_kernels.ops import HostArray


class Sizes(NamedTuple):
    """An image's, in pixels."""

    width: int  # Of the upright original.
    height: int
    resized_width: int  # As the model saw it.
    resized_height: int


class Expansion(NamedTuple):
    text: str  # Takes the marker's place.
    tokens: int  # Image tokens in the text.
    size: tuple[int, int]  # Once resized.
    columns: int = 0  # Under M-RoPE, the width of the grid that they form.


class ImageProcessor(Protocol):
    @property
    def printed(self) -> str:
        """What the chat template prints for an image."""

    @property
    def marker(self) -> str:
        """The part of that which is expanded."""

    @property
    def token_id(self) -> int:
        """The token whose embeddings the image's replace."""

    def expand(self, width: int, height: int) -> Expansion: ...

    def pixels(self, image: Image.Image) -> HostArray: ...


@dataclass(frozen=True, slots=True)
class SquareProcessor:
    """Gemma 3's: every picture is stretched to one square."""

    marker: str
    token_id: int
    expansion: str
    tokens: int
    edge: int
    resample: Image.Resampling

    @property
    def printed(self) -> str:
        return self.marker

    def expand(self, width: int, height: int) -> Expansion:
        return Expansion(self.expansion, self.tokens, (self.edge, self.edge))

    def pixels(self, image: Image.Image) -> HostArray:
        return np.asarray(image.resize((self.edge, self.edge), self.resample))


@dataclass(frozen=True, slots=True)
class GridProcessor:
    """Qwen3-VL's: a picture keeps about its own size, with a token for each square cell."""

    marker: str
    printed: str
    token_id: int
    cell: int
    least_pixels: int
    most_pixels: int
    resample: Image.Resampling

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows. The rounding, floating-point order included, is the reference's."""
        cell, sides = self.cell, (width, height)
        grid = [round(side / cell) for side in sides]
        if math.prod(grid) * cell**2 > self.most_pixels:
            shrink = math.sqrt(width * height / self.most_pixels)
            grid = [max(1, math.floor(side / shrink / cell)) for side in sides]
        elif math.prod(grid) * cell**2 < self.least_pixels:
            grow = math.sqrt(self.least_pixels / (width * height))
            grid = [math.ceil(side * grow / cell) for side in sides]
        if max(sides) > 200 * min(sides):  # The reference refuses these. They could be any length.
            grid = [min(side, max(1, self.most_pixels // cell**2)) for side in grid]
        return grid[0], grid[1]

    def expand(self, width: int, height: int) -> Expansion:
        columns, rows = self._grid(width, height)
        size = columns * self.cell, rows * self.cell
        return Expansion(self.marker * (rows * columns), rows * columns, size, columns)

    def pixels(self, image: Image.Image) -> HostArray:
        columns, rows = self._grid(*image.size)
        return np.asarray(image.resize((columns * self.cell, rows * self.cell), self.resample))
