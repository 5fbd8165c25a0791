"""Finds our composites where a file spells them as small ops.

    e = Erf(Div(x, 1.4142135))
    y = Mul(Mul(x, Add(e, 1)), 0.5)    becomes    y = Gelu(x)

Only the last node is replaced. The others go if nothing else reads them. What depends on shapes is
left for the new op to check when it runs: see ops/fused.py.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import as_dtype
from abstract_api.interop._onnx.element_types import NAMES, NARROW
from abstract_api.interop._onnx.graph import Graph, Model, Node, all_nodes, without_dead_nodes

_Pattern = Any
"""One of:

- `(op, *operands)`, or `("name=op", *operands)` to get the node too
- a list of alternatives, best first
- a name, which takes any value; with a `$` in front, only a constant float scalar
- `_`, which takes any value and forgets it
- a float, which takes a constant scalar of that value
"""
_Match = dict[str, Any]


def _product(a: _Pattern, b: _Pattern, c: _Pattern) -> _Pattern:
    return [("Mul", ("Mul", p, q), r) for p, q, r in [(a, b, c), (a, c, b), (b, c, a)]]


def _square(x: _Pattern) -> _Pattern:
    return [("Pow", x, 2.0), ("Mul", x, x)]


def _over_root(x: _Pattern) -> _Pattern:
    mean = [("spread=ReduceMean", _square(x)), ("spread=ReduceMean", _square(x), "spread_axes")]
    root = ("Sqrt", ("Add", mean, "$eps"))
    return [("Div", x, root), ("Mul", x, [("Reciprocal", root), ("Div", 1.0, root)])]


def _maybe_cast(name: str, x: _Pattern) -> _Pattern:
    return [(f"{name}=Cast", x), x]


def _maybe_cast_like(number: float) -> _Pattern:
    return [number, ("CastLike", number, "_")]


_ERF = ("Erf", [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))])
_GELU = _product("x", 0.5, ("Add", _ERF, 1.0))
_CUBE = [("Pow", "x", 3.0), ("Mul", "x", ("Mul", "x", "x"))]
_TANH = ("Tanh", ("Mul", math.sqrt(2 / math.pi), ("Add", "x", ("Mul", 0.044715, _CUBE))))
_TANH_GELU = _product("x", 0.5, ("Add", _TANH, 1.0))
_SILU = ("Mul", "x", ("Sigmoid", "x"))

_MEAN = [("mean=ReduceMean", "x"), ("mean=ReduceMean", "x", "mean_axes")]
_STANDARD = _over_root(("Sub", "x", _MEAN))
_WEIGHTED = ("Mul", _STANDARD, "weight")
_LAYER_NORM = [("Add", _WEIGHTED, "bias"), _WEIGHTED, _STANDARD]
_RMS_NORM = [("Mul", _over_root("x"), "weight"), _over_root("x")]

_PEAK = [("peak=ReduceMax", "x"), ("peak=ReduceMax", "x", "peak_axes")]
_SHIFTED = ("Sub", "x", _PEAK)
_POWERS = ("Exp", _SHIFTED)
_TOTAL = [("total=ReduceSum", _POWERS), ("total=ReduceSum", _POWERS, "total_axes")]
_SOFTMAX = ("Div", _POWERS, _TOTAL)
_LOG_SOFTMAX = ("Sub", _SHIFTED, ("Log", _TOTAL))

_DOTS = _maybe_cast("dots_cast", ("MatMul", "query", "keys"))
_SCORES = [("Div", _DOTS, "$divisor"), ("Mul", _DOTS, "$factor"), _DOTS]
_BIASED = [("Add", _SCORES, "bias"), _SCORES]
_MASKED = _maybe_cast("scores_cast", [("Add", _BIASED, "mask"), _SCORES])
_WEIGHTS = _maybe_cast("weights_cast", ("softmax=Softmax", _MASKED))
# torch, and the standard's own Attention, each give zeros to a query that sees nothing.
_IS_BLIND = ("Equal", ("blind=ReduceMax", "mask", "blind_axes"), _maybe_cast_like(-math.inf))
_GUARDED = ("guard=Where", [("IsNaN", _WEIGHTS), _IS_BLIND], _maybe_cast_like(0.0), _WEIGHTS)
_ATTENTION = ("MatMul", [_WEIGHTS, _GUARDED], "value")


def with_composites(model: Model, is_supplied: Callable[[str], bool]) -> Model:
    """The model with composites, whose scalars are constants even if they were initializers."""
    finder = _Finder(model, is_supplied)
    graph = finder.rewritten(model.graph)
    taken = {name: x for name, x in model.initializers.items() if name in finder.scalars_used}
    initializers = {name: x for name, x in model.initializers.items() if name not in taken}
    return model._replace(graph=graph, initializers=initializers, constants=model.constants | taken)


class _Finder:
    def __init__(self, model: Model, is_supplied: Callable[[str], bool]) -> None:
        nodes = list(all_nodes(model.graph))
        self._makers = {n.outputs[0]: n for n in nodes if n.outputs[0] and not is_supplied(n.op)}
        self._readers = Counter(name for node in nodes for name in node.inputs)
        self._readers.update(model.graph.outputs)
        arrays = model.initializers | model.constants
        self._arrays = {k: x for k, x in arrays.items() if k not in model.graph.inputs}
        self.scalars_used: set[str] = set()

    def rewritten(self, graph: Graph) -> Graph:
        nodes = []
        for node in graph.nodes:
            attributes = {
                name: self.rewritten(value) if isinstance(value, Graph) else value
                for name, value in node.attributes.items()
            }
            nodes.append(self._composite(node) or node._replace(attributes=attributes))
        return without_dead_nodes(graph._replace(nodes=tuple(nodes)))

    def _composite(self, node: Node) -> Node | None:
        if node.op not in ("Add", "Div", "MatMul", "Mul", "Sub"):
            return None
        rules: list[tuple[_Pattern, str, str, Callable[[_Match], dict[str, Any] | None]]] = [
            (_GELU, "Gelu", "x", lambda match: {"approximate": "none"}),
            (_TANH_GELU, "Gelu", "x", lambda match: {"approximate": "tanh"}),
            (_SILU, "Silu", "x", lambda match: {}),
            (_LAYER_NORM, "Norm", "x weight bias", self._norm),
            (_RMS_NORM, "Norm", "x weight", self._norm),
            (_SOFTMAX, "Softmax", "x", self._softmax),
            (_LOG_SOFTMAX, "LogSoftmax", "x", self._softmax),
            (_ATTENTION, "Attention", "query keys value mask bias", self._attention),
        ]
        for pattern, op, operands, attributes_of in rules:
            for match in self._matches(pattern, node.outputs[0], {"scalars": ()}):
                if (attributes := attributes_of(match)) is not None:
                    self.scalars_used.update(match["scalars"])
                    inputs = tuple(match.get(name, "") for name in operands.split())
                    return node._replace(op=f"fused.{op}", inputs=inputs, attributes=attributes)
        return None

    def _axes(self, match: _Match, *reductions: str) -> tuple[int, ...]:
        """The axes of those of these reductions that matched, if all name and keep the same."""
        found = set()
        for name in match.keys() & reductions:
            attributes = match[name].attributes
            axes = attributes.get("axes", ())
            if (array := self._arrays.get(match.get(f"{name}_axes", ""))) is not None:
                axes = tuple(array.reshape(-1).tolist())
            found.add(axes if attributes.get("keepdims", 1) else ())
        return found.pop() if len(found) == 1 else ()

    def _norm(self, match: _Match) -> dict[str, Any] | None:
        if not (axes := self._axes(match, "mean", "spread")) or not match["$eps"] >= 0:
            return None
        return {"axes": axes, "epsilon": match["$eps"], "centred": int("mean" in match)}

    def _softmax(self, match: _Match) -> dict[str, Any] | None:
        axes = self._axes(match, "peak", "total")
        return {"axis": axes[0]} if len(axes) == 1 else None

    def _attention(self, match: _Match) -> dict[str, Any] | None:
        softmax, divisor = match["softmax"], match.get("$divisor", 1.0)
        if self._readers[softmax.outputs[0]] > 1 + ("IsNaN" in match):
            return None  # The weights are needed anyway.
        if not divisor or ("blind" in match and self._axes(match, "blind") != (-1,)):
            return None
        casts = (match.get(f"{stage}_cast") for stage in ("dots", "scores", "weights"))
        codes = tuple(cast.attributes["to"] if cast else 0 for cast in casts)
        scale = match.get("$factor", 1.0) / divisor
        if not 0 < scale < math.inf or any(NAMES.get(code) in NARROW for code in codes):
            return None
        return {
            "scale": scale,
            "axis": softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1),
            "softmax_opset": softmax.opset,
            "casts": codes,
            "guard": "mask" if "blind" in match else "nan" if "guard" in match else "",
        }

    def _matches(self, pattern: _Pattern, name: str, match: _Match) -> Iterator[_Match]:
        """Each way in which the value `name` fits a pattern, given what is matched already."""
        if isinstance(pattern, list):
            for alternative in pattern:
                yield from self._matches(alternative, name, match)
        elif isinstance(pattern, tuple):
            label, _, op = pattern[0].rpartition("=")
            node = self._makers.get(name)
            if node is None or node.op != op or len(node.inputs) != len(pattern) - 1:
                return
            if label and match.get(label, node) is not node:
                return
            match = match | {label or op: node}
            yield from self._all_match(pattern[1:], node.inputs, match)
            if op in ("Add", "Mul"):
                yield from self._all_match(pattern[1:], node.inputs[::-1], match)
        elif isinstance(pattern, str) and pattern[0] != "$":
            if pattern == "_" or match.get(pattern, name) == name:
                yield match | {pattern: name}
        elif (array := self._arrays.get(name)) is not None:
            # The guards of attention meet only matrices, so a vector of one serves them too.
            if array.shape and not (array.shape == (1,) and pattern in (0.0, -math.inf)):
                return
            array = array.reshape(())
            is_float = as_dtype(array.dtype) in dt.REAL_FLOATING
            match = match | {"scalars": (*match["scalars"], name)}
            if isinstance(pattern, str):
                if is_float and match.get(pattern, float(array)) == float(array):
                    yield match | {pattern: float(array)}
            elif array.dtype.kind != "c":
                # Only a constant that cannot be written exactly may be off, by its last digit.
                is_rounded = is_float and math.isfinite(pattern) and (pattern * 2) % 1
                slack = xp.finfo(as_dtype(array.dtype)).eps if is_rounded else 0
                if math.isclose(float(array), pattern, rel_tol=slack):
                    yield match

    def _all_match(
        self, patterns: tuple[_Pattern, ...], names: tuple[str, ...], match: _Match
    ) -> Iterator[_Match]:
        if not patterns:
            yield match
            return
        for found in self._matches(patterns[0], names[0], match):
            yield from self._all_match(patterns[1:], names[1:], found)
