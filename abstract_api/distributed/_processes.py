"""Groups of processes."""

from __future__ import annotations

from abstract_api._array.tensor import Tensor
from abstract_api._core.op import Signature
from abstract_api.errors import ArgumentError


class Processes:
    """A group of processes, as one of them sees it."""

    rank = 0
    size = 1

    def run(self, signature: Signature, x: Tensor) -> Tensor:
        """This rank's result of a collective, in new memory on the device of `x`."""
        return signature.op.among_parts([x], **signature.params)[0]  # type: ignore[attr-defined,no-any-return]


def processes(group: object) -> Processes:
    """The group that a `group=` argument means. None is all processes of the job."""
    if group is not None:
        raise ArgumentError(f"`group` is a parallel context or a process group, not {group!r:.80}")
    return Processes()
