"""Takes a call as the original model would, checks it against the export, and builds the result.

A tree of arguments or results is a literal, or one of:

    {"leaf": 0}    {"tuple": trees}    {"list": trees}    {"dict": [[key, tree], ...]}
    {"record": [name, fields, trees]}    {"text": "torch.float32"}
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core.dims import Dim, same
from abstract_api._core.dtypes import DType
from abstract_api._support.suggest import suggest
from abstract_api.errors import ArgumentError, DTypeError, ShapeError
from abstract_api.interop._aten.ops.scalars import evaluate, holds

_AGAIN = "The export has only the path that its example took: import the model again"


def bound(
    signature: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """For each leaf of the example, the name and the value of what the call has in its place."""
    names, example, defaults = (signature[part] for part in ("positional", "example", "defaults"))
    extra = (f"args[{i}]" for i in range(len(names), len(args)))
    given = dict(zip([*names, *extra], args, strict=False))
    for name in given.keys() & kwargs.keys():
        raise ArgumentError(f"the imported model got two values for its argument {name!r}")
    given.update(kwargs)
    for name, value in given.items():
        if name not in example and not (name in defaults and _is_literal(defaults[name], value)):
            known = f"{_AGAIN} with it." if name in defaults else suggest(name, list(example))
            raise ArgumentError(
                f"the model was imported without the argument {name!r}, and with "
                f"{', '.join(example) or 'none'}. {known}"
            )
    leaves: dict[int, tuple[str, Any]] = {}
    for name, tree in example.items():
        if name in given:
            _match(name, tree, given[name], leaves)
        elif name not in defaults or not _is_literal(tree, defaults[name]):
            value = "" if isinstance(tree, dict) else f", which was {tree!r}"
            raise ArgumentError(f"the imported model needs the argument {name!r}{value}")
    return [leaves[number] for number in range(len(leaves))]


def _is_literal(literal: Any, value: Any) -> bool:
    if isinstance(literal, dict):
        return literal == (value if isinstance(value, dict) else {"text": str(value)})
    value = value.item() if isinstance(value, np.generic) else value
    if type(literal) is float and type(value) in (int, float):
        return bool(literal == value) or (math.isnan(literal) and math.isnan(value))
    return type(literal) is type(value) and bool(literal == value)


def _match(name: str, tree: Any, value: Any, leaves: dict[int, tuple[str, Any]]) -> None:
    match tree:
        case {"leaf": number}:
            leaves[number] = name, value
        case {"tuple": trees} | {"list": trees} | {"record": [_, _, trees]}:
            if not isinstance(value, list | tuple) or len(value) != len(trees):
                raise ArgumentError(
                    f"{name} must be a sequence of {len(trees)}, as in the example that the model "
                    f"was imported with, not {value!r:.80}"
                )
            for i, pair in enumerate(zip(trees, value, strict=True)):
                _match(f"{name}[{i}]", *pair, leaves)
        case {"dict": items}:
            if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
                value = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
            if not isinstance(value, Mapping) or set(value) != {key for key, _ in items}:
                raise ArgumentError(
                    f"{name} must be a mapping with the keys {[key for key, _ in items]}, as in "
                    f"the example that the model was imported with, not {value!r:.80}"
                )
            for key, subtree in items:
                _match(f"{name}[{key!r}]", subtree, value[key], leaves)
        case _ if not _is_literal(tree, value):
            was = tree["text"] if isinstance(tree, dict) else repr(tree)
            raise ArgumentError(
                f"the model was imported with {name}={was}, and is called with {value!r:.80}. "
                f"{_AGAIN} with this value."
            )


def checked_input(name: str, value: Any, spec: Mapping[str, Any], dtypes: Sequence[DType]) -> Any:
    """A leaf of the call as a tensor of one of these dtypes, or as the size that it is."""
    if spec["dtype"] is None:
        if isinstance(value, bool) or not isinstance(value, int | np.integer | Dim):
            raise ArgumentError(f"{name} must be an int, not {value!r:.80}")
        return value if isinstance(value, Dim) else int(value)
    if value is None or isinstance(value, str | Mapping):
        raise ArgumentError(
            f"{name} must be a tensor, not {value!r:.80}. {_AGAIN} with this value."
        )
    x = value if isinstance(value, Tensor) else xp.asarray(value)
    if x.dtype not in dtypes:
        raise DTypeError(
            f"{name} must be {dtypes[0]}, as when the model was imported, not {x.dtype}. Convert "
            "it with astype."
        )
    if x.ndim != len(spec["shape"]):
        raise ShapeError(f"{name} must have {len(spec['shape'])} axes, and is a {x.spec}")
    return x


def _symbols(expression: Any) -> Iterator[str]:
    if isinstance(expression, str):
        yield expression
    elif isinstance(expression, list):
        for part in expression[1:]:
            yield from _symbols(part)


def solved_sizes(
    signature: Mapping[str, Any], names: Sequence[str], inputs: Sequence[Any]
) -> dict[str, Any]:
    """The value of each of torch's symbols. Raises unless the export holds for these sizes."""
    axes = [
        (f"{name}.shape[{axis}]" if isinstance(x, Tensor) else name, expression, size)
        for name, x, spec in zip(names, inputs, signature["leaves"], strict=True)
        for axis, (expression, size) in enumerate(
            zip(spec["shape"], x.shape if isinstance(x, Tensor) else [x], strict=True)
        )
    ]
    sizes: dict[str, Any] = {}
    sources: dict[str, str] = {}
    # A symbol is best read from an axis of its own. Any other axis is `factor * symbol + offset`.
    for place, expression, size in sorted(axes, key=lambda axis: isinstance(axis[1], list)):
        if len(unknown := set(_symbols(expression)) - sizes.keys()) == 1:
            symbol = unknown.pop()
            offset, one = (evaluate(expression, {**sizes, symbol: n}) for n in (0, 1))
            sizes[symbol] = (size - offset) // (one - offset)
            sources[symbol] = place if symbol == expression else symbol
    for place, expression, size in axes:
        wanted = evaluate(expression, sizes)
        if not same(wanted, size) and not holds(
            evaluate(["eq", "a", "b"], {"a": wanted, "b": size})
        ):
            reason = _shown(expression, sources) if not isinstance(expression, int) else wanted
            raise ShapeError(
                f"{place} is {size}, and the imported model needs {reason}. Sizes are those of the "
                "example, unless from_torch_module is given dynamic_shapes for them."
            )
    for guard in signature["guards"]:
        if not holds(evaluate(guard, sizes)):
            found = ", ".join(f"{sources[s]} is {sizes[s]}" for s in dict.fromkeys(_symbols(guard)))
            raise ShapeError(
                f"the imported model needs {_shown(guard, sources)}, but {found}. {_AGAIN} with "
                "such sizes."
            )
    return sizes


