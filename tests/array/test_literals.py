"""Lists, Python numbers and NumPy scalars keep their digits beside float64."""

# ruff: noqa: RUF005 - here `x + [1]` is a sum.

import numpy as np
import pytest

import abstract_api as ab
from abstract_api import nn, random

VECTOR = [0.1, 0.7, 1.3]
MATRIX = [[1.1, 0.2, 0.3], [0.4, 1.7, 0.6], [0.7, 0.1, 1.9]]
X = np.array([0.1, 1 / 3, 1.3])


def f64(value):
    return ab.asarray(value, dtype=ab.float64)


def layer(kind, *sizes):
    return ab.tree.map(f64, kind(*sizes, key=random.key(0)))


def square(x):
    return x[:, None] * x + ab.eye(3, dtype=x.dtype)


# Each takes a float64 vector, and a function that spells its other operands.
CALLS = {
    "subtract": lambda x, s: x - s(VECTOR),
    "reflected": lambda x, s: s(VECTOR) / x,
    "pow": lambda x, s: x ** s(VECTOR),
    "atan2": lambda x, s: ab.atan2(s(VECTOR), x),
    "equal": lambda x, s: x == s(VECTOR),
    "less": lambda x, s: x < s(VECTOR),
    "complex list": lambda x, s: x * s([0.1j, 0.2, 0.3]),
    "complex tensor": lambda x, s: x * 1j + s(VECTOR),
    "isin": lambda x, s: ab.isin(x, s(VECTOR)),
    "isin, swapped": lambda x, s: ab.isin(s(VECTOR), x),
    "where": lambda x, s: ab.where([True, False, False], x, s(VECTOR)),
    "clip": lambda x, s: ab.clip(x, s(VECTOR), s([0.9, 0.9, 0.9])),
    "clipped list": lambda x, s: ab.clip(s(VECTOR), x),
    "clipped number": lambda x, s: ab.clip(s(0.7), x),
    "concat": lambda x, s: ab.concat([s(VECTOR), x]),
    "stack": lambda x, s: ab.stack([x, s(VECTOR)]),
    "nested": lambda x, s: ab.asarray([x, s(VECTOR)]),
    "broadcast_arrays": lambda x, s: ab.broadcast_arrays(x, s(0.1), s(VECTOR))[1:],
    "meshgrid": lambda x, s: ab.meshgrid(x, s(VECTOR)),
    "searchsorted": lambda x, s: ab.searchsorted(x, s(VECTOR)),
    "sorter": lambda x, s: ab.searchsorted(s(VECTOR), x, side="right", sorter=[0, 1, 2]),
    "matmul": lambda x, s: s(MATRIX) @ x,
    "vecdot": lambda x, s: ab.vecdot(x, s(VECTOR)),
    "tensordot": lambda x, s: ab.tensordot(s(0.1), x, axes=0),
    "einsum": lambda x, s: ab.einsum("i,ij,->j", x, s(MATRIX), s(0.1)),
    "solve": lambda x, s: ab.linalg.solve(s(MATRIX), x),
    "outer": lambda x, s: ab.linalg.outer(x, s(VECTOR)),
    "cross": lambda x, s: ab.linalg.cross(s(VECTOR), x),
    "pad": lambda x, s: ab.pad(x, 1, constant_values=s(0.1)),
    "padded list": lambda x, s: ab.pad(s(VECTOR), 1, constant_values=x[1]),
    "prepend": lambda x, s: ab.diff(x, prepend=s([0.7]), append=s(0.1)),
    "diff of a list": lambda x, s: ab.diff(s(VECTOR), prepend=x),
    "full_like": lambda x, s: ab.full_like(x, s(0.1)),
    "set": lambda x, s: x.at[:].set(s(VECTOR)),
    "add at": lambda x, s: x.at[[0, 0, 1]].add(s(VECTOR)),
    "max at": lambda x, s: x.at[:].max(s(VECTOR)),
    "astype": lambda x, s: (ab.astype(s(VECTOR), x.dtype), ab.astype(s(0.1), x.dtype)),
    "sum": lambda x, s: (ab.sum(s(VECTOR), dtype=x.dtype), ab.prod(s(0.1), dtype=x.dtype)),
    "cumulative_sum": lambda x, s: ab.cumulative_sum(s(VECTOR), dtype=x.dtype),
    "trace": lambda x, s: ab.linalg.trace(s(MATRIX), dtype=x.dtype),
    "mse_loss": lambda x, s: (nn.mse_loss(x, s(VECTOR)), nn.mse_loss(s(VECTOR), x)),
    "huber_loss": lambda x, s: nn.huber_loss(x, s(VECTOR)),
    "soft labels": lambda x, s: nn.cross_entropy(x, s(VECTOR), weight=s(VECTOR)),
    "binary": lambda x, s: nn.binary_cross_entropy_with_logits(x, s(VECTOR), pos_weight=s(0.1)),
    "layer_norm": lambda x, s: nn.layer_norm(x, s(VECTOR), s(VECTOR)),
    "norm of a list": lambda x, s: nn.rms_norm(s(MATRIX), x),
    "batch_norm": lambda x, s: nn.batch_norm(square(x), s(VECTOR), s(VECTOR)),
    "attention": lambda x, s: nn.attention(square(x), s(MATRIX), s(MATRIX), mask=s(MATRIX)),
    "conv": lambda x, s: nn.conv(x[None, None], s([[[0.1, 0.2]]]), s([0.3])),
    "conv of lists": lambda x, s: nn.conv(s([[VECTOR]]), s([[[0.1, 0.2]]]), x[:1]),
    "Linear": lambda x, s: layer(nn.Linear, 3, 2)(s(VECTOR)),
    "GRU": lambda x, s: layer(nn.GRU, 3, 2)(s(MATRIX), s([[0.1, 0.2]])),
    "uniform": lambda x, s: random.uniform(random.key(0), (3,), x.dtype, s(VECTOR), s(2.1)),
    "tangent": lambda x, s: ab.jvp(ab.sin, (x[0],), (s(0.1),)),
    "cotangent": lambda x, s: ab.vjp(ab.sin, x[0])[1](s(0.1)),
    "carry": lambda x, s: ab.scan(lambda total, y: (total + y, total), s(0.1), x),
    "branch": lambda x, s: ab.cond(x[0] > 0, lambda: s(0.1), lambda: x[1]),
    "gradient": lambda x, s: ab.grad(lambda x: ab.sum(x * s(VECTOR)))(x),
    "vmap": lambda x, s: ab.vmap(lambda y: y * s(VECTOR))(x),
    "traced argument": lambda x, s: ab.trace(ab.sin, ab.TensorSpec((3,), x.dtype))(s(VECTOR)),
}


