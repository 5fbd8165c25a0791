"""Windows that slide over the last axes of a tensor, as convolution and pooling use them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_count
from abstract_api._array.shape.manipulation import along, reshape_symbolic
from abstract_api._array.tensor import Tensor
from abstract_api._core.dims import Size, bounds, larger, same
from abstract_api._core.shapes import Shape, format_shape, with_size
from abstract_api.errors import ArgumentError, ShapeError

Ints: TypeAlias = "int | Sequence[int]"
Padding: TypeAlias = "int | str | Sequence[int | Sequence[int]]"
Widths: TypeAlias = "list[tuple[Any, Any]]"
Combine: TypeAlias = "Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]"


def spatial_rank(name: str, x: Tensor) -> int:
    """How many axes `x` has after its batch and its channels."""
    if not 3 <= x.ndim <= 5:
        raise ShapeError(
            f"{name}: takes (batch, channels) and then 1 to 3 spatial axes, not a {x.spec}"
        )
    return x.ndim - 2


def per_axis(name: str, argument: str, value: Ints, count: int, least: int = 1) -> tuple[int, ...]:
    """An argument that is one int for all axes, or one for each."""
    values = list(value) if isinstance(value, tuple | list) else [value] * count
    checked = tuple(int(checked_count(name, argument, n)) for n in values)
    if len(checked) != count or min(checked) < least:
        raise ArgumentError(
            f"{name}: `{argument}` must be an int of at least {least}, or {count} of them; "
            f"not {value!r}"
        )
    return checked


def spans_of(window: Sequence[Size], dilation: Sequence[int]) -> list[Size]:
    """How far a window reaches along each axis."""
    return [(n - 1) * step + 1 for n, step in zip(window, dilation, strict=True)]


def widths_of(name: str, padding: Padding, for_same: Sequence[Size]) -> Widths:
    """The padding before and after each axis. "same" shares out `for_same`, with more after."""
    if padding == "same":
        return [(total // 2, total - total // 2) for total in for_same]
    count = len(for_same)
    given: Any = 0 if padding == "valid" else padding
    listed = given if isinstance(given, tuple | list) else [given] * count
    if isinstance(given, str) or len(listed) != count:
        raise ArgumentError(
            f'{name}: `padding` is "same", "valid", an int, or an int or a pair for each of '
            f"{count} axes; not {padding!r}"
        )
    return [per_axis(name, "padding", entry, 2, 0) for entry in listed]


def padding_to_cover(
    sizes: Sequence[Size], spans: Sequence[Size], stride: Sequence[int]
) -> list[Size]:
    """The total padding of each axis that leaves `ceil(size / stride)` windows."""
    triples = zip(sizes, spans, stride, strict=True)
    return [larger(((n + step - 1) // step - 1) * step + span - n, 0) for n, span, step in triples]


def counts_of(
    sizes: Sequence[Size], spans: Sequence[Size], stride: Sequence[int]
) -> tuple[Any, ...]:
    """How many windows fit along each axis of these padded sizes."""
    if any(bounds(n - span)[1] < 0 for n, span in zip(sizes, spans, strict=True)):
        raise ShapeError(
            f"a window of {format_shape(tuple(spans))} does not fit the padded input of "
            f"{format_shape(tuple(sizes))}"
        )
    return tuple((n - span) // step + 1 for n, span, step in zip(sizes, spans, stride, strict=True))


def padded(x: Tensor, widths: Widths, fill: Any = 0) -> Tensor:
    """`x` with a border along its last axes."""
    if all(same(width, 0) for pair in widths for width in pair):
        return x
    return xp.pad(x, [(0, 0)] * (x.ndim - len(widths)) + widths, constant_values=fill)


def keys_of(
    window: Sequence[int], counts: Sequence[Size], stride: Sequence[int], dilation: Sequence[int]
) -> Iterator[tuple[Any, ...]]:
    """For each position within a window, the key that selects it from every window."""
    for position in itertools.product(*map(range, window)):
        starts = [i * step for i, step in zip(position, dilation, strict=True)]
        triples = zip(starts, counts, stride, strict=True)
        yield ..., *(slice(start, start + (n - 1) * step + 1, step) for start, n, step in triples)


def taps(
    x: Tensor, window: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> list[Tensor]:
    """For each position within a window, what every window of `x` holds there."""
    counts = counts_of(x.shape[2:], spans_of(window, dilation), stride)
    keys = keys_of(window, counts, stride, dilation)
    return [reshape_symbolic(x[key], x.shape[:2] + counts) for key in keys]


def strided(x: Tensor, axis: int, start: Size, count: Size, step: int = 1) -> Tensor:
    """`count` positions along `axis`, from `start` on."""
    key = along(axis, slice(start, start + (count - 1) * step + 1, step))
    return reshape_symbolic(x[key], with_size(x.shape, axis, count))


def reduced_windows(
    combine: Combine, xs: list[Tensor], window: Sequence[int], stride: Sequence[int]
) -> list[Tensor]:
    """Each window of the tensors `xs`, reduced by `combine(earlier, later)` in row-major order.

    It goes axis by axis and pairwise, so its cost and its error grow with the log of the window.
    """
    counts = counts_of(xs[0].shape[2:], window, stride)
    for i in reversed(range(len(window))):
        xs = _reduced_along(combine, xs, i + 2, window[i], stride[i], counts[i])
    return xs


def _reduced_along(
    combine: Combine, xs: list[Tensor], axis: int, span: int, step: int, count: Size, gap: int = 1
) -> list[Tensor]:
    """`count` windows that begin `step` apart, each of `span` elements that lie `gap` apart."""

    def taken(start: int, count: Size, step: int) -> list[Tensor]:
        return [strided(x, axis, start, count, step) for x in xs]

    if span <= 3:
        return functools.reduce(combine, (taken(i * gap, count, step) for i in range(span)))
    # Neighbours are paired at every position, or at every other one if no window needs the rest.
    half, thinning = span // 2, 2 if step % 2 == 0 or same(count, 1) else 1
    next_step, next_gap = max(step // thinning, 1), 2 * gap // thinning
    needed = (count - 1) * next_step + (half - 1) * next_gap + 1
    pairs = combine(taken(0, needed, thinning), taken(gap, needed, thinning))
    found = _reduced_along(combine, pairs, axis, half, next_step, count, next_gap)
    return combine(found, taken((span - 1) * gap, count, step)) if span % 2 else found


def overlap_added(
    parts: Sequence[Tensor],
    shape: Shape,
    widths: Widths,
    window: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """The transpose of taking the `taps` of a tensor of `shape` that was `padded` by `widths`."""
    sides, first = list(zip(widths, shape[2:], strict=True)), parts[0]
    sizes = [before + n + after for (before, after), n in sides]
    total = xp.zeros((*shape[:2], *sizes), dtype=first.dtype, device=first.device)
    for part, key in zip(parts, keys_of(window, first.shape[2:], stride, dilation), strict=True):
        total = total.at[key].add(part)
    inner = (slice(before, before + n) for (before, _), n in sides)
    return reshape_symbolic(total[(..., *inner)], shape)
