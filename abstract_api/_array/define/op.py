"""Calling ops on tensors: operands become handles, and the current context gets the op."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.index import offsets
from abstract_api._array.literals import is_literal, own_dtype, read
from abstract_api._array.tensor import Tensor, stored_handle
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import Attrs
from abstract_api._core.default_float import as_floating, default_float, maybe_double
from abstract_api._core.dims import Dim
from abstract_api._core.dtypes import DType
from abstract_api._core.host import SEQUENCE_TYPES, host_array
from abstract_api._core.interfaces import AbstractContext, AbstractTensorHandle, Handles
from abstract_api._core.op_record import NO_ATTRS, OpRecord, register_op
from abstract_api._core.promotion import (
    DOUBLE_SCALARS,
    SCALAR_TYPES,
    promote_with_scalars,
)
from abstract_api._dispatch.scope import active, any_active, dispatch, home, placement
from abstract_api.errors import DTypeError

_new = object.__new__
# The types that are safe as cache keys. So are floats other than zero, since 0.0 == -0.0.
_PLAIN = frozenset([type(None), bool, int, str, DType])
_INT = frozenset([int])
_NUMBERS = frozenset([float, int])
_TENSOR = frozenset([Tensor])
_NOT_ARRAYS = (Tensor, *SCALAR_TYPES, *SEQUENCE_TYPES)


class Op(OpRecord):
    """An op record that can be called on tensors: `OP(*operands, **attrs)`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._bind_plain = functools.lru_cache(1024, typed=True)(lambda **values: self.bind(values))

    def bind_cached(self, attrs: dict[str, Any]) -> Attrs:
        """`bind`, cached for plain values, since it costs more than a small kernel."""
        if not _PLAIN.issuperset(map(type, attrs.values())):
            for value in attrs.values():
                kind = type(value)
                if kind not in _PLAIN and not (
                    _INT.issuperset(map(type, value)) if kind is tuple else kind is float and value
                ):
                    return self.bind(attrs)
        return self._bind_plain(**attrs)

    def __call__(self, *operands: Any, **attrs: Any) -> Tensor:
        bound = self.bind_cached(attrs) if attrs or self.attrs else NO_ATTRS
        transform = any_active() and active()
        if len(operands) == 1 and type(x := operands[0]) is Tensor and not maybe_double():
            handles: Handles = (x._handle if transform is None else transform.read(x),)
        else:
            handles = operand_handles(self, operands, bound)
        result = _new(Tensor)
        result._view = None
        result._handle = (transform or handles[0].context).execute(self, handles, bound)[0]
        if transform is not None:
            result._made_under = transform.serial
        return result

    def outputs(self, *operands: Any, **attrs: Any) -> tuple[Tensor, ...]:
        """Call an op that has several outputs."""
        bound = self.bind_cached(attrs)
        return tuple(map(wrap, dispatch(self, operand_handles(self, operands, bound), bound)))

    def create(self, device: AbstractContext, **attrs: Any) -> Tensor:
        """Call an op that has no inputs, for a result on `device`."""
        return wrap(home(device).execute(self, (), self.bind_cached(attrs))[0])


def define(name: str, inputs: str, **record: Any) -> Op:
    """Define and register an op. `inputs` are its inputs' names, with spaces between."""
    op = Op(name, tuple(inputs.split()), **record)
    register_op(op)
    return op


def wrap(handle: AbstractTensorHandle) -> Tensor:
    """`Tensor(handle)`, without the check."""
    tensor = _new(Tensor)
    tensor._view = None
    tensor._handle = handle
    if (transform := any_active() and active()) is not None:
        tensor._made_under = transform.serial
    return tensor


def fresh(x: Tensor) -> Tensor:
    """A new name for the value of `x`. An assignment to it reaches neither `x` nor a base."""
    return wrap(x.handle)


def wrap_all(handles: Iterable[AbstractTensorHandle]) -> list[Tensor]:
    """`wrap` of each."""
    transform = any_active() and active()
    tensors = []
    for handle in handles:
        tensor = _new(Tensor)
        tensor._view = None
        tensor._handle = handle
        if transform is not None:
            tensor._made_under = transform.serial
        tensors.append(tensor)
    return tensors


