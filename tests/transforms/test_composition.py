"""Transforms nest in any order, and leave nothing behind. torch.func is the reference."""

import itertools

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab

pytestmark = pytest.mark.usefixtures("device")


def model(m, x):
    """Written once, for this library and for torch, whose own det has no third derivative here."""
    hidden = m.tanh(x[:, None] * x[None] @ m.cos(x) + x[[2, 0, 0]])
    a = x[:, None] ** 2 + m.sin(x * x[:, None])
    det = ab.linalg.det(a) if m is ab else torch.linalg.cross(a[0], a[1]) @ a[2]
    return hidden * m.exp(x).sum() / (1 + m.max(x) ** 2) + det


def ours(name, f):
    """Each transform, made to take a vector to a vector so that any can follow."""
    return {
        "grad": ab.grad(lambda x: ab.sum(f(x) ** 2)),
        "jvp": lambda x: ab.jvp(f, (x,), (ab.cos(x),))[1],
        "vmap": lambda x: ab.vmap(f)(ab.stack([x, x * x]))[1] - ab.vmap(f, 1, 1)(x[:, None])[:, 0],
        "jit": ab.jit(f),
        "remat": ab.remat(f),
        "vjp": lambda x: ab.vjp(f, x)[1](ab.sin(x))[0],
        "jacobian": lambda x: ab.jacobian(f)(x) @ x,
    }[name]


def theirs(name, f):
    return {
        "grad": torch.func.grad(lambda x: torch.sum(f(x) ** 2)),
        "jvp": lambda x: torch.func.jacrev(f)(x) @ torch.cos(x),
        "vmap": lambda x: f(x * x) - f(x),
        "jit": f,
        "remat": f,
        "vjp": lambda x: torch.func.vjp(f, x)[1](torch.sin(x))[0],
        "jacobian": lambda x: torch.func.jacrev(f)(x) @ x,
    }[name]


ORDERS = [
    *itertools.product(["grad", "jvp", "vmap", "jit"], repeat=3),
    *itertools.product(["remat", "vjp", "jacobian"], ["grad", "jvp", "vmap", "jit", "remat"]),
    *itertools.product(["grad", "jvp", "vmap", "jit"], ["remat", "vjp", "jacobian"]),
]


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_every_order_agrees_with_torch(order):
    f, reference = lambda x: model(ab, x), lambda x: model(torch, x)
    for name in order:
        f, reference = ours(name, f), theirs(name, reference)
    x = np.array([0.3, -0.8, 0.55])
    expected = reference(torch.tensor(x)).numpy()
    np.testing.assert_allclose(f(ab.asarray(x)), expected, rtol=1e-9, strict=True)


def test_nested_tangents_are_not_confused():
    def slope(f, x):
        return ab.jvp(f, (x,), (1.0,))[1]

    assert slope(lambda x: x * slope(lambda y: x + y, 1.0), 1.0).item() == 1
    assert ab.grad(lambda x: x * slope(lambda y: x * y, 1.0))(3.0).item() == 6


def with_rule(f):
    custom = ab.custom_vjp(f)
    custom.defvjp(lambda x: (custom(x), None), lambda _, g: (g,))
    return custom


