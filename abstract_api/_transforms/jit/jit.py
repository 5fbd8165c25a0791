"""`jit`: tracing a function once for each kind of arguments, and running the compiled graph."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from abstract_api import tree
from abstract_api._array.tensor import Tensor, rebind, store_handle, stored_handle
from abstract_api._array.views import bases_of
from abstract_api._core.attributes import AXES
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.shapes import collect_equalities
from abstract_api._core.specs import TensorSpec, bind_dimensions
from abstract_api._dispatch.immediate import ImmediateContext, ImmediateTensorHandle
from abstract_api._dispatch.scope import Scope, active, any_active, home, placement, restoring_scope
from abstract_api._dispatch.tracing import TracingContext
from abstract_api._support import pytrees
from abstract_api._support.cache import BoundedCache, exact_key
from abstract_api._support.call_site import user_line
from abstract_api._support.counters import CACHE_HITS
from abstract_api._support.locks import new_lock
from abstract_api._transforms.base.array_arguments import assignments
from abstract_api._transforms.base.disable import DISABLED
from abstract_api._transforms.base.leaves import (
    Array,
    array_for,
    as_array,
    common_device,
    function_name,
    on_device,
    spec_of_array,
)
from abstract_api._transforms.base.naming import argument_names
from abstract_api._transforms.base.staging import StagingContext
from abstract_api._transforms.jit.argument_mutation import Edited, make_edits, noting_edits
from abstract_api._transforms.jit.cache_key import TraceKey, difference, labels_of
from abstract_api._transforms.jit.donation import DonatedHandle, donated_leaves
from abstract_api._transforms.jit.fast_call import AssigningCall, DirectCall, call_key
from abstract_api._transforms.jit.function import (
    TracedFunction,
    assigns_to_alias,
    run_flat,
    written_inputs,
)
from abstract_api._transforms.jit.guards import Guards, guards_for
from abstract_api._transforms.jit.side_effects import Stored, effects_of, fill_in
from abstract_api._transforms.jit.signals import hold_signals, releasing_signals
from abstract_api._transforms.jit.trace import record
from abstract_api.errors import ArgumentError, RetraceWarning, TracingError
from abstract_api.rtti import dyn_cast, isa

if TYPE_CHECKING:
    from optree import PyTreeSpec

_P = ParamSpec("_P")
_R = TypeVar("_R")
_TENSORS = frozenset([Tensor])
_MAX_TRACES = 256
_TRACES_BEFORE_WARNING = 8


def jit(
    f: Callable[_P, _R],
    specs: Sequence[Any] | None = None,
    donate_argnums: int | Sequence[int] = (),
    *,
    executor: str | None = None,
) -> Callable[_P, _R]:
    """`f`, traced at its first call and then run as optimised code on its arguments' backend.

    Arguments and results are trees. A leaf that is not an array is static: a new value of it, like
    a new shape, dtype or device, means a new trace. So does a change to anything that `f` reads
    from outside, but for the values of tensors, which are read at each call.

    `specs` has an entry for each leading positional argument: a `TensorSpec`, a tree of them, or
    None. One trace serves all that fits.

    The tensors in the arguments numbered by `donate_argnums` give their memory to the
    call, and using them afterwards raises. `executor` names another way that the backend has of
    running the graph, such as "torch.compile". Neither has any effect under another transform.
    """
    jitted = _Jitted(f, specs, donate_argnums, executor)
    call = jitted.call

    def compiled(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        result = call(args, kwargs)
        return make_edits(result, (args, kwargs)) if type(result) is Edited else result  # type: ignore[no-any-return]

    return functools.wraps(f, updated=())(
        releasing_signals(compiled) if jitted.donated else compiled
    )


class _Trace(NamedTuple):
    function: TracedFunction
    captured: list[Tensor]
    device: AbstractContext
    guards: Guards
    effect: str | None
    """What the function did that the graph does not do, if that keeps it from being used again."""
    stored: list[Tensor]


class _Shortcut(NamedTuple):
    """The way from the leaves of a call to its result, for calls with one `call_key`."""

    run: DirectCall
    trace: _Trace
    labels: Hashable
    arrays: list[int] | None
    """Which leaves are inputs. None if all are tensors."""


@contextmanager
def _undone_on_error(tensors: Sequence[Tensor]) -> Iterator[None]:
    """A graph that raises has made no assignment, and so must a call that does without it."""
    before = [(x, x.handle) for tensor in tensors for x in (tensor, *bases_of(tensor))]
    try:
        yield
    except BaseException:
        for x, handle in before:
            if x.handle is not handle:
                rebind(x, handle)
        raise


class _Jitted:
    def __init__(
        self, f: Callable[..., Any], specs: Sequence[Any] | None, donated: Any, executor: str | None
    ) -> None:
        if not isinstance(executor, str | None):
            raise ArgumentError(f"jit: `executor` is a name or None, not {executor!r:.80}")
        try:
            self.donated = AXES.convert(donated)
        except TypeError:
            message = f"jit: donate_argnums is an int or a list of ints, not {donated!r:.80}"
            raise ArgumentError(message) from None
        self._executor = executor
        self._shortcuts: BoundedCache[Hashable, _Shortcut] = BoundedCache(_MAX_TRACES)
        self._f = f
        self._name = function_name(f)
        self._traces: BoundedCache[TraceKey, _Trace] = BoundedCache(_MAX_TRACES)
        self._hits = CACHE_HITS.ticker(self._name)
        self._tracing = new_lock()
        self._trace_count = 0
        self._latest: TraceKey | None = None
        self._declared: dict[tuple[Any, ...], TensorSpec] = {}
        if specs is not None:
            listed = specs if isinstance(specs, tuple | list) else [specs]
            leaves, structure = tree.flatten([listed])
            if not all(isinstance(leaf, TensorSpec) for leaf in leaves):
                raise ArgumentError(f"jit: specs holds TensorSpecs and Nones, not {specs!r:.200}")
            self._declared = dict(zip(structure.paths(), leaves, strict=True))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (any_active() and active()) or DISABLED.get():
            return self._call_in_full(args, kwargs, None)
        leaves: Sequence[Any] = args
        structure: Any = None
        if kwargs or not _TENSORS.issuperset(map(type, args)):
            leaves, structure = pytrees.flatten_as_written([args, kwargs] if kwargs else args)
        try:
            key = call_key(structure, leaves)
            shortcut = self._shortcuts.get(key)
        except TypeError:
            key = shortcut = None
        if shortcut is not None:
            run, (function, captured, device, guards, _, _), labels, arrays = shortcut
            if not guards.changed() and (labels is None or labels == labels_of(structure)):
                if arrays is not None:
                    leaves = [on_device(leaves[i], device) for i in arrays]
                if captured:
                    leaves = [*leaves, *captured]
                if not assigns_to_alias(function, leaves):
                    next(self._hits)
                    return run(leaves)
        return self._call_in_full(args, kwargs, key)

    @restoring_scope
    def _call_in_full(self, args: tuple[Any, ...], kwargs: dict[str, Any], quick: Any) -> Any:
        """Any call. If it can, it leaves a shortcut under `quick`, its `call_key`."""
        leaves, structure = pytrees.flatten_as_written((args, kwargs))
        donated = donated_leaves(self._f, self.donated, structure)
        declared = self._declared_specs(structure) if self._declared else [None] * len(leaves)
        arrays: list[Array] = []
        specs: list[TensorSpec | None] = []
        for leaf, spec in zip(leaves, declared, strict=True):
            array = as_array(leaf) if spec is None else array_for(leaf, spec)
            if array is not None:
                arrays.append(array)
                spec = spec or spec_of_array(array)
            specs.append(spec)
        given = common_device(self._name, arrays)
        device = given or placement()

        tracer = dyn_cast(home(device), TracingContext)
        if tracer or DISABLED.get():
            # An enclosing graph can record `f` itself.
            with collect_equalities() as equalities:
                wanted = [spec for spec in specs if spec is not None]
                bind_dimensions(wanted, list(map(spec_of_array, arrays)))
            if tracer:
                tracer.assume(equalities)
            return self._call_directly(structure, leaves, specs, arrays, device, donated)

        parts = tuple([spec or exact_key(leaf) for leaf, spec in zip(leaves, specs, strict=True)])
        try:
            key = TraceKey(structure, labels_of(structure), parts, device, given is None)
            trace = self._traces.get(key)
        except TypeError as error:
            raise ArgumentError(
                f"jit of {self._name}: an argument that is not an array is static, and must be "
                f"hashable ({error}). Make its class a tree with ab.tree.register."
            ) from None
        if trace is None or trace.guards.changed():
            with self._tracing:
                trace = self._trace(key, leaves, specs)
        else:
            next(self._hits)

        inputs = [*arrays, *trace.captured]
        if assigns_to_alias(trace.function, inputs):
            # The graph would change the one tensor that it knows of, and miss the others.
            if trace.effect:
                raise TracingError(
                    f"jit of {self._name}: it assigns to a slice or to a tensor given twice, and "
                    f"cannot be run again without the graph, because {trace.effect}. Pass a copy."
                )
            with _undone_on_error([x for x in inputs if isinstance(x, Tensor)]):
                return self._call_directly(structure, leaves, specs, arrays, trace.device, donated)
        positions = [i for i, spec in enumerate(specs) if spec is not None]
        originals = [*(leaves[i] for i in positions), *trace.captured]
        convention: Any = trace.function.convention
        lent = [i for i in convention.written if not isinstance(originals[i], Tensor)]
        tensors = [on_device(array, trace.device) for array in inputs]
        for i in lent:
            # A result may share the memory of an input, which is about to be written.
            tensors[i] = copy.deepcopy(tensors[i])

        context = dyn_cast(trace.device, ImmediateContext)
        run: Callable[[list[Tensor]], Any]
        if active() or not context or any(stored_handle(x).context is not context for x in tensors):
            run = functools.partial(run_flat, trace.function, device=trace.device)
        else:
            given_up = [
                n for n, i in enumerate(positions) if donated[i] and leaves[i] is tensors[n]
            ]
            run = self._direct_call(trace.function, context, tensors, given_up)
            kinds = {type(leaves[i]) for i in positions}
            is_kept = self._traces.get(key) is trace
            if quick is not None and kinds <= {Tensor, np.ndarray} and is_kept and not lent:
                all_tensors = kinds == _TENSORS and len(positions) == len(leaves)
                labels = key.labels and labels_of(quick[0])
                shortcut = _Shortcut(run, trace, labels, None if all_tensors else positions)
                self._shortcuts.put(quick, shortcut)
        if not lent and not trace.stored:
            return run(tensors)
        with assignments(f"jit of {self._name}", originals, tensors, write_back=True):
            result = run(tensors)
            return fill_in(trace.stored, result) if trace.stored else result

    def _direct_call(
        self,
        function: TracedFunction,
        context: ImmediateContext,
        inputs: Sequence[Tensor],
        donated: Sequence[int],
    ) -> DirectCall:
        specs = tuple([x.spec for x in inputs])
        key = "direct", context, specs, *donated
        kind = AssigningCall if written_inputs(function, inputs) else DirectCall
        return function._derived.get(key) or function._derived.put(  # type: ignore[no-any-return]
            key, kind(function, context, specs, donated, self._executor)
        )

    def _trace(self, key: TraceKey, leaves: list[Any], specs: list[TensorSpec | None]) -> _Trace:
        changed = None
        if key in self._traces and not (changed := self._traces[key].guards.changed()):
            next(self._hits)  # Another thread was first.
            return self._traces[key]
        self._drop_stale(key)
        staging = StagingContext(key.device, settled=not key.by_default)
        guards, effect, stored = Guards(), None, list[Tensor]()

        def apply(arguments: Any) -> Any:
            nonlocal guards, effect, stored
            guards = guards_for(self._f, *arguments)
            result = self._apply(arguments)
            effect, stored = effects_of(guards, staging)
            return Stored(result, stored) if stored else result

        function = record(staging, self._name, apply, key.structure, leaves, specs)
        trace = _Trace(function, staging.captured, staging.device, guards, effect, stored)
        # What an enclosing transform made is gone by the next call.
        if all(isa(stored_handle(x), ImmediateTensorHandle) for x in trace.captured):
            if not effect:
                if len(self._traces) == _MAX_TRACES:
                    self._shortcuts.clear()  # They would keep alive the traces that are dropped.
                self._traces.put(key, trace)
            self._count(key, changed, effect)
        return trace

    def _drop_stale(self, key: TraceKey) -> None:
        """Forget the trace for `key`, and all that keep alive what the program has replaced."""
        stale = [
            k for k, t in list(self._traces.items()) if k == key or t.guards.holds_replaced_object()
        ]
        for old in stale:
            self._traces.pop(old, None)
        if stale:
            self._shortcuts.clear()

    def _count(self, key: TraceKey, changed: str | None, effect: str | None) -> None:
        previous, self._latest = self._latest or key, key
        self._trace_count += 1
        if self._trace_count != _TRACES_BEFORE_WARNING:
            return
        if effect:
            cause = (
                f"{effect}, which a graph cannot do. Do that outside the function, pass state in "
                "and return it, and draw random numbers with ab.random"
            )
        elif changed:
            cause = f"`{changed}` has changed. Pass it as an argument"
        else:
            count = max(k.structure.child(0).num_children for k in (previous, key))
            cause = difference(previous, key, argument_names(self._f, count))
            cause += ". Pass changing numbers as tensors, and name changing sizes in `specs`"
        message = f"{self._name} has been traced {self._trace_count} times, now because {cause}."
        warnings.warn_explicit(message, RetraceWarning, *user_line()[:2])

    def _apply(self, arguments: Any) -> Any:
        args, kwargs = arguments
        return noting_edits(f"jit of {self._name}", lambda: self._f(*args, **kwargs), arguments)

    def _call_directly(
        self,
        structure: PyTreeSpec,
        leaves: list[Any],
        specs: list[TensorSpec | None],
        arrays: list[Array],
        device: AbstractContext,
        donated: Sequence[bool],
    ) -> Any:
        given_up = [
            (x, stored_handle(x)) for x in compress(leaves, donated) if isinstance(x, Tensor)
        ]
        tensors = (on_device(array, device) for array in arrays)
        given = [
            x if spec is None else next(tensors) for x, spec in zip(leaves, specs, strict=True)
        ]
        subject = f"jit of {self._name}"
        with Scope(active(), device), assignments(subject, leaves, given, write_back=True):
            result = self._apply(structure.unflatten(given))
            result = tree.map(lambda x: copy.copy(x) if isinstance(x, Tensor) else x, result)
        context = None if active() else dyn_cast(device, ImmediateContext)
        if context and given_up:
            hold_signals()
        for x, handle in given_up:
            # There is no memory to gain, but a program must mean the same either way.
            if context and stored_handle(x) is handle:
                store_handle(x, DonatedHandle(context, handle.spec, self._name))
        return result

    def _declared_specs(self, structure: PyTreeSpec) -> list[TensorSpec | None]:
        paths = structure.paths()
        for path in self._declared.keys() - set(paths):
            where = "".join(f"[{step!r}]" for step in path[1:])
            raise ArgumentError(
                f"jit of {self._name}: specs{where} is a {self._declared[path]}, but the "
                "positional arguments have no array there"
            )
        return list(map(self._declared.get, paths))
