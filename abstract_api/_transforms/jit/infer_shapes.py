"""`infer_shapes`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from abstract_api import tree
from abstract_api._array.define.op import wrap
from abstract_api._array.tensor import Tensor
from abstract_api._core.dims import symbols
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import placement, restoring_scope
from abstract_api._support import pytrees
from abstract_api._transforms.base.leaves import (
    as_array,
    common_device,
    function_name,
    spec_of_array,
)
from abstract_api._transforms.base.staging import StagingContext


@restoring_scope
def infer_shapes(f: Callable[..., Any], /, *specs: Any) -> Any:
    """What `f` returns, with a `TensorSpec` for each tensor. No kernel runs, and nothing changes.

    The arguments are as for `trace`. A size that depends on an unnamed one is None.
    """
    function_name(f)
    leaves, structure = pytrees.flatten_as_written(specs)
    arrays = list(map(as_array, leaves))
    leaves = [x if a is None else spec_of_array(a) for x, a in zip(leaves, arrays, strict=True)]
    device = common_device("infer_shapes", arrays)
    with StagingContext(
        device or placement(), device_is_fixed=device is not None
    ).running() as staging:
        staging.graph.borrowed = set() if staging.parent else None
        given = [
            wrap(staging.graph.add_parameter(x)) if isinstance(x, TensorSpec) else x for x in leaves
        ]
        result = f(*structure.unflatten(given))
    unnamed = {
        actual
        for spec, x in zip(leaves, given, strict=True)
        if isinstance(spec, TensorSpec) and spec.shape
        for size, actual in zip(spec.shape, x.shape, strict=True)
        if size is None
    }

    def known(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        shape = leaf.spec.shape
        return TensorSpec(
            shape and [None if symbols(n) & unnamed else n for n in shape], leaf.dtype
        )

    return tree.map(known, result)
