"""Recording ops into a graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from abstract_api import Dim
from abstract_api.backend import (
    OPS,
    AbstractContext,
    AbstractFunction,
    AbstractTensorHandle,
    Handles,
    HostArray,
    OpRecord,
    TensorSpec,
    tracing,
)
from abstract_api.errors import ArgumentError, TracingError, UnsupportedError
from abstract_graph._graph import Graph, GraphTensorHandle, Node

tracing.hide_frames("abstract_graph")

_CONSTANT, _TO_DEVICE = OPS["constant"], OPS["to_device"]


class Recorder(tracing.TracingContext):
    """A tracing context that appends to `graph`. Its handles report `device`, if one is given."""

    def __init__(self, device: AbstractContext | None = None) -> None:
        super().__init__("graph")
        self.device = device or self
        self.graph = Graph()
        self.dimensions: set[Dim] = set()

    def add_parameter(self, spec: TensorSpec) -> GraphTensorHandle:
        self.check_open()
        if not isinstance(spec, TensorSpec):
            raise ArgumentError(f"add_parameter takes an ab.TensorSpec, not {spec!r:.80}")
        handle = self._new_handle(tracing.with_fresh_symbols(spec), tracing.user_line())
        self.dimensions.update(filter(tracing.is_symbol, handle.shape or ()))
        self.graph.parameters.append(handle)
        return handle

    def constant(self, array: HostArray) -> AbstractTensorHandle:
        return self.execute(_CONSTANT, (), _CONSTANT.bind({"value": array}))[0]

    def assume(self, equalities: Iterable[tracing.Equality]) -> None:
        for equality in equalities:
            # A callee's parameter of unknown rank has sizes that this graph cannot name.
            if not self._unbound_symbols(equality):
                self.graph.equalities.setdefault(equality, tracing.user_line())

    def execute(self, op: OpRecord, inputs: Handles, attrs: tracing.Attrs) -> Handles:
        for handle in inputs:
            if handle.context is not self or self.closed:
                raise tracing.foreign_handle(op.name, self, handle)
        self.check_open()
        if op is _TO_DEVICE and self.device is self:  # Otherwise the transform has allowed it.
            raise UnsupportedError(
                "a graph runs on one device. Move tensors before or after the call."
            )
        if attrs:
            self.check_dimensions(op.name, tuple(attrs.values()))
        specs = tuple([handle.spec for handle in inputs])
        signature = op.resolve(specs, attrs)
        if signature.inputs != specs:
            inputs = tracing.promote_inputs(self, signature, inputs)
        self.assume(signature.equalities)
        source = tracing.user_line()
        outputs = tuple([self._new_handle(spec, source) for spec in signature.outputs])
        self.graph.nodes.append(Node(signature, inputs, outputs, source))
        return outputs

    def check_dimensions(self, subject: str, sizes: object) -> None:
        """Raise if a call could not tell the size of every symbol in `sizes`."""
        for symbol in self._unbound_symbols(sizes):
            raise TracingError(f"{subject}: no parameter of this graph has the dimension {symbol}")

    def _unbound_symbols(self, sizes: object) -> set[Dim]:
        """The symbols in `sizes` that no parameter has. A subgraph borrows them instead."""
        unknown = tracing.symbols(sizes) - self.dimensions
        if self.borrowed is None:
            return unknown
        self.borrowed |= unknown
        return set()

    def _new_handle(self, spec: TensorSpec, source: tracing.SourceLine) -> GraphTensorHandle:
        handle = GraphTensorHandle()
        handle.context = self
        handle.spec = spec
        handle.source = source
        return handle

    def finish(self, outputs: Sequence[AbstractTensorHandle]) -> Graph:
        """Close the graph, and return it."""
        self.check_open()
        handles = tracing.as_handles(outputs, "the outputs of a function")
        for handle in handles:
            if handle.context is not self:
                raise tracing.foreign_handle("finalize", self, handle)
        self.check_dimensions("finalize", tuple(p.shape or () for p in self.graph.parameters))
        self.graph.outputs = handles
        self.closed = True
        return self.graph

    def finalize(
        self, outputs: Sequence[AbstractTensorHandle], name: str = "function"
    ) -> AbstractFunction:
        raise NotImplementedError("only a GraphContext makes functions")
