"""An imported ONNX model, less its parameters: how it is called, compared and pickled."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.tensor import Tensor
from abstract_api._core.dtypes import as_dtype
from abstract_api._core.host import HostArray
from abstract_api._core.specs import TensorSpec
from abstract_api._support.printable import printable
from abstract_api._support.public_paths import pickled
from abstract_api._transforms.base.leaves import array_for
from abstract_api.errors import ArgumentError, DTypeError, FormatError, ShapeError
from abstract_api.interop._imported import Ops, Program
from abstract_api.interop._onnx.element_types import OURS
from abstract_api.interop._onnx.graph import Graph, Node, Port, all_nodes
from abstract_api.interop._onnx.values import Value, as_tensor

if TYPE_CHECKING:
    from abstract_api.interop._onnx.interpreter import Plan

_PICKLE_VERSION = 1
_MAX_KNOWN_INPUT = 64


class OnnxProgram(Program):
    """A graph, and the constants that it reads. Its inputs with a default come last."""

    def __init__(
        self,
        name: str,
        inputs: tuple[Port, ...],
        outputs: tuple[Port, ...],
        graph: Graph,
        constants: dict[str, HostArray],
        ops: Ops,
    ) -> None:
        self.name, self.inputs, self.outputs = name, inputs, outputs
        self.graph, self.constants, self.ops = graph, constants, ops
        self.description = f"ONNX graph {name!r:.80}, {sum(1 for _ in all_nodes(graph)):,} nodes"
        digest = hashlib.sha256()
        _hash(self._plain(), digest, {})
        self.digest = digest.digest()

    @functools.cached_property
    def _plan(self) -> Plan:
        from abstract_api.interop._onnx.interpreter import Plan

        return Plan(self.graph, self.ops)

    def run(
        self, parameters: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        from abstract_api.interop._onnx.interpreter import Keys

        names = [port.name for port in self.inputs]
        keyword = "key"
        while keyword in names:
            keyword += "_"
        given = dict(kwargs)
        keys = Keys(given.pop(keyword, None), keyword)
        if len(args) > len(names):
            raise self._refusal(f"was given {len(args)} inputs")
        if repeated := given.keys() & names[: len(args)]:
            raise self._refusal(f"was given the input {min(repeated)!r} twice")
        if unknown := given.keys() - names:
            raise self._refusal(f"has no input {min(unknown)!r}")
        given.update(zip(names, args, strict=False))

        values: dict[str, Value] = {**self.constants, **parameters}
        for port in self.inputs:
            if given.get(port.name) is not None:
                values[port.name] = _checked(port, port.containers, given[port.name])
            elif port.containers[:1] == ("optional",):
                values.setdefault(port.name, None)
            elif port.name not in values:
                raise self._refusal(f"was not given the input {port.name!r}")
        results = [_fresh(x) for x in as_tensor(self._plan.run(values, keys))]
        return results[0] if len(results) == 1 else tuple(results)

    def _refusal(self, cause: str) -> ArgumentError:
        takes = ", ".join(map(str, self.inputs[:16])) + ", ..." * (len(self.inputs) > 16)
        return ArgumentError(printable(f"the ONNX model {cause}. It takes ({takes})."))

    def _plain(self) -> tuple[Any, ...]:
        """All but `ops`, in Python's own types and NumPy's."""
        inputs, outputs = (tuple(map(tuple, ports)) for ports in (self.inputs, self.outputs))
        return self.name, inputs, outputs, _plain_graph(self.graph), self.constants

    def __reduce__(self) -> tuple[Any, ...]:
        return _onnx_program, (_PICKLE_VERSION, self._plain(), self.ops)


@pickled
def _onnx_program(version: int, plain: tuple[Any, ...], ops: Ops) -> OnnxProgram:
    if version != _PICKLE_VERSION:
        raise FormatError("this ONNX model was pickled by a newer release of abstract_api")
    name, inputs, outputs, graph, constants = plain
    inputs, outputs = (tuple(Port(*port) for port in ports) for ports in (inputs, outputs))
    return OnnxProgram(name, inputs, outputs, _graph_of(graph), constants, ops)


def _plain_graph(graph: Graph) -> dict[str, Any]:
    """A graph as a dict, which no other attribute is."""
    nodes = []
    for op, inputs, outputs, attributes, opset, name in graph.nodes:
        plain = {k: _plain_graph(v) if isinstance(v, Graph) else v for k, v in attributes.items()}
        nodes.append((op, inputs, outputs, plain, opset, name))
    return {"inputs": graph.inputs, "nodes": tuple(nodes), "outputs": graph.outputs}


def _graph_of(plain: dict[str, Any]) -> Graph:
    nodes = []
    for op, inputs, outputs, attributes, opset, name in plain["nodes"]:
        built = {k: _graph_of(v) if isinstance(v, dict) else v for k, v in attributes.items()}
        nodes.append(Node(op, inputs, outputs, built, opset, name))
    return Graph(plain["inputs"], tuple(nodes), plain["outputs"])


def _hash(value: Any, digest: Any, seen: dict[int, bytes]) -> None:
    """Feed plain data to `digest`. An array that a function repeats is read once."""
    if isinstance(value, np.ndarray):
        if id(value) not in seen:
            data = repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
            seen[id(value)] = hashlib.sha256(data).digest()
        digest.update(f"{value.dtype}{value.shape}".encode() + seen[id(value)])
    elif isinstance(value, dict | tuple):
        digest.update(f"({len(value)}:".encode())
        for item in value.items() if isinstance(value, dict) else value:
            _hash(item, digest, seen)
    else:
        digest.update(f"{value!a},".encode())


def _checked(port: Port, containers: tuple[str, ...], given: Any) -> Value:
    """An argument as a value of the graph, if it is what the model declares."""
    if containers[:1] == ("optional",):
        return None if given is None else _checked(port, containers[1:], given)
    if containers:
        if not isinstance(given, list | tuple):
            raise ArgumentError(f"the ONNX model takes a list for {port}, not {given!r:.80}")
        return [as_tensor(_checked(port, containers[1:], item)) for item in given]

    dtype = OURS.get(port.dtype or "")
    array = xp.asarray(given) if dtype is None else array_for(given, TensorSpec(None, dtype))
    # A few numbers from the host may well decide a shape, which can then be traced.
    is_small = isinstance(array, np.ndarray) and array.size <= _MAX_KNOWN_INPUT
    x = array if isinstance(array, Tensor) else xp.asarray(array)
    if dtype is not None and as_dtype(x.dtype) is not dtype:
        raise DTypeError(f"the ONNX model takes {port}, not a {x.spec}. Cast it with astype.")
    # The items of a sequence often differ from the one shape that is declared for them.
    if port.shape is not None and "sequence" not in port.containers:
        fixed = [axis for axis, size in enumerate(port.shape) if isinstance(size, int)]
        wanted: list[Any] = [port.shape[axis] for axis in fixed]
        if x.ndim != len(port.shape) or not sizes_agree(x, [x.shape[i] for i in fixed], wanted):
            raise ShapeError(f"the ONNX model takes {port}, not a {x.spec}")
    return np.array(array) if is_small else x


def _fresh(value: Value) -> Value:
    """A result under a new name, so that assigning to it changes no input and no parameter."""
    if isinstance(value, list):
        return [_fresh(item) for item in value]
    return None if value is None else Tensor(value.handle)
