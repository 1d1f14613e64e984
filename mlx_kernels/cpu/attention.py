"""Attention over a paged cache. Prefill, decoding and images take this one path.

Keys and values are held as float32, int16 or int8, with a scale for each token and head. The
narrower the type, the more products an instruction does. In int8 they are rotated first.

A query takes its pages in order, and each page's weights get their own scale, so nothing depends on
how tokens were split. Keys that it may not see get a weight of exactly 0, which changes no sum.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from mlx_batch.mlx_kernels.cpu import simd
from mlx_batch.mlx_kernels.cpu.isa import FORM
from mlx_batch.mlx_kernels.cpu.jit import (
    Team,
    aligned_zeros,
    ceil_div,
    end_first_stage,
    helper,
    kernel,
    scratch,
    take_task,
)
from mlx_batch.mlx_kernels.cpu.simd import WIDTH, at, cast, head_at, lane, load, load_until, store
from mlx_batch.mlx_kernels.cpu.tiles import COLUMNS, ROWS, narrow_word_tile, word_tile
from mlx_batch.mlx_kernels.ops import PAGE_TOKENS, AttentionLayout, HostArray

# For text and for images, in int8 arithmetic. AVX2 is no quicker with bytes, in 32-bit sums.
TYPES: tuple[type, type] = np.int16, (np.int16 if FORM.narrow_sums else np.int8)
Rows = tuple[Any, int]  # A pointer to a matrix, and its row stride in words.
_BLOCK_QUERIES = 30  # Queries that read each page while it is in the L1 cache.
_STORED_AT_ONCE = 16
_ZERO, _LN2 = FORM.zero, math.log(2)
# No sum can pass 2**31. Cauchy-Schwarz bounds that of a query and a key of this length, and the
# other is over one page's weights and values.
_LENGTH, _LARGEST_WEIGHT, _LARGEST_VALUE = 46000.0, 8000.0, 4095.0
_FLOOR, _HEADROOM = -1e30, 24.0  # Of base-2 scores.
# A page's notes: the score is (product * KEY_SCALE + KEY_OFFSET) * the query's scale.
_KEY_SCALE, _KEY_OFFSET, _VALUE_LOG, _VALUE_INVERSE = (i * PAGE_TOKENS for i in range(4))


class Cache(NamedTuple):
    """Neighbours along a sum share a word. Heads are padded to whole vectors."""

    keys: HostArray  # [pages, kv_heads, size / per word * PAGE_TOKENS * per word]
    values: HostArray  # [pages, kv_heads, PAGE_TOKENS / per word * size * per word]
    notes: HostArray  # float32 [pages, kv_heads, 4 * PAGE_TOKENS]
    # float32 [2, kv_heads, size], taken from keys and values before rounding. That changes no
    # weight, and the values' is added back.
    centres: HostArray


def new_cache(pages: int, kv_heads: int, size: int, dtype: type[np.generic]) -> Cache:
    size = ceil_div(size, WIDTH) * WIDTH
    keys, values = (aligned_zeros((pages, kv_heads, size * PAGE_TOKENS), dtype) for _ in range(2))
    notes = aligned_zeros((pages, kv_heads, 4 * PAGE_TOKENS))
    return Cache(keys, values, notes, aligned_zeros((2, kv_heads, size)))


def attend(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    cache: Cache,
    layout: AttentionLayout,
    scale: float,
    cap: float,
    threads: int,
) -> HostArray:
    q, k, v = map(simd.with_whole_heads, (q, k, v))
    out = np.empty(q.shape, np.float32)
    places = layout.slots, layout.segment_bounds, layout.page_tables
    keys_seen, in_base_2 = (layout.key_starts, layout.key_stops), (scale / _LN2, cap / _LN2)
    KERNELS[cache.keys.dtype.type](threads, q, k, v, *cache, *places, *keys_seen, *in_base_2, out)
    return out.reshape(len(q), -1)


@helper
def _round_head(
    x: Any, centre: Any, size: int, largest: float, zero: int, spare: Any, out: Any
) -> tuple[Any, Any]:
    """Write (x - centre) / scale + zero. Returns the scale, NaN if a value is not finite, and the
    sum of what was written."""
    peak, squares = simd.splat(0.0), simd.splat(0.0)
    for i in range(0, size, WIDTH):
        value = load_until(x, i, size, 0.0) - load(centre, i)
        if largest < 128:
            value = simd.hadamard(value) * 0.25
        store(spare, i, value)
        peak, squares = simd.maximum(peak, simd.absolute(value)), simd.fma(value, value, squares)
    length = np.float32(math.sqrt(lane(simd.total(squares), 0)))
    scale = max(lane(simd.largest(peak), 0) / np.float32(largest), length * np.float32(1 / _LENGTH))
    scale = max(scale, np.float32(1e-12)) + np.float32(0) * length
    inverse, sums = np.float32(1) / scale, simd.splat(0.0)
    for i in range(0, size, WIDTH):
        sums = sums + simd.store_rounded(out, i, simd.fma(load(spare, i), inverse, zero))
    return scale, lane(simd.total(sums), 0)


@helper
def _score(products: Any, notes: Any, scale: Any, cap: float, start: int, stop: int) -> Any:
    """Turn a query's products with a page into the logs of what each stored value is multiplied
    by, and return the largest. It sees keys `start` to `stop` of the page."""
    peak = simd.splat(_FLOOR)
    for i in range(0, PAGE_TOKENS, WIDTH):
        score = simd.fma(
            load(products, i), load(notes, _KEY_SCALE + i), load(notes, _KEY_OFFSET + i)
        )
        if cap:  # cap * tanh(score / cap)
            decay = simd.exp2(0 - simd.maximum(score * (scale * 2 / (cap * _LN2)), -100))
            score = simd.fma((1 - decay) / (1 + decay), cap, load(notes, _VALUE_LOG + i))
        else:
            score = simd.fma(score, scale, load(notes, _VALUE_LOG + i))
        if start > 0 or stop < PAGE_TOKENS:
            score = simd.within(score, start - i, stop - i)
        store(products, i, score)
        peak = simd.maximum(peak, score)
    return lane(simd.largest(peak), 0)


@helper
def _weigh(scores: Any, notes: Any, shift: Any, exact: bool, out: Any) -> Any:
    """Write 2 ** (score - shift). Returns lanes that sum to the softmax's share of the page."""
    sums = simd.splat(0.0)
    for i in range(0, PAGE_TOKENS, WIDTH):
        score = load(scores, i) - shift
        weights = simd.exp2(score) if exact else simd.rough_exp2(score)
        simd.store_rounded(out, i, weights)
        sums = simd.fma(weights, load(notes, _VALUE_INVERSE + i), sums)
    return sums


