"""Common subexpression elimination: computing once what a graph asks for twice.

a = sin(x)
b = sin(x)      ->    a = sin(x)
y = a + b             y = a + a
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from abstract_api._array.conversion import CONSTANT
from abstract_api._compiler.ir import Value, byte_size
from abstract_api._core.op_record import Effect, OpRecord, Signature

_Values = tuple[Value, ...]
# Larger constants are the same only if they are the same array.
_COMPARED_BYTES = 256
# Filling a larger array again is cheaper than keeping it, and leaves it free to be written.
_LARGEST_FILL = 1 << 20


class CommonSubexpressions:
    """The results so far, by op, attributes and inputs."""

    def __init__(self) -> None:
        self._results: dict[Hashable, _Values] = {}

    def get_or_make(
        self, signature: Signature, inputs: _Values, make: Callable[[Signature, _Values], _Values]
    ) -> _Values:
        """An earlier result of the same computation, or else what `make` gives."""
        key = _key(signature, inputs)
        results = self._results.get(key)
        if results is None:
            results = make(signature, inputs)
            if key is not None:
                self._results[key] = results
        return results

    def scope_of(self, op: OpRecord) -> AbstractContextManager[None]:
        """Where `op` is decomposed. What `remat` computes is not there for later ops to find."""
        return self._forgetting() if op.recomputes else nullcontext()

    @contextmanager
    def _forgetting(self) -> Iterator[None]:
        count = len(self._results)
        yield
        while len(self._results) > count:
            self._results.popitem()


def _key(signature: Signature, inputs: _Values) -> Hashable:
    """What equal computations share, or None for one that is not to be merged."""
    op = signature.op
    if op is CONSTANT:
        array = signature.params["value"]  # Its step keeps it alive, so its id stays its own.
        return (
            (signature.outputs, array.tobytes()) if array.nbytes <= _COMPARED_BYTES else id(array)
        )
    if signature.attrs.key is None or op.effect is Effect.ORDERED:
        return None
    if not inputs and sum(map(byte_size, signature.outputs)) > _LARGEST_FILL:
        return None
    return op, signature.attrs.key, inputs
