"""Putting a graph's constants on the device, once for all the shapes that it is compiled for."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

from abstract_api._compiler.kernels.schedule import Constant, Value
from abstract_api.backend import ImmediateContext, ImmediateTensorHandle, Signature, TensorSpec
from abstract_api.rtti import cast

_COMPARED_BYTES = 256
# A constant holds its source, so that the id cannot be reused while the entry lasts.
_resident: WeakValueDictionary[tuple[ImmediateContext, int], Constant] = WeakValueDictionary()


class Constants:
    """The constants of one function. Small ones that are equal, bit for bit, are one value."""

    def __init__(self, target: ImmediateContext, new_value: Callable[[TensorSpec], Value]) -> None:
        self._target = target
        self._new_value = new_value
        self._values: dict[Hashable, Value] = {}

    def value_of(self, signature: Signature) -> Value:
        """The value for a use of the op `constant`."""
        array, (spec,) = signature.attrs["value"], signature.outputs
        key = (spec, array.tobytes()) if array.nbytes <= _COMPARED_BYTES else id(array)
        if key not in self._values:
            constant = _resident.get((self._target, id(array)))
            if constant is None:
                native = cast(self._target.constant(array), ImmediateTensorHandle).native
                constant = _resident[self._target, id(array)] = Constant(native, array)
            value = self._values[key] = self._new_value(spec)
            value.constant = constant
            value.number = array.item() if array.size == 1 else None
        return self._values[key]
