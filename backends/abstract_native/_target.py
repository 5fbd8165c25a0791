"""Which ops become machine code, which are decomposed first, and which stay the backend's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abstract_api.backend import ImmediateContext, Signature, dtypes as dt, ir
from abstract_native._codegen.elements import TABLES
from abstract_native._plan import translation  # noqa: F401 - it gathers the rules
from abstract_native._plan.linalg import LARGEST_ORDER
from abstract_native._plan.ops import RULES
from abstract_native._plan.sorting import LONGEST_SORT

# They only move elements, so any dtype will do.
_MOVERS = frozenset(["concat", "copy", "full", "gather", "scatter", "update_slice", "where"])
# Their decompositions sort, factorise or take many passes, and a backend's kernel does better.
_BETTER_WHOLE = frozenset(
    ["cofactors", "eigvalsh", "linear_recurrence", "lu", "pinv", "svdvals", "true_first"]
)


_DECOMPOSED = ""
"""In place of a reason: the op is not native, but the ops that it decomposes into may be."""


class NativeTarget(ir.Target):
    def __init__(self, backend: ImmediateContext) -> None:
        self._backend = backend
        self.why_not_native = functools.cache(self._why_not_native)
        self._kernel = functools.cache(backend.kernel)

    def keeps(self, signature: Signature) -> bool:
        reason = self.why_not_native(signature)
        return reason is None or (reason != _DECOMPOSED and self._kernel(signature) is not None)

    def _why_not_native(self, signature: Signature) -> str | None:
        """None if the op is native. Otherwise why the backend runs it, or `_DECOMPOSED`."""
        op, specs = signature.op, signature.inputs + signature.outputs
        if signature.functions:
            return None if op.regions else _DECOMPOSED
        if self._backend.is_overridden(signature):
            return "a plugin has the kernel"
        if not self._backend.dtypes.issuperset(spec.dtype for spec in specs):
            return "the backend lacks the dtype"
        if op.rearranges or op.name == "copy":
            return None
        if any(0 in spec.shape for spec in specs):
            return None if op.name in ("concat", "full", "iota") else "it has an empty array"
        if op.name in _MOVERS:
            return None
        if any(spec.dtype in dt.COMPLEX for spec in specs):
            return "it is complex"
        if op.name in ("astype", "bitcast") or op.name in TABLES[signature.dtype]:
            return None
        if op.widens and any(spec.dtype in dt.HALF for spec in signature.inputs):
            return _DECOMPOSED
        if op.name in RULES:
            return self._why_not_planned(signature)
        is_decomposed = op.decomposition and op.name not in _BETTER_WHOLE and op.plugin is None
        return _DECOMPOSED if is_decomposed else "there is no native code for it"

    def _why_not_planned(self, signature: Signature) -> str | None:
        op = signature.op
        if signature.dtype in dt.HALF:
            return "it is on 16-bit floats"
        if op.capability and op.capability not in self._backend.capabilities:
            return f"the backend lacks {op.capability}"
        if op.capability or op.name == "solve_triangular":
            order = max(n for spec in signature.inputs for n in spec.shape[-2:])
            return "its matrices are large" if order > LARGEST_ORDER else None
        if op.name == "argsort":
            length = signature.inputs[0].shape[signature.params["axis"]]
            return "its rows are long" if length > LONGEST_SORT else None
        return None

    def host_function(self, step: ir.Step) -> Callable[..., Sequence[Any]] | None:
        """For a step that the backend runs, its kernel as a function of NumPy arrays."""
        if self.why_not_native(step.signature) is None:
            return None
        backend, kernel, multiple = self._backend, self._kernel(step.signature), step.op.multiple
        assert kernel is not None
        kernel = backend.guard(kernel)
        # The arrays last only for the call, and a plugin's kernel or a print may keep them.
        is_ours = step.signature.is_pure and not (
            step.op.plugin or backend.is_overridden(step.signature)
        )
        lent = np.asarray if is_ours else np.array

        def run(*arrays: Any) -> list[Any]:
            results = kernel(*[backend.constant(lent(x)).native for x in arrays])  # type: ignore[attr-defined]
            return list(map(backend.to_numpy, results if multiple else [results]))

        return run
