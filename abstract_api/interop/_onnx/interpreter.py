"""Running a graph, node by node, with the library's public functions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from abstract_api import random
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core.host import is_array
from abstract_api.errors import ArgumentError, Error, FormatError, TracingError, UnsupportedError
from abstract_api.interop._imported import Ops
from abstract_api.interop._onnx.folding import fold
from abstract_api.interop._onnx.graph import Graph, Node, names_read
from abstract_api.interop._onnx.ops import OPS, supplied_function
from abstract_api.interop._onnx.ops.table import Op
from abstract_api.interop._onnx.values import Ratio, Value, as_tensor, elements, is_known

_Values = dict[str, Value]


class Keys:
    """The source of a fresh random key for each draw of one call."""

    def __init__(self, key: Tensor | None, keyword: str) -> None:
        self._key, self._keyword = key, keyword
        self._draws: Iterator[int] = itertools.count()

    def __call__(self) -> Tensor:
        if self._key is None:
            raise UnsupportedError(
                "this ONNX model draws random numbers, which it cannot do without a key. Call it "
                f"with {self._keyword}=ab.random.key(seed)."
            )
        return random.fold_in(self._key, next(self._draws))

    def branch(self) -> Keys:
        """A source for a subgraph."""
        return self if self._key is None else Keys(self(), self._keyword)

    def at(self, step: Value) -> Keys:
        """A source for one step of a loop, which is the same whether that is traced or not."""
        if self._key is None:
            return self
        return Keys(random.fold_in(self._key, as_tensor(step)), self._keyword)


class _Step(NamedTuple):
    node: Node
    op: Op | None
    """None if the user supplied the function."""
    supplied: Callable[..., Any] | None
    subgraphs: dict[str, Plan]
    released: tuple[str, ...]
    """The values that no later node reads, which need not stay in memory."""


class Plan:
    """A graph whose ops have been looked up."""

    def __init__(self, graph: Graph, supplied: Ops) -> None:
        self.graph = graph
        own = {name for node in graph.nodes for name in node.outputs}
        live, steps = set(graph.outputs), []
        for node in reversed(graph.nodes):
            touched = names_read(node).union(node.outputs)
            function = supplied_function(supplied, node.op)
            subgraphs = {
                name: Plan(value, supplied)
                for name, value in node.attributes.items()
                if isinstance(value, Graph)
            }
            op = None if function else OPS[node.op]
            steps.append(_Step(node, op, function, subgraphs, tuple(touched & own - live)))
            live |= touched
        self._steps = steps[::-1]
        self._captured = live - own - set(graph.inputs)

    def run(self, values: _Values, keys: Keys) -> list[Value]:
        """The outputs, given the inputs and all else that the graph reads. It uses up `values`."""
        values[""] = None
        for step in self._steps:
            node = step.node
            try:
                results = _results(step, [values[name] for name in node.inputs], values, keys)
            except Error as error:
                error.add_note(f"in {node} of the ONNX model")
                raise
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                if step.op is None or hasattr(error, "__notes__"):
                    error.add_note(f"in {node} of the ONNX model")
                    raise
                raise FormatError(
                    f"{node} cannot run, as its attributes and inputs do not fit its op: {error}"
                ) from error
            values.update(zip(node.outputs, results, strict=False))
            for name in step.released:
                values.pop(name, None)
            values[""] = None
        return [values[name] for name in self.graph.outputs]

    def closure(self, outer: Mapping[str, Value], keys: Keys) -> Callable[..., list[Value]]:
        """The graph as a function of its inputs. The body of a loop is also told its `step`."""
        captured = {name: outer[name] for name in self._captured if name in outer}
        keys = keys.branch()

        def call(*inputs: Value, step: Value = np.zeros((), np.int64)) -> list[Value]:  # noqa: B008
            if len(inputs) != len(self.graph.inputs):
                raise FormatError(
                    f"a subgraph of {len(self.graph.inputs)} inputs is given {len(inputs)}"
                )
            return self.run(
                captured | dict(zip(self.graph.inputs, inputs, strict=True)), keys.at(step)
            )

        return call


def _results(step: _Step, inputs: list[Value], values: _Values, keys: Keys) -> Sequence[Value]:
    node, op, attributes = step.node, step.op, step.node.attributes
    if step.subgraphs:
        closures = {name: plan.closure(values, keys) for name, plan in step.subgraphs.items()}
        attributes = attributes | closures
    if op is None:
        return _supplied_results(step, inputs, attributes)
    if op.extras:
        extras = {"opset": node.opset, "output_count": len(node.outputs), "new_key": keys}
        attributes = attributes | {name: extras[name] for name in op.extras}

    def run(inputs: Sequence[Value]) -> Sequence[Value]:
        operands = inputs if op.is_raw else [_operand(node, op, *x) for x in enumerate(inputs)]
        results = op.function(*operands, **attributes)
        return results if isinstance(results, tuple) else (results,)

    results = fold(node, inputs, run) or run(inputs)
    if any(node.outputs[len(results) :]):
        raise FormatError(f"{node} has {len(node.outputs)} outputs, but gives {len(results)}")
    return results


def _operand(node: Node, op: Op, position: int, value: Value) -> Any:
    """An input in the form in which its op takes it."""
    if value is None:
        return None
    if position in op.numbers and is_known(value) and not value.shape:
        (number,) = elements(value)
        if not isinstance(number, Ratio):
            return number
    if position not in op.static:
        return as_tensor(value)
    try:
        numbers = elements(value)
        if not any(isinstance(number, Ratio) for number in numbers):
            return numbers
    except TracingError:
        pass
    raise TracingError(
        f"{node} needs the values of its input {op.static[position]!r} while it is traced, but "
        "they depend on data. Call the model eagerly, outside jit, trace and vmap. If they come "
        "from an input of the model, close over it as a NumPy array."
    )


def _supplied_results(step: _Step, inputs: list[Value], attributes: dict[str, Any]) -> list[Value]:
    def of_tensors(subgraph: Callable[..., list[Value]]) -> Callable[..., Any]:
        return lambda *operands: tuple(as_tensor(subgraph(*operands)))

    assert step.supplied is not None
    node = step.node
    attributes = attributes | {name: of_tensors(attributes[name]) for name in step.subgraphs}
    results = step.supplied(*as_tensor(inputs), **attributes)
    is_several = isinstance(results, tuple) or (isinstance(results, list) and len(node.outputs) > 1)
    results = list(results) if is_several else [results]
    if any(node.outputs[len(results) :]) or not all(
        isinstance(x, Tensor | list) or is_array(x) or not name
        for name, x in zip(node.outputs, results, strict=False)
    ):
        raise ArgumentError(
            f"the function that was supplied for {node} must return {len(node.outputs)} "
            f"tensor(s), not {results!r:.80}"
        )
    return [xp.asarray(x) if is_array(x) else x for x in results]
