"""Reads tensors from safetensors files, one at a time, and checks their shapes."""

import copy
from pathlib import Path
from typing import Self

import ml_dtypes  # noqa: F401 (Teaches NumPy bfloat16.)
from safetensors import SafetensorError, safe_open

from mlx_batch.mlx_kernels.ops import HostArray
from mlx_batch.pipeline.errors import UsageError

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class Weights:
    def __init__(self, paths: list[Path]) -> None:
        self._folder, self._prefix = paths[0].parent, ""
        self._paths: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "numpy") as file:
                    self._paths.update(dict.fromkeys(file.keys(), path))
            except (SafetensorError, OSError) as error:
                raise UsageError(f"{path} is damaged or cut off: {error}.") from None

    def under(self, prefix: str) -> Self:
        """The same weights, with `prefix` and a dot in front of every name."""
        view = copy.copy(self)
        view._prefix = f"{self._prefix}{prefix}."
        return view

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._paths

    def get(self, name: str, *shape: int) -> HostArray:
        """A tensor in its stored type."""
        name = self._prefix + name
        if name not in self._paths:
            raise UsageError(f"The weights in {self._folder} have no tensor {name}.")
        # Opened for each tensor: pages of a mapping that stays open count as our memory.
        with safe_open(self._paths[name], "numpy") as file:
            stored = file.get_slice(name)
            if tuple(stored.get_shape()) != shape or stored.get_dtype() not in _FLOAT_TYPES:
                raise UsageError(
                    f"{name} in {self._paths[name]} is {stored.get_dtype()} {stored.get_shape()}, "
                    f"but config.json calls for floats {list(shape)}."
                )
            tensor: HostArray = file.get_tensor(name)
        return tensor
