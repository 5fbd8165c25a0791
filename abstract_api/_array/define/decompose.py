"""Rewriting one op as others, for a context that lacks its kernel or its rule."""

from __future__ import annotations

from typing import Any

from abstract_api._array.conversion import ASTYPE
from abstract_api._array.define.op import wrap
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import without_default
from abstract_api._core.interfaces import AbstractContext, Handles
from abstract_api._core.op_record import Signature
from abstract_api._core.shapes import collect_equalities, unify
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import Scope, dispatch, restoring_scope
from abstract_api._dispatch.transform import TransformContext
from abstract_api._support.counters import DECOMPOSITIONS
from abstract_api.errors import BackendError, UnsupportedError
from abstract_api.rtti import dyn_cast, isa


def promote_inputs(context: AbstractContext, signature: Signature, inputs: Handles) -> Handles:
    """`inputs` cast, by `context`, to the dtypes that the op works in."""
    return tuple(
        handle if handle.spec is spec else _cast(context, handle, spec.dtype)
        for handle, spec in zip(inputs, signature.inputs, strict=True)
    )


def _cast(context: AbstractContext, handle: Any, dtype: dt.DType) -> Any:
    return context.execute(ASTYPE, (handle,), ASTYPE.bind({"dtype": dtype}))[0]


def decompose(
    context: AbstractContext, signature: Signature, inputs: Handles, lacking: str
) -> Handles:
    """Give `context` other ops that compute this one. The inputs are already promoted.

    16-bit floats go by way of float32, so that a result is rounded only once. `lacking` says why
    the op is being rewritten, for the error if it cannot be.
    """
    op = signature.op
    device = inputs[0].device if inputs else context.device
    with Scope(dyn_cast(context, TransformContext), device):
        if op.widens and any(spec.dtype in dt.HALF for spec in signature.inputs):
            return _by_float32(context, signature, inputs)
        rule = op.by_parts if op.by_parts and signature.dtype in dt.COMPLEX else op.decomposition
        if rule is None:
            message = f"{op.name} on {signature.dtype}: {lacking}"
            if isa(context, TransformContext):  # A transform lacks a rule, not a kernel.
                raise UnsupportedError(message)
            raise UnsupportedError(message, op=op.name, dtype=signature.dtype.name)
        results = without_default(rule, *map(wrap, inputs), **signature.params)
        if op.plugin is not None:
            _check_results(signature, list(results) if op.multiple else [results])
        return tuple(x.handle for x in results) if op.multiple else (results.handle,)


def _check_results(signature: Signature, results: list[Any]) -> None:
    """Raise if a plugin's decomposition contradicts its inference, which a graph relies on."""

    def fits(x: Any, spec: TensorSpec) -> bool:
        if not isinstance(x, Tensor) or x.dtype is not spec.dtype or x.ndim != len(spec.shape):
            return False
        return None not in map(unify, x.shape, spec.shape)

    with collect_equalities():
        if len(results) == len(signature.outputs) and all(map(fits, results, signature.outputs)):
            return
    found = (x.spec if isinstance(x, Tensor) else type(x).__name__ for x in results)
    raise BackendError(
        f"{signature.op.name}: its decomposition gives {', '.join(map(str, found))}, but its "
        f"`shape` and `dtype` say {', '.join(map(str, signature.outputs))}"
    )


@restoring_scope
def decompose_for(
    backend: AbstractContext, context: AbstractContext, signature: Signature, inputs: Handles
) -> Handles:
    """`decompose` an op that `backend` has no kernel for, and count that."""
    op = signature.op
    results = decompose(context, signature, inputs, f"{backend.name} has no kernel for it")
    if not signature.functions and not op.needs_no_kernel:
        DECOMPOSITIONS.add(1, backend.name, op.name)
    return results


def _by_float32(context: AbstractContext, signature: Signature, inputs: Handles) -> Handles:
    op, attrs = signature.op, signature.attrs
    wide = tuple(_cast(context, h, dt.float32) if h.dtype in dt.HALF else h for h in inputs)
    if attrs.get("dtype") in dt.HALF:
        attrs = op.bind({**attrs, "dtype": dt.float32})
    return tuple(
        handle if handle.dtype is spec.dtype else _cast(context, handle, spec.dtype)
        for handle, spec in zip(dispatch(op, wide, attrs), signature.outputs, strict=True)
    )
