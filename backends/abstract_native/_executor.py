"""Running a program as machine code, on a backend's own arrays."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from abstract_api.backend import OPS, HostArray, ImmediateContext, Program, compiling, ir, new_lock
from abstract_api.backend.tracing import Meter
from abstract_api.errors import UnsupportedError
from abstract_native._choice import note, why_unavailable
from abstract_native._layout import Layout, c_strides, host_callback
from abstract_native._target import NativeTarget

_CONSTANT, _COPY, _BROADCAST = OPS["constant"], OPS["copy"], OPS["broadcast_to"]
_MOST_LAYOUTS = 16


def compile_program(backend: ImmediateContext, program: Program) -> NativeFunction:
    if reason := why_unavailable():
        raise UnsupportedError(f'executor="native" cannot be used: {reason}')
    return NativeFunction(backend, program)


def _as_view(output: ir.Value, donated: Collection[ir.Value]) -> tuple[ir.Value, list[ir.Step]]:
    """What to compute for `output`, and the steps that then make a view of that.

    A view of an argument, or a broadcast such as a frozen parameter's gradient, takes no memory.
    """
    copy = output.made_by(_COPY)
    spread = copy and copy.inputs[0].made_by(_BROADCAST)
    base, steps = output, list[ir.Step]()
    if spread and spread.inputs[0].producer and not spread.inputs[0].shape:
        return spread.inputs[0], [spread]
    while base.producer is not None and base.producer.op.rearranges:
        steps.insert(0, base.producer)
        (base,) = base.producer.inputs
    is_free = base.producer is None or math.prod(base.shape) < math.prod(output.shape)
    return (base, steps) if is_free and base not in donated else (output, [])


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Like `itemgetter`, but it gives a tuple for one position or none too."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda table: (table[positions[0]],) if positions else ()


class NativeFunction:
    """A function of a backend's arrays. It is compiled again for each set of their strides."""

    def __init__(self, backend: ImmediateContext, program: Program) -> None:
        assert backend.buffers is not None
        assert backend.buffers.host_memory is not None
        self._backend, self._program = backend, program
        self._memory = backend.buffers.host_memory
        self._strides = self._memory.strides
        self.target = NativeTarget(backend)
        region = ir.lower(program.region.function, program.inputs, self.target)
        donated = {region.parameters[i] for i in program.donated}
        outputs = [_as_view(y, donated) for y in region.outputs]
        numbers = {base: j for j, base in enumerate(dict.fromkeys(base for base, _ in outputs))}
        self.region = dataclasses.replace(region, outputs=tuple(numbers))
        self._donated = {
            i: numbers[outputs[j][0]] for i, j in program.donated.items() if not outputs[j][1]
        }
        self._outputs: list[tuple[int, list[Any]]] = [
            (numbers[base], [backend.kernel(s.signature) for s in steps]) for base, steps in outputs
        ]
        self._runs: dict[Any, Callable[..., tuple[Any, ...]]] = {}
        self._lock = new_lock()

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        key = tuple(map(self._strides, arrays))
        return (self._runs.get(key) or self._add(key, False))(*arrays)

    def profiled(self, *arrays: Any) -> tuple[Any, ...]:
        """Call it with a span in the open profiles for each kernel."""
        key = tuple(map(self._strides, arrays))
        return (self._runs.get((key, True)) or self._add(key, True))(*arrays)

    def _add(self, key: tuple[Any, ...], is_timed: bool) -> Callable[..., tuple[Any, ...]]:
        entry = (key, True) if is_timed else key
        with self._lock, compiling(self._program.name):
            if entry not in self._runs:
                if len(self._runs) >= _MOST_LAYOUTS:
                    del self._runs[next(iter(self._runs))]
                self._runs[entry] = self._compile(key, is_timed)
            return self._runs[entry]

    def _element_strides(self, key: Sequence[Any]) -> list[tuple[int, ...] | None]:
        """Each input's strides in elements, or None if one is not a whole number of elements."""
        found: list[tuple[int, ...] | None] = []
        for spec, strides in zip(self._program.inputs, key, strict=True):
            unit = spec.dtype.numpy.itemsize if self._memory.strides_in_bytes else 1
            # The stride of an axis of one element is arbitrary, and must not change the code.
            own = [
                s if n > 1 else unit * c
                for n, s, c in zip(spec.shape, strides, c_strides(spec), strict=True)
            ]
            found.append(None if any(s % unit for s in own) else tuple(s // unit for s in own))
        return found

    def _meters(self, functions: Sequence[object], counts: HostArray) -> list[Meter]:
        """Meters that let `ab.monitoring` count the ops of each loop body and branch."""
        regions = {
            r.function: r for step in self._program.region.walk() for r in step.regions.values()
        }
        meters = []
        for i, function in enumerate(functions):
            steps = regions[function].steps if function in regions else []
            ops = [((step.op.name,), step.source) for step in steps if step.op is not _CONSTANT]
            meters.append(
                Meter(self._program.name, self._backend, ops, functools.partial(counts.item, i))
            )
        return meters

    def _compile(self, key: Sequence[Any], is_timed: bool) -> Callable[..., tuple[Any, ...]]:
        from abstract_native._runtime import linker, process

        found, specs, backend = self._element_strides(key), self._program.inputs, self._backend
        uneven = [i for i, strides in enumerate(found) if strides is None]
        strides = [
            c_strides(spec) if s is None else s for spec, s in zip(specs, found, strict=True)
        ]
        layout = Layout(
            self.region, self.target, strides, self._donated, linker.host_machine(), is_timed
        )
        note(layout)
        address, library = linker.load(layout.code.symbol)
        new, code = list(map(self._memory.allocator, layout.new)), layout.code
        counts = np.array(code.numbers, np.int64)
        constants, callback = [*layout.constants, counts], host_callback(code.host_calls)
        arena_bytes, is_parallel = code.arena_bytes, code.is_parallel
        keeps = library, self._meters(code.counted, counts)  # They must live as long as `run`.
        pick = _picker([layout.results[j] for j, _ in self._outputs])
        views = [(j, kernels) for j, (_, kernels) in enumerate(self._outputs) if kernels]
        entry, pool, memory = process.entry(), process.POOL, self._memory
        locate, is_intercepted, in_python = memory.address, memory.is_intercepted, self._program.run

        def run(*arrays: Any, host: Any = callback, _keeps: object = keeps) -> tuple[Any, ...]:
            if is_intercepted and is_intercepted():
                return in_python(*arrays)
            table = [*arrays, *map(operator.call, new)]
            for i in uneven:
                table[i] = backend.constant(backend.to_numpy(table[i]).copy()).native  # type: ignore[attr-defined]
            threads = pool.provide(memory.threads()) if is_parallel else 1
            arena = process.take_arena(arena_bytes) if arena_bytes else None
            try:
                start = arena[0] if arena else 0
                entry(address, host, pool.address, threads, start, *map(locate, table), *constants)
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # Their arrays were only lent.
                raise
            if arena:
                process.return_arena(arena)
            if not views:
                return pick(table)
            results = list(pick(table))
            for j, kernels in views:
                for kernel in kernels:
                    results[j] = kernel(results[j])
            return tuple(results)

        if not is_timed:
            return run
        meter = Meter(self._program.name, backend, code.marks)

        def timed(*arrays: Any) -> tuple[Any, ...]:
            with meter.timeline() as start:
                return run(*arrays, host=host_callback(code.host_calls, start))

        return timed
