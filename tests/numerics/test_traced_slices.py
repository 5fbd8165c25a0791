"""`x[i : i + n]` with a traced `i`, against NumPy with an int."""

import numpy as np
import pytest
from under_transforms import assert_agrees

import abstract_api as ab

X = np.arange(48.0).reshape(8, 6)
KEYS = [
    "i : i + 3", "i - 1 : 1 + i, 2", ":, i : i + 4 : 2", "i : i + 2, i + 1 : i + 3",
    "2 * i : (i + 1) * 2",
    "i, None, i : i + 2", "..., -i - 2 : -i", "i + 2 : i : -1", "[0, 3], i : i + np.int64(2)",
]  # fmt: skip


@pytest.mark.parametrize("key", KEYS)
def test_it_reads_and_writes_as_with_an_int(key, device):
    def at(i):
        return eval(f"np.s_[{key}]", {"np": np, "i": i})

    def assigned(x, i):
        x = x.copy()
        x[at(i)] += x[at(i)] * 2
        return x

    assert_agrees(lambda x, i: x[at(i)], X[at(2)], X, 2)
    assert_agrees(assigned, assigned(X, 2), X, 2)


def test_each_lane_and_step_has_its_own_start():
    x, starts, expected = ab.arange(6), ab.asarray([0, 4, -3]), [[0, 1], [4, 5], [3, 4]]
    assert ab.vmap(lambda i: x[i : i + 2])(starts).tolist() == expected
    assert ab.scan(lambda _, i: (None, x[i : i + 2]), None, starts)[1].tolist() == expected


def test_the_length_may_be_symbolic():
    specs = [ab.TensorSpec(("n",), ab.int64), None]
    f = ab.jit(lambda y, i: ab.arange(9)[i : i + y.shape[0]] + y, specs)
    assert f(ab.arange(3), ab.asarray(2)).tolist() == [2, 4, 6]


def test_an_assignment_to_the_slice_reaches_its_base():
    def f(x, i):
        x[i : i + 2][1] = 9
        return x

    assert ab.jit(f)(ab.arange(4), ab.asarray(1)).tolist() == [0, 1, 9, 3]


@pytest.mark.parametrize("start", [4, -2, -3, -7])
def test_a_slice_that_python_would_shorten_raises(start):
    with pytest.raises(ab.errors.IndexingError):
        ab.jit(lambda x, i: x[i : i + 3])(ab.arange(6), ab.asarray(start))


@pytest.mark.parametrize(
    "f", [lambda x, i: x[i:], lambda x, i: x[i : 2 * i], lambda x, i: x[i : i - 1]]
)
def test_a_length_that_varies_is_refused(f):
    with pytest.raises(ab.errors.TracingError, match="fixed length"):
        ab.jit(f)(ab.arange(6), ab.asarray(1))


@pytest.mark.parametrize("dtype", [ab.uint8, ab.int16, ab.uint32, ab.int64])
def test_a_start_may_be_any_integer_or_a_quotient(dtype):
    window = ab.jit(lambda x, i: x[i // 2 : i // 2 + 2])
    assert window(ab.arange(9), ab.asarray(7, dtype=dtype)).tolist() == [3, 4]


def test_a_stop_that_wraps_around_raises():
    with pytest.raises(ab.errors.IndexingError, match="overflow"):
        ab.jit(lambda x, i: x[i : i + 2])(ab.arange(300), ab.asarray(255, dtype=ab.uint8))