def apply1(op: Op, x: Any, attrs: Attrs = NO_ATTRS) -> Tensor:
    """`op(x, **attrs)` for bound attributes. It is the eager hot path, so all is inlined."""
    if type(x) is not Tensor or (maybe_double() and x.dtype not in dt.FLOATING):
        return wrap(dispatch(op, operand_handles(op, (x,), attrs), attrs)[0])
    result = _new(Tensor)
    result._view = None
    if (transform := any_active() and active()) is None:
        a = x._handle
        result._handle = a.context.execute(op, (a,), attrs)[0]
        return result
    result._handle = transform.execute(op, (transform.read(x),), attrs)[0]
    result._made_under = transform.serial
    return result


def apply2(op: Op, x: Any, y: Any) -> Tensor:
    """`op(x, y)` for an op with no attributes, inlined as `apply1` is."""
    transform = any_active() and active()
    if maybe_double() and not (_is_floating(x) or _is_floating(y)):
        return offsets.noted(op(x, y), op, x, y)
    if type(x) is Tensor and type(y) is Tensor:
        if transform is None:
            a, b = x._handle, y._handle
        else:
            a, b = transform.read(x), transform.read(y)
    elif type(x) is Tensor and type(y) in _NUMBERS:
        a = x._handle if transform is None else transform.read(x)
        b = _scalar_beside(op, y, x._handle)
    elif type(y) is Tensor and type(x) in _NUMBERS:
        a = _scalar_beside(op, x, y._handle)
        b = y._handle if transform is None else transform.read(y)
    else:
        return offsets.noted(op(x, y), op, x, y)
    result = _new(Tensor)
    result._view = None
    if transform is None:
        result._handle = a.context.execute(op, (a, b), NO_ATTRS)[0]
        return result
    result._handle = handle = transform.execute(op, (a, b), NO_ATTRS)[0]
    result._made_under = transform.serial
    return result if handle.spec.shape else offsets.noted(result, op, x, y)


def _is_floating(x: object) -> bool:
    return type(x) is Tensor and x.dtype in dt.FLOATING


def _scalar_beside(op: Op, value: float, other: AbstractTensorHandle) -> AbstractTensorHandle:
    """The handle for a number as an operand beside `other`. Loops repeat it, so it is cached."""
    transform = any_active() and active()
    context = other.context if transform is None else transform.home(other.device)
    # A zero is keyed by its text, as 0.0 == -0.0. A dtype's name hashes faster than the dtype.
    key = op, other.spec.dtype.name, type(value), value or str(value)
    handle = context.scalar_handles.get(key)
    if handle is None:
        handle = context.scalar_handles.put(
            key, operand_handles(op, (wrap(other), value), NO_ATTRS)[1]
        )
    return handle


def scalar_handle(value: Any, dtype: DType, device: AbstractContext) -> AbstractTensorHandle:
    """A 0-d handle on `device` for a number or a `Dim`. It is shared, so is only for operands."""
    context = home(device)
    if isinstance(value, Dim):
        return xp.full((), value, dtype=dtype, device=device)._handle
    number = value.item() if isinstance(value, np.generic) else value
    key = dtype, number if type(number) is int else repr(number)
    return context.scalar_handles.get(key) or context.scalar_handles.put(
        key, context.constant(host_array(number, dtype))
    )


def device_of(values: Sequence[object]) -> AbstractContext:
    """The device of the first tensor among `values`, or else the current placement."""
    for value in values:
        if isinstance(value, Tensor):
            return value.device
    return placement()


