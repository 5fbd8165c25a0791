"""A finished graph, and what calling it checks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from abstract_api import Dim
from abstract_api.backend import Handles, TensorSpec, tracing
from abstract_api.errors import ShapeError
from abstract_graph._graph import Graph
from abstract_graph._recorder import Recorder
from abstract_graph._view import GraphValue, Operation, View


class RecordedFunction(tracing.TracedFunction):
    """A graph with a name. It keeps its symbols, and is specialised for each shape it is run on."""

    def __init__(self, name: str, graph: Graph) -> None:
        inputs, outputs = (tuple(h.spec for h in hs) for hs in (graph.parameters, graph.outputs))
        super().__init__(name, inputs, outputs)
        self.graph = graph

    @tracing.cached_property
    def view(self) -> View:
        """Its operations and values, by name."""
        return View(self.graph, self.input_names, self.output_names)

    @property
    def inputs(self) -> Sequence[GraphValue]:
        return self.view.inputs

    @property
    def outputs(self) -> Sequence[GraphValue]:
        return self.view.outputs

    @property
    def operations(self) -> Sequence[Operation]:
        return self.view.operations

    @tracing.cached_property
    def op_types(self) -> frozenset[str]:
        signatures = {node.signature for node in self.graph.nodes}
        inner = [f.op_types for signature in signatures for f in signature.functions.values()]
        return frozenset(signature.op.name for signature in signatures).union(*inner)

    def _sizes(self, specs: Sequence[TensorSpec]) -> dict[Dim, Any]:
        """The size of each symbol for these inputs, which must satisfy what the nodes assume."""
        sizes = tracing.bind_dimensions(self.input_specs, specs)
        for (a, b), source in self.graph.equalities.items():
            left, right = tracing.substitute((a, b), sizes)
            if tracing.unify(left, right) is None:
                which = "two sizes" if "?" in f"{a}{b}" else f"the sizes {a} and {b}"
                raise ShapeError(
                    f"the op at {source} needs {which} to be equal, but for inputs "
                    f"{', '.join(map(str, specs))} they are {left} and {right}"
                    + ". A symbolic size never broadcasts"
                    * (1 in (left, right))
                )
        return sizes

    def infer(self, specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        sizes = self._sizes(specs)
        if any(spec.shape is None for spec in specs):
            # A size that only such an input could tell stays unknown, and with it the rank.
            named = tracing.symbols(tuple(spec.shape or () for spec in specs))
            shapes = [tracing.substitute(spec.shape, sizes) for spec in self.output_specs]
            shapes = [shape if tracing.symbols(shape) <= named else None for shape in shapes]
        elif any(spec.shape is None for spec in self.input_specs):
            shapes = self._infer_again(specs, sizes)
        else:
            shapes = [tracing.substitute(spec.shape, sizes) for spec in self.output_specs]
        pairs = zip(shapes, self.output_specs, strict=True)
        return tuple(TensorSpec(shape, spec.dtype) for shape, spec in pairs)

    def _infer_again(self, specs: tuple[TensorSpec, ...], sizes: dict[Dim, Any]) -> list[Any]:
        scratch = Recorder()
        scratch.dimensions = tracing.symbols(tuple(spec.shape for spec in specs))
        outputs = self.graph.replay(list(map(scratch.add_parameter, specs)), sizes, scratch.execute)
        for a, b in scratch.graph.equalities:
            tracing.unify(a, b)  # Passes the assumption on to the caller's graph.
        return [handle.shape for handle in outputs]

    def inline(self, inputs: Handles) -> Handles:
        with tracing.collect_equalities():  # Inferring the call has recorded them already.
            sizes = self._sizes([handle.spec for handle in inputs])
        return self.graph.replay(inputs, sizes, tracing.dispatch)