def values(result):
    return [(x.dtype.name, x.tolist()) for x in ab.tree.leaves(result)]


@pytest.mark.parametrize("name", CALLS)
def test_a_literal_beside_float64_gives_what_an_array_of_it_gives(name, device, mode):
    def run(spell):
        return values(mode(lambda x: CALLS[name](x, spell))(ab.asarray(X)))

    assert run(lambda data: data) == run(np.array)


def test_the_digits_are_those_of_python(device):
    x = f64([0.1, 0.2])
    for other in (0.1, 0.3), [np.float32(0), 0.3], [ab.zeros(()), 0.3], [np.array(0), 0.3]:
        assert (x - other)[1].item() == 0.2 - 0.3
    assert (np.array([0.1]) - ab.zeros(1) - [0.1]).tolist() == [0]
    assert ab.subtract(np.array([0.1]), [0.1]).tolist() == [0]


@pytest.mark.parametrize(
    ("compute", "dtype"),
    [
        (lambda: ab.ones(1) + [0.1], ab.float32),
        (lambda: ab.ones(1, dtype=ab.float16) + [0.1], ab.float32),
        (lambda: ab.ones(1, dtype=ab.int8) + [1], ab.int64),
        (lambda: ab.ones(1, dtype=ab.int64) + [0.1], ab.float32),
        (lambda: ab.ones(1) * np.float64(2), ab.float32),
        (lambda: ab.ones(1, dtype=ab.int64) * np.float64(2), ab.float32),
        (lambda: ab.add(0.1, [0.1]), ab.float32),
        (lambda: ab.add(np.int8(100), np.int8(100)), ab.int64),
        (lambda: ab.linspace(ab.zeros(()), np.float64(1), 2), ab.float32),
        (lambda: ab.linspace(np.float16(0), ab.asarray(1), 2), ab.float32),
        (lambda: ab.arange(np.int8(3)), ab.int64),
    ],
)
def test_nothing_widens_without_a_double_of_its_own(compute, dtype):
    assert compute().dtype is dtype


