"""The tracing refinements of the interfaces: ops are recorded, and handles have no value."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import NoReturn

from abstract_api._core.dims import Dim
from abstract_api._core.interfaces import (
    AbstractContext,
    AbstractFunction,
    AbstractOperation,
    AbstractTensorHandle,
    Handles,
    escaped_handle,
)
from abstract_api._core.op_record import OpRecord
from abstract_api._core.shapes import Equality
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import Scope, dispatch, restoring_scope
from abstract_api._plugins import registry
from abstract_api._support.call_site import SourceLine, user_line
from abstract_api.errors import ArgumentError, TracingError, UnsupportedError


class TracingTensorHandle(AbstractTensorHandle):
    """A handle that stands for a value that a graph will compute. `source` is where it was made."""

    __slots__ = ("_device", "source")
    source: SourceLine

    @property
    def device(self) -> AbstractContext:
        """Where its graph will run, unless the traced function has moved it elsewhere."""
        return getattr(self, "_device", None) or self.context.device

    def value(self, purpose: str, *, export: bool = False) -> NoReturn:
        if self.context.closed:
            raise escaped_handle(f"{user_line()}: {purpose}", self)
        raise TracingError(
            f"{user_line()}: {purpose} needs the value of {self.describe()}, and it has none until "
            "the graph runs. Choose with ab.cond or ab.where, or look with ab.debug_print."
        )

    def describe(self) -> str:
        return f"a {self.spec} traced at {self.source}"


class TracingOperation(AbstractOperation):
    """An operation that adds a node to a graph when it is executed."""

    def set_device(self, device: AbstractContext | str) -> None:
        """Accept this graph only: a graph runs wherever it is called."""
        if registry.context(device) is not self._device:
            raise UnsupportedError(
                f"an operation of a graph cannot be pinned to {device}, because the graph runs "
                "wherever it is called. Set the device of the call instead."
            )

    def execute(self) -> Handles:
        attrs = self._op.bind(self._attrs)
        if all(handle.context is self.context for handle in self._inputs):
            return self.context.execute(self._op, self.inputs, attrs)
        return dispatch(self._op, self.inputs, attrs)


class TracingContext(AbstractContext):
    """A context that records ops into a graph."""

    borrowed: set[Dim] | None = None
    """For a subgraph, a set. It gathers the symbols that ops use although no parameter has them."""

    @abstractmethod
    def add_parameter(self, spec: TensorSpec) -> TracingTensorHandle:
        """Add an input to the graph. Each None in the spec becomes a fresh `Dim`."""

    @abstractmethod
    def finalize(
        self, outputs: Sequence[AbstractTensorHandle], name: str = "function"
    ) -> AbstractFunction:
        """Close the graph, and return it as a function from its parameters to `outputs`."""

    @abstractmethod
    def assume(self, equalities: Iterable[Equality]) -> None:
        """Record equalities between sizes, which each call of the function must satisfy."""

    def new_operation(self, op: OpRecord, name: str) -> TracingOperation:
        return TracingOperation(self, op, name)


def _is_as_declared(found: TensorSpec, declared: TensorSpec) -> bool:
    """A size of None, or an unknown rank, allows any."""
    if declared.shape is None or found.shape is None:
        return found.dtype is declared.dtype
    pairs = zip(found.shape, declared.shape, strict=False)
    same_sizes = all(b is None or str(b) in ("?", str(a)) for a, b in pairs)
    return found.dtype is declared.dtype and len(found.shape) == len(declared.shape) and same_sizes


@restoring_scope
def record(function: AbstractFunction) -> AbstractFunction:
    """A graph of the operations that `function.inline` dispatches."""
    graph = registry.context("graph")
    with Scope(None, graph):
        outputs = function.inline(tuple(map(graph.add_parameter, function.input_specs)))
    recorded = graph.finalize(outputs, function.name)
    found, wanted = recorded.output_specs, function.output_specs
    if len(found) != len(wanted) or not all(map(_is_as_declared, found, wanted)):
        given, declared = (", ".join(map(str, specs)) for specs in (found, wanted))
        raise ArgumentError(
            f"{function.name}: inline gives {given}, but output_specs is {declared}"
        )
    return recorded
