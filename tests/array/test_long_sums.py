"""What the conformance samples cannot show of long sums: writes in place, and memory."""

import sys
import tracemalloc

import numpy as np
import pytest

import abstract_api as ab
from abstract_api._eager import blockwise_reductions

SHORT = [ab.float16, ab.bfloat16, ab.float32, ab.complex64]


def peak_of(f, *args):
    ab.jit(lambda y: ab.sum(y * y))(ab.ones(1 << 16))  # The first use imports the compiler.
    tracemalloc.start()
    try:
        f(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", SHORT, ids=str)
@pytest.mark.parametrize("row", [(), (3,)], ids=["scalars", "rows"])
def test_many_updates_of_a_large_table_are_rounded_once_and_in_place(dtype, row, device, mode):
    def add(table, index, terms):
        return table.at[index].add(terms)

    def address(x):
        return np.asarray(x).ctypes.data

    term = np.asarray(0.1, dtype.numpy)
    index = np.array([5, -1] + [7] * 20_000)
    terms = ab.asarray(np.full((len(index), *row), term))
    table = ab.ones((100_000, *row), dtype=dtype) + 1
    before = address(table)
    step = add if mode(add) is add else ab.jit(add, donate_argnums=0)
    table = step(table, ab.asarray(index), terms)
    expected = np.full(table.shape, 2, "complex128" if dtype is ab.complex64 else "float64")
    np.add.at(expected, index, term.astype(expected.dtype))
    np.testing.assert_array_equal(np.asarray(table), expected.astype(dtype.numpy))
    assert address(table) == before


@pytest.mark.parametrize("dtype", [ab.bfloat16, ab.float32], ids=str)
def test_an_update_widens_only_the_rows_that_it_touches(dtype):
    with ab.context("numpy"):
        table, index = ab.zeros((500_000, 4), dtype=dtype) + 1, ab.full(1000, 3)
        assert peak_of(lambda: table.at[index].add(1)) < 500_000


@pytest.mark.parametrize("count", [2, 1000])
@pytest.mark.parametrize("dtype", [ab.bfloat16, ab.float32], ids=str)
def test_a_bad_index_among_many_updates_writes_nothing(count, dtype, device):
    table = ab.zeros(50_000, dtype=dtype) + 1
    with pytest.raises(ab.errors.IndexingError, match="50000"):
        table.at[ab.asarray([0] * count + [50_000])].add(1)
    assert ab.all(table == 1)


REDUCTIONS = ["sum", "mean", "prod", "max", "min", "any", "all", "count_nonzero"]


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16"])
def test_blocks_of_any_shape_give_numpys_result(name, dtype, device, mode, monkeypatch):
    monkeypatch.setattr(blockwise_reductions, "_FOR_CACHE", 30)
    values = np.random.default_rng(0).choice([0, 1, 2], (3, 7, 13), p=[0.05, 0.9, 0.05])
    values = values.astype(dtype)
    axes = [None, 0, 1, 2, (0, 2)]

    def reduce(xp, x):
        f = getattr(xp, name)
        return [f(x, axis=axis) for axis in axes] + [f(x.mT, axis=1, keepdims=True)]

    found = mode(reduce)(ab, ab.asarray(values))
    for y, expected in zip(found, reduce(np, values.astype(float)), strict=True):
        assert y.shape == np.shape(expected)
        np.testing.assert_allclose(y, expected, rtol=1e-3 if dtype == "float16" else 1e-6)


NARROW = {
    "sum": ("bool", ab.sum),
    "mean": ("bool", ab.mean),
    "count_nonzero": ("bool", ab.count_nonzero),
    "prod": ("int8", ab.prod),
    "any": ("uint8", ab.any),
    "columns": ("uint8", lambda x: ab.sum(x, axis=0)),
    "transposed": ("bool", lambda x: ab.sum(x.T, axis=0)),
    "twice": ("bool", lambda x: (ab.sum(x), ab.sum(x, axis=1))),
    "lanes": ("bool", ab.vmap(ab.sum)),
    "16 bits": ("bfloat16", ab.mean),
}


@pytest.mark.parametrize("case", NARROW)
def test_a_reduction_on_numpy_takes_less_memory_than_its_input(case, mode):
    dtype, f = NARROW[case]
    x, f = ab.ones((2000, 2000), dtype=getattr(ab, dtype), device="numpy"), mode(f)
    assert peak_of(f, x) < x.size


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_a_reduction_on_torch_takes_less_memory_than_its_input(python):
    code = """
import pathlib, re, abstract_api as ab
def peak():
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", status)[1])
def reduce(mask, half):
    return ab.sum(mask), ab.mean(mask, axis=0), ab.count_nonzero(mask), ab.sum(half, axis=1)
def operands(n):
    return [ab.ones((n, n), dtype=d, device="torch:cpu") for d in (ab.bool, ab.bfloat16)]
ab.jit(reduce)(*operands(600))
large = operands(5000)
before = peak()
assert reduce(*large)[0] == ab.jit(reduce)(*large)[0] == 5000**2
print(peak() - before)
"""
    assert int(python("-c", code)) < 5000**2


@pytest.mark.parametrize(
    ("left", "right"),
    [((), ((), ())), ((2, 3), ((), (4,))), ((), ((2,), (3,))), ((2, 1, 3), ((4,), (2,)))],
    ids=["vectors", "stack by matrix", "vector by stack", "broadcast"],
)
def test_a_long_product_has_each_term_once(left, right, device):
    source, length = np.random.default_rng(0), 10_000
    a = source.integers(-3, 4, (*left, length))
    b = source.integers(-3, 4, (*right[0], length, *right[1]))
    found = ab.asarray(a, dtype=ab.float32) @ ab.asarray(b, dtype=ab.float32)
    np.testing.assert_array_equal(found, (a @ b).astype("float32"), strict=True)
