"""Tracing the functions that an op holds, such as the branches of `cond`.

Each becomes a function like any other. After its own parameters come the outer tensors that any of
the op's functions use, and then an empty `bool[n, 0]` for each outer size `n` that no input shows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import kind_of
from abstract_api._array.define.op import wrap
from abstract_api._array.tensor import Tensor, stored_handle
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, is_symbol, symbols
from abstract_api._core.host import host_array
from abstract_api._core.interfaces import AbstractContext, AbstractFunction, AbstractTensorHandle
from abstract_api._core.promotion import SCALAR_TYPES, kind_rank, promote_with_scalars
from abstract_api._core.shapes import collect_equalities, unify
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._dispatch.scope import Scope, placement
from abstract_api._dispatch.transform import TransformContext
from abstract_api._support.spans import span
from abstract_api._transforms.base.devices import devices_of_leaves, first_device
from abstract_api._transforms.base.leaves import as_array, on_device, spec_of_array
from abstract_api._transforms.base.staging import StagingContext
from abstract_api.errors import ArgumentError, BackendError, DTypeError, ShapeError


class Subgraph(StagingContext):
    """One function of an op. It stays open until all of them have been traced."""

    write = TransformContext.write_local

    def __init__(self, name: str, device: AbstractContext | None) -> None:
        super().__init__(device, may_span=True)
        self.name = name
        self.graph.borrowed = set()
        self.specs: list[TensorSpec] = []

    def read_outer(self, tensor: Tensor) -> AbstractTensorHandle:
        # A subgraph cannot assign to outer tensors, so it captures handles and not tensors.
        return self.capture(TransformContext.read_outer(self, tensor))

    def capture(self, outer: AbstractTensorHandle) -> AbstractTensorHandle:
        """The parameter that stands for a handle of the parent's."""
        if id(outer) not in self._seen:
            self._seen[id(outer)] = outer, self._capture(wrap(outer))
        return self._seen[id(outer)][1]

    def unbound(self) -> set[Dim]:
        """The symbols that it uses, and that no parameter has as a size of its own."""
        shapes = tuple(spec.shape for spec in self.specs) + tuple(x.shape for x in self.captured)
        bound = {size for shape in shapes for size in shape if is_symbol(size)}
        return (symbols(shapes) | (self.graph.borrowed or set())) - bound


class Subgraphs:
    """The functions of one op: `trace` each inside `with`, and then `finish` them together."""

    def __init__(self, name: str, given: Any) -> None:
        """`given` is a tree of the op's arguments, whose tensors say where it runs."""
        self.name = name
        self._fixed_device = first_device(name, tree.leaves(given))
        self.device = self._fixed_device or placement()
        self._default = None if self._fixed_device else self.device
        self._opened: list[Subgraph] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for subgraph in self._opened:
            subgraph.closed = subgraph.graph.closed = True

    @contextmanager
    def trace(
        self, like: Sequence[Any] = (), rows_of: Sequence[Any] = ()
    ) -> Iterator[tuple[Subgraph, list[Tensor]]]:
        """Inside, ops go to a new subgraph, which is given along with its parameters.

        It has one for each leaf in `like`, and then one for a row of each in `rows_of`.
        """
        subgraph = Subgraph(self.name, self._fixed_device)
        subgraph.default = self._default  # Also once an earlier subgraph has chosen a device.
        subgraph.specs += map(spec_of_leaf, like)
        subgraph.specs += (spec_of(x.shape[1:], x.dtype) for x in map(spec_of_leaf, rows_of))
        devices = devices_of_leaves([*like, *rows_of])
        parameters = list(map(wrap, map(subgraph.parameter, subgraph.specs, devices)))
        # Every subgraph must list the outer tensors in the same order.
        for x in self._opened[-1].captured if self._opened else ():
            subgraph.capture(stored_handle(x))
        self._opened.append(subgraph)
        with span(self.name, "trace"), Scope(subgraph, self.device):
            yield subgraph, parameters
        if subgraph.captured or subgraph.device is not self.device:
            self.device = self._fixed_device = subgraph.device

    def finish(
        self, *parts: tuple[Subgraph, str, Sequence[Any]], beside: Sequence[Any] = ()
    ) -> tuple[list[AbstractFunction], list[Tensor]]:
        """Each subgraph as a function of this name and results; and the inputs to append.

        A number among the results goes to the device of the tensor at its position in `beside`.
        """
        captured = list(self._opened[-1].captured)
        outputs = []
        for subgraph, _, results in parts:
            for x in captured:
                subgraph.capture(stored_handle(x))
            subgraph.home(self.device)  # One that has used no tensor follows the others.
            devices = itertools.chain(devices_of_leaves(beside), itertools.repeat(None))
            with Scope(subgraph, subgraph.device):
                pairs = zip(results, devices, strict=False)
                outputs.append([on_device(y, at or subgraph.device).handle for y, at in pairs])
        spans_devices = any(subgraph.spans_devices for subgraph, _, _ in parts)
        sizes: list[Any] = sorted(set[Dim]().union(*(x.unbound() for x, _, _ in parts)), key=repr)
        if spans_devices and not captured:
            sizes.append(0)  # A trace would take an op without inputs for one of its own device.
        for size in sizes:
            captured.append(xp.zeros((size, 0), dtype=dt.bool, device=self.device))
            for subgraph, _, _ in parts:
                subgraph.capture(stored_handle(captured[-1]))
        functions = []
        for (subgraph, name, _), handles in zip(parts, outputs, strict=True):
            subgraph.spans_devices = spans_devices
            functions.append(subgraph.finish(handles, name))
        return functions, captured


