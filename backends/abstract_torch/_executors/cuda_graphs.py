"""The executor "cuda_graph", which records a program's launches once and then replays them."""

from __future__ import annotations

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from abstract_api.backend import Effect, Executor, PartialExecutor, Program, compiling, ir, new_lock
from abstract_api.errors import BackendError
from abstract_torch._device import CAPTURING, TorchDevice
from abstract_torch._dtypes import FROM_TORCH, WIDE_UNSIGNED

_WARM_UPS = 3
_MOST_GRAPHS = 4
_CALLS_BEFORE_ANOTHER = 8
"""Donated arrays at new addresses, such as the cache of a new text, first run without a graph."""
_MOST_MISSES = 1024
# They need no capability, as they can be decomposed, but torch's kernels for them are linalg's.
_ALSO_LINALG = "eigvalsh", "lu", "svdvals"


def capturing(context: TorchDevice) -> Executor:
    """The executor for one device: a graph for each run of steps that can be captured."""
    return PartialExecutor(_CudaGraphs(context), _cannot_capture)


def _cannot_capture(step: ir.Step) -> bool:
    """Whether the kernels that it launches depend on the data, or it waits for them."""
    # linalg reads its status on the host, and torch may free an fft's plan while a graph uses it.
    return any(
        each.op.branches
        or each.op.effect is Effect.ORDERED
        or each.op.capability in ("linalg", "fft")
        or each.op.name in _ALSO_LINALG
        for each in (step, *(inner for region in step.regions.values() for inner in region.walk()))
    )


class _CudaGraphs:
    """The graphs of one device. They take turns, as each has one set of buffers."""

    def __init__(self, context: TorchDevice) -> None:
        self._context = context
        self._turn = new_lock()
        self._is_busy = False
        """Whether a program is running. Another that starts meanwhile is the body of its loop."""
        self._side_stream: Any = None
        self._last_stream: Any = None

    def __call__(self, program: Program) -> Callable[..., tuple[Any, ...]]:
        device = self._context.torch_device
        # A graph writes to the donated arrays themselves, so it serves only those at its addresses.
        graphs: dict[Hashable, _Graph] = {}
        misses: Counter[Hashable] = Counter()

        def run(*arrays: Tensor) -> tuple[Tensor, ...]:
            with self._turn:
                if self._is_busy:  # It becomes a part of the graph around it.
                    return _run_into_donated(program, arrays)
                try:
                    self._is_busy = True
                    return run_alone(arrays)
                finally:
                    self._is_busy = False

        def run_alone(arrays: Sequence[Tensor]) -> tuple[Tensor, ...]:
            key = tuple([(arrays[i].data_ptr(), arrays[i].stride()) for i in program.donated])
            stream = torch.cuda.current_stream(device)
            # The lock orders only the launches, and streams would run them side by side.
            if self._last_stream is not None and stream != self._last_stream:
                stream.wait_stream(self._last_stream)
            self._last_stream = stream
            if key not in graphs:
                misses[key] += 1
                if graphs and misses[key] < _CALLS_BEFORE_ANOTHER:
                    if len(misses) > _MOST_MISSES:
                        misses.clear()
                    return _run_into_donated(program, arrays)
                del misses[key]
                if len(graphs) == _MOST_GRAPHS:
                    stream.synchronize()  # Its last replay may still need its memory.
                    del graphs[next(iter(graphs))]
                with compiling(program.name):
                    graphs[key] = self._capture(program, arrays)
            graphs[key] = graph = graphs.pop(key)
            return graph.replay(arrays)

        return run

    def _capture(self, program: Program, arrays: Sequence[Tensor]) -> _Graph:
        device = self._context.torch_device
        # Buffers made in inference mode could not be filled outside it.
        with CAPTURING, torch.cuda.device(device), torch.inference_mode(False):
            if self._side_stream is None:
                self._side_stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            self._side_stream.wait_stream(self._last_stream)
            with torch.cuda.stream(self._side_stream):
                graph = _Graph(self._context, program, arrays, self._side_stream)
            self._last_stream.wait_stream(self._side_stream)
        return graph