@helper
def _product(
    a: Rows, b: Rows, out: Rows, shape: tuple[int, int, int], factors: Any, adds: bool
) -> None:
    rows, depth, columns = shape
    c, per_word = 0, 4 // simd.item_bytes(a[0])
    while c < columns:
        wide = COLUMNS == WIDTH or columns - c > COLUMNS - WIDTH
        for r in range(0, rows, ROWS):
            left, right = at(a[0], r * a[1] * per_word), at(b[0], c * per_word)
            corner = at(out[0], r * out[1] + c)
            height, own = min(ROWS, rows - r), at(factors, r)
            if wide:
                word_tile(height, left, a[1], right, b[1], depth, corner, out[1], own, adds)
            else:
                narrow_word_tile(height, left, a[1], right, b[1], depth, corner, out[1], own, adds)
        c += COLUMNS if wide else WIDTH


def _signature(dtype: str) -> str:
    heads, cached = "f4[:, :, :], " * 3, f"{dtype}[:, :, ::1], " * 2
    layout = "i4[::1], i4[::1], i4[:, ::1], i4[::1], i4[::1]"
    return f"{heads}{cached}f4[:, :, ::1], f4[:, :, ::1], {layout}, f8, f8, f4[:, :, ::1]"


def _attend(
    team: Team,
    q: HostArray,
    k: HostArray,
    v: HostArray,
    keys: HostArray,
    values: HostArray,
    notes: HostArray,
    centres: HostArray,
    slots: HostArray,
    bounds: HostArray,
    tables: HostArray,
    key_starts: HostArray,
    key_stops: HostArray,
    scale: float,
    cap: float,
    out: HostArray,
) -> None:
    (tokens, heads, size), (_, kv_heads, padded) = q.shape, centres.shape
    per_word = 4 // simd.item_bytes(at(keys, 0))
    words, page_words = padded // per_word, PAGE_TOKENS // per_word
    in_bytes = per_word == 4
    zero, largest = (_ZERO, 127.0) if in_bytes else (0, 32767.0)
    weight_log = np.float32(math.log2(126.9 + _ZERO if in_bytes else _LARGEST_WEIGHT))
    group = heads // kv_heads  # The heads of a token that share keys are rows of one product.
    block_tokens = max(1, _BLOCK_QUERIES // group)
    most = block_tokens * group
    queries, weights = (
        scratch(most * words).view(keys.dtype),
        scratch(most * page_words).view(keys.dtype),
    )
    scores, mixed, sums = scratch(most * PAGE_TOKENS), scratch(most * padded), scratch(most * WIDTH)
    # For each row: its scale; the page's largest score; the score that `mixed` and `sums` are
    # relative to; and the page's factor.
    scales, peaks, bases, factors = (
        scratch(most),
        scratch(most + WIDTH),
        scratch(most + WIDTH),
        scratch(most + WIDTH),
    )
    starts, stops = np.empty(most, np.int64), np.empty(most, np.int64)
    spare, zeros = scratch(padded), np.zeros(padded, np.float32)

    def store_head(token: int, head: int) -> None:
        page, offset = slots[token] // PAGE_TOKENS * kv_heads + head, slots[token] % PAGE_TOKENS
        note, rounded = at(notes, page * 4 * PAGE_TOKENS + offset), at(queries, 0)
        column = at(cast(at(keys, page * padded * PAGE_TOKENS), np.int32), offset)
        line = at(values, (page * PAGE_TOKENS + offset - offset % per_word) * padded)
        for i in range(words):
            simd.prefetch_to_write(column, i * PAGE_TOKENS)
        for i in range(0, padded, WIDTH):
            simd.prefetch_to_write(line, i * per_word)
        key_scale, total = _round_head(
            head_at(k, token, head),
            at(centres, head * padded),
            size,
            largest,
            0,
            at(spare, 0),
            rounded,
        )
        note[_KEY_SCALE], note[_KEY_OFFSET] = key_scale, -zero * total * key_scale
        for i in range(words):
            column[i * PAGE_TOKENS] = cast(rounded, np.int32)[i]
        value_scale, _ = _round_head(
            head_at(v, token, head),
            at(centres, (kv_heads + head) * padded),
            size,
            min(largest, _LARGEST_VALUE),
            0,
            at(spare, 0),
            rounded,
        )
        # Other rows will multiply the inverse by 0, after this one has left the page.
        note[_VALUE_LOG], note[_VALUE_INVERSE] = (
            math.log2(value_scale),
            1 / value_scale if value_scale > 0 else 0,
        )
        for i in range(padded):  # Never whole words: another thread may be storing the next token.
            line[i * per_word + offset % per_word] = rounded[i]

    def attend_page(rows: int, page: int, key: int, count: int) -> None:
        """count: its keys that have been stored."""
        note, page_values = (
            at(notes, page * 4 * PAGE_TOKENS),
            at(values, page * padded * PAGE_TOKENS),
        )
        page_keys = at(keys, page * padded * PAGE_TOKENS)
        if rows <= ROWS:  # Decoding, where the page comes from main memory.
            for line in range(0, words * PAGE_TOKENS, PAGE_TOKENS):
                for i in range(line, line + count, WIDTH):
                    simd.prefetch(page_keys, i * per_word)
            for i in range(0, 4 * PAGE_TOKENS, WIDTH):
                simd.prefetch(note, i)
            for i in range(0, count * padded, WIDTH * per_word):
                simd.prefetch(page_values, i)
        left, right = (at(queries, 0), words), (page_keys, PAGE_TOKENS)
        _product(
            left, right, (at(scores, 0), PAGE_TOKENS), (rows, words, count), at(factors, 0), False
        )
        for r in range(rows):
            peaks[r] = _score(
                at(scores, r * PAGE_TOKENS), note, scales[r], cap, starts[r] - key, stops[r] - key
            )
        for r in range(rows):
            if peaks[r] > bases[r] + np.float32(_HEADROOM):  # Seldom, after the first page.
                fade, bases[r] = simd.exp2(simd.splat(bases[r] - peaks[r])), peaks[r]
                store(at(sums, 0), r * WIDTH, load(at(sums, 0), r * WIDTH) * fade)
                for i in range(r * padded, (r + 1) * padded, WIDTH):
                    store(at(mixed, 0), i, load(at(mixed, 0), i) * fade)
        for r in range(0, rows, WIDTH):
            store(at(factors, 0), r, simd.exp2(load(at(peaks, 0), r) - load(at(bases, 0), r)))
        for r in range(rows):
            share = _weigh(
                at(scores, r * PAGE_TOKENS),
                note,
                peaks[r] - weight_log,
                per_word == 1,
                at(weights, r * PAGE_TOKENS),
            )
            store(at(sums, 0), r * WIDTH, simd.fma(share, factors[r], load(at(sums, 0), r * WIDTH)))
        left, right = (
            (at(weights, 0), page_words),
            (page_values, padded),
        )
        _product(
            left,
            right,
            (at(mixed, 0), padded),
            (rows, ceil_div(count, per_word), padded),
            at(factors, 0),
            True,
        )

    def attend_block(segment: int, head: int, first: int, last: int) -> None:
        rows, start, stop = (last - first) * group, key_starts[first], key_stops[first]
        for r in range(rows):
            token, q_head = first + r // group, head * group + r % group
            for i in range(0, size, WIDTH):
                # This thread's next queries, most likely.
                simd.prefetch(head_at(q, token + block_tokens, q_head), i)
                simd.prefetch_to_write(head_at(out, token, q_head), i)
            starts[r], stops[r], bases[r] = key_starts[token], key_stops[token], _FLOOR
            start, stop = min(start, key_starts[token]), max(stop, key_stops[token])
            scales[r] = (
                scale
                * _round_head(
                    head_at(q, token, q_head),
                    at(zeros, 0),
                    size,
                    largest,
                    zero,
                    at(spare, 0),
                    at(queries, r * padded),
                )[0]
            )
            store(at(sums, 0), r * WIDTH, simd.splat(0.0))
        for i in range(0, rows * padded, WIDTH):
            store(at(mixed, 0), i, simd.splat(0.0))
        for key in range(start // PAGE_TOKENS * PAGE_TOKENS, stop, PAGE_TOKENS):
            page = tables[segment, key // PAGE_TOKENS] * kv_heads + head
            attend_page(rows, page, key, min(PAGE_TOKENS, stop - key))
        for r in range(rows):
            result = at(out, ((first + r // group) * heads + head * group + r % group) * size)
            inverse = 1 / simd.total(load(at(sums, 0), r * WIDTH))
            for i in range(0, size, WIDTH):
                mean = load(at(mixed, r * padded), i) * inverse
                if in_bytes:
                    mean = simd.hadamard(mean) * 0.25
                simd.store_until(
                    result, i, size, mean + load(at(centres, (kv_heads + head) * padded), i)
                )

    count = ceil_div(tokens, _STORED_AT_ONCE)
    task, done = take_task(team, 0, count), 0
    while task >= 0:
        first = task * _STORED_AT_ONCE
        for token in range(first, min(first + _STORED_AT_ONCE, tokens)):
            for head in range(kv_heads):
                for i in range(0, size, WIDTH):
                    simd.prefetch(head_at(k, token + 1, head), i)
                    simd.prefetch(head_at(v, token + 1, head), i)
                store_head(token, head)
        task, done = take_task(team, 0, count), done + 1
    end_first_stage(team, done, count)

    tasks = np.zeros(len(bounds), np.int64)  # Before each segment.
    for segment in range(len(bounds) - 1):
        blocks = ceil_div(bounds[segment + 1] - bounds[segment], block_tokens)
        tasks[segment + 1] = tasks[segment] + kv_heads * blocks
    task, segment = take_task(team, 1, tasks[-1]), 0
    while task >= 0:
        while not tasks[segment] <= task < tasks[segment + 1]:
            segment = (segment + 1) % (len(bounds) - 1)
        head, block = divmod(
            task - tasks[segment], (tasks[segment + 1] - tasks[segment]) // kv_heads
        )
        first = bounds[segment] + block * block_tokens
        attend_block(segment, head, first, min(first + block_tokens, bounds[segment + 1]))
        task = take_task(team, 1, tasks[-1])


KERNELS = {dtype: kernel(_signature(dtype.__name__))(_attend) for dtype in (*TYPES, np.float32)}
