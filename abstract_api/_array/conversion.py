"""Making tensors from data, changing their dtype or device, and waiting for devices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.define.elementwise import unary
from abstract_api._array.define.op import as_tensors, common_dtype, define, tensor_of, wrap
from abstract_api._array.define.rules import broadcasting, linear, per_input
from abstract_api._array.literals import flattened, is_literal, own_dtype
from abstract_api._array.shape.manipulation import reshape_symbolic
from abstract_api._array.tensor import Device, Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import DTYPE, TENSOR, AttrType
from abstract_api._core.dims import Dim
from abstract_api._core.dtypes import DType, as_dtype
from abstract_api._core.hidden_arrays import map_arrays
from abstract_api._core.host import (
    SEQUENCE_TYPES,
    HostArray,
    check_castable,
    host_array,
    is_array,
    leaf_types,
)
from abstract_api._core.interfaces import PLACEMENT, AbstractContext
from abstract_api._core.promotion import SCALAR_TYPES, kind_rank, promote_with_scalars
from abstract_api._core.shapes import format_shape
from abstract_api._dispatch.immediate import ImmediateContext, ImmediateTensorHandle, live_contexts
from abstract_api._dispatch.scope import active, as_device, home, placement
from abstract_api._plugins.registry import adopt, context
from abstract_api._support.counters import BYTES_MOVED, HOST, IN_TRANSIT
from abstract_api._support.public_paths import pickled
from abstract_api.errors import ArgumentError, DTypeError, ShapeError
from abstract_api.rtti import isa

__all__ = ["asarray", "astype", "from_dlpack", "synchronize", "to_device"]

_DLPACK_CPU = 1


def asarray(
    obj: Any, /, *, dtype: DType | None = None, device: Device = None, copy: bool | None = None
) -> Tensor:
    """A tensor from a tensor, a number, nested lists, a NumPy array or a backend's own array.

    Python floats become float32 and ints int64; arrays keep their dtype. An array's memory is
    borrowed where possible, so its owner's later writes show through unless `copy=True`.
    """
    dtype = None if dtype is None else as_dtype(dtype)
    if copy is None and active() is not None and not isinstance(obj, Tensor):
        copy = True  # A tape needs the present values later, when the owner may have changed them.
    if not isinstance(obj, (Tensor, np.ndarray, *SCALAR_TYPES, *SEQUENCE_TYPES)):
        adopted = adopt(obj)
        if adopted is not None:
            obj = wrap(adopted)
            if device is None and PLACEMENT.get():
                # A trace with no tensor among its arguments takes the device of the first it reads.
                obj = wrap(obj.handle)
                device = home(placement()).device
    if isinstance(obj, Tensor):
        return _from_tensor(obj, dtype, device, copy)

    if isinstance(obj, (*SCALAR_TYPES, *SEQUENCE_TYPES)):
        if copy is False:
            raise ArgumentError(f"asarray: a {type(obj).__name__} has to be copied, but copy=False")
        if isinstance(obj, Dim):
            return xp.full((), obj, dtype=dtype, device=device)
        if leaf_types(obj) & {Tensor, Dim}:
            return _from_nested_tensors(obj, dtype, device)
        return wrap(home(as_device(device)).constant(host_array(obj, dtype)))

    array = host_array(obj, dtype)
    result = wrap(home(as_device(device)).constant(array.copy() if copy else array))
    if (
        copy is False
        and array.size
        and not np.may_share_memory(np.asarray(obj), np.asarray(result))
    ):
        raise ArgumentError(
            f"asarray: this array has to be copied to {result.device}, but copy=False"
        )
    return result


def _from_tensor(x: Tensor, dtype: DType | None, device: Device, copy: bool | None) -> Tensor:
    moves = device is not None and as_device(device) is not x.device
    casts = dtype is not None and dtype is not x.dtype
    if copy is False and (moves or casts):
        raise ArgumentError(
            "asarray: changing the dtype or the device takes a copy, but copy=False"
        )
    if casts:
        x = ASTYPE(x, dtype=dtype)
    elif copy:
        x = COPY(x)
    return move(x, as_device(device)) if moves else x


def _from_nested_tensors(data: object, dtype: DType | None, device: Device) -> Tensor:
    def build(item: Any) -> Tensor:
        if isinstance(item, SEQUENCE_TYPES) and item:
            return xp.stack([build(part) for part in item])
        return asarray(item, dtype=dtype, device=device)

    flat = as_tensors(flattened(data))
    dtype = dtype or common_dtype(flat)
    device = device or next((leaf.device for leaf in flat if isinstance(leaf, Tensor)), None)
    return build(data)


@pickled
def restore(array: HostArray, device: str) -> Tensor:
    """Rebuild a pickled tensor."""
    return asarray(array, device=device, copy=True)


CONSTANT = define(
    "constant",
    "",
    attrs={"value": TENSOR},
    dtype=lambda value: ((), as_dtype(value.dtype)),
    shape=lambda value: value.shape,
    decomposition=lambda value: asarray(value),
    needs_no_kernel=True,
    widens=False,
)

COPY = unary(
    "copy",
    dt.ALL_DTYPES,
    lambda g, y, x: g,
    decomposition=lambda x: x.at[...].set(x),
    widens=False,
    linear=True,
)


def _astype_dtype(source: DType, *, dtype: DType) -> tuple[Sequence[DType], DType]:
    check_castable(source, dtype)
    return (source,), dtype


def cotangent_as(g: Tensor, dtype: DType) -> Tensor:
    """`g` as the cotangent of an input of `dtype`: its real part, if that input is real.

    For a 16-bit input it stays float32, since more cotangents may be added to it.
    """
    wide = dt.float32 if dtype in dt.HALF else dtype
    return astype(g if dtype in dt.COMPLEX else xp.real(g), wide, copy=False)


ASTYPE = define(
    "astype",
    "x",
    elementwise=True,
    may_alias=True,
    attrs={"dtype": DTYPE},
    dtype=_astype_dtype,
    shape=lambda x, dtype: x.shape,
    vjp=per_input(lambda g, y, x, dtype: cotangent_as(g, x.dtype)),
    jvp=linear,
    batch=broadcasting(),
    holomorphic=False,
    widens=False,
)


def astype(x: Operand, dtype: DType, /, *, copy: bool = True, device: Device = None) -> Tensor:
    """`x` as `dtype`. From float to integer it truncates and saturates, and NaN becomes 0."""
    dtype = as_dtype(dtype)
    if type(x) is not Tensor and is_literal(x) and own_dtype(x) in dt.FLOATING:
        return asarray(x, dtype=dtype, device=device)  # Not by way of float32.
    return _from_tensor(tensor_of(x, dtype), dtype, device, copy or None)


def widened(x: Tensor) -> Tensor:
    """`x` as float32 if it is a 16-bit float, in which sums and small steps would be lost."""
    return astype(x, dt.float32) if x.dtype in dt.HALF else x


def _bitcast_dtype(source: DType, *, dtype: DType) -> tuple[Sequence[DType], DType]:
    if source not in dt.REAL or dtype not in dt.REAL or source.bits != dtype.bits:
        raise DTypeError(f"takes real numeric dtypes of one width, not {source} and {dtype}")
    return (source,), dtype


BITCAST = define(
    "bitcast",
    "x",
    may_alias=True,
    attrs={"dtype": DTYPE},
    dtype=_bitcast_dtype,
    shape=lambda x, dtype: x.shape,
    vjp=per_input(lambda g, y, x, dtype: g if dtype is x.dtype else None),
    batch=broadcasting(),
    widens=False,
)


def by_way_of_host(x: Tensor | HostArray, upload: Callable[[HostArray], Any]) -> Tensor:
    """Copy `x` to the host and `upload` it from there. The counters see one move, not two."""
    token = IN_TRANSIT.set(True)
    try:
        handle = upload(array := np.asarray(x))
    finally:
        IN_TRANSIT.reset(token)
    source = x.device.name if isinstance(x, Tensor) else HOST
    for part in handle.part_handles() if isa(handle, ImmediateTensorHandle) else ():
        BYTES_MOVED.add(array.nbytes, source, part.context.name)
    return wrap(handle)


def _transfer(x: Tensor, *, device: AbstractContext) -> Tensor:
    source = x.handle
    if isa(device, ImmediateContext) and isa(source, ImmediateTensorHandle):
        native = device.receive_native(source) if x.dtype in device.dtypes else None
        if native is not None:
            size = math.prod(x.shape) * x.dtype.numpy.itemsize
            BYTES_MOVED.add(size, source.context.name, device.name)
            return wrap(device.wrap(native, x.spec))
    return by_way_of_host(x, device.constant)


TO_DEVICE = define(
    "to_device",
    "x",
    attrs={"device": AttrType("a context or its name", context, cacheable=False)},
    dtype=lambda x, device: ((x,), x),
    shape=lambda x, device: x.shape,
    vjp=per_input(lambda g, y, x, device: move(g, x.device)),
    jvp=linear,
    batch=broadcasting(),
    decomposition=_transfer,
    needs_no_kernel=True,
    widens=False,
)


def move(x: Tensor, device: AbstractContext | str) -> Tensor:
    """`x.to_device(device)`."""
    target = context(device).device
    handle = x.handle
    if target is handle.device:
        return wrap(handle)
    transform = active()
    if transform is not None and transform.home(handle.device) is not handle.device:
        transform.home(target)  # A tracer may refuse the device, or take it for its own.
        return wrap(handle) if target is handle.device else TO_DEVICE(x, device=target)
    return target.receive_tensor(x, TO_DEVICE)


def to_device(x: Any, device: AbstractContext | str, /) -> Any:
    """A tensor, or a tree of them, on another context. Leaves other than arrays are kept.

    A mapping such as a `UserDict` counts as a tree here. Any other object that holds arrays raises.
    """
    target = context(device)

    def is_elsewhere(array: Any) -> bool:
        return not isinstance(array, Tensor) or array.device is not target

    def place(leaf: Any) -> Tensor:
        return move(asarray(leaf, device=target), target)

    return map_arrays("to_device", place, x, is_array, is_elsewhere)


def assignable(value: Operand, target: Tensor) -> Tensor:
    """`value` with the dtype of `target`, for writing into it. Its kind may not be narrowed."""
    if not isinstance(value, Tensor | np.ndarray) and (
        kind_rank(kind_of(value)) <= kind_rank(target.dtype)
    ):
        number = value.item() if isinstance(value, np.generic) else value
        return asarray(number, dtype=target.dtype, device=target.device)
    tensor = value if isinstance(value, Tensor) else asarray(value, device=target.device)
    if kind_rank(tensor.dtype) > kind_rank(target.dtype):
        raise DTypeError(
            f"cannot assign {tensor.dtype} values into a tensor of {target.dtype}, which keeps its "
            "dtype. Cast one of them with ab.astype."
        )
    return astype(tensor, target.dtype, copy=False)


def kind_of(value: Any) -> DType:
    """A dtype of the lowest kind that holds this number or these lists. 0 and 1 pass as bools."""
    if type(value) is int and value in (0, 1):
        return dt.bool
    if isinstance(value, SCALAR_TYPES):
        return common_dtype([value])
    types = leaf_types(value)
    return promote_with_scalars((), types) if types <= {bool, int} else asarray(value).dtype


def for_assignment(result: Tensor, target: Tensor) -> Tensor:
    """The `result` of `target op= value`, with the dtype and the shape that `target` must keep."""
    shape = target.shape  # Raises if the rank is unknown: equal specs then prove nothing.
    if result.spec is target.spec:
        return result
    if not sizes_agree(result, shape, result.shape):
        before, after = format_shape(shape), format_shape(result.shape)
        raise ShapeError(
            f"an in-place operator keeps the shape {before}, but the result is {after}"
        )
    return reshape_symbolic(assignable(result, target), shape)


def from_dlpack(x: Any, /, *, device: Device = None, copy: bool | None = None) -> Tensor:
    """A tensor from any array that speaks DLPack, borrowing its memory where possible.

    An array on a device, of a library that is not a backend, is copied by way of the host.
    """
    if not isinstance(x, Tensor | np.ndarray) and adopt(x) is None:
        # NumPy reads any strides safely, which torch does not.
        on_host = x.__dlpack_device__()[0] == _DLPACK_CPU
        x = np.from_dlpack(x) if on_host else np.from_dlpack(x, device="cpu", copy=copy)
    return asarray(x, device=device, copy=copy)


def synchronize() -> None:
    """Wait until every device has finished its work, and raise any error that one is holding."""
    for device in list(live_contexts):
        device.synchronize()
