"""Compiled code writes over what is dead or donated, and over nothing that anyone can see."""

import copy
import os
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from addresses import address

import abstract_api as ab
from abstract_api._support import references
from abstract_api.errors import ArgumentError, DonatedError
from abstract_numpy import _threads

SIZES = [50_000, 600_001]  # The second is shared among threads.


@pytest.fixture(autouse=True, params=["python", "default"])
def _in_python(request, monkeypatch):
    """All of this holds for machine code too, which is the default for most of these programs."""
    if request.param == "python":
        monkeypatch.setattr(ab.ImmediateContext, "executor_choosers", lambda self: {})


@pytest.fixture
def copies(device, monkeypatch):
    """A list that grows whenever the backend's kernel makes an update to a copy."""
    made, kernel_of = [], type(device).kernel

    def kernel(self, signature):
        plain = kernel_of(self, signature)
        if signature.op.name not in ("update_slice", "scatter", "scatter_add"):
            return plain
        return lambda *arrays: made.append(signature.op.name) or plain(*arrays)

    monkeypatch.setattr(type(device), "kernel", kernel)
    return made


@pytest.mark.parametrize("size", SIZES)
def test_a_donated_input_holds_the_result(device, size):
    step = ab.jit(lambda p, g: p - 0.5 * ab.sqrt(g), donate_argnums=0)
    p, g = ab.ones(size), ab.full(size, 4.0)
    for _ in range(3):
        before = address(p)
        p = step(p, g)
        assert address(p) == before
    assert (np.asarray(p) == -2).all()
    assert (np.asarray(g) == 4).all()


@pytest.mark.parametrize("size", SIZES)
def test_an_input_that_is_not_donated_is_left_alone(device, size):
    x = ab.ones(size)
    for f in (lambda x: ab.exp(x * 2), lambda x: x.at[0].set(5), lambda x: x.reshape(1, -1) + 1):
        ab.jit(f)(x)
    assert (np.asarray(x) == 1).all()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "witness",
    [copy.copy, np.asarray, np.from_dlpack, ab.to_native, lambda x: x[1:], lambda x: x[None].T],
)
def test_donating_changes_nothing_that_shares_the_memory(device, size, witness):
    f = ab.jit(lambda x, y: (ab.exp(x * 2), y.at[5].set(7)), donate_argnums=(0, 1))
    for _ in range(2):
        x, y = ab.ones(size), ab.ones(size)
        seen = witness(x), witness(y)
        f(x, y)
        assert all((np.asarray(kept) == 1).all() for kept in seen)


def test_a_borrowed_array_is_not_written_though_donated(device):
    array = np.ones(50_000, np.float32)
    f = ab.jit(lambda x: x.at[0].set(3) * 2, donate_argnums=0)
    assert f(ab.asarray(array))[0].item() == f(array)[0].item() == 6
    assert (array == 1).all()


def test_a_tensor_that_is_donated_and_also_passed_plainly_is_read_whole(device):
    x = ab.ones(50_000)
    found = ab.jit(lambda a, b: ab.sum(a * 3) + ab.sum(b), donate_argnums=0)(x, x)
    assert found.item() == 200_000


def test_a_constant_is_never_written(device):
    table = np.ones(300_000, np.float32)
    f = ab.trace(lambda v: ab.asarray(table).at[0].add(v) * 2, ab.TensorSpec(()))
    g = ab.jit(lambda v: ab.zeros(4).at[0].add(v))
    assert [(f(1.0)[0].item(), g(ab.ones(()))[0].item()) for _ in range(3)] == [(4, 1)] * 3


@pytest.mark.parametrize("disabled", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + 1,
        lambda x: ab.ones(3) + x,
        lambda x: x.at[0].set(1),
        lambda x: x.tolist(),
        lambda x: x.to_device("torch:cpu").to_device("numpy") + 1,
        np.asarray,
        np.from_dlpack,
        ab.jit(ab.sum),
        ab.grad(ab.sum),
        ab.vmap(ab.exp),
        lambda x: ab.jit(lambda: x + 1)(),
    ],
)
def test_using_a_donated_tensor_raises(device, use, disabled):
    def step(tree, other):
        return tree["x"] + other

    x, other = ab.ones(3), ab.ones(3)
    with ab.disable_jit(disabled):
        assert ab.jit(step, donate_argnums=[0])({"x": x}, other).tolist() == [2] * 3
    with pytest.raises(DonatedError, match=r"float32\[3\] that was donated to step"):
        use(x)
    assert (x.shape, x.dtype, x.device, other.tolist()) == ((3,), ab.float32, device, [1] * 3)
    assert "donated to step" in repr(x)


