"""No assignment is lost: not through a slice, not from a thread, and not into a NumPy array."""

import copy
import math
import operator
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from addresses import address

import abstract_api as ab
from abstract_api.errors import ArgumentError, TracingError

CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
# Each runs on NumPy's arrays too, which say what is right.
WRITES = [
    "x[0][1] = -1",
    "x[1][2][3] = -1",
    "x[0][1][::2] += 100",
    "x[:, 1:][..., None][1, 0] = -1",
    "x[::-1, :, -1][0] = x[0, :, 0]",
    "x[0].T[1] = -1",
    "x.mT[0][1][2] = -1",
    "xp.permute_dims(x, (-1, 0, 1))[3][0] = -1",
    "xp.moveaxis(x, 0, 2)[1, :, 0] = -1",
    "xp.moveaxis(x, 0, 0)[1] = -1",
    "x[1][[0, 2], [1, 3]] = -1",
    "x[1][x[0] > 5] = -1",
    "x[np.int64(1)][0] = -1",
    "for row in x: row[1] = -1",
    "a, b = x; b[0] = a[1]",
    "xp.unstack(x, axis=1)[2][0] = -1",
    "xp.split(x, 2, axis=2)[1][0] = -1",
    "xp.split(x, [1], axis=1)[1][0] = -1",
    "a, b = x[0], x[0]; a[0] = -1; b[1] = -2",
    "a = x[0]; x[0, 2] = -3; a[0] = -1",
    "a = x[0]; a[1][0] = -1; x[1] = a",
    "a = x[0]; a[...] = a[::-1] + 1",
    "a = x[0][0]; a[xp.astype(a, xp.int64)[::-1]] = a + 5",
    "a, b = x[0], x[:, 0]; a[0] += 1; b[0] += 1",
    "a = x[0]; x -= 0.5; a[:] *= 2",
    "a = x.mT; x[0, 0, 0] = 5; a[..., [0, 1]] *= 2",
    "a = x[0]; b = a[0]; b += 1; b *= 2; a[0] = b",
    "x[[0]][0] = -1",
    "x[x > 3][0] = -1",
    "(x + 0)[0][0] = -1",
    "xp.take(x, xp.asarray(0), axis=0)[0] = -1",
    "xp.tile(x, (1, 1, 1))[0] = -1",
    "xp.roll(x, 0, axis=0)[0] = -1",
]


def writing(statement, xp=ab):
    code = compile(statement, "<write>", "exec")
    return lambda x: exec(code, {"x": x, "xp": xp, "np": np})


def written_by_numpy(statement):
    expected = CUBE.copy()
    writing(statement, np)(expected)
    return expected


@pytest.mark.parametrize("statement", WRITES)
@pytest.mark.parametrize("mode", ["eager", "jit", "trace", "grad"])
def test_an_assignment_reaches_what_it_would_in_numpy(device, statement, mode):
    if statement.startswith("x[x > 3]") and mode in ("jit", "trace"):
        statement = "x[[1, 0]][0] = -1"  # A graph has no shapes that depend on values.
    x, write = ab.asarray(CUBE, copy=True), writing(statement)
    {
        "eager": lambda: write,
        "jit": lambda: ab.jit(write),
        "trace": lambda: ab.trace(write, x),
        "grad": lambda: ab.grad(lambda x: (write(x), ab.sum(x))[1]),
    }[mode]()(x)
    np.testing.assert_array_equal(x, written_by_numpy(statement))


def test_an_index_that_is_a_tensor_counts_as_an_int(device):
    def put(x, i):
        row = x[i]
        i += 1
        row[i] = 7

    for f in (put, ab.jit(put)):
        f(x := ab.zeros((2, 2)), ab.asarray(0))
        assert x.tolist() == [[0, 7], [0, 0]]


def test_the_gradient_follows_an_assignment_through_a_slice(device):
    def f(v):
        x = ab.ones((2, 2))
        x.T[0][1] = 3 * v
        return x[1, 0] * v

    assert ab.grad(f)(2.0).item() == ab.jit(ab.grad(f))(ab.asarray(2.0)).item() == 12
    assert ab.vmap(f)(ab.asarray([1.0, 2.0])).tolist() == [3, 12]


