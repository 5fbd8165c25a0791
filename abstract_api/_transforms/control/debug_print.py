"""`debug_print`: printing values when a graph runs."""

from __future__ import annotations

import re
import secrets
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.inference import check_dtype
from abstract_api._array.define.op import define, device_of
from abstract_api._array.define.rules import Lanes
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import STRING
from abstract_api._core.dims import Dim
from abstract_api._core.dtypes import DType
from abstract_api._core.host import HostArray
from abstract_api._core.op_record import Effect, Signature
from abstract_api._core.shapes import unify
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.immediate import ImmediateContext, Kernel
from abstract_api._support import pytrees
from abstract_api.errors import ArgumentError, ShapeError


def debug_print(fmt: str, /, *args: Any, **kwargs: Any) -> None:
    """Print `fmt.format(*args, **kwargs)`, with the values that the tensors have when it runs.

    It works under every transform, and prints come in the order in which they were written. A
    format such as `{:.3f}` applies to each element. Under `vmap`, each lane gets a line.
    """
    if not isinstance(fmt, str):
        raise ArgumentError(
            f'debug_print takes a format first, as in debug_print("x = {{}}", x), not {fmt!r:.80}'
        )
    leaves, structure = pytrees.flatten_as_written((args, kwargs))
    device, token = device_of(leaves), secrets.token_hex()
    values: list[Tensor] = []
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor | Dim):
            leaves[i] = _Field(token, len(values))
            values.append(xp.asarray(leaf, device=device))
    positional, named = structure.unflatten(leaves)
    try:
        text = fmt.format(*positional, **named)
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise ArgumentError(f"debug_print: cannot format {fmt!r:.80}: {error!r}") from None
    text = re.sub("[{}]", r"\g<0>\g<0>", text).replace(f"<{token}", "{").replace(f"{token}>", "}")
    DEBUG_PRINT.outputs(xp.asarray(True, device=device), *values, format=text)


class _Field:
    """Stands for a tensor while the rest is formatted, and leaves a mark for the op to fill."""

    def __init__(self, token: str, number: int) -> None:
        self._token = token
        self._number = number

    def __format__(self, spec: str) -> str:
        return f"<{self._token}{self._number}{':' * bool(spec)}{spec}{self._token}>"

    def __repr__(self) -> str:
        return format(self)


def _shown(value: HostArray, spec: str) -> str:
    value = value.astype(np.float32) if value.dtype.name == "bfloat16" else value
    if not spec:
        return str(value)
    return np.array2string(value, formatter={"all": lambda x: format(np.asarray(x).item(), spec)})


def _render(fmt: str, values: Sequence[HostArray]) -> str:
    """Unlike `str.format`, this looks up no attribute, whatever a file may say."""
    return "".join(
        text if field is None else text + _shown(values[int(field)], spec or "")
        for text, field, spec, _ in string.Formatter().parse(fmt)
    )


def _dtypes(enabled: DType, *values: DType, format: str) -> tuple[Sequence[DType], list[DType]]:
    check_dtype(enabled, dt.BOOLEAN)
    try:
        specs = (spec or "" for _, _, spec, _ in string.Formatter().parse(format))
        if any(re.search(r"\d{4}", spec) for spec in specs):
            raise ValueError("a width or a precision is above 999")
        _render(format, [np.zeros((), dtype.numpy) for dtype in values])
    except (IndexError, ValueError) as error:
        raise ArgumentError(f"cannot format {format!r:.80}: {error}") from None
    return (enabled, *values), []


def _shapes(enabled: TensorSpec, *values: TensorSpec, format: str) -> list[Any]:
    for value in values:
        if len(value.shape) < len(enabled.shape) or None in map(unify, enabled.shape, value.shape):
            raise ShapeError(f"a {value} does not have the lanes of {enabled}")
    return []


def _drive(signature: Signature, context: ImmediateContext) -> Kernel:
    def kernel(*arrays: Any) -> tuple[()]:
        enabled, *values = map(context.to_numpy, arrays)
        for lane in np.argwhere(enabled):
            print(
                _render(signature.params["format"], [x[(*lane, ...)] for x in values]), flush=True
            )
        return ()

    return kernel


def for_enabled_lanes(lanes: Lanes) -> Any:
    """The batching rule of an effect whose first input says in which lanes it happens."""
    enabled, *values = map(lanes.spread, range(len(lanes.inputs)))
    if lanes.active is not None:
        enabled = enabled & lanes.active[(..., *[None] * (enabled.ndim - 1))]
    return lanes.again(enabled, *values)


# It prints a line for each true element of `enabled`, whose axes are the first of every value.
DEBUG_PRINT = define(
    "debug_print",
    "enabled *values",
    attrs={"format": STRING},
    dtype=_dtypes,
    shape=_shapes,
    multiple=True,
    effect=Effect.ORDERED,
    driver=_drive,
    batch=for_enabled_lanes,
    widens=False,
)
