"""What each pass of the compiler does to a graph, and what it must leave alone."""

import math

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab
from abstract_api._compiler.emit.python import generate

SPECIAL = np.array([0.0, -0.0, 1.5, -2.0, math.inf, -math.inf, math.nan, 1e-45], np.float32)


@pytest.fixture
def steps(monkeypatch):
    """`steps(f, *args)` names the steps that jit runs. A fused one has `+` before its last op."""

    def steps_of(f, *args):
        found = []

        def spy(schedule):
            found.extend("+" * call.is_fused + call.op.name for call in schedule.steps)
            return generate(schedule)

        monkeypatch.setattr("abstract_api._compiler.pipeline.generate", spy)
        ab.jit(f)(*args)
        return found

    return steps_of


def bits(x):
    x = np.asarray(x)
    return (np.where(np.isnan(x), math.nan, x) if x.dtype.kind == "f" else x).tobytes(), x.shape


def test_dead_code_goes(device, steps):
    assert steps(lambda x: (ab.exp(ab.sin(x)), ab.cos(x))[1], ab.ones(3)) == ["cos"]


@pytest.mark.parametrize(
    "unused",
    [
        lambda x, i: x[i],
        lambda x, i: x.at[i].set(1.0),
        lambda x, i: x[i] * 0,
        lambda x, i: ab.arange(3.0)[ab.asarray([7])],
        lambda x, i: ab.where(True, x, x[i]),
        lambda x, i: ab.cond(i[0] > 0, lambda: x[i], lambda: x[:1]),
    ],
)
def test_an_index_out_of_range_raises_at_every_call_though_unused(device, unused):
    f = ab.jit(lambda x, i: (unused(x, i), x + 1)[1])
    for _ in range(2):
        with pytest.raises(IndexError, match="index 7 is out of range"):
            f(ab.ones(3), ab.asarray([7]))


def test_common_subexpressions_are_computed_once(device, steps):
    found = steps(lambda x: ab.sin(x * 2.5) + ab.sin(x * 2.5), ab.ones(3))
    assert found == ["multiply", "sin", "add"]


def test_ops_that_differ_in_an_attribute_or_the_sign_of_zero_are_kept_apart(device):
    def f(x):
        return ab.sum(x, axis=0), ab.sum(x, axis=1), x * 0.0, x * -0.0

    x = np.array([[1.0, 2.0], [3.0, 4.0]], np.float32)
    assert list(map(bits, ab.jit(f)(ab.asarray(x)))) == [
        bits(y) for y in (x.sum(0), x.sum(1), x * 0.0, x * -0.0)
    ]


def test_prints_are_neither_merged_nor_folded(device, capsys):
    @ab.jit
    def f(x):
        ab.debug_print("{}", ab.asarray(1))
        ab.debug_print("{}", ab.asarray(1))
        return x

    f(ab.ones(1)), f(ab.ones(1))
    assert capsys.readouterr().out == "1\n" * 4


@pytest.mark.parametrize(("wrap", "times"), [(lambda f: f, 1), (ab.remat, 2)])
def test_remat_is_not_merged_with_its_first_run(device, steps, wrap, times):
    block = wrap(lambda x: ab.tanh(ab.exp(x)))
    assert steps(ab.value_and_grad(lambda x: ab.sum(block(x))), ab.ones(3)).count("exp") == times


def test_constants_are_folded(device, steps):
    def f(x):
        return x * ab.exp(ab.tril(ab.ones((4, 4))) + ab.arange(4))

    assert steps(f, ab.ones(4)) == ["multiply"]
    wanted = np.exp(np.tril(np.ones((4, 4))) + np.arange(4))
    np.testing.assert_allclose(ab.jit(f)(ab.ones(4)), wanted, rtol=1e-6)


def test_a_large_result_is_not_folded(device, steps):
    assert "iota" in steps(lambda x: x + ab.sum(ab.arange(200_000)), ab.asarray(1))


@pytest.mark.parametrize(
    "code",
    [
        "x * 1",
        "1 * x",
        "x / 1",
        "x - 0.0",
        "x + -0.0",
        "-(-x)",
        "+x",
        "x * ab.ones_like(x)",
        "ab.stop_gradient(x)",
        "ab.where(True, x, 0)",
        "x[:].reshape(2, 4).reshape(4, 2).T.T.reshape(8)",
        "ab.concat([x])",
    ],
)
def test_an_identity_costs_nothing(device, steps, code):
    def f(x):
        return ab.abs(eval(code, {"ab": ab, "x": x}))

    assert steps(f, ab.asarray(SPECIAL)) == ["abs"]


