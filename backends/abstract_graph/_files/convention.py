"""A function's calling convention as JSON: the trees that it takes and returns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from abstract_api.backend import TensorSpec, tracing
from abstract_api.errors import Error, FormatError
from abstract_graph._files import limits
from abstract_graph._files.schema import brief, entry, fields, tagged
from abstract_graph._files.values import Decoder, Encoder

_REMEDY = "Trace a function that neither takes nor returns it, such as a lambda around this one."
# The tuple that holds the arguments is not the user's, and does not count as a level.
_ROOT_DEPTH = {"arguments": -1, "results": 0}


def encode_convention(convention: tracing.Convention, encoder: Encoder) -> Any:
    """`convention` as JSON."""

    def static(value: object, side: str) -> Any:
        try:
            return encoder.encode(value)
        except Error as error:
            raise FormatError(f"in the {side}: {error}. {_REMEDY}") from None

    def encode(tree: tracing.Outline, leaves: Iterator[Any], side: str, depth: int) -> Any:
        _check_depth(depth)
        if tree.kind == "leaf":
            leaf = next(leaves)
            return "tensor" if leaf is tracing.TENSOR else {"static": static(leaf, side)}
        children = [encode(child, leaves, side, depth + 1) for child in tree.children]
        if tree.kind in ("tuple", "list"):
            return {tree.kind: children}
        body = {"name": tree.name, "static": static(tree.static, side), "children": children}
        return None if tree.kind == "none" else {tree.kind: body}

    sides = {
        "arguments": (convention.arguments, convention.argument_leaves),
        "results": (convention.results, convention.result_leaves),
    }
    trees = {
        side: encode(tracing.Outline.of(structure), iter(leaves), side, _ROOT_DEPTH[side])
        for side, (structure, leaves) in sides.items()
    }
    return {**trees, "assigned": list(convention.written)}


def decode_convention(
    raw: Any, decoder: Decoder, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> tracing.Convention:
    """The convention that `raw` stands for, which must fit these inputs and outputs."""
    arguments, results, assigned = fields(raw, "it", arguments=dict, results=object, assigned=list)
    taken: list[Any] = []
    returned: list[Any] = []
    takes = _tree(arguments, decoder, taken, _ROOT_DEPTH["arguments"])
    returns = _tree(results, decoder, returned, _ROOT_DEPTH["results"])
    if takes.kind != "tuple" or any(isinstance(leaf, np.ndarray) for leaf in taken):
        raise FormatError("the arguments must be a tuple, with no static array")
    bound = tracing.symbols(tuple(spec.shape for spec in inputs))
    for symbol in tracing.symbols(tuple(returned)) - bound:
        raise FormatError(f"it returns the dimension {symbol}, which no input has")
    counts = [sum(leaf is tracing.TENSOR for leaf in leaves) for leaves in (taken, returned)]
    if counts != [len(inputs), len(outputs) - len(assigned)]:
        raise FormatError(
            f"it takes {counts[0]} tensors, returns {counts[1]} and assigns {len(assigned)}, but "
            f"the graph has {len(inputs)} inputs and {len(outputs)} outputs"
        )
    for position, new in zip(assigned, outputs[counts[1] :], strict=True):
        old = entry(inputs, position, "the assigned input")
        if not _may_be_equal(old, new):
            raise FormatError(f"it assigns a {new} to input {position}, which is a {old}")
    if len(set(assigned)) < len(assigned):
        raise FormatError(f"it assigns to an input twice: {brief(assigned)}")
    return tracing.Convention(takes, tuple(taken), returns, tuple(returned), tuple(assigned))


def _may_be_equal(a: TensorSpec, b: TensorSpec) -> bool:
    if a.dtype is not b.dtype or a.shape is None or b.shape is None:
        return a.dtype is b.dtype
    with tracing.collect_equalities():
        return len(a.shape) == len(b.shape) and all(
            size is not None for size in map(tracing.unify, a.shape, b.shape)
        )


def _check_depth(depth: int) -> None:
    limits.check(depth, limits.TREE_DEPTH, "the nesting of a tree")


def _tree(raw: Any, decoder: Decoder, leaves: list[Any], depth: int) -> tracing.Outline:
    _check_depth(depth)
    if raw is None:
        return tracing.Outline("none")
    if raw == "tensor":
        leaves.append(tracing.TENSOR)
        return tracing.Outline("leaf")
    match tagged(raw, "a tree"):
        case "static", value:
            leaves.append(decoder.decode(value))
            return tracing.Outline("leaf")
        case ("tuple" | "list") as kind, list(children):
            name, static = "", None
        case ("dict" | "namedtuple" | "class") as kind, body:
            name, static, children = fields(
                body, f"a {kind}", name=str, static=object, children=list
            )
        case _:
            raise FormatError(f"{brief(raw)} is not a tree")
    subtrees = tuple(_tree(child, decoder, leaves, depth + 1) for child in children)
    return tracing.Outline(kind, subtrees, name, decoder.decode(static))
