"""A transform that shows each op's values to a callback."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from abstract_api._array.define.op import wrap
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import Attrs
from abstract_api._core.host import HostArray
from abstract_api._core.interfaces import AbstractContext, AbstractTensorHandle, Handles
from abstract_api._core.op_record import OpRecord
from abstract_api._dispatch.immediate import ImmediateTensorHandle
from abstract_api._dispatch.scope import Scope, execute_in, home, placement
from abstract_api._dispatch.tracing import TracingContext
from abstract_api._dispatch.transform import PassThroughContext
from abstract_api._transforms.base.higher_order import HigherOrderOp
from abstract_api._transforms.base.wrapping import innermost
from abstract_api.errors import UnsupportedError
from abstract_api.rtti import cast, isa

Callback = Callable[[OpRecord, Handles, Handles], "Handles | None"]


class ObserverContext(PassThroughContext):
    """Calls `callback(op, inputs, outputs)` after each op, also for those inside functions.

    The callback may return other outputs to go on with.
    """

    def __init__(self, name: str, device: AbstractContext, callback: Callback) -> None:
        super().__init__(name, device)
        if isa(home(device), TracingContext):
            raise UnsupportedError(
                f"{name} needs values: put it around the traced call, not inside"
            )
        self._callback = callback

    def execute(self, op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles:
        if any(isa(handle.device, TracingContext) for handle in inputs):
            return execute_in(self.parent, op, inputs, attrs)
        if isinstance(op, HigherOrderOp) and (run := op.unrolled or op.decomposition):
            op.resolve(tuple(handle.spec for handle in inputs), attrs)
            with Scope(self, inputs[0].device if inputs else placement()):
                if (results := run(*map(wrap, inputs), **attrs)) is not None:
                    return tuple(x.handle for x in results)
        outputs = execute_in(self.parent, op, inputs, attrs)
        return self._callback(op, inputs, outputs) or outputs


def values_of(handle: AbstractTensorHandle) -> HostArray:
    """A handle's values, of all lanes and parts, in a dtype that NumPy can compute with."""
    parts = cast(innermost(handle).value("observing"), ImmediateTensorHandle).part_handles()
    array = np.concatenate(list(map(np.ravel, parts))) if parts[1:] else np.asarray(parts[0])
    return array.astype(np.float32) if handle.dtype in dt.HALF else array
