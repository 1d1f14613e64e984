"""Idefics3's images: a grid of square tiles, followed by a view of the whole picture."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mlx_batch.mlx_kernels.ops import HostArray
from mlx_batch.pipeline.preprocess.processors import Expansion

LONGEST_EDGE_LIMIT = 4096
AROUND = "<fake_token_around_image>"


@dataclass(frozen=True, slots=True)
class TileProcessor:
    marker: str
    token_id: int
    tile_edge: int
    tile_tokens: int
    longest_edge: int | None  # None leaves the picture at its own size before it is tiled.
    split: bool
    resample: Image.Resampling

    @property
    def printed(self) -> str:
        return self.marker

    def _sizes(self, width: int, height: int) -> list[tuple[int, int]]:
        """The sizes that a picture is resized to in turn. The last is a whole number of tiles.

        The rounding, floating-point division included, is the reference processor's.
        """
        sizes = []
        if self.longest_edge:
            width, height = _with_longest_edge(width, height, self.longest_edge, multiple=2)
            sizes.append((width, height))
        if not self.split:
            return [*sizes, (self.tile_edge, self.tile_edge)]
        longest = _rounded_up(max(width, height), self.tile_edge)
        width, height = _with_longest_edge(width, height, longest, multiple=1)
        return [*sizes, (_rounded_up(width, self.tile_edge), _rounded_up(height, self.tile_edge))]

    def _corners(self, size: tuple[int, int]) -> list[list[tuple[int, int]]]:
        """Each row's tiles as (left, top). A picture of one tile has its whole view alone."""
        columns, rows = (range(0, side, self.tile_edge) for side in size)
        return [[(x, y) for x in columns] for y in rows] if max(size) > self.tile_edge else []

    def expand(self, width: int, height: int) -> Expansion:
        size = self._sizes(width, height)[-1]
        grid = self._corners(size)
        tile, text = self.marker * self.tile_tokens, ""
        for r, row in enumerate(grid, 1):
            text += "".join(f"{AROUND}<row_{r}_col_{c}>{tile}" for c in range(1, len(row) + 1))
            text += "\n\n" if r == len(grid) else "\n"
        tiles = sum(map(len, grid)) + 1
        return Expansion(
            f"{text}{AROUND}<global-img>{tile}{AROUND}", tiles * self.tile_tokens, size
        )

    def pixels(self, image: Image.Image) -> HostArray:
        """uint8 [tiles, edge, edge, 3]."""
        for size in self._sizes(*image.size):
            image = image.resize(size, self.resample)
        whole, edge = np.asarray(image), self.tile_edge
        tiles = [
            whole[y : y + edge, x : x + edge] for row in self._corners(image.size) for x, y in row
        ]
        return np.stack([*tiles, np.asarray(image.resize((edge, edge), self.resample))])


def _with_longest_edge(width: int, height: int, longest: int, multiple: int) -> tuple[int, int]:
    """Keep the shape: the shorter side is rounded down, and then up to a multiple."""
    aspect = width / height
    if width >= height:
        return longest, _rounded_up(int(longest / aspect), multiple)
    return _rounded_up(int(longest * aspect), multiple), longest


def _rounded_up(side: int, multiple: int) -> int:
    return max(1, math.ceil(side / multiple) * multiple)
