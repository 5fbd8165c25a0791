"""Attention, as two products and a Softmax. The decomposition serves values that are not finite."""

from __future__ import annotations

import math

from abstract_api.backend import Signature, dtypes as dt
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.ranges import LARGEST_SCORE, scores_fit
from abstract_graph._onnx.export.rule_table import NARROW_FLOATS, Use, lowers
from abstract_graph._onnx.export.rules.scalars import is_moderate
from abstract_graph._onnx.export.rules.shapes import transpose
from abstract_graph._onnx.export.selection import where
from abstract_graph._onnx.export.sizes import iota
from abstract_graph._onnx.export.translation import guarded

# Softmax keeps only a few running sums, whose error grows with the length.
_MOST_KEYS = 16384


def _is_ordinary(signature: Signature) -> bool:
    (keys, size), scale = signature.inputs[1].shape[-2:], signature.params["scale"]
    if isinstance(keys, int) and keys > _MOST_KEYS:
        return False
    return isinstance(size, int) and size > 0 and (scale is None or is_moderate(scale))


@lowers("attention", dtypes=NARROW_FLOATS, when=_is_ordinary)
def _attention(
    use: Use, q: Expr, k: Expr, v: Expr, *mask: Expr, causal: bool, scale: float | None
) -> Expr:
    """In float32, since the scores may be beyond the range of float16."""
    *batch, length, size = use.shapes[0]
    rank = len(batch) + 2
    scores = q.op("MatMul", transpose(k, [*range(rank - 2), rank - 1, rank - 2]))
    scores = scores * (1 / math.sqrt(size) if scale is None else scale)
    sees = None
    if causal:
        positions = iota(use.builder, length)
        later = positions > positions.op("Unsqueeze", [1])
        scores = scores + where(later, q.like(-math.inf), 0)
    elif mask:
        bias, sees = _without_blind_rows(mask[0], len(use.shapes[3]))
        scores = scores + bias
    y = scores.op("Softmax", axis=-1).op("MatMul", v)
    y = y * sees if sees else y

    # The products spread a NaN as they should, unless a mask is to stop it.
    is_bounded = scores_fit(q.range, k.range, size, scale) and v.range.reach < math.inf
    if is_bounded and not ((causal or mask) and any(x.range.nan for x in (q, k, v))):
        return y
    squares = [x.op("ReduceSumSquare", keepdims=0) for x in (q, k, v)]
    holds = squares[0].op("Sum", *squares[1:]) < LARGEST_SCORE / max(abs(scale or 1), 1)
    return guarded(use, holds, [y], q, k, v, *mask)[0]


def _without_blind_rows(mask: Expr, rank: int) -> tuple[Expr, Expr | None]:
    """The mask with zeros for a query that sees nothing, and factors that are 0 for those."""
    if mask.range.low > -math.inf:
        return mask, None
    visible = (~mask.equals(-math.inf)).cast(dt.float32)
    sees = visible.reduce("ReduceSum", [rank - 1] if rank else [], True) > 0
    return where(~sees, 0, mask), sees.cast(mask.dtype)
