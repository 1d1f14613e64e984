"""Packs the pieces of one forward pass into flat arrays, with no padding."""

from collections.abc import Sequence

import numpy as np

from mlx_batch.mlx_kernels.ops import PAGE_TOKENS, AttentionLayout
from mlx_batch.pipeline.engine.encodings import Encodings
from mlx_batch.pipeline.engine.scheduler import Piece
from mlx_batch.pipeline.models.decoder import Batch


def pack(pieces: Sequence[Piece], encodings: Encodings | None) -> Batch:
    bounds = np.cumsum([0, *(piece.stop - piece.start for piece in pieces)], dtype=np.int32)
    token_ids, positions = np.empty((2, bounds[-1]), np.int32)
    image_rows: list[int] = []
    image_pieces = []
    for (row, start, stop), first, last in zip(pieces, bounds[:-1], bounds[1:], strict=True):
        request = row.request
        if row.token_ids:
            token_ids[first] = row.token_ids[-1]
            positions[first] = request.positions[-1] + len(row.token_ids)
            continue
        token_ids[first:last] = request.token_ids[start:stop]
        positions[first:last] = request.positions[start:stop]
        for image in request.images:
            low, high = np.searchsorted(image.indices, [start, stop]).tolist()
            if low < high:
                assert encodings is not None
                image_pieces.append(encodings.get(request.key, image)[low:high])
                image_rows += (image.indices[low:high] - start + first).tolist()
    token_ids[image_rows] = 0  # The image token need not have an embedding.

    samples = [piece.samples for piece in pieces]
    layout = _causal_layout(pieces, bounds)
    rows = np.array(image_rows, np.int32)
    return Batch(token_ids, positions, layout, rows, image_pieces, bounds[1:][samples] - 1)


def _causal_layout(pieces: Sequence[Piece], bounds: np.ndarray) -> AttentionLayout:
    tables = np.zeros((len(pieces), max(len(piece.row.pages) for piece in pieces)), np.int32)
    for table, piece in zip(tables, pieces, strict=True):
        table[: len(piece.row.pages)] = piece.row.pages
    segments = np.repeat(np.arange(len(pieces)), np.diff(bounds))
    shifts = np.array([piece.start for piece in pieces], np.int32) - bounds[:-1]
    keys = np.arange(bounds[-1], dtype=np.int32) + shifts[segments]
    slots = tables[segments, keys // PAGE_TOKENS] * PAGE_TOKENS + keys % PAGE_TOKENS
    return AttentionLayout(bounds, tables, slots, np.zeros_like(keys), keys + 1)