@pytest.mark.parametrize(
    "transform", [ab.jit, ab.grad, lambda f: ab.jit(ab.grad(f)), lambda f: ab.grad(ab.jit(f))]
)
def test_a_transformed_function_writes_through_a_slice_that_it_is_given(device, transform):
    def put(row):
        row[0] = 5
        return ab.sum(row)

    f, x = transform(put), ab.zeros((3, 2))
    f(ab.zeros(2))
    f(x[0])
    f(x[2])
    assert x.tolist() == [[5, 0], [0, 0], [5, 0]]


def test_an_operator_on_a_slice_that_is_given_needs_no_eager_call(device):
    runs, x = [], ab.zeros((3, 2))

    @ab.jit
    def lower(row):
        runs.append(1)
        row -= 1

    rows = list(x)
    for row in rows:
        lower(row)
    assert (len(runs), rows[2].tolist(), ab.sum(x).item()) == (1, [-1, -1], 0)


def test_a_call_that_raises_has_assigned_nothing_through_a_slice(device):
    def put(row, i):
        row[0] = 5
        return row[i]

    row = (x := ab.zeros((2, 2)))[0]
    with pytest.raises(IndexError):
        ab.jit(put)(row, ab.asarray(9))
    assert (x.tolist(), row.tolist()) == ([[0, 0], [0, 0]], [0, 0])


def test_jit_writes_through_an_outer_slice_at_each_call(device):
    x = ab.zeros((2, 2))
    row = x[1]

    @ab.jit
    def put(v):
        row[0] = v

    for v in (1.0, 2.0):
        x[0, 0] = -v
        put(ab.asarray(v))
        assert x.tolist() == [[-v, 0], [v, 0]]


def test_where_an_assignment_cannot_reach_the_base_it_is_refused(device):
    x = ab.zeros((2, 2))
    with pytest.raises(TracingError, match="cannot be assigned"):
        ab.vmap(writing("x[:1][0] = 1"))(x)
    with pytest.raises(ArgumentError, match="is a slice of another"):
        ab.trace(writing("x[0] = 1"), x[0])(x[0])
    assert not np.asarray(x).any()


@pytest.mark.parametrize(
    "make",
    [
        copy.copy,
        lambda x: ab.asarray(x[...], copy=True),
        lambda x: x.at[0].add(0),
        ab.flip,
        ab.jit(lambda x: x[...]),
        lambda x: ab.diff(x, n=0),
        lambda x: ab.pad(x, 0, mode="edge"),
        lambda x: ab.repeat(x, 1, axis=0),
        lambda x: ab.einsum("ij->ji", x),
        lambda x: ab.linalg.matrix_power(x, 1),
        lambda x: ab.distributed.shard(x),
    ],
)
def test_other_results_are_tensors_of_their_own(make):
    x = ab.zeros((2, 2))
    make(x)[0] = 1
    assert not np.asarray(x).any()


def test_an_operator_rebinds_the_slice_alone_and_a_slice_keeps_its_value():
    x = ab.zeros((2, 2))
    row = x[0]
    row += 1
    x[0, 1] = 5
    assert (x.tolist(), row.tolist()) == ([[0, 5], [0, 0]], [1, 1])


def test_a_slice_of_a_donated_tensor_can_still_be_assigned_to():
    x = ab.zeros((2, 2))
    row = x[0]
    ab.jit(ab.exp, donate_argnums=0)(x)
    row[0] = 1
    assert row.tolist() == [1, 0]


def test_chained_writes_are_made_in_place(device):
    x = ab.zeros((40, 10_000)) + 0
    before = address(x)
    for i in range(40):
        x[i][i] = 1
    assert (address(x), ab.sum(x).item()) == (before, 40)


def test_slices_keep_neither_their_bases_nor_a_history():
    x = ab.zeros(3000)
    first = weakref.ref(x)
    for _ in range(100):
        x = x[:]
    tracemalloc.start()
    for _ in range(5000):
        x = x[:]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert first() is None
    assert held < 50_000


