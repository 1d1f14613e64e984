"""The operations in MLX's built-in functions: their definition, on Metal, CUDA and the CPU."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType

import ml_dtypes
import mlx.core as mx
import numpy as np

from mlx_batch.mlx_kernels.ops import PAGE_TOKENS, Activation, AttentionLayout, HostArray, Rounding
from mlx_batch.mlx_kernels.quantised import Matrix, Quantised, in_pieces, pack_codes
from mlx_batch.mlx_kernels.sizes import WIDENED_BITS, WIDENED_GROUP


@dataclass(frozen=True, slots=True)
class Affine:
    """A matrix in MLX's quantised form."""

    arrays: tuple[mx.array, ...]  # Packed codes, scales and biases.
    bits: int
    group: int


@dataclass(frozen=True, slots=True)
class Linear:
    weight: mx.array | Affine  # [outputs, inputs]
    bias: mx.array | None
    gated: bool


@dataclass(slots=True)
class Cache:
    most_slots: int
    keys: mx.array  # [slots, kv_heads, size]
    values: mx.array

    def reserve(self, slots: int) -> None:
        """Grow by doubling, so that a small job never pays for the whole cache."""
        if slots > len(self.keys):
            extra = min(max(slots, 2 * len(self.keys)), self.most_slots) - len(self.keys)
            widths = [(0, extra), (0, 0), (0, 0)]
            self.keys, self.values = mx.pad(self.keys, widths), mx.pad(self.values, widths)


@dataclass(frozen=True, slots=True)
class SegmentGroup:
    """Segments with equally many queries and about as many keys, which attend in one call."""

    tokens: mx.array  # [segments, queries]
    key_slots: mx.array  # [segments, keys]
    mask: mx.array  # [segments, 1, queries, keys]


@dataclass(frozen=True, slots=True)
class Plan:
    slots: mx.array  # [tokens]
    slots_needed: int
    groups: list[SegmentGroup]
    token_order: mx.array  # Takes the groups' joined outputs back to the batch's order.


