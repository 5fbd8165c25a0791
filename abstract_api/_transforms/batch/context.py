"""The context under `vmap`. A lane is one index along the mapped axis.

Each of its handles has the shape of one lane, and holds all the lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NoReturn

from abstract_api._array.define.decompose import decompose
from abstract_api._array.define.op import wrap
from abstract_api._array.define.rules import Lanes
from abstract_api._array.reduce.reductions import reduction_batch
from abstract_api._array.tensor import Tensor
from abstract_api._core.default_float import without_default
from abstract_api._core.dims import Size
from abstract_api._core.interfaces import (
    AbstractContext,
    AbstractTensorHandle,
    Handles,
    escaped_handle,
)
from abstract_api._core.op_record import OpRecord, Signature
from abstract_api._core.specs import spec_of
from abstract_api._dispatch.scope import Scope
from abstract_api._dispatch.transform import TransformContext
from abstract_api._support.call_site import user_line
from abstract_api._transforms.base.higher_order import Tensors
from abstract_api._transforms.base.wrapping import WrappingContext, WrappingHandle
from abstract_api.errors import TracingError


class BatchHandle(WrappingHandle):
    """A value that differs from lane to lane. `inner` has the lanes along its first axis."""

    __slots__ = ()

    def value(self, purpose: str, *, export: bool = False) -> NoReturn:
        if self.context.closed:
            raise escaped_handle(f"{user_line()}: {purpose}", self)
        raise TracingError(
            f"{user_line()}: {purpose} needs the value of {self.describe()}, and it has one for "
            "each lane. Choose with ab.cond or ab.where, or look with ab.debug_print."
        )


class BatchContext(WrappingContext):
    """Runs each op's batching rule in its parent."""

    write = TransformContext.write_local

    def __init__(self, device: AbstractContext, size: Size, active: Tensor | None) -> None:
        super().__init__("vmap", device)
        self._size = size
        self._active = active

    def one_lane(self, x: Tensor) -> BatchHandle:
        """The handle for the lanes of `x`. The parent must be current."""
        handle = BatchHandle()
        handle.context = self
        handle.inner = x.handle
        handle.spec = spec_of(x.shape[1:], x.dtype)
        handle.source = user_line()
        return handle

    def promotes(self, op: OpRecord) -> bool:
        # A reduction is handed on as it is, and the backend then casts only a block at a time.
        return op.batch is not reduction_batch

    def apply(self, signature: Signature, inputs: Handles) -> Handles:
        op = signature.op
        # A plugin's own derivative may differ from its decomposition's, and must not be lost.
        keeps_op = op.plugin is not None and (op.vjp or op.jvp or not op.decomposition)
        rule = op.batch or (_lane_by_lane if keeps_op else None)
        if rule is None:
            return decompose(self, signature, inputs, "it has no batching rule")
        with Scope(self.parent, inputs[0].device):
            values = [wrap(self.unwrap(handle)) for handle in inputs]
            batched = list(map(self.owns, inputs))
            active = self._active
            if active is not None and active.device is not inputs[0].device:
                active = active.to_device(inputs[0].device)
            result = without_default(rule, Lanes(signature, values, batched, self._size, active))
            if not op.multiple:
                return (self.one_lane(result),)
            # An output of a function may be the same in every lane, and then has no axis for them.
            return tuple(
                x.handle if x.ndim == len(spec.shape) else self.one_lane(x)
                for x, spec in zip(result, signature.outputs, strict=True)
            )


def _lane_by_lane(lanes: Lanes) -> Any:
    from abstract_api._transforms.control.scan import scan  # Its own rules need this module.

    def step(carry: None, rows: Sequence[Tensor]) -> tuple[None, Any]:
        own = iter(rows)
        pairs = zip(lanes.inputs, lanes.batched, strict=True)
        return None, lanes.again(*(next(own) if is_batched else x for x, is_batched in pairs))

    return scan(step, None, list(compress(lanes.inputs, lanes.batched)))[1]


def run_batched(
    f: Callable[..., Tensors],
    inputs: Tensors,
    batched: Sequence[bool],
    size: Size,
    device: AbstractContext,
    active: Tensor | None = None,
) -> tuple[Tensors, list[bool]]:
    """The list of tensors that `f(*inputs)` gives in each lane, and which of them are batched."""
    context = BatchContext(device, size, active)
    pairs = zip(inputs, batched, strict=True)
    arguments = [wrap(context.one_lane(x)) if is_batched else x for x, is_batched in pairs]
    try:
        with Scope(context, device):
            results: list[AbstractTensorHandle] = [y.handle for y in f(*arguments)]
    finally:
        context.closed = True
    return [wrap(context.unwrap(h)) for h in results], list(map(context.owns, results))