def test_a_long_chain_reaches_its_base():
    x = rest = ab.zeros(1500)
    for _ in range(1499):
        rest = rest[1:]
    rest[0] = 1
    assert x[-2:].tolist() == [0, 1]


@pytest.fixture
def hasty_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(before)


def set_row(x, i):
    x[i] = 1


def set_through_row(x, i):
    x[i][:] = 1


def add_everywhere(x, i):
    x += 1 / 64


@pytest.mark.parametrize("width", [3, 5000])
@pytest.mark.parametrize(
    "write", [set_row, set_through_row, add_everywhere, ab.jit(set_row), ab.jit(set_row, None, 0)]
)
def test_threads_lose_no_write(device, hasty_threads, write, width):
    x = ab.zeros((64, width))
    list(hasty_threads.map(lambda i: write(x, ab.asarray(i, device=device)), range(64)))
    assert (np.asarray(x) == 1).all()


def test_grad_does_not_undo_another_threads_write(hasty_threads):
    x = ab.zeros(2)

    def f(v):
        x[0] = 1
        hasty_threads.submit(set_row, x, 1).result()
        return v

    with pytest.raises(TracingError, match="another thread has changed"):
        ab.grad(f)(1.0)
    assert x.tolist() == [0, 1]


OPERATORS = ["add", "sub", "mul", "floordiv", "mod", "pow", "matmul", "and_", "or_", "lshift"]


@pytest.mark.parametrize("name", OPERATORS)
def test_an_in_place_operator_updates_a_numpy_array(device, name):
    array, other = np.array([[5, 6], [7, 8]]), np.array([[1, 2], [3, 1]])
    expected = getattr(operator, name)(array, other)
    result = getattr(operator, name)(array, ab.asarray(other))
    assert (type(result), result.tolist()) == (ab.Tensor, expected.tolist())
    assert getattr(operator, f"i{name.rstrip('_')}")(array, ab.asarray(other)) is array
    assert array.tolist() == expected.tolist()


@pytest.mark.parametrize("transform", [ab.jit, ab.grad, ab.vmap])
def test_an_array_cannot_take_a_transformed_value(transform):
    with pytest.raises(TracingError):
        transform(lambda x: operator.iadd(np.zeros(1), x))(ab.ones(1))


def test_numpys_scalars_on_the_left_take_the_tensors_dtype():
    x = ab.asarray([0.1, 2.0])
    assert (np.float64(2) * x).dtype is ab.float32
    assert (np.float64(0.1) == x).tolist() == [True, False]
    assert (np.float64(1) < x).tolist() == (np.ones(2) <= x).tolist() == [False, True]


def test_other_ufuncs_give_arrays_and_write_to_no_tensor():
    x = ab.asarray([1.0, 4.0])
    assert (type(np.sqrt(x)), np.sqrt(x).tolist(), np.max(x)) == (np.ndarray, [1, 2], 4)
    for write in (lambda: np.add.at(x, [0], 1), lambda: np.sqrt(x, out=x)):
        with pytest.raises(ArgumentError, match="cannot write to a tensor"):
            write()
    assert x.tolist() == [1, 4]


@pytest.mark.parametrize("read", [float, complex, math.exp, lambda x: math.fsum([x]), np.float32])
def test_a_differentiated_value_does_not_become_a_number_unasked(read):
    f, x = lambda x: x + read(x).real, ab.asarray(1.0)
    for differentiate in (ab.grad(f), lambda x: ab.jvp(f, (x,), (x,))):
        with pytest.raises(TracingError, match="off from its gradient"):
            differentiate(x)


@pytest.mark.parametrize(
    "read",
    [
        ab.Tensor.item,
        ab.Tensor.tolist,
        int,
        lambda x: float(f"{x:.1f}"),
        lambda x: float(x > 0) * 3,
    ],
)
def test_it_can_be_read_on_purpose(read):
    assert ab.grad(lambda x: x * read(x))(3.0).item() == 3
