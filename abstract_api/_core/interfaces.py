"""The four interfaces: context, operation, function and tensor handle."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from threading import get_ident
from typing import Any, Self, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

from abstract_api._core.attributes import REQUIRED, Attrs, AttrType
from abstract_api._core.consuming import Consuming
from abstract_api._core.dtypes import DType
from abstract_api._core.host import HostArray
from abstract_api._core.op_record import OpRecord, find_op
from abstract_api._core.specs import TensorSpec
from abstract_api._support.cache import BoundedCache
from abstract_api._support.suggest import suggest
from abstract_api.errors import ArgumentError, BackendError, Error, TracingError
from abstract_api.rtti import Kinded, cast, isa

_T = TypeVar("_T")
Handles: TypeAlias = "tuple[AbstractTensorHandle, ...]"
_Placement: TypeAlias = "tuple[AbstractContext, _Placement, int] | None"

PLACEMENT: ContextVar[_Placement] = ContextVar("abstract_api.placement", default=None)
"""The innermost `with context:`, linked to those around it, and the thread that entered it."""


class AbstractTensorHandle(Kinded):
    """An immutable value with a dtype, a shape and a context that owns it."""

    __slots__ = ("context", "spec")
    context: AbstractContext
    spec: TensorSpec

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.spec.dtype

    @property
    def shape(self) -> Any:
        """The sizes: ints, or under tracing `Dim`s too. None if the rank is unknown."""
        return self.spec.shape

    @property
    def device(self) -> AbstractContext:
        """Where the value lives, looking through transforms."""
        return self.context.device

    def value(self, purpose: str, *, export: bool = False) -> AbstractTensorHandle:
        """The immediate handle that holds this value, or a `TracingError` that names `purpose`.

        `export` says that the array itself is to leave the library, which would lose a gradient.
        """
        raise NotImplementedError

    def describe(self) -> str:
        """This handle, as an error message refers to it."""
        return f"a {self.spec} of {self.context.name}"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return self.value("conversion to NumPy", export=True).__array__(dtype, copy)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.spec} of {self.context.name}>"


class AbstractFunction(Kinded, ABC):
    """A finished graph. It belongs to no backend, and runs on any.

    An implementer writes `inline`. All else has a default, which records that into a graph.
    """

    name: str
    input_specs: tuple[TensorSpec, ...]
    output_specs: tuple[TensorSpec, ...]
    derived: BoundedCache[Hashable, Any]
    """What the library derives from the function, such as compiled code. It dies with it."""

    def __init__(
        self, name: str, input_specs: tuple[TensorSpec, ...], output_specs: tuple[TensorSpec, ...]
    ) -> None:
        self.name = name
        self.input_specs = input_specs
        self.output_specs = output_specs
        self.derived = BoundedCache(1024)

    @abstractmethod
    def inline(self, inputs: Handles) -> Handles:
        """Dispatch the operations one by one, for the benefit of a transform or another graph."""

    @property
    def _recorded(self) -> AbstractFunction:
        from abstract_api._dispatch.tracing import record  # It refines these interfaces.

        found: AbstractFunction | None = self.derived.get("recorded")
        return found or self.derived.put("recorded", record(self))

    def infer(self, specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        """The specs of the outputs for these inputs. Raises if they contradict `input_specs`."""
        return self._recorded.infer(specs)

    def compile(
        self,
        context: AbstractContext,
        specs: tuple[TensorSpec, ...],
        executor: str | None = None,
        donated: tuple[int, ...] | None = (),
    ) -> Consuming:
        """A function from native arrays of these specs to a tuple of native arrays. It is cached.

        `executor` names one of the context's, which is to run the graph. It may write to the
        `donated` inputs, or with `donated=None` to those that the graph updates.
        """
        key = "compiled", context, specs, executor, donated
        compiled: Consuming | None = self.derived.get(key)
        return compiled or self.derived.put(
            key, context.compile_function(self, specs, executor, donated)
        )

    def __call__(self, *args: Any) -> Any:
        """Run the function on tensors, where they live."""
        return self._recorded(*args)

    @property
    def input_names(self) -> tuple[str, ...]:
        """A name for each of `input_specs`, such as `x` or `params.w`. No two are equal."""
        return self._recorded.input_names

    @property
    def output_names(self) -> tuple[str, ...]:
        """A name for each of `output_specs`. No two are equal, and none is an input's."""
        return self._recorded.output_names

    @property
    def inputs(self) -> Sequence[Any]:
        """The value that each input is, with a `name`, a `spec`, a `producer` and `consumers`."""
        return self._recorded.inputs

    @property
    def outputs(self) -> Sequence[Any]:
        """The value that each output is."""
        return self._recorded.outputs

    @property
    def operations(self) -> Sequence[Any]:
        """The operations, in the order in which they were traced.

        Each has a `type`, a `name`, `inputs`, `outputs`, `consumers`, `output_specs`, `attrs` and
        a `source`, all read-only.
        """
        return self._recorded.operations

    @property
    def op_types(self) -> frozenset[str]:
        """The names of the ops that it uses, also inside its subgraphs."""
        return self._recorded.op_types

    def subfunction(self, feeds: Any, fetches: Any) -> AbstractFunction:
        """The function that takes a tensor for each of `feeds`, and computes only `fetches`.

        Each is a value, an operation (for all its outputs) or a name, or a list of those.
        """
        return self._recorded.subfunction(feeds, fetches)

    def partial_run(self) -> Callable[[Mapping[Any, Any], Any], Any]:
        """Start a run in steps. `run(feeds, fetches)` takes one, and computes nothing twice.

        `feeds` maps values or their names to tensors. One fetch gives a tensor, a list a tuple.
        """
        return self._recorded.partial_run()

    def save(self, path: str | os.PathLike[str], /) -> None:
        """Write the graph and its constants to one file, which `ab.load_function` reads.

        The file is replaced all at once, or not at all. What it cannot hold raises `FormatError`.
        """
        self._recorded.save(path)

    def to_bytes(self, *, flat: bool = False) -> bytes:
        """What `save` would write, for `ab.backend.function_from_bytes` in another process.

        `flat` leaves out the trees of its arguments and results, which a file cannot always hold.
        """
        return self._recorded.to_bytes(flat=flat)

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language, with a cluster for each subgraph."""
        return self._recorded.to_dot()

    def to_onnx(
        self,
        *,
        opset: int = 18,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
    ) -> Any:
        """The function as an `onnx.ModelProto`. Raises `UnsupportedError` for what ONNX lacks.

        `opset` is from 14 to the newest that onnx knows. Names are by default the function's own.
        """
        return self._recorded.to_onnx(
            opset=opset, input_names=input_names, output_names=output_names
        )

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves out `derived`, which holds compiled code."""
        return {**vars(self), "derived": BoundedCache(1024)}

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It is immutable.

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, s)) for s in (self.input_specs, self.output_specs))
        return f"<function {self.name}({inputs}) -> ({outputs})>"


