"""`ab.interop.native` inside torch's autograd and torch.func, against the same in torch."""

import dataclasses
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import abstract_api as ab
from abstract_api.errors import ArgumentError, IndexingError, TracingError, UnsupportedError
from abstract_api.interop import native

# torch's forward mode loads its own rules through torch.jit.script.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")


def inputs(requires_grad=False):
    x, w = torch.tensor([0.3, -0.7]), torch.tensor([[0.1, 0.5], [-0.4, 0.2]])
    return x.double().requires_grad_(requires_grad), w.double().requires_grad_(requires_grad)


@native
def ours(x, w):
    last, _ = ab.scan(lambda h, row: (ab.tanh(w @ h + row), None), x, w)
    return ab.sum(ab.cond(x[0] > 0, ab.sin, ab.exp, last))


def theirs(x, w):
    h = x
    for row in w:
        h = torch.tanh(w @ h + row)
    return torch.where(x[0] > 0, h.sin(), h.exp()).sum()


@native
def iterate(g, x):
    return ab.fori_loop(0, 2, lambda i, y: g(y), x)


def ours_with_callback(x, w):
    return iterate(lambda y: torch.tanh(w @ y), x).sum()


def theirs_with_callback(x, w):
    return torch.tanh(w @ torch.tanh(w @ x)).sum()


def over_rows(f):
    return lambda x, w: func.vmap(f, (1, None))(torch.stack([x, -x], 1), w)


NESTINGS = {
    "grad": lambda f: func.grad(f, (0, 1)),
    "vmap of grad": lambda f: over_rows(func.grad(f, 1)),
    "grad of vmap": lambda f: func.grad(lambda x, w: over_rows(f)(x, w).sum(), (0, 1)),
    "vmap over w": lambda f: lambda x, w: func.vmap(f, (None, 0))(x, torch.stack([w, 2 * w])),
    "jvp": lambda f: lambda *xs: func.jvp(f, xs, xs),
    "hessian": lambda f: func.hessian(f, 1),
    "jacfwd of jacfwd": lambda f: func.jacfwd(func.jacfwd(f, 1)),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(f), 1),
}
PAIRS = {"control flow": (ours, theirs), "callback": (ours_with_callback, theirs_with_callback)}


@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
@pytest.mark.parametrize("nesting", NESTINGS.values(), ids=NESTINGS)
def test_transforms_nest(nesting, pair):
    assert_close(*(nesting(f)(*inputs()) for f in pair))


