"""The context under `jit` and `trace`: it sends every op to a graph, and notices outer tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np

from abstract_api._array.define.op import wrap
from abstract_api._array.tensor import Tensor, stored_handle
from abstract_api._core.attributes import Attrs
from abstract_api._core.dims import STANDS_FOR_NUMBER
from abstract_api._core.interfaces import (
    AbstractContext,
    AbstractTensorHandle,
    Handles,
    about_devices,
    escaped_handle,
)
from abstract_api._core.op_record import OpRecord
from abstract_api._dispatch.scope import Scope, placement
from abstract_api._dispatch.tracing import TracingContext, TracingTensorHandle
from abstract_api._dispatch.transform import TransformContext
from abstract_api._plugins.registry import new_tracer
from abstract_api.errors import BackendError, UnsupportedError
from abstract_api.rtti import cast, isa


class StagingContext(TransformContext):
    """Records into `graph`, which stands in for `device`.

    An outer tensor becomes a hidden parameter, listed in `captured`, or with `snapshot` a constant.
    With no `device`, it starts on the current placement, and the first outer tensor may choose.
    """

    def __init__(self, device: AbstractContext | None, *, snapshot: bool = False) -> None:
        self._device_is_fixed = device is not None
        self._placement = device = device or placement()
        super().__init__("trace", device)
        self.graph = cast(new_tracer(device), TracingContext)
        self.captured: list[Tensor] = []
        self._snapshot = snapshot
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
        if device is not self._placement and not self._fix_device(device):
            message = (
                f"a traced function runs on one device, here {self.device}, and cannot use "
                f"{device}. Move tensors before or after the call."
            )
            raise about_devices(UnsupportedError(message), self.device, device)
        return self.graph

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
        if not self._fix_device(outer.device):
            message = (
                f"a traced function runs on {self.device}, but uses {outer.describe()}. Move it "
                "with to_device before the call."
            )
            raise about_devices(BackendError(message), self.device, outer.device)
        self.captured.append(tensor)
        return self.graph.add_parameter(outer.spec)

    def execute(self, op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles:
        graph = self.graph
        inputs = tuple([h if h.context is graph else self.read_outer(wrap(h)) for h in inputs])
        return graph.execute(op, inputs, attrs)
