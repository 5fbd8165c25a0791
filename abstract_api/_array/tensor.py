"""`Tensor`: a mutable name for an immutable handle, and the operators.

The functions after the class are how the rest of the library reaches a tensor's private state.
"""

from __future__ import annotations

import operator
import weakref
from _thread import RLock
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from abstract_api._array.methods import Methods
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim
from abstract_api._core.dtypes import DType
from abstract_api._core.host import HostArray
from abstract_api._core.interfaces import AbstractContext, AbstractTensorHandle
from abstract_api._core.promotion import SCALAR_TYPES
from abstract_api._core.shapes import Shape, element_count
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.immediate import ImmediateTensorHandle
from abstract_api._dispatch.scope import active
from abstract_api._support.locks import new_lock
from abstract_api.errors import ArgumentError, DTypeError, ShapeError, TracingError
from abstract_api.rtti import cast, isa

Scalar: TypeAlias = "bool | int | float | complex | np.generic | Dim"
Operand: TypeAlias = "Tensor | Scalar | HostArray | Sequence[Any]"
Device: TypeAlias = "AbstractContext | str | None"
Axes: TypeAlias = "int | Sequence[int] | None"
Combine: TypeAlias = "Callable[[Any, Any], Tensor]"
View: TypeAlias = "tuple[weakref.ref[Tensor], Any, View | None, int]"
"""How a tensor was taken from a base: the base, a key or `views.Axes`, the base's view, the depth.

A view keeps no base alive. It keeps the whole chain, as `x[i]` is gone when `x[i][j][k]` is set.
"""
_FIRST_PRUNING = 8
_making_lock = new_lock()


class Origin(NamedTuple):
    """How a tensor got `handle`: as `source[key]`, and then perhaps by one in-place operator."""

    source: weakref.ref[Tensor]
    key: Any
    handle: AbstractTensorHandle
    update: tuple[Combine, Operand] | None = None


