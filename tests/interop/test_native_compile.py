"""`ab.interop.native` under torch.compile."""

from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import abstract_api as ab
from abstract_api.errors import IndexingError, UnsupportedError
from abstract_api.interop import native

pytestmark = [
    pytest.mark.interop,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
]


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def compiled(f, fullgraph=True, **options):
    return torch.compile(f, fullgraph=fullgraph, **{"backend": "aot_eager", **options})


def assert_same_with_gradients(ours, theirs, *args):
    found, expected = ours(*args), theirs(*args)
    assert_close(found, expected)
    wanted = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    assert_close(torch.autograd.grad(found, wanted), torch.autograd.grad(expected, wanted))


class Summary(NamedTuple):
    total: Any
    at: Any


@native
def summarise(tree, *, power):
    last, _ = ab.scan(lambda h, row: (ab.tanh(h + row) ** power, None), tree["x"], tree["rows"])
    return {"summary": Summary(ab.sum(last), ab.argmax(last)), "label": "done"}


def ours(x, rows, power):
    found = summarise({"x": x.sin(), "rows": rows}, power=power)
    assert found["label"] == "done"
    return found["summary"].total * (1 + found["summary"].at)


def theirs(x, rows, power):
    h = x.sin()
    for row in rows:
        h = torch.tanh(h + row) ** power
    return h.sum() * (1 + h.argmax())


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_call_is_part_of_one_graph(dynamic):
    torch.manual_seed(0)
    f = compiled(ours, dynamic=dynamic)
    for size, power in (3, 2), (3, 2), (4, 2), (4, 3), (4, 1.5), (4, 2.5):
        x, rows = torch.rand(size, requires_grad=True), torch.rand(2, size, requires_grad=True)
        assert_same_with_gradients(f, theirs, x, rows, power)


def test_the_default_compiler():
    x, rows = torch.ones(3, requires_grad=True), torch.eye(3)
    assert_same_with_gradients(compiled(ours, backend="inductor"), theirs, x, rows, 2)


def test_native_functions_are_compiled_themselves():
    x = torch.ones((), requires_grad=True)
    for f, g in (ab.sin, torch.sin), (ab.exp, torch.exp):
        assert_same_with_gradients(compiled(native(f)), g, x)


def test_native_is_applied_inside_the_compiled_function():
    x = torch.ones((), requires_grad=True)
    f = compiled(lambda x: native(ab.sin)(x) * native(lambda y: y + 1)(x))
    assert_same_with_gradients(f, lambda x: x.sin() * (x + 1), x)


def test_torch_func_inside_breaks_the_graph():
    sin, x = native(ab.sin), torch.ones(())
    found = compiled(lambda x: torch.func.jvp(sin, (x,), (x,)), fullgraph=False)(x)
    assert_close(found, (x.sin(), x.cos()))
    assert_close(compiled(torch.func.grad(sin), fullgraph=False)(x), x.cos())


def test_our_rules_and_errors_come_along():
    clipped = ab.custom_vjp(lambda x: 3 * x)
    clipped.defvjp(lambda x: (3 * x, None), lambda _, g: (ab.clip(3 * g, -1, 1),))
    x, f = torch.ones(2, requires_grad=True), compiled(native(lambda x, i: clipped(x)[i]))
    assert torch.autograd.grad(f(x, torch.tensor(1)), x)[0].tolist() == [0, 1]
    with pytest.raises(IndexingError):
        f(x, torch.tensor(2))


def test_a_module_is_never_stale():
    apply, closing = native(lambda model, x: model(x)), native(lambda x: layer(x))
    given, closed = (
        compiled(lambda model, x: apply(model, x) + 1),
        compiled(lambda x: closing(x) + 1),
    )
    for seed in range(2):
        layer, x = ab.nn.Linear(2, 2, key=ab.random.key(seed)), torch.ones(2)
        expected = torch.tensor(np.asarray(layer(ab.ones(2)))) + 1
        assert_close((given(layer, x), closed(x)), (expected, expected))


def test_a_method():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @native
        def __call__(self, x):
            return ab.sin(x) * self.factor

    f, x = compiled(lambda scaler, x: scaler(x)), torch.ones(())
    assert_close([f(Scaler(k), x) for k in (2, 3)], [2 * x.sin(), 3 * x.sin()])


# torch looks at the `grad` of each tensor that crosses a break.
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_callbacks_and_python_branches_break_the_graph():
    twice, branching = native(lambda g, x: g(g(x))), native(lambda x: x * x if x > 0 else -x)

    def f(a, x):
        return branching(twice(lambda y: a * y, x + 1)).sin()

    a, x = (torch.tensor(value, requires_grad=True) for value in (2.0, 0.5))
    expected = lambda a, x: ((a * a * (x + 1)) ** 2).sin()  # noqa: E731
    assert_same_with_gradients(compiled(f, fullgraph=False), expected, a, x)


def test_a_closure_that_has_changed_gives_no_stale_gradient_or_number():
    sign, count = 1, 1
    signed = native(lambda x: (sign * x * x, count))
    f, x = compiled(lambda x: signed(x)), torch.ones(2, requires_grad=True)
    first, _ = f(x)
    sign = -1
    assert torch.autograd.grad(f(x)[0].sum(), x)[0].tolist() == [-2, -2]
    with pytest.raises(UnsupportedError, match="has changed"):
        first.sum().backward()
    count = 2
    with pytest.raises(UnsupportedError, match="other numbers"):
        f(x)
