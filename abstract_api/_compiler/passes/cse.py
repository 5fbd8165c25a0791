"""Computing once what a graph asks for twice."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from abstract_api._compiler.kernels.schedule import Value
from abstract_api.backend import Effect, Kernel, Signature

_Values = tuple[Value, ...]


class CommonSubexpressions:
    """The results so far, by op, attributes and inputs."""

    def __init__(self) -> None:
        self._results: dict[Hashable, _Values] = {}

    def get_or_make(
        self,
        signature: Signature,
        inputs: _Values,
        kernel: Kernel,
        make: Callable[[Signature, _Values, Kernel], _Values],
    ) -> _Values:
        """An earlier result of the same computation, or else what `make` gives."""
        op, attrs = signature.op, signature.attrs.key
        key = op, attrs, inputs
        results = self._results.get(key)
        if results is None:
            results = make(signature, inputs, kernel)
            # Filling an array again is cheaper than keeping it, and leaves it free to be written.
            worth_keeping = bool(inputs) or results[0].constant is not None
            if attrs is not None and op.effect is not Effect.ORDERED and worth_keeping:
                self._results[key] = results
        return results

    def scope_of(self, signature: Signature) -> AbstractContextManager[None]:
        """Where an op is decomposed. What `remat` computes is not there for later ops to find."""
        return self._forgetting() if signature.op.name == "remat" else nullcontext()

    @contextmanager
    def _forgetting(self) -> Iterator[None]:
        count = len(self._results)
        yield
        while len(self._results) > count:
            self._results.popitem()
