"""The record of an op that communicates between ranks, such as `all_reduce`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from abstract_api._array.define.op import Op
from abstract_api._array.tensor import Tensor


@dataclass(eq=False, repr=False)
class Collective(Op):
    """An op with one input and one output on each rank, and the attribute `group`."""

    _: KW_ONLY
    among_parts: Callable[..., Sequence[Tensor]]
    """`among_parts(parts, **params)` gives each part's result, in new memory on its device."""
    exchanges: bool = True
    """Whether tensors pass between the ranks. If not, the ranks need not run it in step."""
    concatenates: bool = False
    """Whether it joins the inputs along `axis`, so that unequal lengths there can be padded."""
    background: Callable[[Any, int], Any] | None = None
    """`background(context, count)` gives what runs that many while compiled code goes on."""

    collective: bool = True
