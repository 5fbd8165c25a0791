"""Convolutions, and the geometry of the windows that they share with pooling."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from abstract_api import nn
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.nn.windows import keys_of, padded, padding_to_cover, spans_of
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, Size, larger, same
from abstract_api.errors import ShapeError
from abstract_api.interop._onnx.ops.table import Ints, Static, Tensors, chosen, op


class Windows(NamedTuple):
    """For each spatial axis, how a window moves."""

    kernel: tuple[Any, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: list[tuple[Any, Any]]

    @property
    def spans(self) -> list[Size]:
        return spans_of(self.kernel, self.dilations)

    def counts(self, sizes: Sequence[Size]) -> list[Size]:
        """How many whole windows fit."""
        axes = zip(sizes, self.padding, self.spans, self.strides, strict=True)
        return [(size + sum(pads) - span) // step + 1 for size, pads, span, step in axes]

    def taps(self, counts: Sequence[Size]) -> Iterator[tuple[Any, ...]]:
        """For each element of the kernel, the index of what it meets in the padded input."""
        return keys_of(self.kernel, counts, self.strides, self.dilations)


def windows_of(
    sizes: Sequence[Size],
    kernel: Sequence[Size],
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
) -> Windows:
    """The windows that the attributes of a node describe."""
    rank = len(sizes)
    windows = Windows(
        tuple(kernel), tuple(strides) or (1,) * rank, tuple(dilations) or (1,) * rank, []
    )
    pads = pads or [0] * 2 * rank
    if {*map(len, windows[:3]), len(pads) / 2} != {rank}:
        raise ShapeError(
            f"a kernel of {list(kernel)} and its attributes do not fit {rank} spatial axes"
        )
    if not chosen("auto_pad", auto_pad or "NOTSET", _IS_SAME):
        pads = [0] * 2 * rank if auto_pad == "VALID" else pads
        return windows._replace(padding=list(zip(pads[:rank], pads[rank:], strict=True)))
    totals = padding_to_cover(sizes, windows.spans, windows.strides)
    return windows._replace(padding=[_halves(total, auto_pad) for total in totals])


_IS_SAME = {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}


def _halves(total: Size, auto_pad: str) -> tuple[Size, Size]:
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def is_symbolic(padding: Sequence[tuple[Size, Size]]) -> bool:
    """Whether the padding depends on symbolic sizes, which the functions of `nn` do not take."""
    return any(isinstance(width, Dim) for pair in padding for width in pair)


def by_channel(values: Tensor, x: Tensor) -> Tensor:
    """A vector, as it broadcasts along axis 1 of `x`."""
    return values[(..., *[None] * (x.ndim - 2))]


@op
def Conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    _, steps, gaps, padding = windows_of(
        x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad
    )
    if is_symbolic(padding):
        x, padding = padded(x, padding), [(0, 0)] * len(padding)
    return nn.conv(x, w, bias, stride=steps, padding=padding, dilation=gaps, groups=group)


@op
def ConvTranspose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    sizes, is_same = x.shape[2:], chosen("auto_pad", auto_pad or "NOTSET", _IS_SAME)
    windows = windows_of(
        sizes, w.shape[2:], strides, dilations, () if auto_pad == "VALID" else pads
    )
    extras, cuts = tuple(output_padding) or (0,) * len(sizes), windows.padding
    if output_shape or is_same:
        stretched = [size * step for size, step in zip(sizes, windows.strides, strict=True)]
        wanted = output_shape[-len(sizes) :] or stretched
        axes = zip(stretched, windows.strides, extras, windows.spans, wanted, strict=True)
        totals = [size - step + extra + span - goal for size, step, extra, span, goal in axes]
        # A result that falls short of the size that is asked for is extended at its end.
        halves = [_halves(larger(total, 0), auto_pad) for total in totals]
        cuts = [(before, total - before) for (before, _), total in zip(halves, totals, strict=True)]
    cuts = [(before, after - extra) for (before, after), extra in zip(cuts, extras, strict=True)]
    return nn.conv_transpose(
        x,
        w,
        bias,
        stride=windows.strides,
        padding=[(before, int(larger(after, 0))) for before, after in cuts],
        output_padding=tuple(int(larger(-after, 0)) for _, after in cuts),
        dilation=windows.dilations,
        groups=group,
    )


@op
def CausalConvWithState(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> Tensors:
    if past is None:
        past = xp.zeros((*x.shape[:2], (w.shape[2] - 1) * dilation), dtype=x.dtype)
    whole = xp.concat([past, x], axis=2)
    if same(x.shape[2], 0):
        return x, past
    y = nn.conv(widened(whole), w, bias, dilation=dilation, groups=int(w.shape[0]))
    if chosen("activation", activation, {"none": False, "silu": True, "swish": True}):
        y = nn.silu(y)
    return xp.astype(y, x.dtype, copy=False), whole[:, :, x.shape[2] :]


@op
def Col2Im(
    x: Tensor,
    image_shape: Static,
    block_shape: Static,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    windows = windows_of(image_shape, block_shape, strides, dilations, pads)
    counts, taps = windows.counts(image_shape), math.prod(block_shape)
    blocks = xp.reshape(x, (x.shape[0], x.shape[1] // taps, taps, *counts))
    sides = list(zip(image_shape, windows.padding, strict=True))
    image = xp.zeros(
        (*blocks.shape[:2], *(size + sum(pads) for size, pads in sides)), dtype=x.dtype
    )
    for tap, key in enumerate(windows.taps(counts)):
        image = image.at[key].add(blocks[:, :, tap])
    return image[(..., *(slice(before, before + size) for size, (before, _) in sides))]


@op
def DeformConv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    (batch, channels, *sizes), counts = x.shape, offset.shape[2:]
    windows, rank = windows_of(sizes, w.shape[2:], strides, dilations, pads), len(sizes)
    taps, images = math.prod(windows.kernel), batch * offset_group
    shifts = xp.reshape(widened(offset), (images, taps, rank, *counts))
    tap_places = np.indices(windows.kernel).reshape(rank, taps, *[1] * rank)
    pixels = xp.moveaxis(xp.reshape(x, (images, channels // offset_group, *sizes)), 1, -1)
    neighbours = []
    for axis, size in enumerate(sizes):
        starts = xp.arange(counts[axis]) * windows.strides[axis] - windows.padding[axis][0]
        place = starts[(..., *[None] * (rank - axis - 1))] + shifts[:, :, axis]
        place = place + tap_places[axis] * windows.dilations[axis]
        below = xp.astype(xp.floor(place), dt.int64)
        sides = [(below, 1 - (place - below)), (below + 1, place - below)]
        neighbours.append(
            [(xp.clip(i, 0, size - 1), share * ((i >= 0) & (i < size))) for i, share in sides]
        )
    image, terms = xp.arange(images)[(..., *[None] * (rank + 1))], []
    for corner in itertools.product(*neighbours):
        indices, shares = zip(*corner, strict=True)
        terms.append(pixels[(image, *indices)] * functools.reduce(xp.multiply, shares)[..., None])
    read = xp.moveaxis(functools.reduce(xp.add, terms), -1, 1)
    read = read if mask is None else read * xp.reshape(mask, (images, 1, taps, *counts))
    columns = xp.astype(xp.reshape(read, (batch, channels * taps, *counts)), x.dtype, copy=False)
    return nn.conv(columns, xp.flatten(w, 1)[(..., *[None] * rank)], bias, groups=group)
