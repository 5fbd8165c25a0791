import numpy as np
import pytest

import abstract_api as ab

pytestmark = pytest.mark.usefixtures("device")
X = np.arange(24).reshape(2, 3, 4)


@pytest.mark.parametrize("out_axis", [0, 1, -1])
@pytest.mark.parametrize("in_axis", [0, 1, -1])
def test_any_axis_is_mapped_and_placed(in_axis, out_axis, mode):
    found = mode(ab.vmap(lambda x: x[::-1] * x[0], in_axis, out_axis))(X)
    expected = np.stack([x[::-1] * x[0] for x in np.moveaxis(X, in_axis, 0)], out_axis)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_axes_are_trees_and_keywords_are_mapped(mode):
    def f(d, scale, *, shift, note):
        return {"y": d["a"] * d["b"][0] * scale + shift, "shared": d["b"][1], "n": 1}, note

    axes = [{"a": 1, "b": None}, None], ({"y": 0, "shared": None, "n": 0}, None)
    d = {"a": X[0], "b": (X[0, :, 0], ab.asarray(7))}
    found, note = mode(ab.vmap(f, *axes))(d, 2, shift=X[1, 0], note="text")
    assert found["y"].tolist() == [
        [2 * a * 4 * i + 12 + j for i, a in enumerate(X[0, :, j])] for j in range(4)
    ]
    assert (found["shared"].item(), found["n"].tolist(), note) == (7, [1] * 4, "text")


def test_nested_maps_and_outer_lanes(mode):
    table = mode(ab.vmap(lambda a: ab.vmap(lambda b: 10 * a + b)(ab.arange(3))))(ab.arange(2))
    assert table.tolist() == [[0, 1, 2], [10, 11, 12]]


def test_no_lanes_and_no_mapped_argument(mode):
    assert mode(ab.vmap(lambda x: ab.sort(x)[ab.argmax(x)]))(ab.ones((0, 3))).shape == (0,)
    assert mode(ab.vmap(lambda: ab.ones(1), axis_size=2))().tolist() == [[1], [1]]


def test_the_function_runs_once_and_the_graph_does_not_grow_with_the_lanes():
    calls = []
    f = ab.vmap(lambda x, i: calls.append(1) or ab.searchsorted(x, x[i]) * x @ x)
    graphs = [ab.trace(f, ab.TensorSpec((n, 5)), ab.TensorSpec((n,), ab.int8)) for n in (2, 900)]
    assert (len(calls), len(graphs[0].operations)) == (2, len(graphs[1].operations))


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: ab.vmap(ab.add)(X, X[0]), ab.errors.ShapeError, r"\[2, 3\]"),
        (lambda: ab.vmap(ab.add)(X, 1), ab.errors.ShapeError, "None in in_axes"),
        (lambda: ab.vmap(ab.sin, axis_size=5)(X), ab.errors.ShapeError, r"\[5, 2\]"),
        (lambda: ab.vmap(ab.sin, 3)(X), ab.errors.AxisError, "axis 3"),
        (lambda: ab.vmap(ab.sin, 0, 3)(X), ab.errors.AxisError, "axis 3"),
        (lambda: ab.vmap(ab.sin, "0")(X), ab.errors.ArgumentError, "must be an int"),
        (lambda: ab.vmap(ab.add, (0,))(X, X), ab.errors.ArgumentError, "in_axes"),
        (lambda: ab.vmap(ab.sin, None)(X), ab.errors.ArgumentError, "axis_size"),
        (lambda: ab.vmap(ab.sin, 0, None)(X), ab.errors.ArgumentError, "out_axes is None"),
        (lambda: ab.vmap(lambda x: 1 if x.sum() else 0)(X), ab.errors.TracingError, "ab.cond"),
        (lambda: ab.vmap(lambda x: x[x > 3])(X), ab.errors.TracingError, "depends on the data"),
    ],
)
def test_bad_input_names_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
