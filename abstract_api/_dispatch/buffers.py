"""`Buffers`: what a backend whose arrays can be written tells the library, to save copies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from abstract_api._core.dtypes import DType
from abstract_api._core.op_record import Signature
from abstract_api._core.specs import TensorSpec


class HostMemory(NamedTuple):
    """How generated code reaches a backend's arrays. The functions should be quick."""

    allocator: Callable[[TensorSpec], Callable[[], Any]]
    """Gives a function that makes a new array of this spec, in C order."""
    address: Callable[[Any], Any]
    """Gives the address of an array's first element, or a NumPy array on the same memory."""
    strides: Callable[[Any], tuple[int, ...]]
    strides_in_bytes: bool
    """If not, they count elements."""
    threads: Callable[[], int]
    """How many threads the user allows at present."""
    is_intercepted: Callable[[], bool] | None = None
    """Whether the framework is watching its own ops just now, and so would miss other code's."""


class Buffers(ABC):
    """Writing to a backend's arrays. The library writes only where no one can see the change.

    A basic index into such an array must give a view.
    """

    @property
    def host_memory(self) -> HostMemory | None:
        """With this, `jit` compiles to machine code."""
        return None

    @abstractmethod
    def empty(self, spec: TensorSpec) -> Any:
        """A new array with no particular contents."""

    @abstractmethod
    def is_exclusive(self, native: Any) -> bool:
        """Whether `native` can be written, and no other array or owner reaches its memory.

        Who refers to the object `native` itself is for the caller to know.
        """

    @abstractmethod
    def into(self, signature: Signature) -> Callable[..., Any] | None:
        """`kernel(*inputs, out=array)`, where `array` has the spec of the op's last result.

        For an elementwise op, it fills `array`, which may be one of the inputs, and returns it. For
        any other, `array` is an input, and the kernel is free to use it for that result or not.
        """

    @abstractmethod
    def in_place(self, signature: Signature) -> Callable[..., Any] | None:
        """For an op that `updates` inputs, such as a scatter, a kernel that writes to them.

        It returns them. No other input overlaps one. If it raises, it has written nothing.
        """

    def repeats_one_element(self, native: Any) -> bool:
        """Whether all elements of `native` are known to lie in one place, as with strides of 0."""
        return False

    def casting_many(self, source: DType, target: DType) -> Callable[..., Sequence[Any]] | None:
        """A kernel that casts any number of arrays, if that is quicker than one call for each."""
        return None
