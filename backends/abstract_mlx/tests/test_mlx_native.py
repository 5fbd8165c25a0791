"""`ab.interop.native`, called with MLX's arrays."""

import mlx.core as mx
import numpy as np
import pytest

import abstract_api as ab
from abstract_api.errors import TracingError, UnsupportedError
from abstract_api.interop import native


def test_arrays_come_back_as_mlxs():
    x = mx.array([1.0, 2.0])
    found = native(lambda x, y: {"same": x, "at": ab.argmax(x * y)})(x, np.float32([3, 1]))
    found["same"][0] = 5
    assert (found["same"].tolist(), found["at"].item(), x.tolist()) == ([5, 2], 0, [1, 2])


def test_mlxs_derivatives_use_our_rules():
    f, x = native(lambda x, n: (x * x * ab.stop_gradient(x) * n, n)), mx.array(3.0)

    def value(x):
        return f(x, mx.array(1))[0]

    assert mx.grad(value)(x).item() == mx.jvp(value, [x], [mx.array(1.0)])[1][0].item() == 18
    assert mx.grad(mx.grad(value))(x).item() == 6


def test_we_differentiate_a_callback():
    slopes, x = native(lambda g, x: ab.vmap(ab.grad(g))(x)), mx.array([1.0, 2.0])
    np.testing.assert_allclose(slopes(mx.sin, x), np.cos([1, 2]), rtol=1e-6)
    found = mx.grad(lambda x: slopes(mx.sin, x).sum())(x)
    np.testing.assert_allclose(found, -np.sin([1, 2]), rtol=1e-6)


def test_what_mlx_cannot_follow_raises():
    twice, x = native(lambda g, x: g(g(x))), mx.array([1.0, 2.0])
    with pytest.raises(UnsupportedError, match="closes over"):
        mx.grad(lambda a: twice(lambda y: a * y, x).sum())(mx.array(2.0))
    for transform in mx.vmap, mx.compile:
        with pytest.raises(TracingError, match=r"ab\.vmap"):
            transform(native(ab.sin))(x)
