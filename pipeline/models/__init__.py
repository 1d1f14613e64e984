"""Model families, written in `mlx_kernels` operations. `families.py` lists them."""
