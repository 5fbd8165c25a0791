"""Running sums and products, and differences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_axis, checked_count
from abstract_api._array.define.inference import axis_params, promoting, same_shape
from abstract_api._array.define.op import Op, as_tensors, common_dtype, define, fresh, tensor_of
from abstract_api._array.define.rules import ForwardStep, linear, next_axis, per_input, summed
from abstract_api._array.reduce.reductions import accumulating
from abstract_api._array.shape.manipulation import along, reshape_symbolic
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import DTYPE, INT
from abstract_api._core.dtypes import DType
from abstract_api._core.shapes import with_size
from abstract_api.errors import ArgumentError

__all__ = ["cumulative_prod", "cumulative_sum", "diff"]


def _prepend(x: Tensor, value: int, axis: int) -> Tensor:
    shape = with_size(x.shape, axis, 1)
    return xp.concat([xp.full(shape, value, dtype=x.dtype, device=x.device), x], axis=axis)


def _delay(x: Tensor, value: int, axis: int) -> Tensor:
    """`x` moved one step along `axis`, with `value` coming in."""
    return reshape_symbolic(_prepend(x, value, axis)[along(axis, slice(-1))], x.shape)


def _recurrence(a: Tensor, b: Tensor, *, axis: int) -> Tensor:
    """A parallel prefix scan: each of its log2(n) steps doubles the distance covered."""
    distance = 1
    while distance < b.shape[axis]:
        early, late = along(axis, slice(-distance)), along(axis, slice(distance, None))
        a, b = a.at[late].set(a[late] * a[early]), b.at[late].add(a[late] * b[early])
        distance *= 2
    return b


def _carry_back(a: Tensor, g: Tensor, axis: int) -> Tensor:
    """`r[i] = g[i] + a[i + 1] * r[i + 1]`."""
    factors = _delay(xp.flip(a, axis=axis), 0, axis)
    return xp.flip(LINEAR_RECURRENCE(factors, xp.flip(g, axis=axis), axis=axis), axis=axis)


def _recurrence_vjp(step: ForwardStep, g: Tensor) -> list[Tensor]:
    axis = step.params["axis"]
    carried = _carry_back(step.inputs[0], g, axis)
    return [carried * _delay(step.outputs[0], 0, axis), carried]


# y[i] = a[i] * y[i - 1] + b[i], with y[0] = b[0]. It gives products exact gradients at zeros.
LINEAR_RECURRENCE: Op = define(
    "linear_recurrence",
    "a b",
    attrs={"axis": INT},
    dtype=promoting(dt.FLOATING),
    normalize=axis_params,
    shape=same_shape,
    vjp=_recurrence_vjp,
    jvp=summed(
        lambda t, y, a, b, axis: LINEAR_RECURRENCE(a, t * _delay(y, 0, axis), axis=axis),
        lambda t, y, a, b, axis: LINEAR_RECURRENCE(a, t, axis=axis),
    ),
    batch=next_axis,
    decomposition=_recurrence,
)


def _cumulative(name: str, gradient: Callable[..., Tensor], jvp: Callable[..., Any]) -> Op:
    return define(
        name,
        "x",
        attrs={"axis": INT, "dtype": DTYPE.optional()},
        dtype=accumulating,
        normalize=axis_params,
        shape=lambda x, axis: x.shape,
        vjp=per_input(gradient),
        jvp=jvp,
        wide_rules=jvp is not linear,
        batch=next_axis,
    )


def _accumulate(op: Op, x: Operand, axis: int | None, dtype: Any, initial: int | None) -> Tensor:
    x = tensor_of(x, dtype)
    if axis is None and x.ndim != 1:
        raise ArgumentError(f"{op.name}: needs an axis for a {x.spec}")
    axis = 0 if axis is None else axis
    result = op(x, axis=axis, dtype=dtype)
    if initial is None:
        return result
    return _prepend(result, initial, checked_axis(op.name, axis, x.ndim))


CUMULATIVE_SUM = _cumulative(
    "cumulative_sum",
    lambda g, y, x, axis: xp.flip(cumulative_sum(xp.flip(g, axis=axis), axis=axis), axis=axis),
    linear,
)


def cumulative_sum(
    x: Operand,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running sum along `axis`, which only a vector may leave out."""
    return _accumulate(CUMULATIVE_SUM, x, axis, dtype, 0 if include_initial else None)


CUMULATIVE_PROD = _cumulative(
    "cumulative_prod",
    lambda g, y, x, axis: _carry_back(x, g, axis) * _delay(y, 1, axis),
    summed(lambda t, y, x, axis: LINEAR_RECURRENCE(x, t * _delay(y, 1, axis), axis=axis)),
)


def cumulative_prod(
    x: Operand,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running product along `axis`, which only a vector may leave out."""
    return _accumulate(CUMULATIVE_PROD, x, axis, dtype, 1 if include_initial else None)


def diff(
    x: Operand,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Tensor:
    """The `n`-th differences along `axis`, after `prepend` and `append` are joined to `x`."""
    x = tensor_of(x, prepend, append)
    axis = checked_axis("diff", axis, x.ndim)
    if checked_count("diff", "n", n) == 0:
        return fresh(x)
    edge = with_size(x.shape, axis, 1)
    parts = as_tensors([part for part in (prepend, x, append) if part is not None], x.device)
    dtype = common_dtype(parts)
    parts = [xp.asarray(part, dtype=dtype, device=x.device) for part in parts]
    if len(parts) > 1:
        x = xp.concat(
            [part if part.ndim else xp.broadcast_to(part, edge) for part in parts], axis=axis
        )
    for _ in range(min(n, x.shape[axis]) if isinstance(x.shape[axis], int) else n):
        later, earlier = x[along(axis, slice(1, None))], x[along(axis, slice(-1))]
        x = later != earlier if dtype is dt.bool else later - earlier
    return x
