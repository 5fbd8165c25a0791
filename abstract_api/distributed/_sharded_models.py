"""Sharding a model over the ranks, and getting it back whole."""

from __future__ import annotations

import ctypes
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from abstract_api import tree as trees
from abstract_api._array import namespace as xp
from abstract_api._array.define.op import device_of, fresh, wrap
from abstract_api._array.tensor import Tensor
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.specs import TensorSpec, byte_count
from abstract_api._dispatch.scope import Scope, active, dispatch
from abstract_api._parallel.context import ParallelContext
from abstract_api._support import pytrees
from abstract_api._transforms.base.staging import StagingContext
from abstract_api.distributed._groups import group_for, without_device
from abstract_api.distributed._ops import size_of
from abstract_api.distributed._sharded_modules import ShardedLayout, whole_layout
from abstract_api.distributed._slicing import Group, gather_all
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.layout import layout_of, leaves_of
from abstract_api.nn._modules.module import Module
from abstract_api.nn._modules.slices import (
    Slice,
    SlicedDict,
    note_slices,
    refuse_slices,
    refuse_stray_slices,
    slices_of,
)
from abstract_api.rtti import isa

_M = TypeVar("_M", bound=Module)
_T = TypeVar("_T")
_Classes = type | Sequence[type] | None
_WORTH_TRIMMING = 1 << 20


@overload
def shard_model(model: _M, /, *, blocks: _Classes = None, group: Any = None) -> _M: ...
@overload
def shard_model(
    model: Callable[[], _M], /, *, blocks: _Classes = None, group: Any = None
) -> _M: ...
def shard_model(model: Any, /, *, blocks: _Classes = None, group: Any = None) -> Any:
    """A model of which each rank holds a slice of every parameter, and so of gradients and state.

    `model` is a module, or a function that makes one: then only one parameter at a time is ever
    whole. A module of specs gives one to fill with `ab.load(path, like=...)`.

    The parameters of a block are gathered together, while it runs. `blocks` are the classes of
    those; by default they are the layers that the model repeats. The gradient that `grad` gives
    is already the mean over the ranks.
    """
    listed = blocks if isinstance(blocks, Sequence) else [blocks]
    chosen: Any = None if blocks is None else tuple(listed)
    if not all(isinstance(cls, type) and issubclass(cls, Module) for cls in chosen or ()):
        raise ArgumentError(f"shard_model: `blocks` are subclasses of Module, not {blocks!r:.80}")
    if callable(model) and not isinstance(model, Module):
        model, ranks, made = _made_in_slices(model, group)
    else:
        ranks = _ranks(device_of(leaves_of(_checked(model))), group)
        made = {}
    present = model.named_modules().values()
    for cls in chosen or ():
        if not any(isinstance(module, cls) for module in present):
            raise ArgumentError(f"shard_model: the model has no {cls.__name__}, one of `blocks`")
    slices = [Slice(tuple(x.shape), ranks, name) for name, x in model.named_parameters().items()]
    note_slices(slices)
    pairs = enumerate(zip(leaves_of(model), slices, strict=True))
    leaves = [made[i] if i in made else _own(x, cut) for i, (x, cut) in pairs]
    return ShardedLayout(layout_of(model), slices, chosen).fill(leaves)


def _checked(model: Any) -> Any:
    if not isinstance(model, Module):
        raise ArgumentError(
            f"shard_model takes an nn.Module, or a function that returns one, not {model!r:.80}. "
            "A dict of parameters can be a field of a Module."
        )
    refuse_slices("shard_model", model, "To shard it anew, call gather_model first.")
    for name, x in model.named_parameters().items():
        shape = getattr(x, "shape", None)
        if shape is None or not all(isinstance(size, int) for size in shape):
            raise ArgumentError(f"shard_model: {name!r} has no fixed shape: it is {x!r:.80}")
    return model


def _ranks(device: AbstractContext, group: Any) -> Group:
    if isa(group, ParallelContext):
        return Group(group, len(group.members))
    group = without_device(group)
    size = size_of(group_for("shard_model", device, group), device)
    return Group(device if group is None and isa(device, ParallelContext) else group, size)


def _own(x: Any, cut: Slice) -> Any:
    if isinstance(x, TensorSpec):
        return TensorSpec(cut.local_shape, x.dtype)
    return cut.ranks.divided(xp.asarray(x))


def _made_in_slices(make: Callable[[], Any], group: Any) -> tuple[Any, Group, dict[int, Any]]:
    """Trace `make`, and run it op by op, cutting each parameter down as soon as it exists.

    Gives the traced model, its ranks, and this rank's slices by the number of their leaf.
    """
    with StagingContext(None).running() as staging:
        model = _checked(make())
        traced = {i: x for i, x in enumerate(leaves_of(model)) if isinstance(x, Tensor)}
        function = staging.graph.finalize([x.handle for x in traced.values()], "make")
    ranks = _ranks(staging.device, group)
    values = dict(zip(function.inputs, staging.captured, strict=True))
    uses = Counter(value for operation in function.operations for value in operation.inputs)
    wanted, cut = set(function.outputs), {}

    def settle(candidates: Sequence[Any]) -> None:
        for value in dict.fromkeys(candidates):
            if value in wanted and value not in cut:
                cut[value] = ranks.divided(values[value])
                if byte_count(value.spec) >= _WORTH_TRIMMING:
                    _trim_heap()
            if not uses[value]:
                del values[value]

    with Scope(active(), staging.device):
        settle(function.inputs)
        for operation in function.operations:
            op, attrs = operation.signature.op, operation.signature.attrs
            results = dispatch(op, tuple(values[x].handle for x in operation.inputs), attrs)
            values.update(zip(operation.outputs, map(wrap, results), strict=True))
            del results
            uses.subtract(operation.inputs)
            settle([*operation.inputs, *operation.outputs])
        made = {i: fresh(cut[value]) for i, value in zip(traced, function.outputs, strict=True)}
        for i, x in enumerate(leaves_of(model)):
            if i not in made and not isinstance(x, TensorSpec):  # A NumPy array.
                made[i] = ranks.divided(xp.asarray(x))
    return model, ranks, made


def _trim_heap() -> None:
    """glibc would keep the gaps between the slices, which add up to the whole model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def gather_model(tree: _T, /) -> _T:
    """A sharded model as the ordinary one, whole on every rank. Every rank calls it.

    It also takes gradients, an optimiser's state, and any tree of those.
    """
    refuse_stray_slices("gather_model", tree)
    leaves, structure = trees.flatten(tree)
    for i, (name, cut) in enumerate(zip(trees.names(tree), slices_of(tree), strict=True)):
        if cut:
            cut.check(name, leaves[i])
            (leaves[i],) = gather_all("gather_model", [leaves[i]], [cut], [False])
    return _as_whole(structure.unflatten(leaves))  # type: ignore[no-any-return]


def _as_whole(tree: Any) -> Any:
    """`tree`, without the marks that say its leaves are slices."""

    def unmarked(part: Any) -> Any:
        if isinstance(part, Module):
            return whole_layout(layout_of(part)).fill(leaves_of(part))
        return dict(part) if isinstance(part, SlicedDict) else part

    kinds: Any = Module, SlicedDict
    parts, structure = pytrees.flatten_down_to(kinds, tree)
    return structure.unflatten(map(unmarked, parts))
