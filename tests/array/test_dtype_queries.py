import ml_dtypes
import numpy as np
import pytest

import abstract_api as ab


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_finfo(name):
    ours, theirs = ab.finfo(getattr(ab, name)), ml_dtypes.finfo(getattr(ab, name).numpy)
    for field in ("bits", "eps", "max", "min", "smallest_normal"):
        assert getattr(ours, field) == float(getattr(theirs, field))


def test_iinfo():
    assert (ab.iinfo(ab.int8).min, ab.iinfo(ab.zeros(1, dtype=ab.uint64)).max) == (-128, 2**64 - 1)
    with pytest.raises(ab.errors.DTypeError):
        ab.iinfo(ab.float32)


def test_questions_about_dtypes():
    assert ab.isdtype(ab.bfloat16, ("bool", "real floating"))
    assert not ab.isdtype(ab.bool, "numeric")
    assert ab.result_type(ab.int8, ab.zeros(1, dtype=ab.uint8), 1000) is ab.int16
    assert ab.result_type(ab.float64, 1j) is ab.complex128
    casts = [
        (ab.uint8, ab.int16),
        (ab.float32, ab.complex64),
        (ab.int8, ab.uint64),
        (ab.int64, ab.float32),
    ]
    assert [ab.can_cast(*pair) for pair in casts] == [True, True, False, False]
    with pytest.raises(ab.errors.ArgumentError, match="'integral'"):
        ab.isdtype(ab.int8, "integer")


def test_the_namespace_describes_itself(device):
    assert ab.zeros(1).__array_namespace__(api_version="2025.12") is ab
    info = ab.__array_namespace_info__()
    assert info.default_device() is device
    assert device in info.devices()
    assert list(info.dtypes(kind="complex floating")) == ["complex64", "complex128"]
    assert ab.broadcast_shapes((2, 1), [3]) == np.broadcast_shapes((2, 1), (3,))


@pytest.mark.parametrize(
    ("f", "remedy"),
    [
        (lambda x: x[x > 0], "ab.where"),
        (ab.nonzero, "size="),
        (ab.unique_values, "size="),
        (lambda x: ab.repeat(x, x), "a list"),
    ],
)
def test_a_shape_that_depends_on_data_says_what_to_trace_instead(f, remedy):
    with pytest.raises(ab.errors.TracingError, match=rf"test_dtype_queries\.py:.*{remedy}"):
        ab.jit(f)(ab.arange(3))
