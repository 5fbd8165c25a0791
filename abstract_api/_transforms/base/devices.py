"""Functions that span devices: those that move a tensor, or use tensors of several devices.

Any other function runs wherever its inputs live. One that spans devices is tied to those that it
was traced with, so it is never handed to a user, saved or exported.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from abstract_api._array.conversion import TO_DEVICE
from abstract_api._array.tensor import Tensor
from abstract_api._core.attributes import Attrs
from abstract_api._core.interfaces import (
    AbstractContext,
    AbstractFunction,
    AbstractTensorHandle,
    about_devices,
)
from abstract_api._core.op_record import OpRecord, Signature
from abstract_api._dispatch.immediate import ImmediateContext
from abstract_api._transforms.base.higher_order import HigherOrderOp
from abstract_api._transforms.base.leaves import common_device
from abstract_api.errors import BackendError
from abstract_api.rtti import isa


class Devices(NamedTuple):
    """Where the values of a function live. Its ops without inputs run on `home`."""

    home: AbstractContext
    inputs: tuple[AbstractContext, ...]
    outputs: tuple[AbstractContext, ...]


SPANNING: WeakKeyDictionary[AbstractFunction, Devices] = WeakKeyDictionary()
"""Every function that spans devices. If one function of an op does, all of them do."""


def can_span(*devices: AbstractContext) -> bool:
    """Whether one function can use all of these: eager contexts, and none of them parallel."""
    return all(isa(x, ImmediateContext) and not hasattr(x, "members") for x in devices)


def devices_of_leaves(leaves: Iterable[object]) -> list[AbstractContext | None]:
    """The device of each tensor, and None for any other leaf."""
    return [leaf.device if isinstance(leaf, Tensor) else None for leaf in leaves]


def first_device(subject: str, leaves: Iterable[object]) -> AbstractContext | None:
    """The device of the first tensor, if any. One function must be able to use all the tensors."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    devices = {id(device := x.device): device for x in tensors}
    if len(devices) > 1 and not can_span(*devices.values()):
        return common_device(subject, tensors)  # It raises.
    return next(iter(devices.values()), None)


def spanned_by(op: OpRecord, attrs: Attrs) -> Devices | None:
    """If the op holds functions that span devices, those of the one that gives its results."""
    return SPANNING.get(attrs[op.results_from]) if isinstance(op, HigherOrderOp) else None


def result_devices(function: AbstractFunction, here: AbstractContext) -> Sequence[AbstractContext]:
    """Where the outputs of a function live, if it is called `here`."""
    spanned = SPANNING.get(function)
    return spanned.outputs if spanned else [here] * len(function.output_specs)


def output_devices(
    signature: Signature, inputs: Sequence[AbstractTensorHandle], home: AbstractContext
) -> Sequence[AbstractContext]:
    """Where the outputs of an op live. It raises if the inputs do not mix, as an eager op does."""
    op = signature.op
    if spanned := spanned_by(op, signature.attrs):
        return spanned.outputs
    device = inputs[0].device if inputs else home
    for handle in inputs:
        if handle.device is not device:
            message = (
                f"{op.name}: {handle.describe()} lives on {handle.device}, and cannot be used on "
                f"{device}. Tensors of two contexts do not mix: move one with x.to_device(...)."
            )
            raise about_devices(BackendError(message), device, handle.device)
    return [signature.attrs["device"] if op is TO_DEVICE else device] * len(signature.outputs)
