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


def _summary(results: Tensors, device: AbstractContext) -> Tensor:
    """A row for each floating result: some of its elements, and the mean size of all."""
    floating = _floating(results)
    if not floating:
        return xp.zeros((0, _SAMPLES + 1), dtype=dt.float32, device=device)
    dtype = xp.result_type(*floating, dt.float32)
    rows = []
    for y in floating:
        flat = xp.astype(xp.reshape(y, (-1,)), dtype, copy=False)
        places = np.linspace(0, len(flat) - 1, _SAMPLES).round().astype(np.int64)
        size = xp.mean(xp.abs(flat), keepdims=True)
        rows.append(xp.concat([xp.take(flat, xp.asarray(places, device=device)), size]))
    return xp.stack(rows)


def _check(name: str, results: Tensors, first: Tensor) -> None:
    """Raise unless `results` are like those that have the summary `first`."""
    before, now = np.asarray(first), np.asarray(_summary(results, first.device))
    tolerance = max([_TOLERANCE, *(4 * xp.finfo(y.dtype).eps for y in _floating(results))])
    scale = np.max(np.abs(before), axis=1, keepdims=True, initial=0, where=np.isfinite(before))
    if now.shape != before.shape or not np.allclose(now, before, 0, tolerance * scale, True):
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

    saved = 1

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