TENTH = np.float64(0.1)


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda: ab.sqrt(np.float64((2**25 + 1) ** 2)), 2**25 + 1),
        (lambda: ab.abs(np.complex128(0.1j)), 0.1),
        (lambda: ab.add(TENTH, 0.2), 0.1 + 0.2),
        (lambda: ab.add([0.2], TENTH), [0.1 + 0.2]),
        (lambda: ab.multiply([3], TENTH), [3 * 0.1]),
        (lambda: ab.where(ab.asarray([True, False]), TENTH, 0.2), [0.1, 0.2]),
        (lambda: ab.clip(0.05, TENTH), 0.1),
        (lambda: ab.stack([TENTH, 0.2]), [0.1, 0.2]),
        (lambda: ab.einsum(",->", TENTH, 3), 0.1 * 3),
        (lambda: ab.fft.rfftfreq(2, d=3 * TENTH), [0, 0.5 / (3 * 0.1)]),
        (lambda: ab.mean(TENTH), 0.1),
        (lambda: ab.full(1, TENTH), [0.1]),
        (lambda: ab.zeros(1, dtype=ab.result_type(TENTH, 1)) + 0.1, [0.1]),
        (lambda: ab.arange(TENTH, 2), [0.1, 1.1]),
        (lambda: ab.arange(0, 0.15, f64(0.1)), [0, 0.1]),
        (lambda: ab.linspace(TENTH, 0.7, 2), [0.1, 0.7]),
        (lambda: ab.linspace(0.1, np.array(0.7), 2), [0.1, 0.7]),
        (lambda: ab.linspace(f64(0.1), 0.7j, 2), [0.1, 0.7j]),
        (lambda: ab.grad(lambda x: x * x)(TENTH), 0.2),
        (lambda: ab.jit(ab.negative)(TENTH), -0.1),
    ],
)
def test_a_numpy_double_with_no_tensor_to_follow_stays_one(compute, expected, device):
    assert compute().tolist() == expected


def test_large_integers_in_a_list_stay_whole(device):
    big = 2**63 + 1
    x = ab.asarray([big], dtype=ab.uint64)
    assert (x == [big]).tolist() == [True]
    assert ab.isin(x, [big - 1, 5]).tolist() == [False]
    assert (x + [1]).tolist() == [big + 1]
    assert ab.astype([big], ab.uint64).tolist() == [big]
    assert (f64([1]) * [10**30]).tolist() == [1e30]
    assert ab.astype([2.0**24 + 1], ab.int64).tolist() == [2**24 + 1]
    assert ab.asarray([2**53 + 1, 0.5], dtype=ab.int64).tolist() == [2**53 + 1, 0]
    for large in np.int64(2**53 + 1), np.array(2**53 + 1):
        assert ab.asarray([large, 0.5], dtype=ab.int64).tolist() == [2**53 + 1, 0]
    with pytest.raises(ab.errors.RangeError):
        ab.arange(1) + [big]