FUNCTION = AttrType("a function", lambda value: cast(value, AbstractFunction), cacheable=False)


class AbstractOperation(Kinded, ABC):
    """One use of an op. It gathers inputs and attributes in any order, and then executes."""

    context: AbstractContext
    name: str

    def __init__(self, context: AbstractContext, op: OpRecord, name: str) -> None:
        self.context = context
        self.name = name
        self._op = op
        self._device = context.device
        self._inputs: list[AbstractTensorHandle] = []
        self._attrs: dict[str, Any] = {}

    @property
    def inputs(self) -> Handles:
        """The inputs added so far."""
        return tuple(self._inputs)

    def add_input(self, handle: AbstractTensorHandle) -> None:
        """Append an input, which must live on this operation's context."""
        self.add_input_list([handle])

    def add_input_list(self, handles: Iterable[AbstractTensorHandle]) -> None:
        """Append several inputs. If one is refused, none is added."""
        self.context.check_open()
        handles = as_handles(handles, f"the inputs of {self.name}")
        for handle in handles:
            owner = handle.context
            if owner.closed or self.context not in (owner, handle.device):
                raise foreign_handle(self.name, self.context, handle)
        self._inputs += handles

    def set_attr(self, name: str, value: object) -> None:
        """Set an attribute, replacing any earlier value."""
        self._attrs[name] = self._op.check_attr(name, value)

    def get_attr(self, name: str) -> Any:
        """An attribute's value, or its default. Lists come back as tuples, tensors as arrays."""
        default = self._op.attr_type(name).default
        value = self._attrs.get(name, default)
        if value is REQUIRED:
            raise ArgumentError(f"the attribute `{name}` of {self.name} has not been set")
        return value

    @property
    def device(self) -> AbstractContext:
        """Where the operation runs, and so where its outputs live."""
        return self._device

    @abstractmethod
    def set_device(self, device: AbstractContext | str) -> None:
        """Choose where the operation runs."""

    @abstractmethod
    def execute(self) -> Handles:
        """Run or record the operation, and return its outputs. It can be executed again."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} of {self.context.name}>"


class AbstractContext(Kinded, ABC):
    """Creates and executes operations, and keeps functions by name.

    Inside `with context:`, new tensors of the current thread go to this context.
    """

    is_shared = False
    """Whether it is also the placement of a thread that starts with a copy of the variables."""
    name: str
    device: AbstractContext
    """Where its values live: itself, unless it is a transform or stands in for another."""
    closed: bool
    """Whether it was a graph or a transform that has ended."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.device = self
        self.closed = False
        self.scalar_handles: BoundedCache[object, AbstractTensorHandle] = BoundedCache(1024)
        self._functions: dict[str, tuple[AbstractFunction]] = {}

    @abstractmethod
    def execute(self, op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles:
        """Run or record an op. Operators, functions and operations all end here."""

    @abstractmethod
    def constant(self, array: HostArray) -> AbstractTensorHandle:
        """A handle of this context that holds the value of a NumPy array."""

    @abstractmethod
    def new_operation(self, op: OpRecord, name: str) -> AbstractOperation:
        """An operation of this context's kind, for `create_operation`."""

    def create_operation(self, name: str | OpRecord) -> AbstractOperation:
        """Start an operation: a call of the function registered under `name`, or else that op."""
        self.check_open()
        if isinstance(name, OpRecord):
            return self.new_operation(name, name.name)
        if not isinstance(name, str):
            raise ArgumentError(f"the name of an operation is a str, not {name!r}")
        registered = self._functions.get(name)
        if registered is None:
            return self.new_operation(find_op(name, *self._functions), name)
        operation = self.new_operation(find_op("call"), name)
        operation.set_attr("function", registered[0])
        return operation

    def register_function(self, function: AbstractFunction) -> None:
        """Make `function` callable by its name through `create_operation`."""
        self.check_open()
        if not isa(function, AbstractFunction):
            raise ArgumentError(f"expected a function from finalize or ab.trace, not {function!r}")
        # A fresh tuple lets the atomic setdefault tell this registration from any other.
        entry = (function,)
        if self._functions.setdefault(function.name, entry) is not entry:
            raise ArgumentError(
                f"a function named {function.name!r} is already registered with {self.name}; "
                "remove it first with remove_function"
            )

    def remove_function(self, name: str) -> None:
        """Forget a registered function. Graphs that already call it keep working."""
        self.check_open()
        if not isinstance(name, str) or self._functions.pop(name, None) is None:
            hint = suggest(name, self._functions)
            raise ArgumentError(
                f"no function named {name!r} is registered with {self.name}. {hint}"
            )

    def add_parameter(self, spec: TensorSpec) -> AbstractTensorHandle:
        """Add an input to the graph. Only a tracing context can."""
        raise self._not_tracing("add_parameter")

    def finalize(
        self, outputs: Sequence[AbstractTensorHandle], name: str = "function"
    ) -> AbstractFunction:
        """Close the graph, and return it as a function. Only a tracing context can."""
        raise self._not_tracing("finalize")

    # A parallel context overrides these three, and a remote one the first.

    def compile_function(
        self,
        function: AbstractFunction,
        specs: tuple[TensorSpec, ...],
        executor: str | None,
        donated: tuple[int, ...] | None,
    ) -> Consuming:
        """Do the work of `function.compile`. Only an immediate context can."""
        raise ArgumentError(f'compiling needs an eager context such as "numpy", not {self.name}')

    def map_parts(self, f: Callable[..., _T], *tensors: Any) -> _T:
        """`f(*tensors)`, for a function that reads the values of this context's tensors."""
        return f(*tensors)

    def receive_tensor(self, tensor: Any, transfer: Callable[..., _T]) -> _T:
        """Another context's tensor on this one, to which `transfer` can copy it."""
        return transfer(tensor, device=self)

    def _not_tracing(self, method: str) -> TracingError:
        return TracingError(
            f'{method} needs a tracing context such as ab.context("graph"), not {self.name}'
        )

    def check_open(self) -> None:
        """Raise if this context has been closed."""
        if self.closed:
            raise TracingError(
                f"{self.name} is closed: a graph closes at finalize, and a transform when its "
                "function returns. Its tensors cannot be used after that; return them instead."
            )

    def __enter__(self) -> Self:
        self.check_open()
        PLACEMENT.set((self, PLACEMENT.get(), get_ident()))
        return self

    def __exit__(self, *exception: object) -> None:
        innermost = PLACEMENT.get()
        PLACEMENT.set(innermost[1] if innermost else None)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}{' (closed)' * self.closed}>"


