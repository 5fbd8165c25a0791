"""When jit traces again, and when it does not."""

import collections
import dataclasses
import functools
import sys
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import abstract_api as ab

SCALE = 2.0
CALLS = 0


@dataclasses.dataclass(frozen=True)
class Config:
    value: object


class Box:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return f"Box({self.value!r})"


ab.tree.register(Box, lambda box: ((), box.value), lambda value, _: Box(value))
Pair = collections.namedtuple("Pair", "first second")
CONTAINERS = {
    "list": lambda v: [(v,)],
    "named tuple": lambda v: Pair(v, None),
    "dict value": lambda v: {"a": v},
    "dict key": lambda v: {v: None},
    "tuple as a key": lambda v: {(v,): "a"},
    "frozenset": lambda v: frozenset([v]),
    "dataclass": lambda v: Config(Config((v,))),
    "static data of a tree": Box,
    "dataclass in a tree": lambda v: Box(Config(v)),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_equal_numbers_are_told_apart_inside_containers(container):
    traces = []
    f = ab.jit(lambda value: traces.append(1) or repr(value))
    for v in [1, 1.0, True, 0.0, -0.0] * 2:
        assert f(CONTAINERS[container](v)) == repr(CONTAINERS[container](v))
    assert len(traces) == 5


def scaled(x, unused=None):
    return x * SCALE


def through_a_helper(x):
    return (lambda: scaled(x))()


class Model:
    def __call__(self, x):
        return x * SCALE


def decorated(f):
    return lambda *args: f(*args)


def with_rule():
    f = ab.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (g * SCALE,))
    return ab.grad(f)


