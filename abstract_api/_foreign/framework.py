"""`Framework`: what a backend tells `ab.interop.native` about the callers who use its arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor, to_native
from abstract_api._core.dtypes import DType
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.specs import TensorSpec

if TYPE_CHECKING:  # It needs the transforms, which a plain op does not load.
    from abstract_api._foreign.procedure import Procedure

ArrayFunction = Callable[..., Sequence[Any]]
"""A function from a framework's arrays to a list of them."""


class Converted(NamedTuple):
    """A callback after closure conversion: the followed arrays that it used are now arguments."""

    function: ArrayFunction
    """It takes the callback's arrays, and then `captured`."""
    outputs: Sequence[TensorSpec]
    captured: Sequence[Any]
    is_general: bool = True
    """False if it read values, and so holds only for those that it was given."""


class Framework:
    """The caller's framework, on one device. This one has no transforms, and serves any backend.

    An array is followed if the framework is tracing or differentiating it, and so must see each op.
    """

    prefers_graphs = False
    """Whether a function is traced whenever it can be. If not, its Python runs op by op."""

    def __init__(self, device: AbstractContext) -> None:
        self.device = device

    def tensor(self, array: Any) -> Tensor:
        """A tensor with the value of an array that is not followed. It may borrow its memory."""
        return xp.asarray(array, device=self.device)

    def array(self, x: Tensor) -> Any:
        """An array with the value of `x`, which the caller may keep and write to."""
        if self.device.name == "numpy":  # Its kernels may give scalars, and read-only views.
            return np.array(x)
        return to_native(xp.asarray(x, copy=True))

    def dtype(self, dtype: DType) -> DType:
        """What the caller gets in place of `dtype`."""
        return dtype

    def is_followed(self, array: Any) -> bool:
        """Whether ops on `array` must go through `call`."""
        return False

    # A framework that follows arrays has the methods below.

    def entered(self) -> AbstractContextManager[None]:
        """A context manager around each call of a native function."""
        return nullcontext()

    def spec(self, array: Any) -> TensorSpec:
        """The spec of an array, followed or not."""
        return self.tensor(array).spec

    def call(self, procedure: Procedure, arrays: Sequence[Any]) -> Sequence[Any]:
        """The results of `procedure`, as one op that the framework can transform."""
        return [self.array(y) for y in procedure(*map(self.tensor, arrays))]

    def convert(
        self, function: ArrayFunction, specs: Sequence[TensorSpec], values: Sequence[Any] | None
    ) -> Converted | None:
        """Record a callback for these specs. `values` are its arguments, if they are known yet.

        If this gives None, the callback runs as an `ab.pure_callback`, or on tensors under `grad`.
        """
        return None

    def vjp(
        self, function: ArrayFunction, arrays: Sequence[Any], cotangents: Sequence[Any]
    ) -> Sequence[Any]:
        """The cotangents of `arrays`, from those of the results, as `ab.vjp` defines them."""
        raise NotImplementedError

    def vmap(self, function: ArrayFunction, batched: Sequence[bool]) -> ArrayFunction:
        """`function` over the first axis of the `batched` arrays, and of all its results."""
        raise NotImplementedError
