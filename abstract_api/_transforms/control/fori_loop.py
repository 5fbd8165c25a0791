"""`fori_loop`: a loop with a counter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_int
from abstract_api._array.define.op import as_tensors, common_dtype, device_of, fresh
from abstract_api._array.tensor import Tensor
from abstract_api._core.dims import larger
from abstract_api._dispatch.scope import restoring_scope
from abstract_api._transforms.base.leaves import function_name
from abstract_api._transforms.control.carry import Carry
from abstract_api._transforms.control.cond import integer
from abstract_api._transforms.control.scan import scan_from
from abstract_api._transforms.control.while_loop import loop_from

_T = TypeVar("_T")
_COUNTED = "the pairs (i, value)"


@restoring_scope
def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Tensor, _T], _T],
    init_val: _T,
    *,
    unroll: int | bool | None = None,
) -> _T:
    """`value = body_fun(i, value)` for each `i` in `range(lower, upper)`, from `init_val`.

    Between ints or `Dim`s it is a `scan`, and between tensors a `while_loop`. The compiler decides
    how far to unroll it, whatever `unroll` is.
    """
    function_name(body_fun)
    lower, upper = integer("fori_loop: `lower`", lower), integer("fori_loop: `upper`", upper)

    def step(state: tuple[Tensor, _T]) -> tuple[Tensor, _T]:
        return state[0] + 1, body_fun(fresh(state[0]), state[1])

    if not isinstance(lower, Tensor) and not isinstance(upper, Tensor):
        length = larger(checked_int("fori_loop", "upper", upper - lower), 0)
        carry = Carry("fori_loop", (lower, init_val), _COUNTED)
        return scan_from(carry, lambda state, _: (step(state), None), None, length)[0][1]  # type: ignore[no-any-return]
    first = xp.asarray(
        lower, dtype=common_dtype(as_tensors((lower, upper))), device=device_of((lower, upper))
    )
    carry = Carry("fori_loop", (first, init_val), _COUNTED)
    return loop_from(carry, lambda state: state[0] < upper, step)[1]  # type: ignore[no-any-return]
