"""The base of transforms: contexts that wrap a parent for the length of one call."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from abstract_api._core.attributes import Attrs
from abstract_api._core.host import HostArray
from abstract_api._core.interfaces import (
    AbstractContext,
    AbstractOperation,
    AbstractTensorHandle,
    Handles,
)
from abstract_api._core.op_record import OpRecord
from abstract_api._dispatch.scope import active, execute_in
from abstract_api._support.call_site import user_line
from abstract_api.errors import TracingError

if TYPE_CHECKING:
    from abstract_api._array.tensor import Tensor

_serials = itertools.count(1)


class TransformContext(AbstractContext):
    """Sees every op while it is current, and hands ops on to `parent`.

    A parent of None means the context where the operands live. Assignments to tensors from outside
    are held in `assigned` until the transform ends, so that its handles do not leak out.
    """

    def __init__(self, name: str, device: AbstractContext) -> None:
        super().__init__(name)
        self.device = device
        self.parent = active()
        self.serial = next(_serials)
        self.assigned: dict[int, tuple[Tensor, AbstractTensorHandle]] = {}

    def owns(self, handle: AbstractTensorHandle) -> bool:
        """Whether this very context made `handle`."""
        return handle.context is self

    def home(self, device: AbstractContext) -> AbstractContext:
        """The context that makes new tensors for `device`."""
        return device if self.parent is None else self.parent.home(device)

    def read(self, tensor: Tensor) -> AbstractTensorHandle:
        """The handle that `tensor` names inside this transform."""
        handle = tensor._handle
        if handle.context is self or self.owns(handle):
            return handle
        if self.assigned and id(tensor) in self.assigned:
            return self.assigned[id(tensor)][1]
        return self.read_outer(tensor)

    def read_outer(self, tensor: Tensor) -> AbstractTensorHandle:
        """The handle for a tensor that this transform neither made nor assigned to."""
        return tensor._handle if self.parent is None else self.parent.read(tensor)

    def original(self, tensor: Tensor) -> Tensor:
        """The caller's tensor that `tensor` stands in for, or else itself."""
        return tensor if self.parent is None else self.parent.original(tensor)

    def write(self, tensor: Tensor, handle: AbstractTensorHandle) -> None:
        """Make `tensor` name `handle`."""
        if self.owns(tensor._handle):
            tensor._handle = handle
        else:
            self.assigned[id(tensor)] = tensor, handle

    def write_local(self, tensor: Tensor, handle: AbstractTensorHandle) -> None:
        """`write`, for a transform that cannot hand assignments on to its caller."""
        if getattr(tensor, "_made_under", 0) < self.serial:
            raise TracingError(
                f"{user_line()}: under {self.name}, an argument or an outer tensor cannot be "
                "assigned to. Make a new tensor, as in x = x + 1 or x = x.at[i].set(v), and "
                "return it."
            )
        tensor._handle = handle

    def constant(self, array: HostArray) -> AbstractTensorHandle:
        return self.home(self.device).constant(array)

    def new_operation(self, op: OpRecord, name: str) -> AbstractOperation:
        return self.device.new_operation(op, name)


class PassThroughContext(TransformContext):
    """A transform with no handles of its own, which hands ops and assignments straight on."""

    def write(self, tensor: Tensor, handle: AbstractTensorHandle) -> None:
        if self.parent is None:
            tensor._handle = handle
        else:
            self.parent.write(tensor, handle)

    def execute(self, op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles:
        return execute_in(self.parent, op, inputs, attrs)