def as_tensors(
    values: Sequence[Any], device: AbstractContext | None = None, dtype: DType | None = None
) -> list[Any]:
    """`values` with each array and list made a tensor beside the others.

    Scalars are kept, except a NumPy double that has no tensor to take a dtype from. `dtype` is one
    that the op was asked to compute in.
    """
    device = device or device_of(values)
    values = [v if isinstance(v, _NOT_ARRAYS) else xp.asarray(v, device=device) for v in values]
    if not any(isinstance(v, Tensor) for v in values):
        values = [xp.asarray(v, device=device) if type(v) in DOUBLE_SCALARS else v for v in values]
    lists = {i: own_dtype(v) for i, v in enumerate(values) if isinstance(v, SEQUENCE_TYPES)}
    if lists:
        others = [*_dtypes_among([*values, dtype]), *lists.values()]
        for i, own in lists.items():
            values[i] = read(values[i], own, others, device)
    return values


def tensors_of(values: Sequence[Any]) -> list[Tensor]:
    """Like `as_tensors`, but scalars become tensors too."""
    values = as_tensors(values)
    return [tensor_of(value, *values) for value in values]


def tensor_of(x: Any, *beside: Any) -> Tensor:
    """`x`, made a tensor if it is not one.

    `beside` are the operands or dtypes that it will meet, which give it their device and precision.
    """
    if isinstance(x, Tensor):
        return x
    device = next((other.device for other in beside if isinstance(other, Tensor)), None)
    if beside and is_literal(x):
        return read(x, own_dtype(x), _dtypes_among(beside), device)
    return xp.asarray(x, device=device)


def _dtypes_among(values: Sequence[Any]) -> list[DType]:
    found = [dt.as_dtype(v.dtype) for v in values if isinstance(v, Tensor | np.ndarray)]
    return found + [v for v in values if isinstance(v, DType)]


def common_dtype(values: Sequence[Any]) -> DType:
    """The dtype that tensors and scalars meet in."""
    kinds: list[Any] = [v.spec.dtype if isinstance(v, Tensor) else type(v) for v in values]
    return _common(default_float(), *kinds)


@functools.lru_cache(1024)
def _common(default: DType, *kinds: Any) -> DType:
    """`default` is only a part of the cache's key."""
    return promote_with_scalars(
        (kind for kind in kinds if isinstance(kind, DType)),
        (kind for kind in kinds if not isinstance(kind, DType)),
    )


def operand_handles(op: OpRecord, values: Sequence[Any], attrs: Mapping[str, Any]) -> Handles:
    """The handles for an op's operands. A scalar takes the dtype that the op would cast it to."""
    if maybe_double():
        values = _with_default_floats(op, values, attrs)
    if _TENSOR.issuperset(map(type, values)):
        transform = any_active() and active()
        return tuple(map(stored_handle if transform is None else transform.read, values))

    device = device_of(values)
    values = as_tensors(values, device, attrs.get("dtype"))
    if all(isinstance(value, Tensor) for value in values):
        return tuple(value.handle for value in values)
    common = common_dtype(values)
    given = [value.dtype if isinstance(value, Tensor) else common for value in values]
    try:
        dtypes = op.dtype(*given, **attrs)[0]
    except DTypeError:
        dtypes = given  # Inference raises this again, under the op's name.
    return tuple(
        value.handle if isinstance(value, Tensor) else scalar_handle(value, dtype, device)
        for value, dtype in zip(values, dtypes, strict=True)
    )


def _with_default_floats(op: OpRecord, values: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    """`values`, with the default float for the integers that `op` would take as float32."""
    if not values or attrs.get("dtype") or any(map(_is_floating, values)):
        return values
    values = as_tensors(values)
    if (common := common_dtype(values)) in dt.FLOATING:
        return values
    try:
        given = [value.dtype if isinstance(value, Tensor) else common for value in values]
        dtypes = op.dtype(*given, **attrs)[0]
    except DTypeError:
        return values
    device = device_of(values)
    return [
        xp.asarray(value, dtype=default_float(), device=device) if dtype in dt.FLOATING else value
        for value, dtype in zip(values, dtypes, strict=True)
    ]


def floats_of(*values: Any) -> list[Tensor]:
    """Tensors of the dtype in which `values` meet, or of the default float if that is no float."""
    tensors = as_tensors(values)
    dtype, device = as_floating(common_dtype(tensors)), device_of(tensors)
    return [
        xp.asarray(x, dtype=dtype, device=None if isinstance(x, Tensor) else device)
        for x in tensors
    ]