@pytest.mark.parametrize("f", [ours, ours_with_callback])
def test_autograd_to_second_order(f):
    assert gradcheck(f, inputs(True), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(f, inputs(True), check_fwd_over_rev=True, fast_mode=True)


def test_complex_gradients_follow_torchs_convention():
    z = torch.tensor([1 + 2j], dtype=torch.complex128, requires_grad=True)
    through = native(lambda g, z: g(z) * ab.exp(z))
    assert gradcheck(lambda z: through(lambda y: y * y.conj() * z, z), z, check_forward_ad=True)


def test_a_batch_of_cotangents():
    f, (x, _) = native(lambda x: ab.sin(x) * x[0]), inputs()
    found = torch.autograd.functional.jacobian(f, x, vectorize=True)
    assert_close(found, func.jacrev(lambda x: x.sin() * x[0])(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(mode):
    x, w = inputs(True)
    slope = native(lambda g, x: ab.grad(lambda y: ab.sum(g(y)))(x))
    with mode():
        found = ours(x, w), ours_with_callback(x, w), slope(lambda y: w @ y**2, x + 0)
    assert_close(found, (theirs(x, w), theirs_with_callback(x, w), 2 * x * w.sum(0)))
    assert not any(y.requires_grad for y in found)


def test_results_are_the_callers_own():
    x = torch.ones(2, requires_grad=True)
    same, at, label = native(lambda x, y: (x, ab.argmax(x + y), "label"))(x, np.arange(2))
    assert (at.item(), at.requires_grad, label) == (1, False, "label")
    same.mul_(3).sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([1, 1], [3, 3])


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_callers_tensors_are_not_written(requires_grad):
    @native
    def f(x):
        x[0] = 5
        x += 1
        return ab.jit(lambda y: y.at[1].set(0), donate_argnums=0)(x)

    x = torch.ones(2, requires_grad=requires_grad)
    assert (f(x).tolist(), x.tolist()) == ([6, 0], [1, 1])


def test_the_callers_derivatives_use_our_rules():
    reverse, forward = ab.custom_vjp(lambda x: x * x), ab.custom_jvp(lambda x: x * x)
    reverse.defvjp(lambda x: (x * x, x), lambda x, g: (5 * x * g,))
    forward.defjvp(lambda xs, ts: (xs[0] * xs[0], 7 * xs[0] * ts[0]))
    for f, slope in (native(reverse), 5), (native(forward), 7):
        x = torch.tensor(2.0, requires_grad=True)
        assert torch.autograd.grad(f(x), x)[0] == func.grad(f)(x) == 2 * slope
        assert func.grad(func.grad(f))(x) == func.hessian(f)(x) == slope
        assert func.vmap(func.grad(f))(torch.ones(2)).tolist() == [slope] * 2


def test_a_loop_of_unknown_length_is_batched_and_reversed():
    shrink = native(lambda x: ab.while_loop(lambda y: y > 1, lambda y: y / 2, x))
    assert func.vmap(func.grad(shrink))(torch.tensor([0.5, 5.0])).tolist() == [1, 1 / 8]


def test_python_reads_values_only_where_the_caller_is_eager():
    f, x = native(lambda x: x**2 if x > 0 else -(x**3)), torch.tensor(-1.0, requires_grad=True)
    assert gradgradcheck(f, x.double())
    assert func.grad(f)(x) == -3
    with pytest.raises(TracingError, match=r"ab\.cond"):
        func.vmap(f)(torch.ones(1))


def test_a_function_that_has_changed_is_not_run_again():
    x, power = torch.tensor(2.0, requires_grad=True), 2
    y = native(lambda x: x**power)(x)
    power = 3
    assert torch.autograd.grad(y, x, retain_graph=True)[0] == 4
    with pytest.raises(UnsupportedError, match="has changed"):
        torch.autograd.grad(y, x, create_graph=True)


def test_an_index_out_of_range_raises():
    pick = native(lambda x, i: x[i])
    with pytest.raises(IndexingError):
        func.vmap(func.grad(pick), (None, 0))(torch.ones(3), torch.tensor([0, 3]))


def test_modules_on_another_backend_serve():
    layer, x = ab.nn.Linear(2, 2, key=ab.random.key(0)), torch.ones(2, requires_grad=True)
    weight = ab.interop.to_torch(layer.weight)
    looping = native(lambda x: ab.scan(lambda h, _: (layer(h), None), x, length=1)[0])
    for f in looping, native(ab.jit(lambda x: layer(x))), lambda x: native(layer.__call__)(x):
        assert_close(f(x.detach()), weight @ x + ab.interop.to_torch(layer.bias))
        assert_close(torch.autograd.grad(f(x).sum(), x)[0], weight.sum(0))
        assert_close(func.jacrev(f)(x), weight)


def test_a_module_as_a_callback_gets_its_gradients():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.GELU(), torch.nn.Linear(3, 2))
    x, params = torch.ones(4, 2), dict(net.named_parameters())
    found, expected = (
        torch.autograd.grad(y.sum(), params.values()) for y in (iterate(net, x), net(net(x)))
    )
    assert_close(found, expected)

    def loss(params):
        return iterate(lambda y: func.functional_call(net, params, y), x).sum()

    assert_close(tuple(func.grad(loss)(params).values()), expected)


def test_a_callback_is_differentiated_as_it_was_at_the_call():
    scales, total = [torch.tensor(a, requires_grad=True) for a in (2.0, 3.0)], 0
    for n, a in enumerate(scales, 1):
        total = total + iterate(lambda y: n * a * y, torch.ones(()))  # noqa: B023
    total.backward()
    assert [a.grad.item() for a in scales] == [2 * 2, 4 * 2 * 3]


def test_a_callback_keeps_its_own_derivatives():
    def without_grad(y):
        with torch.no_grad():
            constant = a * y
        return y * constant

    a, x = torch.tensor(2.0, requires_grad=True), torch.tensor(0.5, requires_grad=True)
    callbacks = [
        without_grad,
        lambda y: a * y * y.detach(),
        lambda y: func.grad(lambda z: a * z**3)(y),
        lambda y: native(lambda y, a: ab.sin(y) * a)(y, a),
        lambda y: a * y if y > 0.7 else a * y + 1,
        lambda y: torch.tensor(1.0).add_(a * y),
    ]
    for g in callbacks:
        found, expected = (
            torch.autograd.grad(y, (a, x), materialize_grads=True) for y in (iterate(g, x), g(g(x)))
        )
        assert_close(found, expected)


def test_a_callback_is_differentiated_under_checkpointing():
    a, slope = torch.tensor(2.0, requires_grad=True), native(lambda g, x: ab.grad(g)(x))
    y = checkpoint(lambda a: slope(lambda x: a * x**3, a), a, use_reentrant=False)
    assert torch.autograd.grad(y, a)[0] == 9 * 2**2


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_rule_that_has_no_gradient_for_a_closure_raises(requires_grad):
    choose = ab.custom_vjp(lambda g, x: ab.where(g(x) > 0, x, -x), nondiff_argnums=(0,))
    choose.defvjp(lambda g, x: (choose(g, x), None), lambda g, _, cotangent: (cotangent,))
    a, x = torch.ones((), requires_grad=True), torch.ones((), requires_grad=requires_grad)

    def f(a):
        return native(choose)(lambda x: a * x, x)

    for attempt in f, func.grad(f):
        with pytest.raises(UnsupportedError, match="callback closes over"):
            attempt(a)


def test_a_rule_may_differentiate_a_callback():
    def backward(g, residuals, cotangent):
        x, a = residuals
        return (-cotangent * ab.grad(g, 1)(x, a) / ab.grad(g)(x, a),)

    def search(g, a):
        x = ab.ones_like(a)
        while abs(g(x, a)) > 1e-12:
            x = x - g(x, a) / ab.grad(g)(x, a)
        return x

    root = ab.custom_vjp(search, nondiff_argnums=(0,))
    root.defvjp(lambda g, a: ((x := root(g, a)), (x, a)), backward)
    a = torch.tensor(8.0, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(native(root)(lambda x, a: x.pow(3) - a, a), a, create_graph=True)
    assert slope.item() == pytest.approx(8 ** (-2 / 3) / 3)
    assert torch.autograd.grad(slope, a)[0].item() == pytest.approx(-2 / 9 * 8 ** (-5 / 3))


def test_the_parts_of_a_module_are_callbacks_too():
    net = torch.nn.ModuleDict({"head": torch.nn.Linear(2, 1)})
    native(lambda net, x: net.head.forward(x) * net.head.in_features)(net, torch.ones(2)).backward()
    assert net.head.weight.grad.tolist() == [[2, 2]]


def test_a_callback_may_pass_on_a_callback():
    def f(a):
        return iterate(lambda x: iterate(lambda y: a * x * y, x), torch.tensor(1.0))  # a**8

    a = torch.tensor(1.0, requires_grad=True)
    assert torch.autograd.grad(f(a), a)[0] == 8
    assert func.vmap(func.grad(f))(torch.tensor([1.0, 2.0])).tolist() == [8, 8 * 2**7]


def test_an_inner_callback_may_close_over_a_value_that_has_no_gradient():
    def g(x):
        constant = x.detach()
        return iterate(lambda y: constant * y, x)

    assert iterate(g, torch.tensor(2.0, requires_grad=True)) == 2**9


def test_a_tangent_reaches_what_a_callback_closes_over():
    with forward_ad.dual_level():
        a = forward_ad.make_dual(torch.tensor(3.0), torch.tensor(1.0))
        assert forward_ad.unpack_dual(iterate(lambda y: a * y, torch.ones(()))).tangent == 6


def test_a_callback_that_logs_sees_real_values():
    seen = []
    f = native(lambda log, x: ab.fori_loop(0, 2, lambda i, y: (log(y), 2 * y)[1], x))
    f(lambda y: seen.append(y.item()), torch.ones((), requires_grad=True)).backward()
    assert seen == [1, 2]


def test_a_callback_that_cannot_be_replayed_raises():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: 2 * g)

    x = torch.ones(3, 2, requires_grad=True)
    faults = {"random": torch.nn.Dropout(), "write": torch.nn.BatchNorm1d(2), "Twice": Twice.apply}
    for words, g in faults.items():
        with pytest.raises(UnsupportedError, match=words):
            iterate(g, x)
    with pytest.raises(TracingError, match=r"torch\.where"):
        func.vmap(lambda x: iterate(lambda y: y if y.sum() > 0 else -y, x))(x)


def test_a_tensor_that_is_not_an_argument_points_to_native():
    a = torch.ones(2, requires_grad=True)
    for attempt in lambda: ab.sin(a), lambda: func.vmap(ab.sin)(a.detach()):
        with pytest.raises(ArgumentError, match=r"ab\.interop\.native"):
            attempt()
    with pytest.raises(ArgumentError, match="as an argument"):
        native(lambda x: x * a)(torch.ones(2))


@pytest.mark.parametrize(
    "f", [ours, ours_with_callback, native(lambda x, w: ab.sum(ab.exp(w @ x)))]
)
def test_nothing_is_kept_after_the_backward_pass(f):
    x, w = inputs(True)
    memory = [weakref.ref(t.untyped_storage()) for t in (x, w)]
    f(x, w).backward()
    del x, w
    gc.collect()
    assert [ref() for ref in memory] == [None, None]


@pytest.mark.parametrize(
    "change", [lambda y, n: y * (-1) ** n, ab.roll, lambda y, n: y * (1 + n / 200)]
)
def test_a_change_that_keeps_the_size_of_the_results_is_noticed(change):
    x, n = torch.tensor([1.0, 2.0, 3.0], requires_grad=True), 0
    y = native(lambda x: change(x * x, n))(x)
    n = 1
    with pytest.raises(UnsupportedError, match="has changed"):
        torch.autograd.grad(y[0], x, create_graph=True)


def test_a_tensor_computed_from_an_outer_one_is_not_taken_for_a_constant():
    x, w = inputs(requires_grad=True)
    with pytest.raises(ArgumentError, match="as an argument"):
        native(lambda x: x @ w.T)(x)
    with forward_ad.dual_level():
        x, w = (forward_ad.make_dual(each, each) for each in inputs())
        with pytest.raises(ArgumentError, match="as an argument"):
            native(lambda x: x @ w.T)(x)


def test_the_layers_and_parameters_of_a_module_get_their_gradients():
    def f(net, x):
        for layer in net:
            x = layer(x)
        return (x @ net[0].weight).sum() * len(net)

    net, x = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()), torch.ones(2)
    found, expected = (torch.autograd.grad(g(net, x), net.parameters()) for g in (native(f), f))
    assert_close(found, expected)


def test_an_lstm_as_a_callback():
    lstm, x = torch.nn.LSTM(2, 2), torch.ones(3, 2, requires_grad=True)
    found = native(lambda lstm, x: lstm(x)[0])(lstm, x)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, lstm(x)[0])))