def _run_into_donated(program: Program, arrays: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The results, of which each that a donated array may hold is that array."""
    results = list(program.run_in_place(*arrays))
    moved = [(i, j) for i, j in program.donated.items() if results[j] is not arrays[i]]
    for copy, places, targets in _by_dtype([arrays[i] for i, _ in moved]):
        copy(targets, [results[moved[place][1]] for place in places])
    for i, j in moved:
        results[j] = arrays[i]
    return tuple(results)


@contextlib.contextmanager
def _own_workspace() -> Iterator[None]:
    """Make cuBLAS take its workspace from the memory of the graph that is captured inside.

    It would otherwise use the one for the stream, which torch frees when any graph of it dies.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class _Graph:
    """One capture, with the buffers whose addresses it holds. It keeps no donated array alive."""

    def __init__(
        self, context: TorchDevice, program: Program, arrays: Sequence[Tensor], stream: Any
    ) -> None:
        self._bad_indices = bad_indices = context.bad_indices
        self._holders = sorted((result, holder) for holder, result in program.donated.items())
        inputs = [x.clone(memory_format=torch.contiguous_format) for x in arrays]
        # Libraries set themselves up and loop bodies are compiled here, as a capture forbids it.
        for i in program.donated:
            inputs[i] = arrays[i].clone()  # A kernel is compiled for a layout.
        with bad_indices.apart():
            for _ in range(_WARM_UPS):
                _run_into_donated(program, inputs)
        for i in program.donated:
            inputs[i] = arrays[i]
        gc.collect()  # Nor may the collector destroy an older graph during one.
        self._graph = torch.cuda.CUDAGraph()
        try:
            with (
                bad_indices.apart(),
                _own_workspace(),
                torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"),
            ):
                torch.zeros((), device=context.torch_device)  # torch warns of an empty graph.
                results, stored = _run_into_donated(program, inputs), {*program.donated.values()}
                outputs = [y.contiguous() for j, y in enumerate(results) if j not in stored]
                self._flag = bad_indices.take()
        except RuntimeError as error:
            raise BackendError(
                f"cannot capture {program.name} as a CUDA graph on {context.name} ({error}). "
                "Leave out `executor` to run it without one."
            ) from error
        self._copied = [i for i in range(len(inputs)) if i not in program.donated]
        self._inputs_by_dtype = _by_dtype([inputs[i] for i in self._copied])
        self._outputs, self._outputs_by_dtype = outputs, _by_dtype(outputs)

    def replay(self, arrays: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for copy, places, buffers in self._inputs_by_dtype:
            copy(buffers, [arrays[self._copied[i]] for i in places])
        self._graph.replay()
        # Views of one block would be quicker to make, but a kept loss would then keep the rest.
        results = list(map(torch.empty_like, self._outputs))
        for copy, places, buffers in self._outputs_by_dtype:
            copy([results[i] for i in places], buffers)
        if self._flag is not None:
            self._bad_indices.add(self._flag.clone())
        for result, holder in self._holders:
            results.insert(result, arrays[holder])
        return tuple(results)


def _by_dtype(buffers: Sequence[Tensor]) -> list[tuple[Any, list[int], list[Tensor]]]:
    """How to copy each dtype's buffers, and their places. Only one dtype fits in one launch."""
    groups: dict[torch.dtype, list[int]] = {}
    for place, buffer in enumerate(buffers):
        groups.setdefault(buffer.dtype, []).append(place)
    return [
        (
            _copy_each if FROM_TORCH[dtype] in WIDE_UNSIGNED else torch._foreach_copy_,
            places,
            [buffers[i] for i in places],
        )
        for dtype, places in groups.items()
    ]


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
