"""The operations on NumPy arrays, by the tuned kernels. Importing this compiles or loads them."""

from types import ModuleType

import numba
import numpy as np

from mlx_batch.mlx_kernels.cpu import attention, linear, rowwise
from mlx_batch.mlx_kernels.cpu.jit import ceil_div
from mlx_batch.mlx_kernels.ops import PAGE_TOKENS, Activation, AttentionLayout, HostArray, Rounding

_NO_BIAS = np.empty(0, np.float32)
_SMALL_K = 512


class CpuOps:
    """See `Ops` for what each operation means. Activations are float32, and results contiguous."""

    xp: ModuleType = np

    def __init__(self, *, int8: bool, threads: int) -> None:
        self.int8, self.threads = int8, threads
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        self._scratch: dict[tuple[int, int], attention.Cache] = {}

    def array(self, values: HostArray) -> HostArray:
        return np.array(values, order="C")

    def activations(self, values: HostArray) -> HostArray:
        return np.array(values, np.float32, order="C")

    def host(self, values: HostArray) -> HostArray:
        return values

    def start(self, *values: HostArray) -> None:
        """Nothing is lazy here."""

    def embedding_table(self, weight: HostArray) -> HostArray:
        return weight

    def embed(self, table: HostArray, token_ids: HostArray) -> HostArray:
        return table[token_ids].astype(np.float32)

    def replace_rows(self, x: HostArray, rows: HostArray, values: HostArray) -> HostArray:
        result = x.copy()
        result[rows] = values
        return result

    def linear_weights(
        self,
        weight: HostArray,
        bias: HostArray | None = None,
        *,
        gated: bool = False,
        rounding: Rounding = "fine",
    ) -> linear.Weights:
        rounding = rounding if self.int8 else "none"
        return linear.pack(weight, bias, rounding, self.threads, gated=gated)

    def linear(
        self,
        x: HostArray,
        weights: linear.Weights,
        activation: Activation | None = None,
        residual: HostArray | None = None,
    ) -> HostArray:
        return linear.linear(np.ascontiguousarray(x), weights, activation, residual, self.threads)

    def rms_norm(self, x: HostArray, weight: HostArray, eps: float) -> HostArray:
        return self.layer_norm(x, weight, _NO_BIAS, eps)

    def layer_norm(self, x: HostArray, weight: HostArray, bias: HostArray, eps: float) -> HostArray:
        out = np.empty(x.shape, np.float32)
        rowwise.norm(self.threads, np.ascontiguousarray(x), weight, bias, eps, out)
        return out

    def rotary(self, x: HostArray, cos: HostArray, sin: HostArray) -> HostArray:
        out = np.empty(x.shape, np.float32)
        rowwise.rotary(self.threads, x, cos, sin, out)
        return out

    def kv_cache(self, pages: int, kv_heads: int, head_size: int) -> attention.Cache:
        return attention.new_cache(pages, kv_heads, head_size)

    def attention_plan(self, layout: AttentionLayout) -> AttentionLayout:
        return layout

    def paged_attention(
        self,
        q: HostArray,
        k: HostArray,
        v: HostArray,
        cache: attention.Cache,
        plan: AttentionLayout,
        scale: float,
    ) -> HostArray:
        return attention.attend(q, k, v, cache, plan, scale, self.threads)

    def full_attention(self, q: HostArray, k: HostArray, v: HostArray, scale: float) -> HostArray:
        tokens, heads, size = k.shape
        pages = ceil_div(tokens, PAGE_TOKENS)
        cache = self._scratch.get((heads, size))
        if cache is None or len(cache.keys) < pages:
            cache = self._scratch[heads, size] = attention.new_cache(pages, heads, size)
        layout = AttentionLayout(
            segment_bounds=np.array([0, tokens], np.int32),
            page_tables=np.arange(pages, dtype=np.int32)[None],
            slots=np.arange(tokens, dtype=np.int32),
            key_starts=np.zeros(tokens, np.int32),
            key_stops=np.full(tokens, tokens, np.int32),
        )
        return attention.attend(q, k, v, cache, layout, scale, self.threads)

    def top_k(self, logits: HostArray, k: int) -> HostArray:
        if k > _SMALL_K:
            return np.argsort(-logits, axis=-1, kind="stable")[:, :k].astype(np.int32)
        out = np.empty((len(logits), min(k, logits.shape[1])), np.int32)
        rowwise.top_k(self.threads, np.ascontiguousarray(logits), out)
        return out

    def log_sum_exp(self, logits: HostArray) -> HostArray:
        out = np.empty(len(logits), np.float32)
        rowwise.log_sum_exp(self.threads, logits, out)
        return out
