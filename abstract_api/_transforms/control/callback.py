"""Calling Python from a graph: `pure_callback` and `io_callback`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.define.inference import check_dtype
from abstract_api._array.define.op import define, device_of
from abstract_api._array.define.rules import ForwardStep
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import BOOL, DTYPE, SHAPE, AttrType
from abstract_api._core.default_float import default_dtype, default_float
from abstract_api._core.dims import Dim
from abstract_api._core.dtypes import DType
from abstract_api._core.host import HostArray, host_array, is_array
from abstract_api._core.op_record import Effect, Signature
from abstract_api._core.promotion import kind_rank
from abstract_api._core.shapes import Shape
from abstract_api._core.specs import spec_of
from abstract_api._dispatch.immediate import ImmediateContext, ImmediateTensorHandle, Kernel
from abstract_api._dispatch.scope import Scope, placement
from abstract_api._support import pytrees
from abstract_api._transforms.base.leaves import function_name, on_device
from abstract_api._transforms.control.debug_print import for_enabled_lanes
from abstract_api.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from abstract_api.rtti import cast


def pure_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Any:
    """`callback(*args, **kwargs)`, run with NumPy arrays for the tensors when those have values.

    `result_shape_dtypes` is a tree of `TensorSpec`s, or of tensors, that its result must fit. It
    works under `jit`, in loops, and lane by lane under `vmap`, whatever `vmap_method` is. A
    gradient may call it again. To differentiate it, wrap it in a `custom_jvp` or a `custom_vjp`.
    """
    return _call("pure_callback", callback, result_shape_dtypes, args, kwargs)


def io_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    ordered: bool = True,
    **kwargs: Any,
) -> Any:
    """`pure_callback`, for a function with effects. With None for its results, those are ignored.

    It is called exactly once for each time that the program gets there, in the order written.
    That holds whatever `ordered` is.
    """
    return _call("io_callback", callback, result_shape_dtypes, args, kwargs)


def _call(name: str, callback: Callable[..., Any], results: Any, args: Any, kwargs: Any) -> Any:
    subject = f"{name} of {function_name(callback)}"
    leaves, structure = pytrees.flatten_as_written((args, kwargs))
    wanted, shell = tree.flatten(results)
    if not all(getattr(x, "shape", None) is not None and hasattr(x, "dtype") for x in wanted):
        raise ArgumentError(
            f"{subject}: the results are described by TensorSpecs, not {results!r:.80}"
        )
    device = device_of(leaves)
    places = [i for i, x in enumerate(leaves) if is_array(x) or isinstance(x, Dim)]
    values = [on_device(leaves[i], device) for i in places]
    static = [None if i in places else x for i, x in enumerate(leaves)]

    floats = default_float()

    def flat(*arrays: HostArray) -> list[Any]:
        given = dict(zip(places, arrays, strict=True))
        positional, named = tree.unflatten(
            structure, (given.get(i, x) for i, x in enumerate(static))
        )
        with default_dtype(floats):
            result = callback(*positional, **named)
        try:
            return shell.flatten_up_to(result) if wanted else []
        except ValueError:
            raise ArgumentError(
                f"{subject} returned {result!r:.80}, not a tree like "
                f"{pytrees.format_structure(shell)}"
            ) from None

    flat.__name__ = subject
    found = CALLBACK.outputs(
        xp.asarray(True, device=device),
        *values,
        function=flat,
        shapes=[x.shape for x in wanted],
        dtypes=[x.dtype for x in wanted],
        pure=name == "pure_callback",
    )
    return shell.unflatten(found)


def _fitted(subject: str, value: Any, shape: Shape, dtype: DType) -> HostArray:
    """A result as its spec says. Floats may be rounded, but no number changes kind or wraps."""
    array = np.asarray(value)
    fault = f"{subject} returned a {array.dtype}{list(array.shape)} for a {spec_of(shape, dtype)}"
    if array.shape != shape:
        raise ShapeError(fault)
    if array.dtype.kind in "OSU" or kind_rank(dt.as_dtype(array.dtype)) > kind_rank(dtype):
        raise DTypeError(fault)
    return host_array(array.tolist() if dtype in dt.INTEGRAL else array, dtype).reshape(shape)


def _drive(signature: Signature, context: ImmediateContext) -> Kernel:
    function, shapes = signature.params["function"], signature.params["shapes"]

    def kernel(*arrays: Any) -> tuple[Any, ...]:
        enabled, *values = map(context.to_numpy, arrays)
        results = [np.zeros(spec.shape, spec.dtype.numpy) for spec in signature.outputs]
        for lane in np.argwhere(enabled):
            # It gets copies, which it may keep or change, and runs outside any transform.
            with Scope(None, placement()):
                found = function(*[np.array(x[(*lane, ...)]) for x in values])
            for result, value, shape, spec in zip(
                results, found, shapes, signature.outputs, strict=True
            ):
                result[(*lane, ...)] = _fitted(function.__name__, value, shape, spec.dtype)
        return tuple(cast(context.constant(x), ImmediateTensorHandle).native for x in results)

    return kernel


def _dtypes(enabled: DType, *values: DType, dtypes: Sequence[DType], **_: Any) -> Any:
    return (check_dtype(enabled, dt.BOOLEAN), *values), list(dtypes)


def _function(value: Any) -> Any:
    if not callable(value):
        raise TypeError
    return value


def _refuse_derivative(step: ForwardStep, *derivatives: Any) -> NoReturn:
    raise UnsupportedError(
        f"{step.params['function'].__name__} has no derivative. Wrap it in an ab.custom_jvp or an "
        "ab.custom_vjp, or pass its arguments through ab.stop_gradient."
    )


# It calls `function` for each true element of `enabled`, whose axes are the first of all tensors.
CALLBACK = define(
    "callback",
    "enabled *values",
    attrs={
        "function": AttrType("a Python function", _function, cacheable=False),
        "shapes": SHAPE.list(),
        "dtypes": DTYPE.list(),
        "pure": BOOL,
    },
    dtype=_dtypes,
    shape=lambda enabled, *values, shapes, **_: [(*enabled.shape, *shape) for shape in shapes],
    multiple=True,
    effect=Effect.ORDERED,
    driver=_drive,
    vjp=_refuse_derivative,
    jvp=_refuse_derivative,
    batch=for_enabled_lanes,
    widens=False,
)
