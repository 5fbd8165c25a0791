"""The leaves of a tree that training changes."""

from __future__ import annotations

from typing import Any

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.define.op import device_of
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.hidden_arrays import refuse_hidden_arrays
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import ArgumentError, DTypeError
from abstract_api.nn import trainable


def trained(name: str, params: Any) -> dict[int, Tensor]:
    """The floating leaves that are not frozen, as tensors, by their position among all leaves."""
    leaves = tree.leaves(params)
    refuse_hidden_arrays(f"optim.{name}", leaves)
    device = device_of(leaves)
    found = {}
    for i, (leaf, wanted) in enumerate(zip(leaves, trainable(params), strict=True)):
        if isinstance(leaf, TensorSpec):
            raise ArgumentError(
                f"optim.{name}: {tree.names(params)[i]!r} is a TensorSpec, which has no values. "
                "For the specs of the state, use ab.infer_shapes(optimizer.init, specs)."
            )
        if not wanted or not (isinstance(leaf, float | complex) or hasattr(leaf, "__array__")):
            continue
        x = leaf if isinstance(leaf, Tensor) else xp.asarray(leaf, device=device)
        if x.dtype in dt.COMPLEX:
            raise DTypeError(
                f"optim.{name}: {tree.names(params)[i]!r} is {x.dtype}. Train its real and "
                "imaginary parts as two parameters."
            )
        if x.dtype in dt.REAL_FLOATING:
            found[i] = x
    return found
