"""Handing graphs to a library's compiler that works by tracing a function of its arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from abstract_api._array.index.gathering import check_indices
from abstract_api._core.op_record import Effect
from abstract_api._dispatch.executors import PartialExecutor, Program
from abstract_api._dispatch.immediate import Kernel
from abstract_api._dispatch.laziness import lazy_state
from abstract_api._eager.deferred_errors import DeferredIndexErrors
from abstract_api._support.spans import compiling

if TYPE_CHECKING:
    from abstract_api._compiler.ir import Step

_checked: ContextVar[dict[object, tuple[Any, Any]]] = ContextVar("abstract_api.checked")
"""Each index that the current trace has checked, and what it became. None is checked twice."""


class TracingExecutor(PartialExecutor):
    """An executor made of `compile`, such as `mx.compile`, and its array library `xp`.

    The compiler is given no control flow, prints or collectives, and no step that it `lacks`, such
    as one whose kernel reads values. It gets the runs of steps between those, and their bodies.
    """

    def __init__(
        self,
        compile: Callable[[Kernel], Kernel],
        xp: Any,
        lacks: Callable[[Step], bool] = lambda step: False,
    ) -> None:
        def is_left(step: Step) -> bool:
            return bool(step.op.driver or step.op.effect is Effect.ORDERED or lacks(step))

        super().__init__(self._compile_program, is_left)
        self._compile = compile
        self._errors = DeferredIndexErrors(xp)

    def in_range(
        self, shape: Sequence[int], indices: Sequence[Any], *, from_end: bool = True
    ) -> Sequence[Any]:
        """`check_indices` for a kernel that may be traced. Index with the arrays that it gives.

        In a trace they are moved into range, and the compiled function raises the error.
        """
        if not lazy_state.is_traced:
            check_indices(shape, list(map(np.asarray, indices)), from_end=from_end)
            return indices
        checked, found = _checked.get(), []
        for index, size in zip(indices, shape, strict=False):
            if (key := (id(index), size, from_end)) not in checked:
                checked[key] = index, self._errors.in_range(index, size, from_end=from_end)
            found.append(checked[key][1])
        return found

    def _compile_program(self, program: Program) -> Kernel:
        count, errors = len(program.outputs), self._errors

        def traced(*arrays: Any) -> list[Any]:
            before, lazy_state.is_traced = lazy_state.is_traced, True
            token = _checked.set({})
            try:
                with compiling(program.name), errors.apart():
                    results, outcome = program.run(*arrays), errors.take()
            finally:
                _checked.reset(token)
                lazy_state.is_traced = before
            return [*results] if outcome is None else [*results, outcome]

        compiled = self._compile(traced)

        def run(*arrays: Any) -> tuple[Any, ...]:
            results = compiled(*arrays)
            if len(results) > count:
                errors.check(results[count])
            return tuple(results[:count])

        return run