@pytest.mark.parametrize(
    "code",
    [
        "x+0.0",
        "0.0+x",
        "x-(-0.0)",
        "0.0-x",
        "x*0",
        "x-x",
        "x/x",
        "1/x",
        "(x+1)-1",
        "x*1",
        "x+-0.0",
        "x-0.0",
        "x*-1",
    ],
)
def test_simplifying_keeps_ieee_results(device, code):
    with np.errstate(all="ignore"):
        wanted = eval(code, {"x": SPECIAL})
    assert bits(ab.jit(lambda x: eval(code, {"x": x}))(ab.asarray(SPECIAL))) == bits(wanted)


def test_adding_zero_to_integers_costs_nothing(device, steps):
    assert steps(lambda x: abs(x + 0 - 0), ab.arange(3)) == ["abs"]


def test_a_complex_product_with_one_is_kept(device, steps):
    assert "multiply" in steps(lambda z: z * 1, ab.asarray([1j]))


def test_an_identity_that_broadcasts_keeps_its_shape(device):
    found = ab.jit(lambda x: x * ab.ones((2, 3)))(ab.arange(3.0))
    assert found.tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * 1,
        lambda x: ab.negative(-x),
        lambda x: (+x).reshape(2, 2),
        lambda x: ab.real(+x),
    ],
)
def test_a_simplified_result_does_not_see_later_writes_to_a_borrowed_input(device, f):
    array = np.ones(4, np.float32)
    result = ab.jit(f)(ab.asarray(array))
    array[:] = 7
    assert np.asarray(result).ravel().tolist() == [1] * 4


def test_the_results_of_two_calls_share_no_memory(device):
    f = ab.jit(lambda x: (ab.zeros(3), ab.arange(4).reshape(2, 2), x + 1))
    for first, second in zip(f(ab.ones(3)), f(ab.ones(3)), strict=True):
        assert not np.shares_memory(np.asarray(first), np.asarray(second))


def test_a_transposed_product_is_computed_the_other_way_round(device, steps):
    a, b = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(4, 3)
    assert steps(lambda a, b: (a @ b.T).T, a, b) == ["permute_dims", "matmul"]
    assert ab.jit(lambda a, b: (a @ b.T).T)(a, b).tolist() == (b @ a.T).tolist()
    assert steps(lambda a, b: ((a @ b.T).T, a @ b.T), a, b).count("matmul") == 1


@pytest.mark.parametrize(
    ("left", "bias"), [((5, 3), (4,)), ((2, 5, 3), (4,)), ((5, 3), (5, 4)), ((5, 3), ())]
)
def test_torch_fuses_a_product_with_its_bias(steps, left, bias):
    rng = np.random.default_rng(0)
    a, b, c = (rng.normal(size=shape) for shape in (left, (3, 4), bias))
    with ab.context("torch:cpu"):
        for f in (lambda a, b, c: a @ b + c, lambda a, b, c: c + a @ b):
            assert steps(f, a, b, c) == ["+add"]
            np.testing.assert_allclose(ab.jit(f)(a, b, c), a @ b + c, rtol=1e-12)
        assert steps(lambda a, b, c: (a @ b + c, a @ b), a, b, c) == ["matmul", "add"]


@pytest.mark.parametrize(
    ("left", "right", "bias"),
    [
        ((3,), (3, 4), (4,)),
        ((5, 3), (3,), (5,)),
        ((5, 3), (3, 1), (4,)),
        ((5, 3), (3, 4), (2, 5, 4)),
        ((2, 5, 3), (3, 4), (5, 1)),
        ((2, 5, 3), (2, 3, 4), (4,)),
        ((5, 0), (0, 4), (4,)),
    ],
)
def test_a_product_and_a_sum_of_any_shapes(device, left, right, bias):
    rng = np.random.default_rng(0)
    a, b, c = (rng.normal(size=shape) for shape in (left, right, bias))
    found = ab.jit(lambda a, b, c: a @ b + c)(a, b, c)
    np.testing.assert_allclose(found, a @ b + c, rtol=1e-12, strict=True)


