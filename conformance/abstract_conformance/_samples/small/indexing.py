"""Samples of slicing, gathering and scattering."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

from abstract_api import errors
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples import exact, numbers
from abstract_conformance._samples.inputs import awkward, ordinary, unless_half
from abstract_conformance._samples.sample import Sample, samples
from abstract_conformance._samples.small.manipulation import moving

# A selection is the shape of the result, and where in `x` each of its elements comes from.
Selection = tuple[exact.Index, Callable[..., exact.Index]]

_BASIC: dict[str, Selection] = {
    "::-1, 1:, None": ((3, 3, 1, 2), lambda a, b, _, c: (2 - a, b + 1, c)),
    "1": ((4, 2), lambda b, c: (1, b, c)),
    "-1, -4, 0": ((), lambda: (2, 0, 0)),
    "..., 1": ((3, 4), lambda a, b: (a, b, 1)),
    "None, 0, ::-2": ((1, 2, 2), lambda _, b, c: (0, 3 - 2 * b, c)),
    "-9:9:2, 2:0:-1": ((2, 2, 2), lambda a, b, c: (2 * a, 2 - b, c)),
    "2:1": ((0, 4, 2), lambda a, b, c: (a, b, c)),
    "9::-1, :-1, 0": ((3, 3), lambda a, b: (2 - a, b, 0)),
    ": x.shape[1] - 5, x.shape[0]": ((2, 2), lambda a, c: (a, 3, c)),
}

_I, _J = [2, -1, 0, 2], [[1], [0]]
_ADVANCED: dict[str, Selection] = {
    f"{_I}": ((4, 4, 2), lambda i, b, c: (_I[i], b, c)),
    f"{_I}, {_J}": ((2, 4, 2), lambda j, i, c: (_I[i], _J[j][0], c)),
    f"::-1, {_I}": ((3, 4, 2), lambda a, i, c: (2 - a, _I[i], c)),
    f"{_I}, 1:, {_J}": ((2, 4, 3), lambda j, i, b: (_I[i], b + 1, _J[j][0])),
    "1, :, [1, 1, 0]": ((3, 4), lambda i, b: (1, b, [1, 1, 0][i])),
    "None, ..., [1], 0": ((1, 3, 1), lambda _, a, i: (a, 1, 0)),
    "ab.asarray(1, dtype=ab.uint8)": ((4, 2), lambda b, c: (1, b, c)),
    # A backend may hold a 0-d result differently from a 0-d array that it was given.
    "-ab.asarray(1)": ((4, 2), lambda b, c: (2, b, c)),
    "[]": ((0, 4, 2), lambda a, b, c: (a, b, c)),
}

_X = (3, 4, 2)
_BAD_BASIC = ["3", "0, -5", "0, 0, 0, 0", "..., ...", "::0", "0.5", "'a':"]
_BAD_ADVANCED = ["[3]", ":, [0, -5]", "[9], :0", "[0.5]", "[2**63]"]


def _selected(selection: Selection) -> Callable[[HostArray], HostArray]:
    shape, origin = selection
    return lambda x: exact.build(shape, lambda i: x[origin(*i)])


def _updated(selection: Selection, combine: Callable[[Any, Any], Any]) -> Callable[..., HostArray]:
    shape, origin = selection

    def reference(x: HostArray, y: HostArray) -> HostArray:
        result = x.copy()
        for i in exact.positions(shape):
            result[origin(*i)] = combine(result[origin(*i)], y[exact.stretched(y.shape, i)])
        return result

    return reference


for _get, _set, _keys, _bad in [
    ("slice", "update_slice", _BASIC, _BAD_BASIC),
    ("gather", "scatter", _ADVANCED, _BAD_ADVANCED),
]:
    moving(
        _get,
        *((f"x[{key}]", [_X], _selected(selection)) for key, selection in _keys.items()),
        *((f"x[{key}]", [_X], errors.IndexingError) for key in _bad),
    )
    moving(
        _set,
        *(
            (f"x.at[{key}].set(y)", [_X, shape], _updated(selection, lambda old, new: new))
            for key, selection in _keys.items()
            for shape in {selection[0]: None, selection[0][-1:]: None}
        ),
        *((f"x.at[{key}].set(y)", [_X, ()], errors.IndexingError) for key in _bad),
        (f"x.at[{next(iter(_keys))}].set(y)", [_X, (5,)], errors.ShapeError),
    )

moving(
    "update_slice",  # Where all is replaced, the result must still be whole, and its own.
    *(("x.at[...].set(y)", [shape] * 2, lambda x, y: y) for shape in [(), (3, 2)]),
    ("x.at[:].set(y)", [(3, 2), (2,)], lambda x, y: exact.build((3, 2), lambda i: y[i[1:]])),
)
moving(
    "slice",
    ("ab.flip(x)", [(5, 6)], _selected(((5, 6), lambda a, b: (4 - a, 5 - b)))),
    ("x[...]", [()], lambda x: x),
    ("ab.split(x, 2, axis=1)[1]", [(2, 4)], _selected(((2, 2), lambda a, b: (a, b + 2)))),
    ("ab.split(x, [1, 3])[1]", [(4,)], _selected(((2,), lambda a: (a + 1,)))),
)
moving(
    "unstack",
    ("ab.unstack(x, axis=1)[2]", [(9, 3)], _selected(((9,), lambda a: (a, 2)))),
    symbolic=False,
)


@samples("gather")
def _take(dtype: DType) -> Iterator[Sample]:
    x = ordinary((2, 3), dtype)
    for index_dtype in dt.in_order(dt.INTEGRAL) if dtype is dt.float32 else [dt.int64]:
        i = exact.typed([[2, 0], [1, 1]], index_dtype)
        yield Sample(
            "ab.take(x, i, axis=1)",
            {"x": x, "i": i},
            lambda x, i: exact.build((2, 2, 2), lambda k: x[k[0], i[k[1:]]]),
            dtype,
            smooth=True,
        )
        yield Sample(
            "ab.take_along_axis(x, i, axis=1)",
            {"x": x, "i": i},
            lambda x, i: exact.build((2, 2), lambda k: x[exact.replaced(k, 1, i[k])]),
            dtype,
            smooth=True,
        )
        beyond = exact.typed([[dt.integer_range(index_dtype)[1]]], index_dtype)
        yield Sample(
            "ab.take_along_axis(x, i, axis=1)", {"x": x, "i": beyond}, errors.IndexingError
        )
    yield Sample("x[[0]]", {"x": ordinary((0, 2), dtype)}, errors.IndexingError)
    yield Sample("x[[0, 1], [0, 1, 2]]", {"x": x}, errors.IndexingError)


def _accumulating(
    method: str, dtypes: frozenset[DType], combine: Callable[[Any, Any], Any]
) -> None:
    @samples(f"scatter_{method}", dtypes)
    def generate(dtype: DType) -> Iterator[Sample]:
        ulps = unless_half(dtype, 4) if method == "add" else 0
        x = ordinary(_X, dtype)
        for key, selection in [*_ADVANCED.items(), ("1", _BASIC["1"])]:
            inputs = {
                "x": x,
                "y": ordinary(selection[0], dtype, 1, (2.5, 4.5) if method == "max" else (-2, 2)),
            }
            reference = _updated(selection, combine)
            yield Sample(
                f"x.at[{key}].{method}(y)",
                inputs,
                reference,
                dtype,
                ulps=ulps,
                scale=4,
                smooth=True,
            )
        values = awkward(dtype)
        code = f"x.at[ab.arange(x.shape[0])].{method}(y)"
        yield Sample(
            code, {"x": values, "y": values[::-1]}, exact.each(combine), dtype, signed_zeros=False
        )
        yield Sample(f"x.at[[3]].{method}(1)", {"x": x}, errors.IndexingError)


_accumulating("add", dt.NUMERIC, operator.add)
_accumulating("max", dt.REAL, numbers.extreme(max))
