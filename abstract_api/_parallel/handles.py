"""Packed values, and the ops that make them from their parts and take them apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from abstract_api._array.define.op import Op
from abstract_api._array.define.rules import ForwardStep, Lanes, linear, or_zeros
from abstract_api._array.tensor import Tensor
from abstract_api._core.attributes import INT
from abstract_api._core.dims import per_part, ragged
from abstract_api._core.dtypes import DType
from abstract_api._core.shapes import Shape
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._dispatch.immediate import ImmediateTensorHandle
from abstract_api.errors import DTypeError, ShapeError

Parts = tuple[ImmediateTensorHandle, ...]


class PackedHandle(ImmediateTensorHandle):
    """Its native value is a handle for each part, with nested contexts flattened."""

    __slots__ = ()

    def part_handles(self) -> Parts:
        return self.native  # type: ignore[no-any-return]


def joined(specs: Sequence[TensorSpec]) -> TensorSpec:
    """The spec of a packed tensor whose parts have these."""
    first = specs[0]
    if specs.count(first) == len(specs):
        return first
    if any(spec.dtype is not first.dtype for spec in specs):
        raise DTypeError(f"the parts must have one dtype, but are {', '.join(map(str, specs))}")
    if any(len(spec.shape) != len(first.shape) for spec in specs):
        raise ShapeError(
            f"the parts must have one number of dimensions, but are {', '.join(map(str, specs))}"
        )
    axes = zip(*(spec.shape for spec in specs), strict=True)
    return spec_of(tuple(map(ragged, axes)), first.dtype)


def shapes_of_parts(x: TensorSpec, count: int) -> list[Shape]:
    """The shape of each of the `count` parts of a packed tensor."""
    axes = [per_part(size) or (size,) * count for size in x.shape]
    return [tuple(sizes[i] for sizes in axes) for i in range(count)]


def pack_parts(device: Any, parts: Sequence[Tensor]) -> Tensor:
    """One tensor on the parallel context `device`, from parts that are where they belong."""
    return PACK(Tensor(device._anchor), *parts)  # noqa: SLF001 - kept out of the public class


def unpack_parts(x: Tensor) -> tuple[Tensor, ...]:
    """The parts of a packed tensor, with nested contexts flattened."""
    device: Any = x.device
    return UNPACK.outputs(x, count=len(device.members))


def _pack_dtypes(anchor: DType, *parts: DType) -> tuple[Sequence[DType], DType]:
    return (anchor, *parts), parts[0]


def _pack_lanes(lanes: Lanes) -> Tensor:
    return PACK(lanes.inputs[0], *map(lanes.spread, range(1, len(lanes.inputs))))


def _unpack_vjp(step: ForwardStep, *cotangents: Tensor | None) -> list[Tensor]:
    return [pack_parts(step.inputs[0].device, list(map(or_zeros, cotangents, step.outputs)))]


# They are ops so that transforms see through them, and have no names because no graph holds them.
# An op goes to the context of its first input, which is all that `anchor` is for.
PACK: Op = Op(
    "pack",
    ("anchor", "*parts"),
    dtype=_pack_dtypes,
    shape=lambda anchor, *parts: joined(parts).shape,
    vjp=lambda step, g: [None, *unpack_parts(g)],
    jvp=linear,
    batch=_pack_lanes,
)

UNPACK: Op = Op(
    "unpack",
    ("x",),
    attrs={"count": INT},
    dtype=lambda x, count: ((x,), [x] * count),
    shape=shapes_of_parts,
    multiple=True,
    vjp=_unpack_vjp,
    jvp=lambda step, t: unpack_parts(t),
    batch=lambda lanes: unpack_parts(lanes.inputs[0]),
)
