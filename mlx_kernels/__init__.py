"""The few operations that models are written in, and their back ends.

`ops.py` has the signatures, `definition/` the MLX form that defines them, `gpu/` the custom Metal
and CUDA kernels, and `cpu/` the tuned CPU kernels. Importing this package loads neither MLX nor
Numba.
"""
