"""Telling from the arguments of a call whose arrays they are."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from abstract_api._array.tensor import Tensor
from abstract_api._core.host import is_array
from abstract_api._foreign.framework import Framework
from abstract_api._plugins import registry
from abstract_api.errors import ArgumentError


def is_native(leaf: object) -> bool:
    """Whether `leaf` is an array that is not one of our tensors."""
    return not isinstance(leaf, Tensor) and (is_array(leaf) or framework_of(leaf) is not None)


def framework_of(leaf: object) -> Framework | None:
    """The framework whose array `leaf` is. None for NumPy's, which go with any, and all else."""
    if isinstance(leaf, Tensor | np.ndarray | np.generic | int | float | str) or callable(leaf):
        return None
    if (found := registry.framework(leaf)) is not None:
        return found  # type: ignore[no-any-return]
    handle = registry.adopt(leaf)
    return None if handle is None else Framework(handle.context)


def name_of(framework: Framework) -> str:
    """The name of its backend."""
    return framework.device.name.partition(":")[0]


def common_framework(subject: str, leaves: Iterable[Any]) -> Framework | None:
    """The one framework among `leaves`, on the device of its first array that is no scalar."""
    ordered = sorted(filter(is_native, leaves), key=lambda x: not getattr(x, "ndim", 1))
    found = [framework for x in ordered if (framework := framework_of(x)) is not None]
    names = sorted(set(map(name_of, found)))
    if len(names) > 1:
        raise ArgumentError(
            f"{subject} got arrays of {' and of '.join(names)}, and can return only one kind. "
            "Convert the others first. NumPy arrays go with any."
        )
    return found[0] if found else None
