"""Counters of what the library has done in this process. They are always on, and only grow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from abstract_api._core.interfaces import AbstractContext, AbstractFunction
from abstract_api._core.op_record import OPS
from abstract_api._dispatch.immediate import live_contexts
from abstract_api._parallel.context import ParallelContext
from abstract_api._plugins.registry import backend_names
from abstract_api._support import counters
from abstract_api._support.suggest import suggest
from abstract_api._transforms.base.leaves import function_name
from abstract_api.errors import ArgumentError
from abstract_api.rtti import isa

__all__ = ["breakdown", "labels", "names", "read"]

_DEVICE_LABELS = frozenset(["backend", "source", "target"])


def names() -> list[str]:
    """The names of the counters."""
    return sorted(counters.COUNTERS)


def labels(name: str, /) -> tuple[str, ...]:
    """The labels of a counter, such as `("backend", "op")`."""
    return _counter(name).labels


def read(name: str, /, **labels: object) -> int:
    """A counter's value, summed over the labels that are not given.

    A device is a context or its name, and "torch" covers all of torch's. A function is itself or
    its name.
    """
    return sum(_matching(name, labels).values())


def breakdown(name: str, by: str, /, **labels: object) -> dict[str, int]:
    """What `read` gives, for each value that the label `by` has had. The largest comes first."""
    position = _position(name, by)
    counts: Counter[str] = Counter()
    for values, count in _matching(name, labels).items():
        counts[values[position]] += count
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _counter(name: str) -> counters.Counter:
    if not isinstance(name, str) or name not in counters.COUNTERS:
        raise ArgumentError(f"there is no counter {name!r:.80}. {suggest(name, names())}")
    return counters.COUNTERS[name]


def _position(name: str, label: str) -> int:
    known = labels(name)
    if label not in known:
        hint = suggest(label, known)
        raise ArgumentError(f"the counter {name!r} has no label {label!r:.80}. {hint}")
    return known.index(label)


def _matching(name: str, wanted: Mapping[str, object]) -> dict[counters.Labels, int]:
    everything = _counter(name).values()
    kept = set(everything)
    for label, value in wanted.items():
        position, text = _position(name, label), _text(label, value)
        prefixes = (f"{text}:",) if label in _DEVICE_LABELS else ()
        fitting = {x for x in everything if x[position] == text or x[position].startswith(prefixes)}
        if not fitting and isinstance(value, str):
            _check_spelling(label, value)
        kept &= fitting
    return {values: everything[values] for values in kept}


def _check_spelling(label: str, value: str) -> None:
    """A misspelt name would read as 0, like one that has not been used yet."""
    if label == "op" and value not in OPS:
        raise ArgumentError(f"there is no op {value!r:.80}. {suggest(value, OPS)}")
    if label in _DEVICE_LABELS:
        known = {*backend_names(), *(context.name for context in list(live_contexts))}
        if label != "backend":
            known |= {counters.HOST, counters.RANKS}
        if value not in known and value.partition(":")[0] not in known:
            raise ArgumentError(f"there is no {label} {value!r:.80}. {suggest(value, known)}")


def _text(label: str, value: object) -> str:
    if isinstance(value, str):
        return value
    if label in _DEVICE_LABELS and isa(value, ParallelContext):
        raise ArgumentError(f"{value} is counted as its parts. Give one of its `devices`.")
    if label in _DEVICE_LABELS and isa(value, AbstractContext):
        return value.name
    if label == "function" and callable(value):
        return value.name if isa(value, AbstractFunction) else function_name(value)
    raise ArgumentError(f"the label `{label}` takes a name, not {value!r:.80}")
