import mlx.core as mx
import numpy as np


def floats(array):
    return np.array(array.astype(mx.float32)).astype(np.float64)


def assert_rounded(result, expected, dtype):
    """The result is of float32 arithmetic, rounded once to this type."""
    assert result.dtype == dtype and np.isfinite(expected).all()
    rtol, atol = mx.finfo(dtype).eps / 2, 1e-5 * np.abs(expected).max()
    np.testing.assert_allclose(floats(result), expected, rtol, atol)
