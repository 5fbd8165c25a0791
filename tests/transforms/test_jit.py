import dataclasses
import gc
import weakref

import numpy as np
import pytest

import abstract_api as ab

pytestmark = pytest.mark.usefixtures("device")
VECTOR = ab.TensorSpec((None,), ab.float32)


def counted(f, **options):
    """`jit(f)`, and a list that grows with each trace."""
    traces = []
    return ab.jit(lambda *args, **kwargs: traces.append(1) or f(*args, **kwargs), **options), traces


def test_trees_go_in_and_come_out_with_none_among_them():
    def f(tree, nothing, *, scale):
        return {"sum": tree["a"] + tree["b"][0] * scale, "rest": (nothing, [tree["a"]], "text", 3)}

    jitted, traces = counted(f)
    for a in (1.0, 2.0):
        result = jitted({"a": ab.asarray(a), "b": [np.ones((), "f4"), None]}, None, scale=10)
        assert result["sum"].item() == a + 10
        assert result["rest"] == (None, [a], "text", 3)
    assert len(traces) == 1
    assert ab.jit(lambda: None)() is None


def test_a_new_shape_dtype_device_or_static_value_traces_again():
    jitted, traces = counted(lambda x, s: x * s)
    calls = [(ab.ones(2), 1), (ab.ones(3), 1), (ab.ones(2, dtype=ab.int8), 1)]
    calls += [(ab.ones(2), s) for s in (1.0, True, 0.0, -0.0, ab.nan)]
    with pytest.warns(ab.errors.RetraceWarning):
        assert [repr(jitted(x, s)) for x, s in calls * 2] == [repr(x * s) for x, s in calls * 2]
    assert len(traces) == len(calls)
    for name in ("numpy", "torch:cpu"):
        assert jitted(ab.ones(2, device=name), 1).device.name == name


def test_the_order_of_a_dict_is_as_the_function_sees_it():
    f = ab.jit(lambda d: ab.stack(list(d.values())))
    a, b = ab.asarray(1), ab.asarray(2)
    assert [f({"a": a, "b": b}).tolist(), f({"b": b, "a": a}).tolist()] == [[1, 2], [2, 1]]


def test_specs_let_one_trace_serve_every_size():
    specs = [None, {"x": ab.TensorSpec(("n",)), "y": ab.TensorSpec(("n",))}, ab.TensorSpec(())]
    jitted, traces = counted(lambda w, d, rate: ab.mean(d["x"] * d["y"]) * w * rate, specs=specs)
    for n in (1, 2, 5):
        assert (
            jitted(ab.asarray(2.0), {"y": ab.ones(n), "x": ab.full(n, 3.0)}, n / 2).item() == 3 * n
        )
    assert len(traces) == 1
    for call in (jitted, ab.jit(jitted)):
        with pytest.raises(ab.errors.ShapeError, match=r"float32\[n\]"):
            call(ab.asarray(2.0), {"x": ab.ones(1), "y": ab.ones(2)}, 1.0)
    with pytest.raises(ab.errors.ArgumentError, match=r"specs\[2\]"):
        jitted(ab.asarray(2.0), {"x": ab.ones(1), "y": ab.ones(1)}, rate=1.0)


