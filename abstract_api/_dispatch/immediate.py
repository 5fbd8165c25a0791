"""The immediate refinements of the interfaces: ops run at once, and handles hold values."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any
from weakref import WeakSet

import numpy as np

from abstract_api._core.consuming import Consuming
from abstract_api._core.dtypes import DTypes
from abstract_api._core.host import HostArray, read_only
from abstract_api._core.interfaces import (
    AbstractContext,
    AbstractFunction,
    AbstractOperation,
    AbstractTensorHandle,
    Handles,
)
from abstract_api._core.op_record import OpRecord, Signature, find_op
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.buffers import Buffers
from abstract_api._dispatch.executors import Executor
from abstract_api._dispatch.fusions import Fusion, Pairing
from abstract_api._dispatch.laziness import Evaluate
from abstract_api._dispatch.scope import Scope, active, dispatch
from abstract_api._plugins import registry
from abstract_api._plugins.additions import SKIP_VARIABLE, ExtraExecutor, plugin_fault
from abstract_api._support.counters import BYTES_MOVED, HOST, IN_TRANSIT
from abstract_api._support.spans import RECORDERS, span
from abstract_api.errors import BackendError, UnsupportedError
from abstract_api.rtti import cast, isa

Kernel = Callable[..., Any]
CAPABILITIES = frozenset(["fft", "linalg"])
live_contexts: WeakSet[ImmediateContext] = WeakSet()


class ImmediateTensorHandle(AbstractTensorHandle):
    """A handle that holds one of its backend's arrays, `native`. Its value never changes."""

    __slots__ = ("native",)
    context: ImmediateContext
    native: Any

    def value(self, purpose: str, *, export: bool = False) -> ImmediateTensorHandle:
        return self

    def part_handles(self) -> tuple[ImmediateTensorHandle, ...]:
        """The handles that hold one array each: just this, unless it is a parallel context's."""
        return (self,)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        context = self.context
        if RECORDERS:
            with span("to_host", "transfer", context):
                array = context.to_numpy(self.native)
        else:
            array = context.to_numpy(self.native)
        if not IN_TRANSIT.get():
            BYTES_MOVED.add(array.nbytes, context.name, HOST)
        # Not `array.__array__(dtype)`, which takes None for float64 before NumPy 2.3.
        return np.asarray(read_only(array), dtype, copy=copy)


class ImmediateOperation(AbstractOperation):
    """An operation that computes its outputs when it is executed."""

    def set_device(self, device: AbstractContext | str) -> None:
        """Run on another eager context. The inputs are copied there."""
        target = registry.context(device)
        if not isa(target, ImmediateContext):
            raise BackendError(f"an operation of {self.context} cannot run on {target}")
        self._device = target

    def execute(self) -> Handles:
        attrs = self._op.bind(self._attrs)
        inputs = self.inputs
        if self._device is not self.context:
            move = find_op("to_device")
            where = move.bind({"device": self._device})
            inputs = tuple(dispatch(move, (handle,), where)[0] for handle in inputs)
        with Scope(active(), self._device):
            return dispatch(self._op, inputs, attrs)


