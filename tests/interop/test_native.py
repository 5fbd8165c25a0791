"""`ab.interop.native` with NumPy's arrays and a plugin's, and examples/solvers.py."""

import dataclasses
import importlib
import inspect
import math
from pathlib import Path

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab
from abstract_api.errors import ArgumentError, BackendError, ShapeError, UnsupportedError
from abstract_api.interop import native


@native
def scaled(tree, /, *, by=2.0):
    """Scale."""
    return {
        "same": tree["x"],
        "scaled": [tree["x"] * by, tree["label"]],
        "total": ab.sum(tree["x"]),
    }


def test_it_keeps_the_name_docstring_and_signature():
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Scale.")
    assert str(inspect.signature(scaled)) == "(tree, /, *, by=2.0)"


def test_results_are_numpy_arrays_that_the_caller_owns():
    x = np.array([1.0, 2.0])
    found = scaled({"x": x, "label": "a"}, by=np.array([3, 4]))
    assert list(found) == ["same", "scaled", "total"]
    assert (found["scaled"][0].tolist(), found["scaled"][1], found["total"]) == ([3, 8], "a", 3)
    assert (type(found["total"]), found["total"].dtype) == (np.ndarray, np.float64)
    found["same"][0] = 9
    assert x[0] == 1
    kept = ab.ones(2)
    native(lambda: kept)()[0] = 9
    assert kept.tolist() == [1, 1]


def test_the_callers_array_is_not_written():
    @native
    def f(x):
        x[0] = 5
        x += 1
        return x

    x = np.ones(2)
    assert (f(x).tolist(), x.tolist()) == ([6, 2], [1, 1])


def test_with_tensors_it_is_the_function_itself():
    add, zeros = native(ab.add), native(lambda n: ab.zeros(n))
    assert isinstance(add(ab.ones(2), 1), ab.Tensor)
    assert ab.grad(lambda x: ab.sum(add(x, np.float32([1, 2]))))(ab.ones(2)).tolist() == [1, 1]
    assert native(lambda x: isinstance(zeros(2), ab.Tensor))(np.ones(1)) is True


def test_methods_and_modules():
    class Scaler:
        factor = 3

        @native
        def __call__(self, x):
            assert type(self) is Scaler
            return ab.sin(x) * self.factor

    layer, x = ab.nn.Linear(2, 1, key=ab.random.key(0)), np.float32([1, 2])
    np.testing.assert_allclose(Scaler()(x), 3 * np.sin(x), rtol=1e-6)
    found = native(lambda model, activation, x: activation(model(x)))(layer, ab.tanh, x)
    assert type(found) is np.ndarray
    np.testing.assert_allclose(
        found, np.tanh(np.asarray(layer.weight) @ x + np.asarray(layer.bias)), rtol=1e-6
    )


def test_a_result_that_hides_tensors_raises():
    with pytest.raises(ArgumentError, match="not a tree"):
        native(dataclasses.make_dataclass("Box", ["x"]))(np.ones(1))


def test_tensors_of_two_devices_still_do_not_mix():
    a, b = ab.ones(1), ab.asarray(torch.ones(1))
    with pytest.raises(BackendError, match="do not mix"):
        native(lambda x: x + a + b)(np.ones(1))


@pytest.mark.parametrize("transform", [lambda f: f, ab.jit, ab.remat])
def test_a_callback_gets_numpy_arrays(transform):
    def g(x):
        assert type(x) is np.ndarray
        return math.cos(x)

    def f(g, xs):
        return ab.vmap(lambda x: ab.fori_loop(0, 2, lambda i, y: g(y), x))(xs), g(xs[0])

    xs = np.array([0.5, 1.0])
    rows, first = native(transform(f))(g, xs)
    np.testing.assert_allclose([*rows, first], [*np.cos(np.cos(xs)), np.cos(0.5)], rtol=1e-15)


CALLBACKS = [
    lambda x: np.cos(x) - 2 * x**2,
    lambda x: np.array([x[1] * np.exp(x[0]), 1.0 - x.sum()]),
    lambda x: np.where(x > 0, np.sqrt(abs(x)), np.arctan(x)) * np.linalg.norm(x),
    lambda x: np.concatenate([np.eye(2)[:1] @ x, np.stack([np.dot(x, x)])]),
    lambda x: np.asarray(ab.asarray(x) * 2) if isinstance(x, np.ndarray) else ab.sin(x) * 0 + 2 * x,
]


