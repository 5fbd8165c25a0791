"""The kernels that a backend offers for two ops together. Only compiled graphs use them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from abstract_api._core.op_record import Signature

Fusion = Callable[[Signature, Signature, int], Callable[..., Any] | None]
"""`fusion(first, second, position)` gives a kernel for both ops, or declines.

The result of `first` is the input of `second` at `position`. The kernel takes the inputs of `first`
and then the others of `second`. It is asked only where the backend has its own kernels for both,
and `first` has one result, which nothing else uses, and cannot raise, as `gather` can.
"""

Pairing = Callable[[Signature, Signature], tuple[Callable[..., Any], Callable[..., Any]] | None]
"""`pairing(forward, backward)` gives kernels for an op and for its `NAME_backward`, or declines.

The first gives `(result, saved)`, where `saved` is anything. The second takes those two before its
own inputs, and may be called more than once. It is asked only where the backend has its own kernels
for both, and the backward op takes the forward op's inputs, unlike that of `softmax`.
"""