class ImmediateContext(AbstractContext):
    """A context that runs each op when it is given. Backends subclass `EagerContext`."""

    is_shared = True
    handle_type: type[ImmediateTensorHandle] = ImmediateTensorHandle
    dtypes: DTypes
    """The dtypes that this context can hold."""
    capabilities: frozenset[str]
    """The optional groups of ops that it has kernels for, among `CAPABILITIES`."""
    known_failures: Mapping[str, str] = MappingProxyType({})
    """Patterns for the conformance checks that this context fails, each with the reason."""
    flushes_subnormals: bool = False
    """Whether its arithmetic takes numbers below the normal range of float32 and float64 for 0."""
    folds_constants: bool = True
    """Whether the compiler runs ops on constants ahead. An executor may do that better itself."""
    dlpack_device: tuple[int, int] = (1, 0)
    """The DLPack device type and number. The default is the CPU."""
    evaluate: Evaluate | None = None
    """For a lazy backend, a method that computes a sequence of its arrays, or starts to.

    Afterwards any thread may read them, and `synchronize` waits for them. The library calls it on
    whatever becomes a tensor, and now and then in a loop.
    """
    buffers: Buffers | None = None
    """How its arrays are written. Without it, they never are."""
    fusions: Mapping[tuple[str, str], Fusion] = MappingProxyType({})
    """Its kernels for one op after another, by their names."""
    pairings: Mapping[str, Pairing] = MappingProxyType({})
    """Its kernels that hand something on to the backward pass, by the forward op's name."""
    executors: Mapping[str, Executor] = MappingProxyType({})
    """What `jit` can be asked to hand its graphs to, by name."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._added_executors: dict[str, Executor] = {}

    @abstractmethod
    def to_numpy(self, native: Any) -> HostArray:
        """A native array's value on the host. It may share memory."""

    def to_native(self, native: Any) -> Any:
        """A native array in the form in which users receive it."""
        return native

    def to_dlpack(self, native: Any, *, copy: bool | None, **options: Any) -> Any:
        """A DLPack capsule for a native array. `options` are the rest of those of `__dlpack__`."""
        array = self.to_numpy(native)
        can_say_read_only = (options["max_version"] or (0, 0))[0] >= 1
        backwards = min(array.strides, default=0) < 0  # torch would abort on it.
        if backwards and copy is False:
            raise BufferError("a reversed tensor can only be exported as a copy, but copy=False")
        if backwards or copy or (copy is None and not can_say_read_only):
            array = array.copy()
        elif can_say_read_only:
            array = read_only(array)
        return array.__dlpack__(**options)

    def receive_native(self, source: ImmediateTensorHandle) -> Any | None:
        """A native array with the value of another context's handle, if it can avoid the host.

        With None, `to_device` copies the value by way of NumPy.
        """
        return None

    def uploading(self) -> AbstractContextManager[Callable[[HostArray], AbstractTensorHandle]]:
        """How a background thread, such as that of `prefetch`, puts host arrays on this device.

        The thread that will use the tensors calls this, and the background one enters the result.
        That gives a function like `constant`, whose handle never shares the array's memory.
        """
        return nullcontext(lambda array: self.constant(array.copy()))

    def synchronize(self) -> None:
        """Wait for the device, and raise any error that it has been holding."""

    @abstractmethod
    def kernel(self, signature: Signature) -> Kernel | None:
        """The function from native arrays to this op's result, or None if there is none."""

    def is_overridden(self, signature: Signature) -> bool:
        """Whether `kernel` gives a plugin's, so that `buffers` and `fusions` must not be used."""
        return False

    def executor_names(self) -> list[str]:
        """The names of its own `executors`, and of those that plugins add to it."""
        return [*self.executors, *(extra.name for _, extra in self._executor_offers())]

    def _executor_offers(self) -> list[tuple[str, ExtraExecutor]]:
        return registry.executors_for(self.name, bool(self.buffers and self.buffers.host_memory))

    def executor_choosers(self) -> dict[str, Callable[[Any], Any]]:
        """For each plugin's executor that would be the default, its `choose` for this context."""
        extras = (extra for _, extra in self._executor_offers())
        return {x.name: functools.partial(x.choose, self) for x in extras if x.choose}

    def executor(self, name: str | None) -> Executor | None:
        """The executor that `jit` was asked for. For None, the default, if it has one."""
        if name is None or name == "python":
            return None
        names = self.executor_names()
        if name not in names:
            known = ", ".join(map(repr, ["python", *names]))
            raise UnsupportedError(f"{self.name} has no executor {name!r}. It has {known}.")
        offers = [offer for offer in self._executor_offers() if offer[1].name == name]
        if name in self.executors:  # Installing a plugin cannot change what a name means.
            return self.executors[name]
        if len(offers) > 1:
            raise BackendError(
                f"the plugins {' and '.join(plugin for plugin, _ in offers)} each add an executor "
                f"{name!r} to {self.name}. Name the one to do without in ${SKIP_VARIABLE}."
            )
        if name not in self._added_executors:
            ((plugin, extra),) = offers
            try:
                self._added_executors.setdefault(name, extra.create(self))
            except Exception as error:
                raise plugin_fault(plugin, f"cannot make its executor {name!r}", error) from error
        return self._added_executors[name]

    def compile_function(
        self,
        function: AbstractFunction,
        specs: tuple[TensorSpec, ...],
        executor: str | None,
        donated: tuple[int, ...] | None,
    ) -> Consuming:
        # The compiler is built on the ops, which are built on this module.
        from abstract_api._compiler.pipeline import compile_function

        return compile_function(function, self, specs, executor, donated)

    def unstack(self, native: Any, spec: TensorSpec) -> Sequence[Any]:
        """The slices of a native array along its first axis. A backend may know a quicker way."""
        op, whole = find_op("slice"), (self.wrap(native, spec),)
        rows = [self.execute(op, whole, op.bind({"key": i}))[0] for i in range(spec.shape[0])]
        return [cast(row, ImmediateTensorHandle).native for row in rows]

    def guard(self, function: Kernel) -> Kernel:
        """Wrap a kernel, or a whole compiled graph, in whatever settings kernels run under."""
        return function

    def wrap(self, native: Any, spec: TensorSpec) -> ImmediateTensorHandle:
        """A handle for a native array on this context's device, whose spec is `spec`."""
        handle = self.handle_type()
        handle.context = self
        handle.spec = spec
        handle.native = native
        return handle

    def new_operation(self, op: OpRecord, name: str) -> ImmediateOperation:
        return ImmediateOperation(self, op, name)

    def __eq__(self, other: object) -> bool:
        """Wherever a device is expected its name will do, and so here."""
        return self is other or self._is_named(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def _is_named(self, name: object) -> bool:
        if not isinstance(name, str) or name.partition(":")[0] != self.name.partition(":")[0]:
            return False  # No other backend is started to find that out.
        try:
            return name == self.name or registry.context(name) is self
        except BackendError:
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        return registry.context, (self.name,)
