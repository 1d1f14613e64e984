"""Paged decode attention in MLX's built-in operations."""

import mlx.core as mx

from mlx_batch.mlx_kernels.ops import PAGE_TOKENS


def paged_decode(
    q: mx.array,
    keys: mx.array,
    values: mx.array,
    page_tables: mx.array,
    key_starts: mx.array,
    key_stops: mx.array,
    scale: float,
    cap: float,
) -> mx.array:
    """Every product is over one page, so its shape does not depend on the other rows."""
    (rows, pages), (_, kv_heads, size) = page_tables.shape, keys.shape
    positions = mx.arange(pages * PAGE_TOKENS)
    # Padding repeats the row's own keys: a masked NaN from another row would still spread.
    held = mx.clip(positions, key_starts[:, None], key_stops[:, None] - 1)
    slots = mx.take_along_axis(page_tables, held // PAGE_TOKENS, 1) * PAGE_TOKENS
    slots = (slots + held % PAGE_TOKENS).reshape(rows, pages, PAGE_TOKENS)
    k, v = (each[slots].swapaxes(2, 3).astype(mx.float32) for each in (keys, values))

    grouped = q.reshape(rows, 1, kv_heads, -1, size).astype(mx.float32)
    scores = grouped @ k.swapaxes(3, 4) * scale  # [rows, pages, kv_heads, group, PAGE_TOKENS]
    scores = cap * mx.tanh(scores / cap) if cap else scores
    scores = mx.where((held == positions).reshape(rows, pages, 1, 1, -1), scores, -mx.inf)
    weights = mx.exp(scores - scores.max(axis=(1, 4), keepdims=True))
    sums = mx.concatenate([weights @ v, weights.sum(axis=4, keepdims=True)], axis=4)
    # A running sum, read at the row's last page, has one order however many pages follow.
    total = mx.cumsum(sums, axis=1)[mx.arange(rows), (key_stops - 1) // PAGE_TOKENS]
    return (total[..., :size] / total[..., size:]).reshape(rows, -1).astype(q.dtype)