@pytest.mark.parametrize("g", CALLBACKS)
def test_a_numpy_callback_is_differentiated(g):
    x = np.array([0.7, -0.4])
    expected = np.stack([(g(x + h) - g(x - h)) / 2e-6 for h in 1e-6 * np.eye(2)], 1)
    np.testing.assert_allclose(native(lambda g, x: ab.jacobian(g)(x))(g, x), expected, atol=1e-8)


@pytest.mark.parametrize("g", [math.cos, np.sinc, lambda x: np.asarray(x, float)])
def test_one_that_cannot_be_raises(g):
    with pytest.raises(UnsupportedError, match="cannot differentiate the numpy callback"):
        native(lambda g, x: ab.grad(g)(x))(g, np.array(1.0))


PLUGIN = """
import numpy as np
from abstract_api.backend import Backend, EagerContext, KernelTable, TensorSpec, dtypes, hookimpl

ABSTRACT_API_VERSION = 1

class Array:
    def __init__(self, data):
        self.data = data

class Acme(EagerContext):
    from_numpy = staticmethod(Array)
    to_numpy = staticmethod(lambda array: array.data)

kernels = KernelTable()
kernels.add({"add": lambda a, b: Array(a.data + b.data)})
acme = Acme("acme", kernels)

def adopt(x):
    if isinstance(x, Array):
        return acme.wrap(x, TensorSpec(x.data.shape, dtypes.as_dtype(x.data.dtype)))

@hookimpl
def abstract_api_backends():
    yield Backend("acme", lambda device: acme, adopt=adopt)
    yield Backend("other", lambda device: other, adopt=adopt_other)

other = Acme("other", kernels)

def adopt_other(x):
    return other.constant(np.ones(2)) if x is ... else None
"""


def test_a_plugin_needs_only_adopt(install, python):
    install("acme", PLUGIN)
    program = """if True:
        import numpy as np, abstract_api as ab
        from plugin_acme import Array
        f = ab.interop.native(lambda g, x, y: g(x + y))
        print(f(lambda x: Array(10 * x.data), Array(np.ones(2)), np.ones(2)).data)
        try:
            f(abs, Array(np.ones(2)), ...)
        except ab.errors.ArgumentError as error:
            print(error)"""
    result, error = python("-c", program).splitlines()
    assert result == "[20. 20.]"
    assert "arrays of acme and of other" in error


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


def test_the_solvers_from_numpy(example, capsys):
    example("use_solvers").main(["--caller", "numpy"])
    root, spring = capsys.readouterr().out.splitlines()
    assert math.cos(x := float(root.split()[-1])) == pytest.approx(2 * x, abs=2e-4)
    assert f"{math.cos(1):.4f}" in spring
    a, b = np.array([[3.0, 1], [1, 2]]), np.array([1.0, -1])
    np.testing.assert_allclose(example("solvers").conjugate_gradients(a, b), np.linalg.solve(a, b))


def test_the_solvers_from_torch(example, capsys):
    example("use_solvers").main(["--caller", "torch"])
    root, rate = capsys.readouterr().out.splitlines()
    assert root.endswith(f"{-0.45018 / (math.sin(0.45018) + 2):.4f}")
    assert rate.endswith(f"{math.log(0.5):.2f}")
    given = torch.tensor([[3.0, 1], [1, 2]]), torch.tensor([1.0, -1])
    ours, theirs = example("solvers").conjugate_gradients, torch.linalg.solve
    torch.testing.assert_close(*(torch.func.jacrev(f, (0, 1))(*given) for f in (ours, theirs)))


def test_a_callback_that_is_returned_is_the_callers_own():
    assert native(lambda g, x: g)(np.sin, np.ones(1)) is np.sin


def test_closure_convert_takes_any_function_of_tensors():
    def f(a):
        count, x = ab.asarray(10), ab.asarray(3.0)
        g, extra = ab.interop.closure_convert(lambda x: a * x + count.astype(x.dtype), x)
        assert len(extra) == 1
        with pytest.raises(ArgumentError, match="from closure_convert"):
            g(x)
        with pytest.raises(ShapeError, match="the example has"):
            g(ab.ones(2), *extra)
        return g(x, extra[0] ** 2)

    for gradient in ab.value_and_grad(f), ab.jit(ab.value_and_grad(f)):
        assert [y.item() for y in gradient(ab.asarray(2.0))] == [22, 12]