class MlxOps:
    """See `Ops` for what each operation means."""

    xp: ModuleType = mx
    eager = False
    tile_rows: int | None = None

    def __init__(self, *, gpu: bool, dtype: str, widen: bool = True) -> None:
        """widen: keep a format that MLX cannot hold exactly in 8 bits, rather than in floats."""
        self._widen = widen
        mx.set_default_device(mx.Device(mx.gpu if gpu else mx.cpu))
        self.dtype: mx.Dtype = getattr(mx, dtype)

    def for_images(self) -> "MlxOps":
        return self

    def array(self, values: HostArray) -> mx.array:
        return mx.array(values)

    def activations(self, values: HostArray) -> mx.array:
        if values.dtype == ml_dtypes.bfloat16:
            result = mx.array(values.view(np.uint16)).view(mx.bfloat16).astype(self.dtype)
        else:
            result = mx.array(values).astype(self.dtype)
        mx.eval(result)  # Frees the copy in the stored type before the next weight loads.
        return result

    def host(self, values: mx.array) -> HostArray:
        return np.array(values)

    def start(self, *values: mx.array) -> None:
        mx.async_eval(*values)  # type: ignore[no-untyped-call]

    def wait(self, values: mx.array) -> None:
        mx.eval(values)

    def _matrix(self, weight: Matrix) -> mx.array | Affine:
        if not isinstance(weight, Quantised):
            return self.activations(weight)
        stored = weight.format
        if stored.native:
            words, *floats = weight.arrays
            arrays = mx.array(words), *map(self.activations, floats)
            return Affine(arrays, stored.bits, stored.group)
        if not stored.bits and (not self._widen or weight.columns % WIDENED_GROUP):
            return self.activations(weight.astype(np.float32))
        pieces = [self._repacked(weight[rows]) for rows in in_pieces(*weight.shape)]
        arrays = tuple(mx.concatenate(list(parts)) for parts in zip(*pieces, strict=True))
        mx.eval(arrays)  # Frees the pieces.
        if stored.bits:
            return Affine(arrays, stored.bits, stored.group)
        return Affine(arrays, WIDENED_BITS, WIDENED_GROUP)

    def _repacked(self, rows: Quantised) -> tuple[mx.array, ...]:
        if rows.format.bits:
            codes, scales, biases = rows.codes()
        else:
            # Symmetric, so that the bias is a power of two times the scale and rounds with it.
            groups = rows.astype(np.float32).reshape(len(rows), -1, WIDENED_GROUP)
            middle = 1 << WIDENED_BITS - 1
            peaks = np.maximum(np.abs(groups).max(axis=2), 1e-30)
            scales = (peaks / (middle - 1.5)).astype(ml_dtypes.bfloat16).astype(np.float32)
            codes = (np.rint(groups / scales[..., None]) + middle).astype(np.uint8)
            biases = -middle * scales
        words = pack_codes(codes, rows.format.bits or WIDENED_BITS)
        return mx.array(words), *(mx.array(each, self.dtype) for each in (scales, biases))

    def embedding_table(self, weight: Matrix) -> mx.array | Affine:
        return self._matrix(weight)

    def tied_weights(self, table: mx.array | Affine) -> Linear:
        return Linear(table, None, gated=False)

    def embed(self, table: mx.array | Affine, token_ids: HostArray) -> mx.array:
        ids = mx.array(token_ids)
        if not isinstance(table, Affine):
            return table[ids]
        words, scales, biases = (array[ids] for array in table.arrays)
        return mx.dequantize(words, scales, biases, table.group, table.bits)

    def replace_rows(self, x: mx.array, rows: HostArray, values: mx.array) -> mx.array:
        return mx.put_along_axis(x, mx.array(rows)[:, None], values, axis=0)

    def linear_weights(
        self,
        weight: Matrix,
        bias: HostArray | None = None,
        *,
        gated: bool = False,
        rounding: Rounding = "fine",
    ) -> Linear:
        kept_bias = None if bias is None else self.activations(bias)
        return Linear(self._matrix(weight), kept_bias, gated)

    def linear(
        self,
        x: mx.array,
        weights: Linear,
        activation: Activation | None = None,
        residual: mx.array | None = None,
    ) -> mx.array:
        w, bias = weights.weight, weights.bias
        if isinstance(w, Affine):
            words, scales, biases = w.arrays
            y = mx.quantized_matmul(x, words, scales, biases, group_size=w.group, bits=w.bits)
            y = y if bias is None else y + bias
        else:
            y = x @ w.T if bias is None else mx.addmm(bias, x, w.T)
        if weights.gated:
            gate, up = mx.split(y, 2, axis=-1)
            y = _activate(gate, activation) * up
        else:
            y = _activate(y, activation)
        return y if residual is None else y + residual

    def rms_norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        return mx.fast.rms_norm(x, weight, eps)

    def layer_norm(self, x: mx.array, weight: mx.array, bias: mx.array, eps: float) -> mx.array:
        return mx.fast.layer_norm(x, weight, bias, eps)

    def rotary(self, x: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
        first, second = mx.split(x, 2, axis=-1)
        cos, sin = cos[:, None], sin[:, None]
        halves = [first * cos - second * sin, second * cos + first * sin]
        return mx.concatenate(halves, axis=-1).astype(x.dtype)

    def kv_cache(self, pages: int, kv_heads: int, head_size: int) -> Cache:
        shape = (PAGE_TOKENS, kv_heads, head_size)
        return Cache(pages * PAGE_TOKENS, mx.zeros(shape, self.dtype), mx.zeros(shape, self.dtype))

    def attention_plan(self, layout: AttentionLayout) -> Plan:
        bounds = layout.segment_bounds
        starts = np.minimum.reduceat(layout.key_starts, bounds[:-1])
        lengths = np.maximum.reduceat(layout.key_stops, bounds[:-1]) - starts
        # Keys are padded within a group, so one long row must not share a group with short ones.
        members = defaultdict(list)
        for segment, queries in enumerate(np.diff(bounds).tolist()):
            members[queries, int(lengths[segment] // PAGE_TOKENS).bit_length()].append(segment)

        groups, order = [], []
        for (queries, _), segments in members.items():
            tokens = bounds[segments, None] + np.arange(queries, dtype=np.int32)
            keys = starts[segments, None] + np.arange(lengths[segments].max(), dtype=np.int32)
            # Padding repeats the row's last key: a masked NaN from another row would still spread.
            held = np.minimum(keys, (starts + lengths - 1)[segments, None])
            pages = np.take_along_axis(layout.page_tables[segments], held // PAGE_TOKENS, axis=1)
            key_index = mx.array(keys)[:, None, None, :]
            mask = (key_index >= mx.array(layout.key_starts[tokens])[:, None, :, None]) & (
                key_index < mx.array(layout.key_stops[tokens])[:, None, :, None]
            )
            key_slots = mx.array(pages * PAGE_TOKENS + held % PAGE_TOKENS)
            groups.append(SegmentGroup(mx.array(tokens), key_slots, mask))
            order.append(tokens.ravel())
        token_order = mx.array(np.argsort(np.concatenate(order)).astype(np.int32))
        return Plan(mx.array(layout.slots), int(layout.slots.max()) + 1, groups, token_order)

    def paged_attention(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        cache: Cache,
        plan: Plan,
        scale: float,
        cap: float = 0,
    ) -> mx.array:
        cache.reserve(plan.slots_needed)
        cache.keys[plan.slots] = k
        cache.values[plan.slots] = v
        outputs = []
        for group in plan.groups:
            keys, values = cache.keys[group.key_slots], cache.values[group.key_slots]
            heads = q[group.tokens], keys, values
            if cap:
                outputs.append(_attend_capped(*heads, scale, group.mask, cap))
            else:
                outputs.append(_attend(*heads, scale, group.mask))
        return mx.concatenate(outputs)[plan.token_order]

    def full_attention(self, q: mx.array, k: mx.array, v: mx.array, scale: float) -> mx.array:
        return _attend(q[None], k[None], v[None], scale, None)

    def row_blocks(self, rows: int, width: int) -> Iterable[slice]:
        return [slice(rows)]

    def top_k(self, logits: mx.array, k: int) -> mx.array:
        if k == 1:
            return mx.argmax(logits, axis=-1, keepdims=True).astype(mx.int32)
        return mx.argsort(-logits, axis=-1)[:, :k].astype(mx.int32)  # The sort is stable.

    def log_sum_exp(self, logits: mx.array) -> mx.array:
        return mx.logsumexp(logits, axis=-1)


def _activate(x: mx.array, activation: Activation | None) -> mx.array:
    return x if activation is None else _ACTIVATIONS[activation](x)


def _silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


def _gelu_tanh(x: mx.array) -> mx.array:
    wide = x.astype(mx.float32)  # Seven roundings in bfloat16 would cost more than the layer's.
    inner = (2 / np.pi) ** 0.5 * (wide + 0.044715 * wide * wide * wide)
    return (0.5 * wide * (1 + mx.tanh(inner))).astype(x.dtype)


def _gelu(x: mx.array) -> mx.array:
    wide = x.astype(mx.float32)
    return (0.5 * wide * (1 + mx.erf(wide * 0.5**0.5))).astype(x.dtype)


_ACTIVATIONS = {"silu": _silu, "gelu": _gelu, "gelu_tanh": _gelu_tanh}


def _attend_capped(
    q: mx.array, k: mx.array, v: mx.array, scale: float, mask: mx.array, cap: float
) -> mx.array:
    """As `_attend`. MLX's fused attention has no soft cap."""
    segments, queries, _, size = q.shape
    grouped = q.reshape(segments, queries, k.shape[2], -1, size).transpose(0, 2, 3, 1, 4)
    scores = (grouped @ k.transpose(0, 2, 3, 1)[:, :, None]).astype(mx.float32)
    scores = mx.where(mask[:, None], cap * mx.tanh(scores * (scale / cap)), -mx.inf)
    mixed = mx.softmax(scores, axis=-1).astype(v.dtype) @ v.swapaxes(1, 2)[:, :, None]
    return mixed.transpose(0, 3, 1, 2, 4).reshape(segments * queries, -1)


def _attend(q: mx.array, k: mx.array, v: mx.array, scale: float, mask: mx.array | None) -> mx.array:
    """[segments, tokens, heads, size] to [segments * queries, heads * size]."""
    mixed = mx.fast.scaled_dot_product_attention(
        q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), scale=scale, mask=mask
    )
    return mixed.swapaxes(1, 2).reshape(q.shape[0] * q.shape[1], -1)