class Tensor(Methods):
    """An array on any backend. Make one with `ab.asarray`, or wrap a handle with `Tensor(handle)`.

    `x[i] = v` and `x += v` rebind this tensor, keeping its dtype and shape. `x[i] = v` also
    reaches the tensors that `x` is a slice or a transpose of, so `y[i][j] = v` changes `y`.
    """

    __slots__ = (
        "__weakref__", "_handle", "_has_set_items", "_lock", "_made_under", "_origin", "_terms",
        "_view",
    )  # fmt: skip
    _made_under: int
    """The serial number of the transform under which it was made. Unset if there was none."""
    _view: View | None
    _lock: RLock
    """Unset until the first assignment."""
    _has_set_items: bool
    """Unset until the first assignment to its items."""
    _origin: Origin
    """Unset unless it was read from a view."""
    _terms: tuple[AbstractTensorHandle, dict[Any, Any]]
    """Unset unless it is a traced sum of integers. See `index.offsets`."""
    # The operators of sparse matrices and the like give way to ours.
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, handle: AbstractTensorHandle) -> None:
        if not isa(handle, AbstractTensorHandle):
            kind = type(handle).__name__
            raise ArgumentError(f"Tensor wraps a handle, not a {kind}; use ab.asarray for data")
        self._handle = handle
        self._view = None
        if (transform := active()) is not None:
            self._made_under = transform.serial

    @property
    def handle(self) -> AbstractTensorHandle:
        """The immutable value that this tensor names at present."""
        transform = active()
        return self._handle if transform is None else transform.read(self)

    @property
    def spec(self) -> TensorSpec:
        """The shape and the dtype together."""
        return self._handle.spec

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._handle.spec.dtype

    @property
    def shape(self) -> Shape:
        """The sizes. One may be an `ab.Dim`: under tracing, or if packed parts differ in it."""
        shape: Shape | None = self._handle.spec.shape
        if shape is None:
            raise TracingError(
                f"the rank of {self._handle.describe()} is unknown, and this needs it. "
                "Give the parameter a shape, with None for each unknown size."
            )
        return shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> Any:
        """The number of elements. It is an `ab.Dim` if a size is."""
        return element_count(self.shape)

    @property
    def device(self) -> AbstractContext:
        """The context where the tensor lives. A transform does not change it."""
        return self._handle.device

    @property
    def T(self) -> Tensor:
        """The transpose of a matrix."""
        if self.ndim != 2:
            raise ShapeError(f"T is for matrices, not {self._handle.spec}; use mT or permute_dims")
        return self.mT

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        return manipulation.matrix_transpose(self)

    @property
    def at(self) -> indexing.At:
        """Updates that leave this tensor as it is: `x.at[i].set(v)`, `.add(v)` and the like."""
        return indexing.At(self)

    def to_device(self, device: AbstractContext | str, /, *, stream: None = None) -> Tensor:
        """This value on another context. Gradients flow back through the move."""
        if stream is not None:
            raise ArgumentError("to_device: streams are not supported")
        return conversion.move(self, device)

    def astype(self, dtype: DType, /, *, copy: bool = True) -> Tensor:
        """See `ab.astype`."""
        return conversion.astype(self, dtype, copy=copy)

    def reshape(self, *shape: Any) -> Tensor:
        """See `ab.reshape`. The sizes may also be given one by one."""
        return manipulation.reshape(self, shape[0] if len(shape) == 1 else shape)

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._number("item()")

    def tolist(self) -> Any:
        """The elements, as nested lists of Python numbers."""
        return np.asarray(self.handle.value("tolist()")).tolist()

    def _number(self, purpose: str, *, export: bool = False) -> Any:
        handle = self.handle.value(purpose, export=export)
        if self.size != 1:
            raise ShapeError(f"{purpose} needs exactly one element, but this is a {handle.spec}")
        return np.asarray(handle).item()

    def _real_number(self, purpose: str, *, export: bool = False) -> Any:
        if self.dtype in dt.COMPLEX:
            raise DTypeError(f"{purpose} of a {self.dtype} would drop the imaginary part")
        return self._number(purpose, export=export)

    def __bool__(self) -> bool:
        return bool(self._number("`if` or bool()"))

    def __int__(self) -> int:
        return int(self._real_number("int()"))

    # `math.exp(x)` calls these too, and goes on to compute with a number that has no gradient.

    def __float__(self) -> float:
        return float(self._real_number("float()", export=True))

    def __complex__(self) -> complex:
        return complex(self._number("complex()", export=True))

    def __index__(self) -> int:
        if self.dtype not in dt.INTEGRAL or self.ndim:
            raise DTypeError(f"only a 0-d integer tensor is an int, not {self._handle.spec}")
        return int(self._number("use as a Python int"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return self.handle.__array__(dtype, copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return ufuncs.apply(ufunc, method, inputs, options)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return inspection.namespace_for(api_version)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        handle = cast(self.handle.value("DLPack export", export=True), ImmediateTensorHandle)
        return handle.context.to_dlpack(
            handle.native, stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return cast(self.handle.value("DLPack export"), ImmediateTensorHandle).context.dlpack_device

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentError("a 0-d tensor has no length, and cannot be iterated")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return iter([self[i] for i in range(len(self))])

    def __repr__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str:
        return display.as_html(self)

    def __format__(self, format_spec: str) -> str:
        return format(self._number("formatting"), format_spec) if format_spec else repr(self)

    def __copy__(self) -> Tensor:
        return Tensor(self.handle)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return conversion.COPY(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return conversion.restore, (np.asarray(self), self.device.name)

    def __getitem__(self, key: Any) -> Tensor:
        part = indexing.get(self, key)
        if self._view is not None:
            part._origin = Origin(weakref.ref(self), key, part._handle)
        return part

    def __setitem__(self, key: Any, value: Operand) -> None:
        views.assign(self, key, value)

    def __neg__(self) -> Tensor:
        result = apply1(arithmetic.NEGATIVE, self)
        return (
            result
            if self._handle.spec.shape
            else offsets.noted(result, arithmetic.SUBTRACT, 0, self)
        )

    def __pos__(self) -> Tensor:
        return arithmetic.positive(self)

    def __abs__(self) -> Tensor:
        return apply1(arithmetic.ABS, self)

    def __round__(self, ndigits: None = None) -> Tensor:
        if ndigits is not None:
            raise ArgumentError("a tensor is rounded only to whole numbers; use round(x.item(), n)")
        return arithmetic.round(self)

    def __divmod__(self, other: Operand) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __invert__(self) -> Tensor:
        return apply1(bitwise.BITWISE_INVERT, self)

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return comparisons.equal(self, other) if is_operand(other) else NotImplemented  # type: ignore[arg-type]

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return comparisons.not_equal(self, other) if is_operand(other) else NotImplemented  # type: ignore[arg-type]

    def __lt__(self, other: Operand) -> Tensor:
        return comparisons.less(self, other)

    def __le__(self, other: Operand) -> Tensor:
        return comparisons.less_equal(self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return comparisons.greater(self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return comparisons.greater_equal(self, other)

    def _update(self, combine: Combine, other: Operand) -> Self:
        with lock_of(self):
            origin, operand = origin_of(self), views.snapshot(other)
            rebind(self, conversion.for_assignment(combine(self, other), self).handle)
            if origin and not origin.update:
                self._origin = origin._replace(handle=self.handle, update=(combine, operand))
        return self

    def __add__(self, other: Operand) -> Tensor:
        return apply2(arithmetic.ADD, self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return apply2(arithmetic.ADD, other, self)

    def __iadd__(self, other: Operand) -> Self:
        return self._update(operator.add, other)

    def __sub__(self, other: Operand) -> Tensor:
        return apply2(arithmetic.SUBTRACT, self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return apply2(arithmetic.SUBTRACT, other, self)

    def __isub__(self, other: Operand) -> Self:
        return self._update(operator.sub, other)

    def __mul__(self, other: Operand) -> Tensor:
        return apply2(arithmetic.MULTIPLY, self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return apply2(arithmetic.MULTIPLY, other, self)

    def __imul__(self, other: Operand) -> Self:
        return self._update(operator.mul, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return apply2(arithmetic.DIVIDE, self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return apply2(arithmetic.DIVIDE, other, self)

    def __itruediv__(self, other: Operand) -> Self:
        return self._update(operator.truediv, other)

    def __floordiv__(self, other: Operand) -> Tensor:
        return apply2(arithmetic.FLOOR_DIVIDE, self, other)

    def __rfloordiv__(self, other: Operand) -> Tensor:
        return apply2(arithmetic.FLOOR_DIVIDE, other, self)

    def __ifloordiv__(self, other: Operand) -> Self:
        return self._update(operator.floordiv, other)

    def __mod__(self, other: Operand) -> Tensor:
        return apply2(arithmetic.REMAINDER, self, other)

    def __rmod__(self, other: Operand) -> Tensor:
        return apply2(arithmetic.REMAINDER, other, self)

    def __imod__(self, other: Operand) -> Self:
        return self._update(operator.mod, other)

    def __pow__(self, other: Operand) -> Tensor:
        return arithmetic.pow(self, other)

    def __rpow__(self, other: Operand) -> Tensor:
        return arithmetic.pow(other, self)

    def __ipow__(self, other: Operand) -> Self:
        return self._update(operator.pow, other)

    def __matmul__(self, other: Operand) -> Tensor:
        return apply2(products.MATMUL, self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return apply2(products.MATMUL, other, self)

    def __imatmul__(self, other: Operand) -> Self:
        return self._update(operator.matmul, other)

    def __and__(self, other: Operand) -> Tensor:
        return apply2(bitwise.BITWISE_AND, self, other)

    def __rand__(self, other: Operand) -> Tensor:
        return apply2(bitwise.BITWISE_AND, other, self)

    def __iand__(self, other: Operand) -> Self:
        return self._update(operator.and_, other)

    def __or__(self, other: Operand) -> Tensor:
        return apply2(bitwise.BITWISE_OR, self, other)

    def __ror__(self, other: Operand) -> Tensor:
        return apply2(bitwise.BITWISE_OR, other, self)

    def __ior__(self, other: Operand) -> Self:
        return self._update(operator.or_, other)

    def __xor__(self, other: Operand) -> Tensor:
        return apply2(bitwise.BITWISE_XOR, self, other)

    def __rxor__(self, other: Operand) -> Tensor:
        return apply2(bitwise.BITWISE_XOR, other, self)

    def __ixor__(self, other: Operand) -> Self:
        return self._update(operator.xor, other)

    def __lshift__(self, other: Operand) -> Tensor:
        return apply2(bitwise.BITWISE_LEFT_SHIFT, self, other)

    def __rlshift__(self, other: Operand) -> Tensor:
        return apply2(bitwise.BITWISE_LEFT_SHIFT, other, self)

    def __ilshift__(self, other: Operand) -> Self:
        return self._update(operator.lshift, other)

    def __rshift__(self, other: Operand) -> Tensor:
        return apply2(bitwise.BITWISE_RIGHT_SHIFT, self, other)

    def __rrshift__(self, other: Operand) -> Tensor:
        return apply2(bitwise.BITWISE_RIGHT_SHIFT, other, self)

    def __irshift__(self, other: Operand) -> Self:
        return self._update(operator.rshift, other)


def is_operand(value: object) -> bool:
    """Whether `value` is something that ops accept: a tensor, a number, an array or a list."""
    return isinstance(value, (Tensor, *SCALAR_TYPES, list, tuple)) or hasattr(value, "__array__")


def to_native(x: Tensor, /) -> Any:
    """The backend's own array behind `x`, with no copy. Do not write to it."""
    if not isinstance(x, Tensor):
        raise ArgumentError(f"to_native takes a Tensor, not a {type(x).__name__}")
    handle = cast(x.handle.value("to_native", export=True), ImmediateTensorHandle)
    return handle.context.to_native(handle.native)


stored_handle: Callable[[Tensor], AbstractTensorHandle] = operator.attrgetter("_handle")
"""The handle in a tensor itself. `x.handle` differs: it is what the current transform sees."""


def store_handle(x: Tensor, handle: AbstractTensorHandle) -> None:
    """Put `handle` in `x` itself, without telling the current transform."""
    x._handle = handle


def rebind(x: Tensor, handle: AbstractTensorHandle) -> None:
    """Assign `handle` to `x`. The current transform may record the assignment, or refuse it."""
    transform = active()
    if transform is None:
        x._handle = handle
    else:
        transform.write(x, handle)


def lock_of(x: Tensor) -> RLock:
    """The lock that a thread holds from reading the value of `x` until it has assigned the next."""
    if not hasattr(x, "_lock"):
        with _making_lock:
            if not hasattr(x, "_lock"):
                x._lock = new_lock()
    return x._lock


class _RefusingLock:
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def acquire(self) -> None:
        raise ArgumentError(self._reason)

    __enter__ = acquire

    def __exit__(self, *exception: object) -> None:
        """It is never entered."""


def forbid_assignment(x: Tensor, reason: str) -> Tensor:
    """`x`, to which `x[key] = value` and `x += value` now raise. Each takes its lock first."""
    x._lock = _RefusingLock(reason)  # type: ignore[assignment]
    return x


def has_set_items(x: Tensor) -> bool:
    """Whether `x[key] = value` has changed `x`. Unlike `x += value`, it reaches a view's base."""
    return hasattr(x, "_has_set_items")


def note_set_items(x: Tensor) -> None:
    """Make `has_set_items(x)` true."""
    x._has_set_items = True


def origin_of(value: object) -> Origin | None:
    """The origin of a tensor that was read from a view, unless it has been assigned to since."""
    origin = getattr(value, "_origin", None) if isinstance(value, Tensor) else None
    return origin if origin and origin.handle is value.handle else None  # type: ignore[attr-defined]


def terms_of(x: Tensor) -> dict[Any, Any] | None:
    """What `note_terms` was told, unless `x` has been assigned to since."""
    handle, terms = getattr(x, "_terms", (None, None))
    return terms if handle is x._handle else None


def note_terms(x: Tensor, terms: dict[Any, Any]) -> None:
    """Remember the sum that gave `x` its present value."""
    x._terms = x._handle, terms


view_of: Callable[[Tensor], View | None] = operator.attrgetter("_view")
"""How a slice or a transpose was taken from its base. None for any other tensor."""


def copy_view(source: Tensor, to: Tensor) -> None:
    """Make an assignment to the items of `to` reach the bases of `source`."""
    to._view = source._view


def as_view_of(base: Tensor, how: Any, part: Tensor) -> Tensor:
    """`part`, which now remembers that it is `base[how]`, or a transpose of `base`."""
    outer = base._view
    if outer is None:
        part._view = weakref.ref(base), how, None, 1
        return part
    depth = outer[3]
    # Drop dead bases at each power of two, or a loop of `x = x[1:]` would grow the chain forever.
    if depth >= _FIRST_PRUNING and not depth & (depth - 1):
        chain, outer, depth = views.live_chain(outer), None, 0
        for depth, view in enumerate(reversed(chain), 1):
            outer = view[0], view[1], outer, depth
    part._view = weakref.ref(base), how, outer, depth + 1
    return part


# These need Tensor to be defined, and Tensor needs them only when its methods run.
from abstract_api._array.define.op import apply1, apply2  # noqa: E402

# isort: split
from abstract_api._array import conversion, display, inspection, ufuncs, views  # noqa: E402
from abstract_api._array.index import indexing, offsets  # noqa: E402
from abstract_api._array.linalg import products  # noqa: E402
from abstract_api._array.math import arithmetic, bitwise, comparisons  # noqa: E402
from abstract_api._array.shape import manipulation  # noqa: E402