def test_a_donated_tensor_that_is_assigned_to_has_its_new_value(device, copies):
    def put(x, i):
        x[i] = 5

    put, x = ab.jit(put, donate_argnums=0), ab.zeros(1000)
    for i in range(3):
        put(x, ab.asarray(i))
    assert x[:4].tolist() == [5, 5, 5, 0]
    assert not copies


def test_a_call_that_fails_before_it_writes_takes_nothing(device):
    step = ab.jit(lambda p, i: p - p[i], donate_argnums=0)
    p = ab.ones(50_000)
    with pytest.raises(IndexError):
        step(p, ab.asarray([10**6]))
    with pytest.raises(ab.errors.ShapeError):
        step(p, ab.asarray([0, 1]))
    assert (np.asarray(p) == 1).all()


@pytest.mark.parametrize(
    "first", [lambda x: x / 255, lambda x: ab.scan(lambda c, r: (c, r), 0, x)[1]]
)
def test_a_bad_label_does_not_cost_a_step_its_parameters(device, first):
    def step(w, x, y):
        return w - ab.grad(lambda w: ab.nn.cross_entropy(first(x) @ w, y))(w)

    w = ab.ones((256, 256))
    with pytest.raises(IndexError, match="index -100 is out of range"):
        ab.jit(step, donate_argnums=0)(w, ab.ones((64, 256)), ab.full((64,), -100))
    assert (np.asarray(w) == 1).all()


def test_a_full_cache_keeps_its_contents(device):
    append = ab.jit(lambda cache, x: cache.append(x, x), donate_argnums=0)
    cache = append(ab.nn.KeyValueCache.empty(1, 1, 64, 2), ab.ones((1, 1, 64, 2)))
    with pytest.raises(IndexError):
        append(cache, ab.zeros((1, 1, 1, 2)))
    assert (cache.length.item(), ab.sum(cache.keys + cache.values).item()) == (64, 256)


def assigned(x, i):
    x[i] = 5
    return x


@pytest.mark.parametrize("size", [9, 50_000])
@pytest.mark.parametrize(
    "change",
    [
        assigned,
        lambda x, i: x.at[0].set(5),
        lambda x, i: x.at[i].add(5).at[i + 1].set(7).at[:2].max(9) * 2,
        lambda x, i: x.reshape(-1, 1).at[i].set(5).reshape(-1),
        lambda x, i: ab.sqrt(x * 2),
        lambda x, i: ab.scan(lambda x, j: (x.at[j % 9].add(1), None), x, ab.arange(200))[0],
        lambda x, i: ab.scan(lambda x, j: (x.at[j].add(1) * 2, None), x, ab.arange(3))[0],
        lambda x, i: ab.cond(i > 0, lambda x: x.at[i].set(3), lambda x: x, x),
    ],
)
def test_a_bad_label_costs_no_tensor_that_the_step_had_updated(device, size, change):
    f = ab.jit(lambda x, i, label: (z := change(x, i), z[label]), donate_argnums=0)
    x, i = ab.ones(size) + 0, ab.asarray(1)
    for _ in range(2):
        with pytest.raises(IndexError):
            f(x, i, ab.asarray(size))
        assert (np.array(x) == 1).all()
    expected = change(copy.deepcopy(x), i)
    np.testing.assert_array_equal(f(x, i, i)[0], expected)


def test_a_debugger_lets_no_argument_be_overwritten(python, device):
    program = f"""
    import sys
    def tracer(frame, event, arg):
        kept.append(dict(frame.f_locals) if frame.f_code.co_name.startswith("_holders") else None)
        frame.f_locals
        return tracer
    kept = []
    import abstract_api as ab, numpy as np
    {"import torch" if "torch" in device.name else ""}
    sys.settrace(tracer)
    with ab.context({device.name!r}):
        ab.jit(lambda x: x + 1)(ab.ones(2))
        sys.settrace(None)
        x, y = ab.ones(50_000) + 0, ab.ones(50_000) + 0
        seen = y[1:]
        ab.jit(lambda x: x * 2)(x), ab.jit(lambda x: x.at[1].set(2))(x)
        ab.jit(lambda y: y * 2, donate_argnums=0)(y)
        print(x[1].item(), seen[0].item())
    """
    assert python("-c", textwrap.dedent(program)) == "1.0 1.0\n"


def test_where_references_cannot_be_counted_everything_is_copied(device, monkeypatch):
    monkeypatch.setattr(references, "_CAN_COUNT", False)
    x = ab.ones(50_000) + 0
    before = address(x)
    x[0] = 2
    assert address(x) != before
    before = address(x)
    y = ab.jit(lambda x: x * 2, donate_argnums=0)(x)
    assert address(y) != before
    assert y[:2].tolist() == [4, 2]


def test_an_argument_is_donated_also_by_keyword(device):
    x, y = ab.ones(1), ab.ones(1)
    assert ab.jit(lambda a, b: a + b, donate_argnums=0)(b=y, a=x).tolist() == [2]
    assert y.tolist() == [1]
    with pytest.raises(DonatedError):
        x.tolist()


