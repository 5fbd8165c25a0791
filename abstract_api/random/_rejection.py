"""Drawing again until every element has been accepted."""

from __future__ import annotations

from collections.abc import Callable

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._transforms.control.while_loop import repeat_while
from abstract_api.random._keys import split


def until_accepted(
    key: Tensor, like: Tensor, propose: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """For each element, the first value that `propose(key, other_key)` gives along with True.

    An element's draws depend only on its position, so not on how long the others take.
    """

    def attempt(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        key, values, is_done = state
        key, first, second = split(key, 3)
        proposed, is_accepted = propose(first, second)
        return key, xp.where(is_done, values, proposed), is_done | is_accepted

    start = key, xp.zeros_like(like), xp.zeros_like(like, dtype=dt.bool)
    return repeat_while(lambda state: ~xp.all(state[2]), attempt, start)[1]  # type: ignore[no-any-return]
