"""Planning searches and short sorts, as comparisons, gathers and scatters. NaN comes last."""

from __future__ import annotations

from abstract_api.backend import dtypes as dt, ir
from abstract_native._plan import views
from abstract_native._plan.indexing import gather, scatter
from abstract_native._plan.ops import rule
from abstract_native._plan.views import View
from abstract_native._plan.writer import Writer

LONGEST_SORT = 128
"""Each element is compared with every other, so longer runs are sorted by the backend."""


def _is_at_most(w: Writer, a: View, b: View) -> View:
    found = w.elementwise("less_equal", a, b, dtype=dt.bool)
    if a.dtype not in dt.FLOATING:
        return found
    return w.elementwise("bitwise_or", found, w.elementwise("isnan", b, dtype=dt.bool))


def _is_below(w: Writer, a: View, b: View) -> View:
    return w.elementwise("bitwise_invert", _is_at_most(w, b, a))


@rule("searchsorted")
def _searchsorted(w: Writer, step: ir.Step, table: View, x: View) -> View:
    """A binary search that takes the same steps for every element."""
    is_before = _is_below if step.params["side"] == "left" else _is_at_most
    table, candidates = w.in_memory(table), table.size + 1
    position = views.filled(0, dt.int64, x.shape)
    while candidates > 1:
        half = candidates // 2
        element = gather(w, table.sliced([slice(half - 1, None)]), [position])
        further = w.elementwise("add", position, views.filled(half, dt.int64))
        position = w.elementwise("where", is_before(w, element, x), further, position)
        candidates -= half
    return position


@rule("argsort")
def _argsort(w: Writer, step: ir.Step, x: View) -> View:
    """An element's place is the number of those that come before it."""
    axis, rank = step.params["axis"], len(x.shape)
    order = [*(i for i in range(rank) if i != axis), axis]
    x, n = x.permuted(order), x.shape[axis]
    rows = w.reshape(x, (x.size // n, n))
    own, others = rows.sliced([slice(None), slice(None), None]), rows.sliced([slice(None), None])
    is_earlier = w.elementwise("less", views.iota((n,)), views.iota((n, 1)), dtype=dt.bool)
    comparisons = _is_at_most(w, others, own), _is_below(w, others, own)
    is_before = w.elementwise("where", is_earlier, *comparisons)
    places = w.reduce("add", [2], w.elementwise("astype", is_before, dtype=dt.int64))
    result = views.new(rows.shape, dt.int64)
    indices = views.iota((rows.shape[0], 1)), w.reshape(places, rows.shape)
    scatter(w, result, views.iota((n,)), indices)
    return w.reshape(result, x.shape).permuted([order.index(i) for i in range(rank)])
