"""Planning a convolution as one matrix product, of the weights and a view of the input's windows.

The windows overlap in memory, and are copied only a panel at a time, as the product packs them.
The result has its channels outermost, so the whole batch is the columns of that product.
"""

from __future__ import annotations

import math

from abstract_api.backend import ir
from abstract_native._plan import views
from abstract_native._plan.items import Routine
from abstract_native._plan.linalg import LONGEST_UNCUT, product
from abstract_native._plan.ops import rule
from abstract_native._plan.views import FEW, Shape, View
from abstract_native._plan.writer import Writer


@rule("conv")
def _conv(w: Writer, step: ir.Step, x: View, weight: View) -> View:
    params, (batch, channels, *counts) = step.params, step.outputs[0].shape
    x, groups = _padded(w, x, params["padding"]), params["groups"]
    between_images, between_channels, *steps = x.strides
    windows = x._replace(
        shape=(groups, *weight.shape[1:], batch, *counts),
        strides=(
            between_channels * weight.shape[1],
            between_channels,
            *map(math.prod, zip(steps, params["dilation"], strict=True)),
            between_images,
            *map(math.prod, zip(steps, params["stride"], strict=True)),
        ),
    )
    m, k, n = channels // groups, math.prod(weight.shape[1:]), batch * math.prod(counts)
    rows = w.reshape(weight, (groups, m, k))
    # Windows that do not overlap are quicker to copy once than for each block of the weights.
    if windows.size <= x.size or n <= FEW or k > LONGEST_UNCUT:
        result = product(w, rows, w.reshape(windows, (groups, k, n)))
    else:
        result = views.new((groups, m, n), x.dtype)
        w.add(Routine([w.in_memory(rows), windows], [result], "conv"))
    by_channel = w.reshape(result, (channels, batch, *counts))
    return by_channel.permuted([1, 0, *range(2, len(x.shape))])


def _padded(w: Writer, x: View, widths: Shape) -> View:
    if not any(widths):
        return x if x.buffer.has_memory else w.copy(x)
    sides = list(zip(x.shape[2:], widths, strict=True))
    shape = *x.shape[:2], *(n + 2 * width for n, width in sides)
    result = views.new(shape, x.dtype, [1, 0, *range(2, len(shape))])
    w.assign(result, views.filled(0, x.dtype))
    inside = (slice(width, width + n) for n, width in sides)
    w.assign(result.sliced([slice(None), slice(None), *inside]), x)
    return result
