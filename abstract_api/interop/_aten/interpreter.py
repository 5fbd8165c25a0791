"""Runs a graph of ATen ops, one call of a plain function for each node.

A graph is `{"inputs": count, "nodes": [[op, args, kwargs, dtypes], ...], "outputs": args}`. Values
are numbered: first the inputs, and then the nodes. An argument is a literal, a list, or one of:

    {"value": 3}    {"constant": 0}    {"dtype": "float32"}    {"complex": [0, 1]}
    {"graph": graph}    {"size": ["add", "s0", 1]}
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from abstract_api import random
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api._core.host import is_array
from abstract_api.errors import ArgumentError, Error, UnsupportedError
from abstract_api.interop._aten.ops import OPS, RANDOM
from abstract_api.interop._aten.ops.operands import cast
from abstract_api.interop._aten.ops.scalars import evaluate, operand
from abstract_api.interop._imported import Ops

Constant = tuple[str, tuple[int, ...], bytes]
"""A dtype's name, a shape, and the elements. `ab.load` would take an array for a hidden weight."""
_NESTING = ("higher_order.", "autograd.")
_LOOPS = ("higher_order.while_loop", "higher_order.scan", "higher_order.map_impl")


def function_for(op: str, supplied: Ops) -> Callable[..., Any] | None:
    """The user's function for this overload, or for all overloads of its op, or else ours."""
    return supplied.get(op) or supplied.get(op.rpartition(".")[0]) or OPS.get(op)


def _tagged(tag: str, argument: Any) -> Iterator[Any]:
    if isinstance(argument, list):
        for item in argument:
            yield from _tagged(tag, item)
    elif isinstance(argument, dict) and tag in argument:
        yield argument[tag]


def ops_in(graph: Mapping[str, Any]) -> Iterator[str]:
    """The op of each node, in subgraphs too."""
    for op, args, _, _ in graph["nodes"]:
        yield op
        for subgraph in _tagged("graph", args):
            yield from ops_in(subgraph)


def _last_uses(graph: dict[str, Any]) -> list[list[int]]:
    """For each node, the values that nothing needs after it, whose memory can then be reused."""
    if "last_uses" not in graph:
        needed, found = set(_tagged("value", graph["outputs"])), []
        for _, args, kwargs, _ in reversed(graph["nodes"]):
            used = set(_tagged("value", [args, *kwargs.values()]))
            found.append(list(used - needed))
            needed |= used
        graph["last_uses"] = found[::-1]
    return graph["last_uses"]  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Interpreter:
    """What one call of a model needs besides its values."""

    supplied: Ops = field(default_factory=dict)
    constants: Sequence[Constant] = ()
    sizes: Mapping[str, Any] = field(default_factory=dict)
    """The value of each of torch's symbols."""
    floor: DType | None = None
    """After `astype`, the dtype that each of the graph's floats is at least as wide as."""
    key: Tensor | None = None
    key_name: str = "key"
    is_in_loop: bool = False

    def dtype(self, name: str) -> DType:
        """The dtype that stands for a recorded one."""
        dtype: DType = getattr(dt, name)
        return xp.result_type(dtype, self.floor) if self.floor and dtype in dt.FLOATING else dtype

    def run(self, graph: dict[str, Any], *inputs: Any) -> list[Any]:
        """The outputs of a graph."""
        values = list(inputs)
        for node, dead in zip(graph["nodes"], _last_uses(graph), strict=True):
            try:
                values.append(self.apply(node, values))
            except Error as error:
                error.add_note(f"In {node[0]}, of the imported torch model.")
                raise
            for number in dead:
                values[number] = None
        return self.argument(graph["outputs"], values)  # type: ignore[no-any-return]

    def apply(self, node: Sequence[Any], values: Sequence[Any]) -> Any:
        """The result of the node that comes after these values."""
        op, args, kwargs, dtypes = node
        f = function_for(op, self.supplied)
        if f is None:
            raise UnsupportedError(f"this release of the importer lacks the op {op}")
        inner = self._for_subgraphs(op, len(values)) if op.startswith(_NESTING) else self
        args = inner.argument(args, values)
        kwargs = {name: self.argument(x, values) for name, x in kwargs.items()}
        if not op.startswith("scalar."):
            args, kwargs = list(map(operand, args)), {k: operand(x) for k, x in kwargs.items()}
        if f is not OPS.get(op):
            return self._supplied_result(op, f(*args, **kwargs), dtypes)
        if f in RANDOM:
            keys = self._keys(op, len(values))
            kwargs["next_key"] = lambda: next(keys)
        return self._typed(f(*args, **kwargs), dtypes)

    def argument(self, argument: Any, values: Sequence[Any]) -> Any:
        """What an argument of a node stands for."""
        match argument:
            case {"value": number}:
                return values[number]
            case list():
                return [self.argument(item, values) for item in argument]
            case {"dtype": name}:
                return self.dtype(name)
            case {"constant": number}:
                name, shape, data = self.constants[number]
                array = np.frombuffer(data, getattr(dt, name).numpy).reshape(shape)
                return cast(xp.asarray(array), self.dtype(name))
            case {"complex": parts}:
                return complex(*parts)
            case {"size": expression}:
                return evaluate(expression, self.sizes)
            case {"graph": graph}:
                return functools.partial(self.run, graph)
        return argument

    def _typed(self, result: Any, dtypes: Any) -> Any:
        if isinstance(dtypes, list):
            return [self._typed(*pair) for pair in zip(result, dtypes, strict=True)]
        return result if dtypes is None or result is None else cast(result, self.dtype(dtypes))

    def _supplied_result(self, op: str, result: Any, dtypes: Any) -> Any:
        parts = result if isinstance(result, list | tuple) else [result]
        if isinstance(dtypes, list):
            if parts is not result or len(parts) != len(dtypes):
                raise ArgumentError(f"the function for {op} must return {len(dtypes)} results")
        elif dtypes is not None and not is_array(result):
            raise ArgumentError(f"the function for {op} must return a tensor, not {result!r:.80}")
        return self._typed(result, dtypes)

    def _for_subgraphs(self, op: str, position: int) -> Interpreter:
        key = None if self.key is None else random.fold_in(self.key, position)
        return replace(self, key=key, is_in_loop=self.is_in_loop or op in _LOOPS)

    def _keys(self, op: str, position: int) -> Iterator[Tensor]:
        if self.is_in_loop:
            raise UnsupportedError(
                f"{op} draws random numbers in the body of a loop, where each step would get the "
                "same ones. Draw them before the loop, or import the model after module.eval()."
            )
        if self.key is None:
            raise ArgumentError(
                f"the model draws random numbers, in {op}. Call it with {self.key_name}="
                "ab.random.key(seed), or import it after module.eval() to switch dropout off."
            )
        key, count = random.fold_in(self.key, position), 0
        while True:
            yield random.fold_in(key, count := count + 1)
