"""llama.cpp's sampler chain, over a batch of rows, in the functions that NumPy and MLX share."""
