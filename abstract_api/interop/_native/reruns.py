"""Procedures whose Python runs again for a derivative, perhaps long after the call.

By then what the function closes over may have changed, as the variable of a loop does. So a small
summary of the first results is kept, and later ones are compared with it.
"""

from __future__ import annotations

from itertools import compress

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.rules import or_zeros
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.interfaces import AbstractContext
from abstract_api._dispatch.scope import Scope
from abstract_api._foreign.procedure import Flags, Procedure, Specs, scattered, staged
from abstract_api._transforms.base.higher_order import Tensors
from abstract_api.errors import TracingError, UnsupportedError

_SAMPLES = 32
# Two runs may round differently, as a gradient's kernels are not always the plain ones.
_TOLERANCE = 1e-3


def _floating(results: Tensors) -> Tensors:
    return [y for y in results if y.dtype in dt.FLOATING and y.size]


def _sample(y: Tensor) -> Tensors:
    """Some elements of `y`, and the mean size of all."""
    flat = xp.reshape(y, (-1,))
    step = len(flat) // _SAMPLES | 1  # An odd step seldom stays in one column.
    return [flat[::step], xp.mean(xp.abs(flat), keepdims=True)]


def _summary(results: Tensors, device: AbstractContext) -> Tensor:
    """The samples of the floating results, end to end."""
    parts = [part for y in _floating(results) for part in _sample(y)]
    return xp.concat(parts) if parts else xp.zeros(0, device=device)


def _agrees(results: Tensors, summary: Tensor) -> bool:
    rest = np.asarray(summary).astype(np.complex128)
    for y in _floating(results):
        now = np.asarray(xp.concat(_sample(y))).astype(np.complex128)
        before, rest = rest[: len(now)], rest[len(now) :]
        scale = np.max(np.abs(before), initial=0, where=np.isfinite(before))
        margin = scale * max(_TOLERANCE, 4 * xp.finfo(y.dtype).eps)
        if len(before) < len(now) or not np.allclose(now, before, 0, margin, equal_nan=True):
            return False
    return not len(rest)


def _check(name: str, results: Tensors, summary: Tensor) -> None:
    if not _agrees(results, summary):
        raise UnsupportedError(
            f"{name} was run again for a derivative, and gave other results. What it closes over "
            "has changed since it was called: pass that as an argument."
        )


class Rerun(Procedure):
    """A procedure for one call, which keeps the summary itself."""

    _first: Tensor | None = None

    def __call__(self, *inputs: Tensor) -> Tensors:
        results = super().__call__(*inputs)
        try:
            values = [Tensor(y.handle.value(self.name)) for y in _floating(results)]
        except TracingError:
            return results
        with Scope(None, self.device):
            if self._first is None:
                self._first = _summary(values, self.device)
            else:
                _check(self.name, values, self._first)
        return results


class Summarized(Procedure):
    """A procedure for many calls. Each gives its summary as a last result, for the pullback."""

    def __init__(self, plain: Procedure) -> None:
        def with_summary(*results: Tensor) -> Tensors:
            return [*results, _summary(results, plain.device)]

        def outputs() -> Specs:
            return staged(plain.name, with_summary, plain.outputs, plain.device)[0].output_specs

        def run(*inputs: Tensor) -> Tensors:
            return with_summary(*plain(*inputs))

        super().__init__(plain.name, run, plain.inputs, plain.device, outputs)
        self._plain = plain

    @property
    def floating(self) -> list[bool]:
        return [*self._plain.floating, False]

    def pullback(self, wanted: Flags, given: Flags) -> Procedure:
        count = len(self.inputs)

        def run(*tensors: Tensor) -> Tensors:
            inputs, first, cotangents = tensors[:count], tensors[count], tensors[count + 1 :]
            results, pullback = self._plain.record(inputs, wanted)
            with Scope(None, self.device):
                *values, summary = [Tensor(y.handle.value(self.name)) for y in (*results, first)]
                _check(self.name, values, summary)
            found = pullback(scattered(cotangents, given[:-1]))
            return list(compress(map(or_zeros, found, inputs), wanted))

        inputs = *self.inputs, self.outputs[-1], *compress(self.outputs, given)
        return self._derived("vjp", run, inputs, lambda: compress(self.inputs, wanted))
