"""Chooses the device and the back end, and says how much memory they have."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from mlx_batch.mlx_kernels import sizes
from mlx_batch.mlx_kernels.ops import Ops
from mlx_batch.mlx_kernels.quantised import Format
from mlx_batch.pipeline.config import Config
from mlx_batch.pipeline.errors import UsageError


@dataclass(frozen=True, slots=True)
class Device:
    kind: Literal["cpu", "gpu"]
    name: str
    kernels: str  # "mlx", or the instruction set of the tuned CPU kernels.
    arithmetic: Literal["int8", "bfloat16", "float32"]  # Of the matrix products.
    exact: bool  # No weight is repacked into a form that only comes close.
    threads: int
    free_bytes: int

    def weight_bits(self, stored: Format | None, *, vision: bool) -> float:
        """The memory that one weight of a linear layer takes."""
        if self.kernels == "mlx":
            return sizes.mlx_bits(stored, 8 * self.bytes_per_activation, widen=not self.exact)
        from mlx_batch.mlx_kernels.cpu.isa import FORM

        group = FORM.coarse_group if vision else FORM.fine_group
        return 32 if self.exact else sizes.cpu_bits(stored, group)

    @property
    def bytes_per_activation(self) -> int:
        return 2 if self.arithmetic == "bfloat16" else 4

    def load_ops(self) -> Ops:
        if self.kernels == "mlx":
            from mlx_batch.mlx_kernels.definition import MlxOps

            return MlxOps(gpu=self.kind == "gpu", dtype=self.arithmetic, widen=not self.exact)
        from mlx_batch.mlx_kernels.cpu.backend import CpuOps

        return CpuOps(int8=self.arithmetic == "int8", threads=self.threads)


def choose_device(config: Config) -> Device:
    engine, exact = config.engine, config.model.precision == "float32"
    if exact:
        os.environ.setdefault("MLX_ENABLE_TF32", "0")  # Or a GPU's float32 products are rounded.
    import mlx.core as mx

    has_gpu = engine.device != "cpu" and mx.is_available(mx.Device(mx.gpu))
    if engine.device == "gpu" and not has_gpu:
        raise UsageError("engine.device is gpu, but this build of MLX finds no GPU.")
    facts = mx.device_info(mx.Device(mx.gpu if has_gpu else mx.cpu))
    name, threads = str(facts.get("device_name", "unknown")), engine.threads or _cores()
    if has_gpu:
        # Metal gives the first figure, CUDA the second.
        free = facts.get("max_recommended_working_set_size") or facts.get("free_memory")
        room = int(free or _free_host_bytes())
        return Device("gpu", name, "mlx", "float32" if exact else "bfloat16", exact, threads, room)
    if engine.kernels == "mlx" or sys.platform == "darwin":
        return Device("cpu", name, "mlx", "float32", exact, threads, _free_host_bytes())
    from mlx_batch.mlx_kernels.cpu.isa import FORM

    return Device(
        "cpu", name, FORM.name, "float32" if exact else "int8", exact, threads, _free_host_bytes()
    )


def _container_limit(file: str) -> list[int]:
    """The numbers in one of Linux's control-group files; none where it sets no limit."""
    path = Path("/sys/fs/cgroup") / file
    words = path.read_text().split() if path.exists() else []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _cores() -> int:
    """Physical cores that we may use. A core's second hardware thread adds no arithmetic."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    if quota := _container_limit("cpu.max"):
        limits.append(max(1, quota[0] // quota[1]))
    return min(limits)


def _free_host_bytes() -> int:
    return int(min([psutil.virtual_memory().available, *_container_limit("memory.max")]))
