"""`jit`: tracing a function once for each kind of arguments, and running the compiled graph.

A call takes one of two paths. `_Jitted.call` is the fast path, for a repeat of an earlier call.
All others take `_Jitted._general_call`, whose steps are:

1. Flatten the arguments (`flat_call`).
2. If another trace is recording, or jit is disabled, just call the function (`_run_python`).
3. Find a trace, or make one (`trace_cache`, which decides when to trace again).
4. Compile the graph, leave an entry for the fast path, and run it (`_run_graph`).
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import Any, ParamSpec, TypeVar

import numpy as np

from abstract_api import tree
from abstract_api._array.tensor import Tensor, rebind, store_handle, stored_handle
from abstract_api._array.views import bases_of
from abstract_api._core.attributes import AXES
from abstract_api._core.default_float import maybe_double
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.shapes import collect_equalities
from abstract_api._core.specs import bind_dimensions
from abstract_api._dispatch.immediate import ImmediateContext
from abstract_api._dispatch.scope import Scope, active, any_active, home, restoring_scope
from abstract_api._dispatch.tracing import TracingContext
from abstract_api._support import pytrees
from abstract_api._transforms.base.array_arguments import assignments
from abstract_api._transforms.base.devices import SPANNING
from abstract_api._transforms.base.disable import DISABLED
from abstract_api._transforms.base.leaves import function_name, on_device, spec_of_array
from abstract_api._transforms.jit.argument_mutation import (
    Mutated,
    call_noting_mutations,
    replay_mutations,
)
from abstract_api._transforms.jit.cache_key import labels_of
from abstract_api._transforms.jit.donation import DonatedHandle, donated_leaves
from abstract_api._transforms.jit.fast_call import FastCall, fast_call_for, fast_key
from abstract_api._transforms.jit.flat_call import FlatCall, declared_specs
from abstract_api._transforms.jit.function import assigns_to_alias, run_flat
from abstract_api._transforms.jit.matcher import Matcher, matcher_for
from abstract_api._transforms.jit.side_effects import fill_in
from abstract_api._transforms.jit.signals import hold_signals, releasing_signals
from abstract_api._transforms.jit.static_arguments import StaticArguments
from abstract_api._transforms.jit.trace_cache import Trace, TraceCache
from abstract_api.errors import ArgumentError, TracingError, UnsupportedError
from abstract_api.rtti import dyn_cast, isa

_P = ParamSpec("_P")
_R = TypeVar("_R")
# Writing a matcher takes as long as some tens of lookups.
_LOOKUPS_BEFORE_MATCHER = 16
_TENSORS = frozenset([Tensor])


def jit(
    f: Callable[_P, _R],
    specs: Sequence[Any] | None = None,
    donate_argnums: int | Sequence[int] = (),
    *,
    executor: str | None = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Sequence[str] | None = None,
) -> Callable[_P, _R]:
    """`f`, traced at its first call and then run as optimised code on its arguments' backend.

    Arguments and results are trees. A leaf that is not an array is static: a new value of it, like
    a new shape, dtype or device, means a new trace. So does a change to anything that `f` reads
    from outside, but for the values of tensors, which are read at each call.

    `specs` has an entry for each leading positional argument: a `TensorSpec`, a tree of them, or
    None. One trace serves all that fits.

    The tensors in the arguments numbered by `donate_argnums` give their memory to the call, and
    using them afterwards raises. `executor` names another way that the backend has of running the
    graph, such as "torch.compile". Neither has any effect under another transform.

    `static_argnums` and `static_argnames` are as in JAX. What is not an array is static without
    them, so all that they add is an error if an array is given there.
    """
    static = StaticArguments(f, static_argnums, static_argnames)
    jitted = _Jitted(f, specs, donate_argnums, executor, static)
    call = jitted.call

    def compiled(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        result = call(args, kwargs)
        return replay_mutations(result, (args, kwargs)) if type(result) is Mutated else result  # type: ignore[no-any-return]

    return functools.wraps(f, updated=())(
        releasing_signals(compiled) if jitted.donated else compiled
    )


@dataclass(slots=True)
class _FastPath:
    """All that is needed to repeat a call with the same `fast_key`."""

    run: FastCall
    trace: Trace
    labels: Hashable
    positions: list[int] | None
    """Which leaves are arrays. None if all leaves are tensors."""
    lookups: int = 0
    match: Matcher | None = None


class _Jitted:
    def __init__(
        self,
        f: Callable[..., Any],
        specs: Sequence[Any] | None,
        donated: Any,
        executor: str | None,
        static: StaticArguments,
    ) -> None:
        if not isinstance(executor, str | None):
            raise ArgumentError(f"jit: `executor` is a name or None, not {executor!r:.80}")
        try:
            self.donated = AXES.convert(donated)
        except TypeError:
            message = f"jit: donate_argnums is an int or a list of ints, not {donated!r:.80}"
            raise ArgumentError(message) from None
        self._f, self._name, self._executor = f, function_name(f), executor
        self._declared, self._static = declared_specs(specs), static
        self._cache = TraceCache(f, self._name)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The fast path. It is one function because each Python call would add to its time."""
        if (any_active() and active()) or DISABLED.get():
            return self._general_call(args, kwargs, None)
        path, key = self._cache.recent, None
        if path is None or kwargs or maybe_double() or (leaves := path.match(args)) is None:
            key, path, leaves = self._look_up(args, kwargs)
        if path is not None and not (trace := path.trace).guards.changed():
            if path.positions is not None:
                leaves = [on_device(leaves[i], trace.device) for i in path.positions]
            if trace.captured:
                leaves = [*leaves, *trace.captured]
            # Only a subclass of FastCall assigns to its inputs, and so minds aliases.
            if type(run := path.run) is FastCall or not assigns_to_alias(trace.function, leaves):
                next(self._cache.hits)
                return run(leaves)
        return self._general_call(args, kwargs, key)

    def _look_up(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, _FastPath | None, Sequence[Any]]:
        """The call's `fast_key`, the fast path under that, and the call's leaves."""
        leaves: Sequence[Any] = args
        structure: Any = None
        if kwargs or not _TENSORS.issuperset(map(type, args)):
            leaves, structure = pytrees.flatten_as_written([args, kwargs] if kwargs else args)
        try:
            key = fast_key(structure, leaves)
            path = self._cache.fast_paths.get(key)
        except TypeError:  # A static leaf is unhashable, which the general path reports.
            return None, None, leaves
        if path is None or path.labels is not None:
            return key, path if path and path.labels == labels_of(structure) else None, leaves
        path.lookups += 1
        # Without a tensor, the key depends on the placement.
        if path.lookups == _LOOKUPS_BEFORE_MATCHER and leaves and not (kwargs or maybe_double()):
            path.match = matcher_for(args)
        self._cache.recent = path if path.match else None
        return key, path, leaves

    @restoring_scope
    def _general_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Any) -> Any:
        """Any call. `key` is its `fast_key`, or None if it cannot have a fast path."""
        self._static.check(args, kwargs)
        call = FlatCall(self._name, args, kwargs, self._declared)
        donated = donated_leaves(self._f, self.donated, call.structure)
        tracer = dyn_cast(home(call.device), TracingContext)
        if tracer or DISABLED.get():
            _check_specs(call, tracer)
            return self._run_python(call, call.device, donated)
        trace, is_cached = self._cache.trace_for(call)
        inputs = [*call.arrays, *trace.captured]
        if not assigns_to_alias(trace.function, inputs):
            return self._run_graph(call, trace, donated, key if is_cached else None)
        # The graph takes its inputs to be distinct, and would change only one of the aliases.
        if trace.effect:
            raise TracingError(
                f"jit of {self._name}: it assigns to a slice or to a tensor given twice, and "
                f"cannot be run again without the graph, because {trace.effect}. Pass a copy."
            )
        with _undone_on_error([x for x in inputs if isinstance(x, Tensor)]):
            return self._run_python(call, trace.device, donated)

    def _run_graph(self, call: FlatCall, trace: Trace, donated: Sequence[bool], key: Any) -> Any:
        originals = [*(call.leaves[i] for i in call.positions), *trace.captured]
        inputs = [on_device(array, trace.device) for array in (*call.arrays, *trace.captured)]
        convention: Any = trace.function.convention
        written_arrays = [i for i in convention.written if not isinstance(originals[i], Tensor)]
        for i in written_arrays:
            # The caller's array is about to be written, so no result may share its memory.
            inputs[i] = copy.deepcopy(inputs[i])

        run: Callable[[list[Tensor]], Any]
        context = None if active() else dyn_cast(trace.device, ImmediateContext)
        if context and trace.function in SPANNING:
            run = functools.partial(self._run_across_devices, call, trace, donated)
        elif context and all(stored_handle(x).context is context for x in inputs):
            pairs = enumerate(call.positions)
            positions = [n for n, i in pairs if donated[i] and originals[n] is inputs[n]]
            run = fast_call_for(trace.function, context, inputs, positions, self._executor)
            if key is not None and not written_arrays:
                self._add_fast_path(key, call, trace, run)
        else:
            run = functools.partial(run_flat, trace.function, device=trace.device)

        if not written_arrays and not trace.stored:
            return run(inputs)
        with assignments(f"jit of {self._name}", originals, inputs, write_back=True):
            result = run(inputs)
            return fill_in(trace.stored, result) if trace.stored else result

    def _run_across_devices(
        self, call: FlatCall, trace: Trace, donated: Sequence[bool], inputs: list[Tensor]
    ) -> Any:
        if self._executor is not None:
            raise UnsupportedError(
                f"jit of {self._name}: an executor belongs to one device, and this function uses "
                "several. Leave `executor` out, or move tensors between jitted functions."
            )
        with self._donating(call, donated):
            return run_flat(trace.function, inputs, trace.device)

    def _add_fast_path(self, key: Any, call: FlatCall, trace: Trace, run: FastCall) -> None:
        kinds = {type(call.leaves[i]) for i in call.positions}
        if kinds <= {Tensor, np.ndarray}:  # Others, like a number for a spec, need converting.
            all_tensors = kinds == _TENSORS and len(call.positions) == len(call.leaves)
            labels = labels_of(call.structure) and labels_of(key[0])
            positions = None if all_tensors else call.positions
            self._cache.fast_paths.put(key, _FastPath(run, trace, labels, positions))

    def _run_python(self, call: FlatCall, device: AbstractContext, donated: Sequence[bool]) -> Any:
        """Call `f` itself, with the effects on its arguments that the graph would have."""
        given = list(call.leaves)
        for i, array in zip(call.positions, call.arrays, strict=True):
            given[i] = on_device(array, device)
        subject = f"jit of {self._name}"
        with (
            self._donating(call, donated),
            Scope(active(), device),
            assignments(subject, call.leaves, given, write_back=True),
        ):
            result = call_noting_mutations(self._name, self._f, call.structure.unflatten(given))
            return tree.map(lambda x: copy.copy(x) if isinstance(x, Tensor) else x, result)

    @contextmanager
    def _donating(self, call: FlatCall, donated: Sequence[bool]) -> Iterator[None]:
        """After the block, the donated tensors have no value."""
        donors = [x for x in compress(call.leaves, donated) if isinstance(x, Tensor)]
        handles = list(map(stored_handle, donors))
        yield
        if donors and not active():
            hold_signals()
            for x, handle in zip(donors, handles, strict=True):
                # There is no memory to gain, but a program must mean the same either way.
                if stored_handle(x) is handle and isa(device := handle.device, ImmediateContext):
                    store_handle(x, DonatedHandle(device, handle.spec, self._name))


def _check_specs(call: FlatCall, tracer: TracingContext | None) -> None:
    """Check the arrays against the declared specs, as the graph would if there were one."""
    with collect_equalities() as equalities:
        wanted = [spec for spec in call.specs if spec is not None]
        bind_dimensions(wanted, list(map(spec_of_array, call.arrays)))
    if tracer:
        tracer.assume(equalities)


@contextmanager
def _undone_on_error(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Undo the assignments to these tensors if the block raises, as a graph that raises does."""
    before = [(x, x.handle) for tensor in tensors for x in (tensor, *bases_of(tensor))]
    try:
        yield
    except BaseException:
        for x, handle in before:
            if x.handle is not handle:
                rebind(x, handle)
        raise