def test_a_captured_tensor_is_read_at_each_call_and_trace_keeps_a_copy():
    data = np.ones(2, np.float32)
    w = ab.asarray(data)
    jitted, traces = counted(lambda x: x * w)
    traced = ab.trace(lambda x: x * w, VECTOR)
    assert jitted(ab.ones(2)).tolist() == [1, 1]
    data[1] = 7
    w[0] = 5
    assert (jitted(ab.ones(2)).tolist(), len(traces)) == ([5, 7], 1)
    assert traced(ab.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize("name", ["numpy", "torch:cpu"])
def test_with_no_tensor_argument_a_captured_one_decides_the_device(name):
    w = ab.ones(2, device=name)
    y = ab.jit(lambda x: 2 * w + x)(np.ones(2, np.float32))
    assert (y.tolist(), y.device) == ([3, 3], w.device)


def test_assignments_have_their_eager_effect(mode):
    count = ab.asarray(0)

    @mode
    def f(a, b):
        count[...] = count + 1
        a += 1
        return b * 1

    x, y = ab.asarray(10), ab.asarray(20)
    assert [f(x, y).item(), f(x, x).item(), f(y, count).item()] == [20, 12, 3]
    assert [x.item(), y.item(), count.item()] == [12, 21, 3]


@pytest.mark.parametrize("outer", [lambda f: f, ab.jit, ab.disable_jit()])
def test_changes_to_a_list_or_a_dict_have_their_eager_effect(mode, outer):
    @outer
    @mode
    def f(state, *, log):
        state["w"] = state["w"] * 2
        state["inner"][0][1] += 1
        state["inner"][0].reverse()
        log.append(state.pop("old", None))
        state["old"] = "text"
        return state["w"] + 1

    kept, log = ab.asarray(5), []
    state = {"old": 7, "w": ab.asarray(1), "kept": kept, "inner": ([ab.asarray(10), kept * 4],)}
    assert [f(state, log=log).item() for _ in range(3)] == [3, 5, 9]
    assert state == {"w": 8, "kept": 5, "inner": ([22, 11],), "old": "text"}
    assert (list(state)[-1], log) == ("old", [7, "text", "text"])
    assert state["kept"] is kept


@pytest.mark.parametrize("outer", [lambda f: f, ab.jit])
def test_grad_does_not_hide_from_jit_that_two_tensors_are_one(mode, outer):
    def f(a, b):
        a *= 2
        return ab.sum(b * b)

    x, y, z = (ab.asarray([3.0]) for _ in range(3))
    results = [
        outer(ab.value_and_grad(mode(f)))(x, x),
        outer(ab.value_and_grad(mode(lambda a: f(a, y))))(y),
        outer(lambda z: ab.jvp(lambda a: mode(f)(z, a), (z,), (ab.ones(1),)))(z),
    ]
    assert [(value.item(), slope.item()) for value, slope in results[:2]] == [(36, 24)] * 2
    assert [t.item() for t in (results[2][0], x, y, z)] == [36, 6, 6, 6]


def test_a_changed_list_that_is_passed_twice_is_refused():
    shared = []
    with pytest.raises(ab.errors.TracingError, match="given twice"):
        ab.jit(lambda a, b: a.append(1) or len(b))(shared, shared)


def test_an_assignment_that_never_reads_the_tensor_is_written_back():
    x, outer = ab.zeros(2), ab.zeros(2)
    ab.trace(lambda x: x.__setitem__(0, 1), VECTOR)(x)
    ab.jit(lambda: outer.__setitem__(..., 2))()
    assert (x.tolist(), outer.tolist()) == ([1, 0], [2, 2])
    with pytest.raises(ab.errors.TracingError, match="outer"):
        ab.trace(lambda: outer.__setitem__(..., 3))
    assert outer.tolist() == [2, 2]


def test_reading_a_traced_value_names_both_lines():
    def f(x):
        positive = x > 0
        return x if positive else -x

    first = f.__code__.co_firstlineno
    pattern = rf"test_jit\.py:{first + 2}: `if`.*bool\[\] traced at .*test_jit\.py:{first + 1}"
    with pytest.raises(ab.errors.TracingError, match=pattern):
        ab.jit(f)(ab.asarray(1.0))


def test_an_unused_index_out_of_range_still_raises():
    with pytest.raises(ab.errors.IndexingError, match="index 5"):
        ab.jit(lambda x, i: (x[i], x)[1])(ab.ones(2), ab.asarray([5]))


def test_a_class_is_static_until_it_is_registered():
    @dataclasses.dataclass
    class Layer:
        w: ab.Tensor

        @ab.jit
        def apply(self, x):
            return self.w * x

    with pytest.raises(ab.errors.ArgumentError, match=r"tree\.register"):
        Layer(ab.asarray(2)).apply(3)
    ab.tree.register(Layer, lambda layer: ([layer.w], None), lambda _, children: Layer(*children))
    assert [Layer(ab.asarray(w)).apply(3).item() for w in (2, 4)] == [6, 12]
    with pytest.raises(ab.errors.TracingError, match="changed copy"):
        ab.jit(lambda layer: setattr(layer, "w", layer.w + 1))(Layer(ab.asarray(2)))


def test_a_traced_function_runs_on_any_backend_and_checks_its_arguments():
    f = ab.trace(lambda d, power: [d["x"] ** power + ab.ones(1), None], {"x": VECTOR}, 3)
    for name in ("numpy", "torch:cpu"):
        y, nothing = f({"x": ab.asarray([2.0], device=name)}, 3)
        assert (y.tolist(), y.device.name, nothing) == ([9], name, None)
    assert f({"x": [1, 2]}, 3)[0].tolist() == [2, 9]
    for args in [({"x": ab.ones(1)}, 2), ({"y": ab.ones(1)}, 3), (ab.ones(1),)]:
        with pytest.raises(ab.errors.ArgumentError):
            f(*args)
    with pytest.raises(ab.errors.DTypeError, match="float64"):
        f({"x": np.ones(1)}, 3)


def test_a_name_stays_text_in_generated_code():
    graph = ab.context("graph")
    x = graph.add_parameter(ab.TensorSpec(("n'); 1/0 #",), ab.int64))
    f = graph.finalize([x], name="f():\n 1/0 #\0'\"")
    assert f(ab.arange(2)).tolist() == [0, 1]


def test_a_long_chain_needs_no_recursion():
    def f(x):
        for _ in range(3000):
            x = x + x * 2**-20
        return x

    x = ab.asarray(1.0, dtype=ab.float64)
    assert ab.jit(ab.grad(f))(x).item() == pytest.approx((1 + 2**-20) ** 3000)


@pytest.mark.parametrize("nodes", [1, 2, 3, 7])
def test_a_graph_may_be_cut_into_functions_anywhere(nodes, monkeypatch):
    def f(x, unused):
        w, v = ab.linalg.eigh(x * np.eye(2, dtype="f4"))
        early = x + 1
        return x, early, ab.grad(lambda x: ab.sum(x**3 * w))(x), abs(v), early

    monkeypatch.setattr("abstract_api._compiler.emit.python._STEPS_PER_FUNCTION", nodes)
    found = [y.tolist() for y in ab.jit(f)(ab.asarray([1.0, 2.0]), ab.ones(1))]
    assert found == [[1, 2], [2, 3], [3, 24], [[1, 0], [0, 1]], [2, 3]]


def test_a_function_that_is_dropped_is_freed():
    f = ab.trace(lambda x: ab.sum(x * np.ones(3)), VECTOR)
    ab.grad(f)(ab.ones(3))
    f(ab.ones(3))
    alive = weakref.ref(f)
    del f
    gc.collect()
    assert alive() is None
