"""The leaves of a transformed function's arguments: which are arrays, and where they live."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import kind_of
from abstract_api._array.define.op import wrap
from abstract_api._array.tensor import Tensor, stored_handle
from abstract_api._core.attributes import AXES
from abstract_api._core.dims import Dim
from abstract_api._core.dtypes import as_dtype
from abstract_api._core.host import HostArray, host_array, is_array
from abstract_api._core.interfaces import AbstractContext, foreign_handle
from abstract_api._core.promotion import kind_rank
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._plugins.registry import adopt
from abstract_api.errors import ArgumentError, DTypeError

Array = Tensor | HostArray


def as_array(leaf: object) -> Array | None:
    """`leaf` as a tensor, or as a host array that can go to any device. None if it is static."""
    if isinstance(leaf, Tensor):
        return leaf
    if not is_array(leaf):
        return None
    handle = None if isinstance(leaf, np.ndarray) else adopt(leaf)
    return host_array(leaf) if handle is None else wrap(handle)


def array_for(leaf: Any, spec: TensorSpec) -> Array:
    """`leaf` as the argument for a parameter. Python numbers and lists take its dtype."""
    array = as_array(leaf)
    if array is not None:
        return array
    if kind_rank(kind_of(leaf)) > kind_rank(spec.dtype):
        raise DTypeError(f"expected a {spec}, not {leaf!r:.80}")
    if isinstance(leaf, Dim):
        return xp.asarray(leaf, dtype=spec.dtype)
    return host_array(leaf, spec.dtype)


def spec_of_array(array: Array) -> TensorSpec:
    """The spec that `array` has, or will have as a tensor."""
    if isinstance(array, Tensor):
        return array.spec
    return spec_of(array.shape, as_dtype(array.dtype))


def on_device(value: Any, device: AbstractContext) -> Tensor:
    """`value` as a tensor. An array or a number goes to `device`; a tensor stays as it is."""
    return value if isinstance(value, Tensor) else xp.asarray(value, device=device)


def with_tensors(value: Any, device: AbstractContext) -> Any:
    """The tree `value`, with a tensor in place of each array."""
    return tree.map(lambda x: x if (a := as_array(x)) is None else on_device(a, device), value)


def positions_of(name: str, argument: str, numbers: object, count: int) -> list[int]:
    """`numbers`, which say which of the `count` arguments of `name` are meant, from the front."""
    listed = AXES.convert(numbers)
    if not all(-count <= number < count for number in listed):
        raise ArgumentError(
            f"{name}: {argument} is {listed}, but the call has {count} positional arguments"
        )
    positions = [number % count for number in listed]
    if len(set(positions)) < len(positions):
        raise ArgumentError(f"{name}: {argument} {listed} names an argument twice")
    return positions


def common_device(subject: str, leaves: Iterable[object]) -> AbstractContext | None:
    """The device of the tensors among `leaves`, which must agree. None if there are none."""
    device = None
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            if device is None:
                device = leaf.device
            elif leaf.device is not device:
                raise foreign_handle(subject, device, stored_handle(leaf))
    return device


def function_name(f: object) -> str:
    """What to call the function `f`, which is checked to be one."""
    if not callable(f):
        raise ArgumentError(f"expected a function to transform, not a {type(f).__name__}")
    name = getattr(f, "__name__", None) or getattr(getattr(f, "func", None), "__name__", None)
    return name if isinstance(name, str) else type(f).__name__