ROUTES = {
    "directly": scaled,
    "helper": through_a_helper,
    "grad": ab.grad(scaled),
    "partial": functools.partial(scaled, unused=0),
    "function in a partial": functools.partial(lambda f, x: f(x), scaled),
    "default": lambda x, f=scaled: f(x),
    "deep": ab.jacobian(ab.remat(ab.jit(functools.partial(decorated(scaled))))),
    "vmap": lambda x: ab.vmap(scaled)(x[None])[0],
    "branch": lambda x: ab.cond(x > 0, scaled, ab.sin, x),
    "callable": Model(),
    "method": Model().__call__,
    "custom rule": with_rule(),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_rebound_global_is_noticed(route, monkeypatch):
    f = ab.jit(ROUTES[route])
    assert f(ab.asarray(1.0)).item() == 2
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert f(ab.asarray(1.0)).item() == 5


def test_a_global_of_a_function_that_is_an_argument_is_noticed(monkeypatch):
    apply = ab.jit(lambda f, x: f(x))
    assert apply(scaled, ab.asarray(1.0)).item() == 2
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert apply(scaled, ab.asarray(1.0)).item() == 5


class Scaler(ab.nn.Module):
    weight: ab.Tensor
    activation: object

    def __call__(self, x):
        return self.activation(x) * self.weight + self.offset()

    def offset(self):
        return CALLS


@pytest.mark.parametrize(("name", "value"), [("SCALE", 5.0), ("CALLS", 3)])
def test_a_global_that_a_module_among_the_arguments_reads_is_noticed(name, value, monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    models = {"first": ab.nn.Sequential(Scaler(ab.asarray(1.0), scaled))}
    apply = ab.jit(lambda models, x: sum(model(x) for model in models.values()))
    assert apply(models, ab.asarray(1.0)).item() == 2
    monkeypatch.setitem(globals(), name, value)
    assert apply(models, ab.asarray(1.0)).item() == 5


def test_a_closure_variable_traces_again_only_for_another_value():
    traces, w, rate, act = [], ab.asarray(1.0), 0.5, ab.abs
    f = ab.jit(ab.grad(lambda x: traces.append(1) or act(x) * w * rate))
    results = [f(-1.0)]
    rate = float("0.5")
    results.append(f(-1.0))
    w = w + 1
    results.append(f(-1.0))
    rate = 3
    results.append(f(-1.0))
    act = ab.square
    results += f(-1.0), f(-1.0)
    assert ([y.item() for y in results], len(traces)) == ([-0.5, -0.5, -1, -6, -12, -12], 4)


def test_an_outer_variable_that_the_function_rebinds_gets_its_value():
    w, state = ab.zeros(2), {"w": ab.zeros(2)}

    @ab.jit
    def in_place(x):
        nonlocal w
        w -= x

    @ab.jit
    def rebinding(x):
        nonlocal w
        w = w - x

    in_place(ab.ones(2))
    w = w * 10
    in_place(ab.ones(2))
    assert w.tolist() == [-11, -11]
    for f in (rebinding, ab.jit(lambda x: state.update(w=state["w"] - x))) * 2:
        f(ab.ones(2))
    assert (w.tolist(), state["w"].tolist()) == ([-13, -13], [-2, -2])


@dataclasses.dataclass(slots=True)
class Slotted:
    w: object = 1.0
    bias: object = None

    def helper(self, x):
        return x * self.w * SCALE / 2 + (0 if self.bias is None else self.bias)


def one():
    return ab.asarray(1.0)


HOLDERS = {
    "slot": (lambda: Slotted(one()), "x * h.w", "h.w = new"),
    "attribute in a method": (Slotted, "h.helper(x)", "h.w = 5.0"),
    "attribute that was None": (Slotted, "h.helper(x)", "h.bias = new - 1"),
    "global of a method": (Slotted, "h.helper(x)", "patch('SCALE', 10.0)"),
    "class": (lambda: type("C", (), {"w": one()})(), "x * h.w", "type(h).w = new"),
    "module": (lambda: sys.modules[__name__], "x * h.SCALE / 2", "patch('SCALE', 10.0)"),
    "namespace": (lambda: types.SimpleNamespace(rate=1), "x * h.rate", "h.rate = 5"),
    "named key": (lambda: {"rate": 1}, "x * h['rate']", "h['rate'] = 5"),
    "deque": (lambda: collections.deque([one()]), "x * h[0]", "h[0] = new"),
    "longer list": (lambda: [one()], "x * h[-1]", "h.append(new)"),
    "unnamed key": (lambda: {"w": one()}, "x * sum(h.values())", "h['w'] = new"),
    "new key": (lambda: {"w": one()}, "x * sum(h.values())", "h['v'] = new - 1"),
    "list of functions": (lambda: [scaled], "h[0](x) / 2", "patch('SCALE', 10.0)"),
    "beside much else": (lambda: [[0] * 50_000, {"w": one()}], "x * h[1]['w']", "h[1]['w'] = new"),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_change_to_what_the_function_reaches_is_noticed(holder, monkeypatch):
    make, use, change = HOLDERS[holder]
    patch = functools.partial(monkeypatch.setitem, globals())
    scope = {"h": make(), "new": ab.asarray(5.0), "patch": patch, "__name__": __name__}
    functions = [ab.jit(eval(f"lambda x{extra}: {use}", scope)) for extra in ("", ", h=h")]
    assert [f(one()).item() for f in functions] == [1, 1]
    exec(change, scope)
    assert [f(one()).item() for f in functions] == [5, 5]


def test_a_change_to_what_the_function_does_not_use_costs_no_trace():
    traces, state = [], {"w": one(), "log": types.SimpleNamespace(rate=2), "loss": None}
    f = ab.jit(lambda x: traces.append(1) or x * state["w"] * state["log"].rate)
    for step in range(3):
        state["loss"] = state["log"].last = f(one())
        state["log"].step = step
    assert traces == [1]


def test_a_variable_that_is_set_up_at_first_use_is_watched():
    scale = None

    @ab.jit
    def f(x):
        nonlocal scale
        scale = scale or 2
        return x * scale

    assert f(one()).item() == 2
    scale = 5
    assert f(one()).item() == 5


class Network:
    def __init__(self):
        self.layers = [({"w": ab.asarray(1)},)]
        self.steps = 0

    def apply(self, x):
        return self.layers[0][0]["w"] * x


@pytest.mark.parametrize(
    "route",
    [
        lambda net: ab.jit(lambda x: net.apply(x)),
        lambda net: ab.jit(net.apply),
        lambda net: ab.jit(ab.vmap(functools.partial(Network.apply, net))),
        lambda net: functools.partial(ab.jit(Network.apply), net),
    ],
)
def test_a_captured_tensor_that_is_replaced_in_its_holder_is_noticed(route):
    net = Network()
    f, results = route(net), []
    for change in [
        lambda: None,
        lambda: net.layers[0][0].update(w=ab.asarray(2)),
        lambda: net.layers.insert(0, ({"w": ab.asarray(3)},)),
        lambda: setattr(net, "layers", Network().layers),
    ]:
        change()
        for net.steps in range(3):
            results += f(ab.asarray([1])).tolist()
    assert results[::3] == [1, 2, 3, 1]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda f, i: f(ab.ones(1), rate=i), "`rate`, which is not an array"),
        (lambda f, i: f(ab.ones(1), i), "`rate`, which is not an array"),
        (lambda f, i: f({"w": ab.ones(i)}, 1), "`x['w']` changed from float32[6] to float32[7]"),
        (lambda f, i: f([0] * i, 1), "structure of the argument `x`"),
        (lambda f, i: globals().update(CALLS=i) or f(0, 1), "`CALLS` has changed"),
    ],
)
def test_repeated_tracing_warns_once_and_names_the_cause(call, cause):
    f = ab.jit(lambda x, rate: CALLS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for i in range(30):
            call(f, i)
    (warning,) = caught
    assert (warning.category, warning.filename) == (ab.errors.RetraceWarning, __file__)
    assert cause in str(warning.message)


@pytest.mark.filterwarnings("ignore::abstract_api.errors.RetraceWarning")
def test_old_traces_are_forgotten():
    traces = []
    f = ab.jit(lambda i: traces.append(i))
    for i in [*range(300), 299, 0]:
        f(i)
    assert traces == [*range(300), 0]


def test_threads_share_one_trace_and_keep_their_own_values(device):
    traces, start = [], threading.Barrier(8)

    @ab.jit
    def f(x):
        traces.append(1)
        time.sleep(0.01)
        return ab.scan(lambda c, a: (c + a * a, None), 0.0, x)[0]

    def work(i):
        start.wait()
        return [ab.grad(f)(ab.full(2, float(i), device=device)).tolist() for _ in range(5)]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[[2 * i] * 2] * 5 for i in range(8)]
    assert len(traces) == 1
