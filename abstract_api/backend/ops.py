"""All that the author of an op imports. docs/extending/ops.md shows how it fits."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from abstract_api._array.define import elementwise as _elementwise, op as _op
from abstract_api._array.define.inference import promoting
from abstract_api._array.define.op import Op
from abstract_api._array.define.rules import (
    ForwardStep as Step,
    Lanes,
    broadcasting,
    per_input,
    summed,
)
from abstract_api._core.attributes import (
    AXES,
    BOOL,
    DTYPE,
    FLOAT,
    INT,
    SHAPE,
    STRING,
    TENSOR,
    AttrType,
)
from abstract_api._core.dtypes import DType
from abstract_api._core.shapes import broadcast, unify
from abstract_api.errors import ArgumentError

__all__ = [
    "AXES",
    "BOOL",
    "DTYPE",
    "FLOAT",
    "INT",
    "SHAPE",
    "STRING",
    "TENSOR",
    "AttrType",
    "Lanes",
    "Op",
    "Step",
    "broadcast",
    "broadcasting",
    "define",
    "define_elementwise",
    "per_input",
    "promoting",
    "summed",
    "unify",
]

_Rule = Callable[..., Any]
_DTypeRule = Callable[..., tuple[Sequence[DType], Any]]


def define(
    name: str,
    inputs: str,
    *,
    dtype: _DTypeRule,
    shape: _Rule,
    attrs: Mapping[str, AttrType] | None = None,
    normalize: Callable[..., dict[str, Any]] | None = None,
    multiple: bool = False,
    decomposition: _Rule | None = None,
    vjp: _Rule | None = None,
    jvp: _Rule | None = None,
    batch: _Rule | None = None,
    samples: str | None = None,
) -> Op:
    """Define a pure op named `plugin.op`, whose result is new memory.

    `inputs` are its inputs' names, with spaces between. The rest are the fields of `OpRecord`. A
    rule that is left out follows from `decomposition`.
    """
    return _op.define(
        _checked(name),
        inputs,
        dtype=dtype,
        shape=shape,
        attrs=dict(attrs or {}),
        normalize=normalize,
        multiple=multiple,
        decomposition=decomposition,
        vjp=vjp,
        jvp=jvp,
        batch=batch,
        samples=samples,
    )


def define_elementwise(
    name: str,
    inputs: str,
    *derivatives: _Rule | None,
    dtype: _DTypeRule,
    decomposition: _Rule | None = None,
    samples: str | None = None,
) -> Op:
    """Like `define`, for an op that broadcasts its inputs and has no attributes.

    Each of `derivatives` is `(g, result, *inputs)` to `g` times the derivative by one input, or
    None for zero. They serve both modes of differentiation.
    """
    if derivatives and len(derivatives) != len(inputs.split()):
        raise ArgumentError(f"{name} needs a derivative for each of {inputs!r}, or none at all")
    return _elementwise.elementwise(
        _checked(name), inputs, dtype, *derivatives, decomposition=decomposition, samples=samples
    )


def _checked(name: str) -> str:
    # No op of the library has a dot, so none that it gains can clash with a plugin's.
    if not isinstance(name, str) or not re.fullmatch(r"\w+\.\w+", name, re.ASCII):
        raise ArgumentError(
            f"the name of an op is that of its plugin, a dot and its own, as in 'acme.swiglu', "
            f"not {name!r}"
        )
    return name
