"""Mirrors jobs/, pipeline/ and mlx_kernels/. `tiny/` and `references/` hold what they share."""
