"""Expands functions, gives each value a name of its own, and checks that every name is defined."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from abstract_api._core.host import HostArray
from abstract_api._support.printable import printable
from abstract_api.errors import FormatError
from abstract_api.interop._onnx import limits
from abstract_api.interop._onnx.graph import Graph, Node
from abstract_api.interop._onnx.reading.protos import Attribute, Body, Call, Function, Reference
from abstract_api.interop._onnx.reading.schemas import (
    Definitions,
    check_call,
    is_obsolete,
    schema_of,
)
from abstract_api.interop._onnx.reading.tensors import type_name

FunctionKey = tuple[str, str, str]
"""A domain, a name and an overload."""


class _Scope(NamedTuple):
    names: ChainMap[str, str]
    """The new name of each value that can be seen."""
    attributes: Mapping[str, Attribute]
    """Those of the enclosing function."""
    opsets: Mapping[str, int]
    depth: int


class _Closure(NamedTuple):
    """A subgraph, which sees the names where it is written even if it is passed to a function."""

    body: Body
    scope: _Scope


class Inliner:
    """Flattens one model. `is_built_in` and `is_supplied` tell the ops that need no expanding."""

    def __init__(
        self,
        functions: Mapping[FunctionKey, Function],
        definitions: Definitions,
        is_built_in: Callable[[str], bool],
        is_supplied: Callable[[str], bool],
    ) -> None:
        self.initializers: dict[str, HostArray] = {}
        self.constants: dict[str, HostArray] = {}
        self._functions, self._definitions = functions, definitions
        self._is_built_in, self._is_supplied = is_built_in, is_supplied
        self._taken = {""}
        self._serials = itertools.count(1)
        self._sizes: dict[FunctionKey, int | None] = {}
        self._calls = self._operands = 0

    def main_graph(self, body: Body, opsets: Mapping[str, int]) -> Graph:
        _check_node_count(self._expanded_size(body, 0))
        return self._graph(body, _Scope(ChainMap(), {}, opsets, 0))

    def _expanded_size(self, body: Body, depth: int) -> int:
        """The number of nodes that a body comes to, found without expanding anything."""
        _check_depth(depth)
        total = len(body.calls)
        for call in body.calls:
            for attribute in call.attributes.values():
                if isinstance(attribute, Attribute) and isinstance(attribute.value, Body):
                    total += self._expanded_size(attribute.value, depth + 1)
            key = call.domain, call.op_type, call.overload
            if function := self._local_function(call):
                if key not in self._sizes:
                    self._sizes[key] = None
                    self._sizes[key] = self._expanded_size(function.body, depth + 1)
                if (size := self._sizes[key]) is None:
                    raise FormatError(f"the function {call.op_type!r:.80} calls itself")
                total += size
        return total

    def _local_function(self, call: Call) -> Function | None:
        function = self._functions.get((call.domain, call.op_type, call.overload))
        return None if function is None or self._is_supplied(_op_name(call)) else function

    def _graph(self, body: Body, outer: _Scope) -> Graph:
        scope = outer._replace(names=outer.names.new_child())
        inputs = self._define(body.inputs, scope)
        for name, array in body.initializers.items():
            if name not in scope.names.maps[0]:
                self._define([name], scope)
            self.initializers[scope.names[name]] = array
        nodes: list[Node] = []
        return_names = self._expand(body, scope, nodes)
        if "" in return_names:
            raise FormatError("an output of a graph has no value")
        return Graph(inputs, tuple(nodes), return_names)

    def _expand(self, body: Body, scope: _Scope, nodes: list[Node]) -> tuple[str, ...]:
        """Add the nodes of a body to `nodes`, and give the names of its results."""
        _check_depth(scope.depth)
        self._operands += len(body.inputs) + len(body.outputs) + len(body.initializers)
        for call in body.calls:
            self._calls += 1
            self._operands += _operand_count(call, scope)
            _check_node_count(self._calls)
            if self._operands > limits.MAX_OPERANDS:
                raise FormatError(
                    f"the nodes have over {limits.MAX_OPERANDS:,} operands, the limit"
                )
            self._add(call, scope, nodes)
        return _looked_up("an output", body.outputs, scope)

    def _add(self, call: Call, scope: _Scope, nodes: list[Node]) -> None:
        op = _op_name(call)
        what = printable(f"the {op:.80} node {call.name or ', '.join(call.outputs)!r:.120}")
        inputs, attributes = _looked_up(what, call.inputs, scope), _bound(call, scope)
        function, opset = self._local_function(call), scope.opsets.get(call.domain, 0)
        if function is None and not self._is_supplied(op):
            if not 0 < opset < 2**31:
                raise FormatError(f"the model imports no opset for {what}")
            if schema := schema_of(call.domain, call.op_type, opset):
                # Runtimes keep notes of their own in attributes that begin so.
                attributes = {k: v for k, v in attributes.items() if not k.startswith("__")}
                check_call(what, call, attributes, schema)
                if op == "Cast" and opset >= 6:
                    type_name(what, attributes["to"].value)
                if op == "Constant":
                    (name,) = self._define(call.outputs, scope)
                    self.constants[name] = _constant(what, attributes)
                    return
                if is_obsolete(call, schema, opset):
                    op = f"{op}-{schema.since_version}"
                elif not self._is_built_in(op):
                    function = self._definitions.function(call, schema, opset)

        if function is None:
            values = {name: self._value(a.value, scope) for name, a in attributes.items()}
            outputs = self._define(call.outputs, scope)
            if any(outputs):
                nodes.append(Node(op, inputs, outputs, values, opset, call.name))
            return
        body = function.body
        if len(inputs) > len(body.inputs) or len(call.outputs) > len(body.outputs):
            raise FormatError(f"{what} has more inputs or outputs than its function")
        names = ChainMap(dict(itertools.zip_longest(body.inputs, inputs, fillvalue="")))
        opsets = {**scope.opsets, **function.opsets}
        inner = _Scope(names, {**function.defaults, **attributes}, opsets, scope.depth + 1)
        for name, result in zip(call.outputs, self._expand(body, inner, nodes), strict=False):
            _bind(name, result, scope)

    def _value(self, value: Any, scope: _Scope) -> Any:
        if isinstance(value, Body):  # The default of a function's attribute.
            value = _Closure(value, scope)
        if isinstance(value, _Closure):
            return self._graph(value.body, value.scope._replace(depth=scope.depth + 1))
        return value

    def _define(self, names: Iterable[str], scope: _Scope) -> tuple[str, ...]:
        defined = []
        for name in names:
            unique = name
            while name and unique in self._taken:
                unique = f"{name:.256}_{next(self._serials)}"
            self._taken.add(unique)
            _bind(name, unique, scope)
            defined.append(unique)
        return tuple(defined)


def _op_name(call: Call) -> str:
    return f"{call.domain}.{call.op_type}" if call.domain else call.op_type


def _operand_count(call: Call, scope: _Scope) -> int:
    """What each copy of a node costs. A list counts for its items, and text for its length."""
    values = [attribute.value for attribute in _bound(call, scope).values()]
    items = [call.op_type, call.name, *call.inputs, *call.outputs, *call.attributes]
    items += [item for value in values for item in (value if type(value) is tuple else [value])]
    return sum(1 + len(item) // 256 if isinstance(item, str) else 1 for item in items)


def _bind(name: str, unique: str, scope: _Scope) -> None:
    if name in scope.names.maps[0]:
        raise FormatError(f"the value {name!r:.120} is defined twice")
    if name:
        scope.names[name] = unique


def _looked_up(what: str, names: Iterable[str], scope: _Scope) -> tuple[str, ...]:
    try:
        return tuple(name and scope.names[name] for name in names)
    except KeyError as error:
        raise FormatError(
            f"{what} needs the value {error.args[0]!r:.120}, which nothing before it defines: "
            "it is missing, or the nodes are out of order or in a cycle"
        ) from None


def _bound(call: Call, scope: _Scope) -> dict[str, Attribute]:
    """The attributes of a node. A reference to one that the function was not given is left out."""
    bound = {}
    for name, attribute in call.attributes.items():
        if isinstance(attribute, Reference):
            if attribute.name in scope.attributes:
                bound[name] = scope.attributes[attribute.name]
        elif isinstance(attribute.value, Body):
            bound[name] = attribute._replace(value=_Closure(attribute.value, scope))
        else:
            bound[name] = attribute
    return bound


def _constant(what: str, attributes: Mapping[str, Attribute]) -> HostArray:
    if len(attributes) != 1:
        raise FormatError(f"{what} must have one value, not {len(attributes)}")
    ((name, (_, value)),) = attributes.items()
    dtypes = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return np.asarray(value, dtypes.get(name.removesuffix("s")))


def _check_depth(depth: int) -> None:
    if depth > limits.MAX_DEPTH:
        raise FormatError(f"subgraphs and functions nest over {limits.MAX_DEPTH} deep, the limit")


def _check_node_count(count: int) -> None:
    if count > limits.MAX_NODES:
        raise FormatError(
            f"with its functions expanded, the model has over {limits.MAX_NODES:,} nodes, the limit"
        )