def numeric_leaves(subject: str, value: Any) -> tuple[list[Any], Any]:
    """The leaves and the structure of a tree of tensors, arrays and numbers.

    Each tensor is a new one, so a later assignment to the original does not change it.
    """
    leaves, structure = tree.flatten(value)
    for i, leaf in enumerate(leaves):
        if (array := as_array(leaf)) is not None:
            leaves[i] = wrap(array.handle) if isinstance(array, Tensor) else array
        elif not isinstance(leaf, SCALAR_TYPES):
            raise ArgumentError(
                f"{subject} must be a tree of tensors and numbers, but holds {leaf!r:.80}"
            )
    return leaves, structure


def spec_of_leaf(leaf: Any) -> TensorSpec:
    """The spec that a tensor, an array or a number has as a tensor."""
    if hasattr(leaf, "dtype"):
        return spec_of_array(leaf)
    return spec_of((), promote_with_scalars((), [type(leaf)]))


def adapted(leaf: Any, other: Any) -> Any:
    """`leaf`, or if it is a Python number that fits the dtype of `other`, an array of that."""
    dtype = spec_of_leaf(other).dtype
    if type(leaf) not in (bool, int, float, complex) or kind_rank(kind_of(leaf)) > kind_rank(dtype):
        return leaf
    return host_array(leaf, dtype)


def check_agreement(subject: str, *sides: tuple[str, Sequence[Any], Any]) -> None:
    """Raise unless two trees agree. Each side is what to call it, its leaves and its structure."""
    (_, first, treedef), (_, second, other_treedef) = sides
    pairs = list(zip(map(spec_of_leaf, first), map(spec_of_leaf, second), strict=False))
    error: type[Exception]
    with collect_equalities():  # The op records them.
        if treedef != other_treedef:
            error, what = ArgumentError, "structure"
        elif any(a.dtype is not b.dtype for a, b in pairs):
            error, what = DTypeError, "dtype"
        elif any(
            len(a.shape) != len(b.shape) or None in map(unify, a.shape, b.shape) for a, b in pairs
        ):
            error, what = ShapeError, "shape"
        else:
            return
    shown = [
        f"{label} {structure.unflatten([_Shown(spec_of_leaf(x)) for x in leaves])!r}"
        for label, leaves, structure in sides
    ]
    raise error(f"{subject} must agree in {what}, but {shown[0]} and {shown[1]}")


def check_devices(subject: str, *sides: tuple[str, Sequence[AbstractContext]]) -> None:
    """Raise unless two lists of values are on the same devices. Each has what to call it."""
    (first, ours), (second, theirs) = sides
    for position, (a, b) in enumerate(zip(ours, theirs, strict=False)):
        if a is not b:
            raise BackendError(
                f"{subject} must agree in device, but {first} leaf {position} on {a} and {second} "
                f"it on {b}. Move it with to_device."
            )


class _Shown:
    def __init__(self, spec: TensorSpec) -> None:
        self._spec = spec

    def __repr__(self) -> str:
        return str(self._spec)
