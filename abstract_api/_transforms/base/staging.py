"""The context under `jit` and `trace`: it sends every op to a graph, and notices outer tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from abstract_api._array.conversion import CONSTANT, TO_DEVICE
from abstract_api._array.define.decompose import promote_inputs
from abstract_api._array.define.op import wrap
from abstract_api._array.tensor import Tensor, stored_handle
from abstract_api._core.attributes import Attrs
from abstract_api._core.dims import STANDS_FOR_NUMBER
from abstract_api._core.host import HostArray
from abstract_api._core.interfaces import (
    AbstractContext,
    AbstractFunction,
    AbstractTensorHandle,
    Handles,
    about_devices,
    escaped_handle,
)
from abstract_api._core.op_record import OpRecord
from abstract_api._core.shapes import Equality
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import Scope, placement
from abstract_api._dispatch.tracing import TracingContext, TracingTensorHandle
from abstract_api._dispatch.transform import TransformContext
from abstract_api._plugins.registry import new_tracer
from abstract_api._transforms.base.devices import (
    SPANNING,
    Devices,
    can_span,
    output_devices,
    spanned_by,
)
from abstract_api.errors import BackendError, UnsupportedError
from abstract_api.rtti import cast, isa


class StagingContext(TransformContext):
    """Records into `graph`, which stands in for `device`.

    An outer tensor becomes a hidden parameter, listed in `captured`, or with `snapshot` a constant.
    With no `device`, it starts on the current placement, and the first outer tensor may choose.
    What it makes from arrays and numbers alone then returns to that `default` if an op needs it to.

    If it `may_span` devices, the function can also use others, and each handle knows its own. Such
    a trace makes its parameters with `parameter`, and its function with `finish`.
    """

    def __init__(
        self, device: AbstractContext | None, *, snapshot: bool = False, may_span: bool = False
    ) -> None:
        self._device_is_fixed = device is not None
        self._placement = device = device or placement()
        self.default = None if self._device_is_fixed else device
        self._placed: set[AbstractTensorHandle] = set()  # Those that stem from a tensor or a move.
        super().__init__("trace", device)
        self.graph = cast(new_tracer(device), TracingContext)
        self.captured: list[Tensor] = []
        self.spans_devices = False
        self._snapshot, self._may_span = snapshot, may_span
        self._elsewhere: dict[int, _Elsewhere] = {}
        self._parameters: list[AbstractTensorHandle] = []
        # Each entry holds the object whose id is its key, so that the id cannot be reused.
        self._seen: dict[int, tuple[object, AbstractTensorHandle]] = {}

    @contextmanager
    def running(self) -> Iterator[Self]:
        """Be the current transform, and then close, whether or not the graph was finalized."""
        token = STANDS_FOR_NUMBER.set(True)
        try:
            with Scope(self, self.device):
                yield self
        finally:
            STANDS_FOR_NUMBER.reset(token)
            self.closed = self.graph.closed = True

    def owns(self, handle: AbstractTensorHandle) -> bool:
        return handle.context is self.graph

    def home(self, device: AbstractContext) -> AbstractContext:
        if device is self._placement or self._fix_device(device):
            return self.graph
        if id(device) not in self._elsewhere:
            if not self._admit(device):
                message = (
                    f"this traced function runs on one device, here {self.device}, and cannot use "
                    f"{device}. Move tensors before or after the call."
                )
                raise about_devices(UnsupportedError(message), self.device, device)
            self._elsewhere[id(device)] = _Elsewhere(self, device)
        return self._elsewhere[id(device)]

    def _admit(self, device: AbstractContext) -> bool:
        """Span `device` too, if this trace and all those around it can."""
        traces, transform = [], cast(self, TransformContext)
        while transform is not None:
            traces += [transform] if isa(transform, StagingContext) else []
            transform = transform.parent  # type: ignore[assignment]
        if not all(x._may_span and can_span(x.device, device) for x in traces):  # noqa: SLF001
            return False
        for trace in traces:
            trace._fix_device(self.device)  # noqa: SLF001
            trace.spans_devices = True
            if trace._placement is device:  # noqa: SLF001
                # The placement can no longer be another name for the device that it chose.
                trace._placement = trace.device  # noqa: SLF001
        return True

    def _fix_device(self, device: AbstractContext) -> bool:
        """Choose `device`, if none is fixed yet. Returns whether the trace runs on it."""
        if not self._device_is_fixed:
            self._device_is_fixed = True
            self.device = self.graph.device = device
        return device is self.device

    def read_outer(self, tensor: Tensor) -> AbstractTensorHandle:
        outer = stored_handle(tensor)
        # Two eager tensors may share a handle now and differ at the next call, so each is an input.
        identity = outer if isa(outer, TracingTensorHandle) else tensor
        if id(identity) not in self._seen:
            self._seen[id(identity)] = identity, self._capture(tensor)
        return self._seen[id(identity)][1]

    def _capture(self, tensor: Tensor) -> AbstractTensorHandle:
        outer = stored_handle(tensor)
        if outer.context.closed:
            raise escaped_handle("tracing", outer)
        if self._snapshot:
            with Scope(self.parent, self.device):
                handle = tensor.handle.value(
                    "ab.trace, which stores it as a constant,", export=True
                )
            return self.graph.constant(np.asarray(handle))
        if not self._fix_device(outer.device) and not self._admit(outer.device):
            message = (
                f"this traced function runs on {self.device}, but uses {outer.describe()}. Move it "
                "with to_device before the call."
            )
            raise about_devices(BackendError(message), self.device, outer.device)
        self.captured.append(tensor)
        return self.parameter(outer.spec, outer.device)

    def parameter(
        self, spec: TensorSpec, device: AbstractContext | None = None
    ) -> AbstractTensorHandle:
        """A new input of the graph, on `device` or else on the trace's own."""
        handle: Any = self.graph.add_parameter(spec)
        if device is not None and self.home(device) is not self.graph:
            handle._device = device  # noqa: SLF001
        if device is not None:
            self._placed.add(handle)
        self._parameters.append(handle)
        return handle  # type: ignore[no-any-return]

    def finish(self, outputs: Sequence[AbstractTensorHandle], name: str) -> AbstractFunction:
        """The graph as a function."""
        function = self.graph.finalize(outputs, name)
        if self.spans_devices:
            given, found = (tuple(x.device for x in xs) for xs in (self._parameters, outputs))
            SPANNING[function] = Devices(self.device, given, found)
            self._elsewhere.clear()  # A cycle would keep the captured tensors until a collection.
        return function

    def execute(self, op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles:
        graph = self.graph
        inputs = tuple([h if h.context is graph else self.read_outer(wrap(h)) for h in inputs])
        if self.default is None:
            return self._record(op, inputs, attrs)
        spans = op is TO_DEVICE or (op.multiple and spanned_by(op, attrs) is not None)
        if self.spans_devices and not spans:
            inputs = self._returned_to_default(inputs)
        outputs = self._record(op, inputs, attrs)
        if spans or not self._placed.isdisjoint(inputs):
            self._placed.update(outputs)
        return outputs

    def _returned_to_default(self, inputs: Handles) -> Handles:
        """If an input is on the default device, move there those that eagerly would be too."""
        if self.default is self.device or all(h.device is not self.default for h in inputs):
            return inputs
        there = TO_DEVICE.bind({"device": self.default})
        return tuple(
            h if h in self._placed else self.execute(TO_DEVICE, (h,), there)[0] for h in inputs
        )

    def _record(self, op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles:
        graph = self.graph
        if op is TO_DEVICE:
            target = attrs["device"]
            if target is self._placement and target is not self.device and not self._admit(target):
                return inputs  # The placement is only another name for the device that it chose.
            self._use(target)
        elif op.multiple and (spanned := spanned_by(op, attrs)):
            self._use(spanned.home, *spanned.outputs)
            self.spans_devices = True
        if not self.spans_devices:
            return graph.execute(op, inputs, attrs)
        signature = op.resolve(tuple([h.spec for h in inputs]), attrs)
        devices = output_devices(signature, inputs, self.device)
        # The graph would promote them itself, but knows nothing of devices.
        outputs: Any = graph.execute(op, promote_inputs(self, signature, inputs), attrs)
        for handle, device in zip(outputs, devices, strict=True):
            handle._device = device  # noqa: SLF001
        return outputs  # type: ignore[no-any-return]

    def _use(self, *devices: AbstractContext) -> None:
        """Make sure that the trace spans these devices, each as itself."""
        self._fix_device(self.device)
        for device in devices:
            if device is not self.device:
                self._placement = self.device if device is self._placement else self._placement
                self.home(device)


class _Elsewhere(TracingContext):
    """Makes a trace's new tensors for another of its devices, by recording a move of each."""

    def __init__(self, staging: StagingContext, device: AbstractContext) -> None:
        super().__init__(staging.graph.name)
        self.device, self._staging = device, staging

    def execute(self, op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles:
        staging, there = self._staging, TO_DEVICE.bind({"device": self.device})
        made = staging.execute(op, inputs, attrs)
        return tuple(staging.execute(TO_DEVICE, (handle,), there)[0] for handle in made)

    def constant(self, array: HostArray) -> AbstractTensorHandle:
        return self.execute(CONSTANT, (), CONSTANT.bind({"value": array}))[0]

    def assume(self, equalities: Iterable[Equality]) -> None:
        self._staging.graph.assume(equalities)

    def add_parameter(self, spec: TensorSpec) -> Any:
        return self._staging.parameter(spec, self.device)

    def finalize(
        self, outputs: Sequence[AbstractTensorHandle], name: str = "function"
    ) -> AbstractFunction:
        return self._staging.finish(outputs, name)