def test_eager_writes_one_after_another_are_in_place_and_keep_each_value(device):
    x = ab.zeros(100_000)
    before = address(x)
    for i in range(40):
        x = x.at[i].set(1).at[i + 1].set(2)
    assert address(x) == before
    versions = [ab.zeros(100_000)]
    for i in range(60):
        versions.append(versions[-1].at[i].set(1))
    for i in np.random.default_rng(0).permutation(61):
        assert versions[i][:62].tolist() == [1] * i + [0] * (62 - i)


def test_donation_has_no_effect_under_a_transform(device):
    square, x = ab.jit(lambda x: x * x, donate_argnums=0), ab.full(50_000, 3.0)
    assert ab.grad(lambda x: ab.sum(square(x) + x))(x)[0].item() == 7
    assert ab.jit(lambda x: square(x) + x)(x)[0].item() == 12
    assert x[0].item() == 3


@pytest.mark.parametrize(
    ("numbers", "message"),
    [("x", "an int or a list of ints"), (2, "has 2 positional"), ((0, -2), "twice")],
)
def test_bad_donations_are_refused(numbers, message):
    with pytest.raises(ArgumentError, match=message):
        ab.jit(ab.add, donate_argnums=numbers)(ab.ones(1), ab.ones(1))


def fill_unrolled(x):
    x = x.at[0].set(1)
    for i in range(1, 20):
        x[i] = x[i - 1] + 1
    return x


def fill_by_rows(x):
    x = x.reshape(-1, 1).at[0].set(1)
    for i in range(1, 20):
        x[i] = x[i - 1]
        x[i] += 1
    return x.reshape(-1)


def fill_by_scan(x):
    return ab.scan(lambda x, i: (x.at[i].set(i + 1), x[:1]), x, ab.arange(20))[0]


def fill_by_while(x):
    def body(carry):
        i, x = carry
        return i + 1, x.at[i].add(i + 1)

    return ab.while_loop(lambda carry: carry[0] < 20, body, (0, x))[1]


def fill_by_nested_loops(x):
    def inner(x, i):
        return ab.cond(i >= 0, lambda x: x.at[i].set(i + 1), lambda x: x, x), None

    return ab.scan(lambda x, row: ab.scan(inner, x, row), x, ab.arange(20).reshape(4, 5))[0]


@pytest.mark.parametrize("donated", [(), (0,)])
@pytest.mark.parametrize(
    "fill", [fill_unrolled, fill_by_rows, fill_by_scan, fill_by_while, fill_by_nested_loops]
)
def test_many_writes_copy_at_most_once(device, copies, fill, donated):
    x = ab.zeros(1000)
    assert ab.jit(fill, donate_argnums=donated, executor="python")(x)[:21].tolist() == [
        *range(1, 21),
        0,
    ]
    assert len(copies) == (0 if donated else 1)
    assert donated or not np.asarray(x).any()


def test_a_scan_that_keeps_every_carry_keeps_each_as_it_was(device):
    def step(x, i):
        x = x.at[i].set(1)
        return x, x

    found = ab.jit(lambda x: ab.scan(step, x, ab.arange(4))[1], donate_argnums=0)(ab.zeros(4))
    assert found.tolist() == np.tril(np.ones((4, 4))).tolist()


def test_a_donated_key_value_cache_is_never_copied(device, copies):
    @lambda f: ab.jit(f, donate_argnums=0)
    def step(cache, key):
        cache = cache.append(key, -key)
        return cache, ab.nn.attention(key, cache.keys, cache.values, mask=cache.mask(1))

    cache = ab.nn.KeyValueCache.empty(2, 3, 64, 8)
    for i in range(5):
        cache, _ = step(cache, ab.full((2, 3, 1, 8), float(i)))
    assert cache.values[1, 2, :6, 0].tolist() == [0, -1, -2, -3, -4, 0]
    assert not copies


def test_threads_may_call_one_function(device):
    f = ab.jit(lambda x, k: (x * k + 1) * 2 - x, donate_argnums=0)

    def run(k):
        x, scale = ab.ones(SIZES[1], device=device), ab.asarray(k, device=device)
        return [f(copy.copy(x) if i % 2 else x + 0, scale) for i in range(4)]

    with ThreadPoolExecutor(4) as pool:
        for k, results in enumerate(pool.map(run, range(8))):
            assert all((np.asarray(y) == 2 * k + 1).all() for y in results)


@pytest.mark.parametrize("limit", [1, 2])
def test_compiled_code_keeps_to_the_limit_on_threads(limit):
    with threadpoolctl.threadpool_limits(limit):
        assert _threads.thread_limit() == min(limit, len(os.sched_getaffinity(0)))