def as_handles(values: Any, what: str) -> Handles:
    """`values` as a tuple, checked to be handles."""
    if not isinstance(values, Iterable) or hasattr(values, "shape"):
        raise ArgumentError(f"{what} must be a list of handles, not a {type(values).__name__}")
    handles = tuple(values)
    for handle in handles:
        if not isa(handle, AbstractTensorHandle):
            remedy = "; pass its `.handle`" if hasattr(handle, "handle") else ""
            raise ArgumentError(f"{what} must be handles, not a {type(handle).__name__}{remedy}")
    return handles


def foreign_handle(subject: str, context: AbstractContext, handle: AbstractTensorHandle) -> Error:
    """The error for a handle that `context` cannot use."""
    if handle.context.closed:
        return escaped_handle(subject, handle)
    if handle.device is context.device:
        return TracingError(
            f"{subject}: {handle.describe()} belongs to a transform that is not running here. "
            "Pass it as an argument, and keep it in the thread that made it."
        )
    if handle.device.name == context.device.name:
        return BackendError(f"{subject}: {handle.describe()} belongs to another {context.name}")
    error = BackendError(
        f"{subject}: {handle.describe()} cannot be used on {context.device.name}. Tensors of two "
        "contexts do not mix: move one with x.to_device(...), or give a graph a parameter for it."
    )
    return about_devices(error, context.device, handle.device)


_devices: WeakKeyDictionary[Error, tuple[AbstractContext, ...]] = WeakKeyDictionary()


def about_devices(error: Error, *devices: AbstractContext) -> Error:
    """`error`, noted to say that these devices met."""
    _devices[error] = devices
    return error


def devices_in(error: Error) -> tuple[AbstractContext, ...]:
    """The devices that met, if that is what `error` says."""
    return _devices.get(error, ())


def escaped_handle(subject: str, handle: AbstractTensorHandle) -> TracingError:
    """The error for a handle that outlived its context."""
    return TracingError(
        f"{subject}: {handle.describe()} was used after its context was closed. Return it from "
        "the transformed function, in a tuple, a dict or a class given to ab.tree.register."
    )
