"""What a backend's `Buffers` promise. The library uses them only on arrays larger than samples."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_api.backend import OPS, HostArray, count_references
from abstract_conformance._checks.compare import require, require_equal
from abstract_conformance._checks.interfaces import Workbench, rule

_SHAPE = (300, 1000)


def _large() -> HostArray:
    return (np.arange(np.prod(_SHAPE), dtype=np.float32) % 251).reshape(_SHAPE)


def _require_value(x: Any, expected: HostArray, what: str) -> None:
    require(np.array_equal(np.asarray(x), expected), f"{what} has the wrong value")


def _native(x: ab.Tensor) -> Any:
    return x.handle.native  # type: ignore[attr-defined]


@rule("eager")
def buffers_call_no_shared_array_exclusive(w: Workbench) -> None:
    if (buffers := w.host.buffers) is None:
        return
    owner = _large()
    borrowed = ab.asarray(owner, device=w.host)
    if np.shares_memory(np.asarray(borrowed), owner):
        require(not buffers.is_exclusive(_native(borrowed)), "is_exclusive: true of a user's array")
    whole = borrowed + borrowed
    references = count_references(_native, whole)
    part = whole[1:]
    if np.shares_memory(np.asarray(whole), np.asarray(part)):
        require(not buffers.is_exclusive(_native(part)), "is_exclusive: true of a view")
        # The library counts references itself, so it sees a view that holds one.
        is_seen = references is None or count_references(_native, whole) != references
        require(
            is_seen or not buffers.is_exclusive(_native(whole)),
            "is_exclusive: true of an array that has a view",
        )


@rule("eager")
def buffers_fill_the_array_that_they_are_given(w: Workbench) -> None:
    if (buffers := w.host.buffers) is None:
        return
    spec = ab.TensorSpec(_SHAPE, ab.float32)
    empty = w.host.to_numpy(buffers.empty(spec))
    require_equal((empty.dtype, empty.shape), (np.float32, _SHAPE), "what `empty` gives")
    a, b = _large(), _large()[::-1] + 1
    for name in ("add", "subtract", "multiply", "maximum", "minimum"):
        into = buffers.into(OPS[name].resolve((spec, spec), OPS[name].bind({})))
        for position in range(3) if into else ():
            arrays = [_native(ab.asarray(x, device=w.host, copy=True)) for x in (a, b, a)]
            result = w.host.guard(lambda *xs, f=into, i=position: f(*xs[:2], out=xs[i]))(*arrays)
            expected = [a, b, a]
            expected[position] = getattr(np, name)(a, b)
            what = f"`into` for {name}: with `out` {('as x', 'as y', 'apart')[position]},"
            _require_value(w.host.to_numpy(result), expected[position], f"{what} the result")
            for array, value, role in zip(arrays, expected, ("x", "y", "`out`"), strict=True):
                _require_value(w.host.to_numpy(array), value, f"{what} {role}")


@rule("eager")
def a_write_to_a_large_tensor_changes_no_other(w: Workbench) -> None:
    rows, doubled = [1, 5, 1], _large() * 2
    writes: list[tuple[Any, str, Any]] = [
        (slice(2, 4), "set", lambda x, key, value: x.__setitem__(key, value)),
        (rows, "set", lambda x, key, value: x.__setitem__(key, value)),
        (rows, "add", np.add.at),
        (rows, "max", np.maximum.at),
    ]
    for key, method, reference in writes:
        what = f"after .at[{key}].{method},"
        expected, owner = doubled.copy(), doubled.copy()
        reference(expected, key, 99)
        borrowed, own, viewed = (ab.asarray(x, device=w.host) for x in (owner, _large(), _large()))
        own, viewed = own + own, viewed + viewed
        view = viewed[1:]
        tensors = borrowed, own, viewed
        results = [getattr(x.at[key], method)(99) for x in tensors]
        _require_value(view, doubled[1:], f"{what} a view of the tensor")
        _require_value(owner, doubled, f"{what} the array that the tensor borrows")
        for x, result in zip(tensors, results, strict=True):
            _require_value(result, expected, f"{what} the result")
            _require_value(x, doubled, f"{what} the tensor")


@rule("eager")
def a_compiled_function_spares_what_is_held(w: Workbench) -> None:
    def f(x: Any) -> Any:
        y = x + x
        return y, (y * y - x) * y, -x + y

    owner = _large()
    x = ab.asarray(owner, device=w.host)
    own = x + x
    cases = (x, _large()), (own, _large() * 2), (own[::-1], _large()[::-1] * 2)
    ways = ab.jit(f), ab.jit(f, executor="python")
    for compiled, (given, value) in itertools.product(ways, cases):
        for found, expected in zip(compiled(given), f(value), strict=True):
            require(np.allclose(np.asarray(found), expected, 1e-5), "a result has the wrong value")
        _require_value(given, value, "the argument")
    _require_value(owner, _large(), "the array that an argument borrows")