def test_torch_fuses_a_convolution_with_its_bias(steps):
    rng = np.random.default_rng(0)
    args = [rng.normal(size=shape) for shape in ((2, 3, 5, 5), (4, 3, 2, 2), (4,))]
    wanted = np.asarray(ab.nn.conv(*args))
    with ab.context("torch:cpu"):
        assert "conv" not in steps(ab.nn.conv, *args)
        np.testing.assert_allclose(ab.jit(ab.nn.conv)(*args), wanted, rtol=1e-12)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "batch_norm", "attention"])
def test_torch_hands_what_a_forward_kernel_found_to_its_backward_kernel(steps, name):
    def f(x, w):
        op = getattr(ab.nn, name)
        y = op(x, x * w, x, causal=True) if name == "attention" else op(x, w)
        return ab.sum(ab.sin(y)) + ab.sum(y[0])

    def both(x, w):
        value, pullback = ab.vjp(f, x, w)
        return pullback(value), pullback(2 * value)

    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 4, 4)), rng.normal(size=4)
    wanted = ab.tree.leaves(both(ab.asarray(x), ab.asarray(w)))
    with ab.context("torch:cpu"):
        assert steps(both, x, w).count(f"+{name}_backward") == 2
        for found, value in zip(ab.tree.leaves(ab.jit(both)(x, w)), wanted, strict=True):
            np.testing.assert_allclose(found, value, rtol=1e-9, atol=1e-12)


def test_a_constant_is_on_the_device_once_for_all_shapes(monkeypatch):
    table = np.arange(1000.0)
    f = ab.trace(lambda i: ab.asarray(table)[i], ab.TensorSpec((None,), ab.int64))
    context, moved = ab.context("torch:cpu"), []
    from_numpy = context.from_numpy
    monkeypatch.setattr(context, "from_numpy", lambda x: moved.append(x.size) or from_numpy(x))
    for n in (1, 2, 3):
        assert f(ab.arange(n, device=context)).tolist() == list(range(n))
    assert moved.count(1000) == 1


def test_the_gradient_of_many_slices_makes_one_large_array(device, steps):
    f = ab.grad(lambda x: sum(ab.sum(x[i] * x[i]) for i in range(20)))
    x = np.random.default_rng(0).normal(size=(20, 1000))
    assert steps(f, x).count("full") <= 1
    assert ab.jit(f)(x).tolist() == (2 * x).tolist()


def test_a_chain_on_a_transpose_runs_in_the_order_of_memory(device, steps):
    assert steps(lambda x: ab.exp(x.T * 2), ab.ones((2, 3))) == ["multiply", "exp", "permute_dims"]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint64"])
@pytest.mark.parametrize("shapes", ["full full", "full ()", "() full", "() ()", "row full"])
def test_a_large_selection_keeps_every_bit(device, mode, dtype, shapes):
    rng = np.random.default_rng(0)
    known = {"full": (128, 160), "row": (160,), "()": ()}
    pool = SPECIAL if dtype[0] == "f" else np.array([0, 1, -1, 100])
    a, b = (rng.choice(pool.astype(dtype), known[name]) for name in shapes.split())
    mask = rng.random(known["full"]) < 0.5
    found = mode(lambda m, a, b: ab.where(m, -a, -b))(*map(ab.asarray, (mask, a, b)))
    assert bits(found) == bits(np.where(mask, np.negative(a), np.negative(b)))


def test_a_row_times_a_large_matrix(device):
    rng = np.random.default_rng(0)
    row, matrix, bias = (rng.normal(size=shape) for shape in ((1, 1, 700), (700, 1501), 1501))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for weights in (ab.asarray(matrix), ab.asarray(matrix.T.copy()).T):
            found = ab.jit(lambda w: ab.asarray(row) @ w + bias)(weights)
            np.testing.assert_allclose(found, row @ matrix + bias, atol=1e-11, strict=True)
    finally:
        torch.set_num_threads(before)


def test_a_copy_of_a_slice_does_not_keep_the_whole_alive():
    for f in (lambda x: ab.asarray((x * 2)[:2], copy=True), lambda x: (x * 2)[:2] * 1):
        array = ab.to_native(ab.jit(f)(ab.ones(1000)))
        assert array.base.size == 2


@pytest.mark.parametrize("f", [ab.nn.gelu, lambda x: ab.nn.gelu(x, approximate=True), ab.nn.silu])
def test_a_gated_activation_keeps_the_sign_of_its_input(device, mode, f):
    found = mode(f)(ab.asarray([0.0, -0.0, -200.0, -math.inf] * 10))
    assert bits(found) == bits(np.array([0.0, -0.0, -0.0, -0.0] * 10, np.float32))