def test_a_callback_sees_an_argument_that_has_been_written_to():
    @native
    def f(g, x):
        array, settings = np.array(1.0), types.SimpleNamespace(factor=1)
        first = g(x, array, settings)
        array += 1
        second = g(x, array, settings)
        settings.factor = 5
        return first + second + g(x, array, settings)

    assert f(lambda x, a, s: x * a * s.factor, torch.ones((), requires_grad=True)) == 1 + 2 + 10


def test_a_class_that_is_a_tree_to_torch_is_one_here():
    @dataclasses.dataclass
    class Pair:
        x: object
        w: object

    torch.export.register_dataclass(Pair)
    square = native(lambda pair: ab.tree.map(ab.square, pair))
    x, w = inputs(requires_grad=True)
    assert_close(torch.autograd.grad(square(Pair(x, w)).w.sum(), w)[0], 2 * w)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_rule_gives_the_gradient_of_a_converted_closure(is_wrapped):
    def iterate(g, x, extra):
        return ab.fori_loop(0, 8, lambda _, x: x - g(x, *extra) / ab.grad(g)(x, *extra), x)

    def backward(g, residuals, cotangent):
        x, extra = residuals
        scale = -cotangent / ab.grad(g)(x, *extra)
        return None, ab.grad(lambda extra: scale * g(x, *extra))(extra)

    search = ab.custom_vjp(iterate, nondiff_argnums=(0,))
    search.defvjp(lambda g, x, extra: ((x := search(g, x, extra)), (x, extra)), backward)

    @native
    def root(g, x):
        h, extra = ab.interop.closure_convert((lambda x: 2 * g(x)) if is_wrapped else g, x)
        return search(h, x, extra)

    def cube_root(a):
        return root(lambda x: x**3 - a, torch.tensor(3.0, dtype=a.dtype))

    a = torch.tensor(8.0, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(cube_root(a), a, create_graph=True)
    assert slope.item() == func.grad(cube_root)(a).item() == pytest.approx(1 / 12)
    assert torch.autograd.grad(cube_root(a), a)[0].item() == pytest.approx(1 / 12)
    assert torch.autograd.grad(slope, a)[0].item() == pytest.approx(-2 / 9 / 32)
    assert root(lambda x: np.power(x, 3) - 8, np.array(3.0)) == pytest.approx(2)