RUNS = {
    "grad": lambda f, x: ab.grad(f)(x),
    "vjp": lambda f, x: ab.vjp(f, x),
    "jvp": lambda f, x: ab.jvp(f, (x,), (x,)),
    "hessian": lambda f, x: ab.hessian(f)(x),
    "vmap": lambda f, x: ab.vmap(f)(x[None]),
    "jit": lambda f, x: ab.jit(f)(x),
    "trace": ab.trace,
    "infer_shapes": ab.infer_shapes,
    "remat": lambda f, x: ab.remat(f)(x),
    "custom_vjp": lambda f, x: ab.vmap(with_rule(f))(x[None]),
    "cond": lambda f, x: ab.cond(True, f, ab.sin, x),
    "while_loop": lambda f, x: ab.while_loop(lambda x: x < 0, f, x),
    "scan": lambda f, x: ab.scan(lambda c, _: (f(c), None), x, length=1),
}
USES = {
    "op": lambda x: x + 1,
    "second operand": lambda x: ab.ones(()) * x,
    "read": float,
    "export": np.asarray,
    "branch": lambda x: ab.cond(True, lambda: x, lambda: 0.0),
    **{name: lambda x, run=RUNS[name]: run(ab.sin, x) for name in ("grad", "jvp", "vmap", "jit")},
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("run", RUNS)
def test_an_escaped_tensor_names_the_line_that_made_it(run, use):
    kept = []

    def f(x):
        kept.append(x * 2)
        return x

    RUNS[run](f, ab.asarray(1.0))
    line = f.__code__.co_firstlineno + 1
    with pytest.raises(
        ab.errors.TracingError, match=rf"test_composition\.py:{line} was used after"
    ):
        USES[use](kept[0])


@pytest.mark.parametrize("inner", RUNS)
@pytest.mark.parametrize("outer", ["grad", "vmap", "jit", "scan"])
def test_an_exception_leaves_no_context_active(outer, inner, device):
    def fail(x):
        with ab.context(device):
            raise KeyboardInterrupt

    x = ab.asarray(2.0)
    with pytest.raises(KeyboardInterrupt):
        RUNS[outer](lambda x: RUNS[inner](fail, x), x)
    x += 1
    assert (x * ab.ones(())).handle.context is device
    assert ab.jit(ab.grad(ab.square))(x).item() == 6


@pytest.mark.parametrize("run", ["vmap", "remat", "cond", "while_loop", "scan"])
def test_only_a_tensor_made_inside_can_be_assigned_to(run, mode):
    outer = ab.zeros(())

    def to_argument(x):
        x += 1
        return x

    def to_outer(x):
        outer[...] = x
        return x

    def to_local(x):
        pair = ab.zeros(2)
        pair[1] = x
        pair += ab.grad(to_argument)(x * 1)
        return pair[1]

    x = ab.asarray(-1.0)
    for f in (to_argument, to_outer, ab.jit(to_outer), ab.grad(to_outer)):
        with pytest.raises(ab.errors.TracingError, match=r"cannot be assigned.*x\.at"):
            mode(lambda x, f=f: RUNS[run](f, x))(x)
    assert (x.item(), outer.item()) == (-1, 0)
    assert ab.tree.leaves(mode(lambda x: RUNS[run](to_local, x))(x))[0].item() == 0


def test_jvp_writes_assignments_back(mode):
    x, count = ab.asarray(3.0), ab.asarray(0)

    def f(y):
        count[...] = count + 1
        y *= 2
        return y * y

    value, slope = mode(lambda x: ab.jvp(f, (x,), (1,)))(x)
    assert [t.item() for t in (value, slope, x, count)] == [36, 24, 6, 1]


def test_one_trace_serves_every_batch_size_and_length():
    def loss(m, w, x):
        batch, length, width = x.shape
        positions = m.arange(length)[:, None] * 0.25
        joined = m.concat([x[:, 1:] + positions[1:], x[:, :1]], axis=1)
        return (m.tanh(joined.reshape(batch * length, width) @ w) ** 2).mean()

    def per_sample(w, x):
        traces.append(1)
        return ab.vmap(ab.grad(lambda w, x: loss(ab, w, x[None])), (None, 0))(w, x)

    traces = []
    f = ab.jit(per_sample, specs=[None, ab.TensorSpec(("batch", "length", 2), ab.float64)])
    w = np.array([0.5, -0.3])
    for shape in [(1, 1, 2), (2, 5, 2), (4, 3, 2)]:
        x = np.random.default_rng(0).normal(size=shape)
        slope = torch.func.grad(lambda w, x: loss(torch, w, x[None]))
        expected = [slope(torch.tensor(w), row) for row in torch.tensor(x)]
        np.testing.assert_allclose(f(ab.asarray(w), x), torch.stack(expected), rtol=1e-10)
    assert len(traces) == 1
    with pytest.raises(ab.errors.ShapeError, match=r"float64\[batch, length, 2\]"):
        f(ab.asarray(w), np.ones((2, 2, 3)))


def test_infer_shapes_keeps_what_is_known_and_runs_no_kernel(device, monkeypatch):
    w = ab.ones((2, 4))

    def f(x, named, flag):
        w[0] = 5
        return {"y": x @ w, "z": [ab.concat([named, named]) > 0, flag], "g": ab.grad(ab.sum)(x)}

    monkeypatch.setattr(type(device), "execute", None)
    monkeypatch.setattr(type(device), "constant", None)
    found = ab.infer_shapes(f, ab.TensorSpec((None, 2)), ab.TensorSpec(("n", 10**12)), "text")
    monkeypatch.undo()
    assert found == {
        "y": ab.TensorSpec((None, 4)),
        "z": [ab.TensorSpec((2 * ab.Dim("n"), 10**12), ab.bool), "text"],
        "g": ab.TensorSpec((None, 2)),
    }
    assert w.tolist() == [[1] * 4] * 2
    with pytest.raises(ab.errors.ShapeError, match="3 != 2"):
        ab.infer_shapes(ab.matmul, ab.TensorSpec((None, 3)), w)
