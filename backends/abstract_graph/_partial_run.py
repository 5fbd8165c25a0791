"""Running a function in steps, as its inputs become available."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import abstract_api as ab
from abstract_api.backend import AbstractContext, AbstractTensorHandle, tracing
from abstract_api.errors import ArgumentError, DTypeError, Error, ShapeError, TracingError
from abstract_graph._cutting import check_sizes_known, needed_operations, part, solve
from abstract_graph._view import GraphValue, Operation, View, values_of


class PartialRun:
    """One run of a function, taken in steps. It keeps every value that it is fed or computes."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._device: AbstractContext | None = None
        self._fed: dict[GraphValue, AbstractTensorHandle] = {}
        self._known: dict[GraphValue, AbstractTensorHandle] = {}
        self._done: set[Operation] = set()

    def __call__(self, feeds: Mapping[Any, Any], fetches: Any) -> Any:
        """Add `feeds` to the run, and compute what is still missing for `fetches`.

        One value gives a tensor, and a list of them a tuple. A step that raises changes nothing.
        """
        view = self._view
        wanted = view.find_all(fetches)
        device, new = self._accept(feeds)
        sizes = self._sizes({**self._fed, **new})
        known = ChainMap(new, self._known)
        operations = needed_operations(view, [x for x in wanted if x not in self._done], known)
        check_sizes_known(view, operations, sizes, ())

        read = list({v: None for operation in operations for v in operation.inputs if v in known})
        made = [v for operation in operations for v in operation.outputs if v not in known]
        # Each operation runs at most once, so generating code for a step would gain nothing.
        with tracing.Scope(tracing.active(), device):
            results = part(read, operations, made).replay(
                [known[v] for v in read], sizes, tracing.dispatch
            )

        if new or operations:
            self._device = device
        self._fed.update(new)
        self._known.update([*new.items(), *zip(made, results, strict=True)])
        self._done.update(operations)
        tensors = tuple(ab.Tensor(self._known[value]) for value in values_of(wanted))
        return tensors if isinstance(fetches, list | tuple) or len(tensors) != 1 else tensors[0]

    def _accept(
        self, feeds: object
    ) -> tuple[AbstractContext, dict[GraphValue, AbstractTensorHandle]]:
        """The device of the run, and the handle of each feed there."""
        if not isinstance(feeds, Mapping):
            raise ArgumentError(f"the feeds are a dict from values or names, not {feeds!r:.80}")
        arrays = {}
        for reference, given in feeds.items():
            value = self._feedable(reference)
            if value in self._fed or value in arrays:
                raise ArgumentError(f"{value.name!r} is fed twice. Start another run to change it.")
            if value in self._known:
                raise ArgumentError(f"{value.name!r} cannot be fed: this run has computed it")
            try:
                arrays[value] = tracing.array_for(given, value.spec)
            except Error as error:
                error.args = (f"the feed {value.name!r}: {error}",)
                raise
        devices = (x.device for x in arrays.values() if isinstance(x, ab.Tensor))
        device = self._device or next(devices, None) or tracing.placement()
        handles = {}
        for value, x in arrays.items():
            # The owner of a NumPy array may write to it between steps.
            tensor = x if isinstance(x, ab.Tensor) else ab.asarray(x, device=device, copy=True)
            handles[value] = tensor.handle
            _check_feed(value, tensor.handle, device)
        return device, handles

    def _feedable(self, reference: object) -> GraphValue:
        found = self._view.find(reference)
        values = values_of([found])
        if len(values) != 1:
            raise ArgumentError(f"{found.name!r} has {len(values)} outputs: feed them one by one")
        return values[0]

    def _sizes(self, fed: Mapping[GraphValue, AbstractTensorHandle]) -> dict[ab.Dim, Any]:
        """The sizes that these feeds show, which must agree as far as they go."""
        shaped = [(value, handle) for value, handle in fed.items() if value.spec.shape]
        pairs = [p for v, handle in shaped for p in zip(v.spec.shape, handle.shape, strict=True)]
        sizes, equalities = solve(pairs)
        if _contradict(equalities):
            fault = "the feeds contradict each other"
        else:
            for equality, source in self._view.graph.equalities.items():
                if _contradict([tracing.substitute(equality, sizes)]):
                    fault = f"the op at {source} needs {equality[0]} to equal {equality[1]}"
                    break
            else:
                return sizes
        facts = (
            f"{v.name!r} is {h.spec} for {v.spec}"
            for v, h in shaped
            if tracing.symbols(v.spec.shape)
        )
        raise ShapeError(f"{fault}: {', '.join(facts)}")


def _contradict(equalities: Sequence[tracing.Equality]) -> bool:
    with tracing.collect_equalities():  # What cannot be told yet is checked again at each step.
        return any(tracing.unify(a, b) is None for a, b in equalities)


def _check_feed(value: GraphValue, handle: AbstractTensorHandle, device: AbstractContext) -> None:
    subject = f"the feed {value.name!r}"
    if handle.device is not device or handle.context.closed:
        raise tracing.foreign_handle(subject, device, handle)
    if handle.shape is None or tracing.symbols(handle.shape):
        raise TracingError(f"{subject} is {handle.spec}, and needs exact sizes. Use subfunction.")
    fault = f"{subject} must be {value.spec}, but is {handle.spec}"
    if handle.dtype is not value.spec.dtype:
        raise DTypeError(fault)
    shape = value.spec.shape
    if shape is not None and (
        len(shape) != len(handle.shape)
        or _contradict(solve(list(zip(shape, handle.shape, strict=True)))[1])
    ):
        raise ShapeError(fault)
