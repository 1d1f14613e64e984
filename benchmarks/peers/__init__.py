"""The programs that mlx-batch is compared with."""
