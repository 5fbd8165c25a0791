"""Running a scan in Python, on a backend's own arrays.

It goes by chunks of rows, so that a long one holds few small arrays at a time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from abstract_api._array.creation import FULL
from abstract_api._array.index.slicing import SLICE
from abstract_api._array.shape.joining import CONCAT
from abstract_api._array.shape.manipulation import RESHAPE
from abstract_api._core.consuming import Consuming
from abstract_api._core.op_record import OpRecord, Signature
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._dispatch.immediate import ImmediateContext, Kernel
from abstract_api._dispatch.laziness import TURNS_BETWEEN_EVALUATIONS, evaluating
from abstract_api.errors import UnsupportedError

_ROWS = 2048


def drive_scan(signature: Signature, context: ImmediateContext) -> Kernel:
    """The kernel of a scan, for a backend that has none."""
    params = signature.params
    count, length = params["carries"], int(params["length"])
    end, order = count + params["sequences"], -1 if params["reverse"] else 1
    chunks = [range(start, min(start + _ROWS, length)) for start in range(0, length, _ROWS)]
    sequences = [_Rows(spec, chunks, context) for spec in signature.inputs[count:end]]
    stacks = [_Rows(spec, chunks, context) for spec in signature.outputs[count:]]

    def run(arrays: list[Any]) -> Any:
        xs, constants = arrays[count:end], arrays[end:]
        del arrays[count:]  # Nothing else here holds the carry, so the body may write to it.
        body: Any = length and signature.compile_region("body", context).consume
        turns = [body] * (TURNS_BETWEEN_EVALUATIONS - 1) + [evaluating(context.evaluate, body)]
        done = []
        for chunk in chunks[::order]:
            columns = [each.split(x, chunk)[::order] for each, x in zip(sequences, xs, strict=True)]
            inputs = zip(*columns, strict=True) if columns else itertools.repeat((), len(chunk))
            rows = []
            for turn, x in zip(itertools.cycle(turns), inputs):
                arrays += *x, *constants
                arrays[:] = turn(arrays)
                if stacks:
                    rows.append(arrays[count:])
                    del arrays[count:]
            done.append(
                [each.stack([row[i] for row in rows[::order]]) for i, each in enumerate(stacks)]
            )
        return *arrays, *(
            each.join([ys[i] for ys in done[::order]]) for i, each in enumerate(stacks)
        )

    return Consuming(run)


class _Rows:
    """Takes apart, or puts together, an array of `spec` by chunks of its rows."""

    def __init__(
        self, spec: TensorSpec, chunks: Sequence[range], context: ImmediateContext
    ) -> None:
        self._spec, self._chunks, self._context = spec, chunks, context
        self._kernel = functools.lru_cache(8)(self._find)

    def split(self, x: Any, chunk: range) -> Sequence[Any]:
        if len(self._chunks) > 1:
            x = self._find(SLICE, (self._spec,), key=slice(chunk.start, chunk.stop))(x)
        return self._context.unstack(x, self._with_rows(len(chunk)))

    def stack(self, rows: Sequence[Any]) -> Any:
        row = self._with_rows(1)
        widen = self._kernel(RESHAPE, (spec_of(row.shape[1:], row.dtype),), shape=row.shape)
        join = evaluating(self._context.evaluate, self._kernel(CONCAT, (row,) * len(rows)), False)
        return join(*map(widen, rows))

    def join(self, parts: Sequence[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        if not parts:
            return self._kernel(
                FULL, (), shape=self._spec.shape, fill_value=0, dtype=self._spec.dtype
            )()
        return self._kernel(CONCAT, tuple(self._with_rows(len(c)) for c in self._chunks))(*parts)

    def _with_rows(self, count: int) -> TensorSpec:
        return spec_of((count, *self._spec.shape[1:]), self._spec.dtype)

    def _find(self, op: OpRecord, specs: tuple[TensorSpec, ...], **attrs: Any) -> Kernel:
        found = self._context.kernel(op.resolve(specs, op.bind(attrs)))
        if found is None:
            dtype = self._spec.dtype
            message = f"scan: {self._context.name} has no {op.name} for {dtype}"
            raise UnsupportedError(message, op=op.name, dtype=dtype.name)
        return found