_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "floordiv": "//",
    "truediv": "/",
    "mod": "%",
    "eq": "==",
    "ne": "!=",
    "ge": ">=",
    "gt": ">",
    "le": "<=",
    "lt": "<",
    "and_": "and",
    "or_": "or",
    "pow": "**",
}


def _shown(expression: Any, sources: Mapping[str, str], nested: bool = False) -> str:
    if not isinstance(expression, list):
        return sources[expression] if isinstance(expression, str) else str(expression)
    name, *operands = expression
    parts = [_shown(part, sources, name in _INFIX) for part in operands]
    if name not in _INFIX:
        return f"{name.removeprefix('sym_')}({', '.join(parts)})"
    text = f" {_INFIX[name]} ".join(parts)
    return f"({text})" if nested else text


@functools.cache
def _record_type(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def filled(tree: Any, leaves: Sequence[Any]) -> Any:
    """A tree of results."""
    match tree:
        case {"leaf": number}:
            return leaves[number]
        case {"tuple": trees}:
            return tuple(filled(part, leaves) for part in trees)
        case {"list": trees}:
            return [filled(part, leaves) for part in trees]
        case {"dict": items}:
            return {key: filled(part, leaves) for key, part in items}
        case {"record": [name, fields, trees]}:
            return _record_type(name, tuple(fields))(*(filled(part, leaves) for part in trees))
        case {"text": text}:
            return text
    return tree
