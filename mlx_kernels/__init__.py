"""The few operations that models are written in, and their back ends.

`ops.py` has the signatures, `definition.py` the MLX form that defines them, and `cpu/` the tuned
CPU kernels. Importing this package loads neither MLX nor Numba.
"""
