"""The executor "cuda_graph", which records a program's launches once and then replays them."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abstract_api.backend import OPS, Effect, Program, compiling
from abstract_api.errors import BackendError
from abstract_torch._dtypes import FROM_TORCH, WIDE_UNSIGNED

if TYPE_CHECKING:
    from abstract_torch._context import TorchContext

CAPTURING = threading.Lock()
"""Held during a capture, which a second one or a wait for the whole device would spoil."""
_WARM_UPS = 3
# The last four are built on linalg, which reads its status on the host.
_READ_ON_HOST = frozenset(["cond", "while_loop", "cofactors", "eigvalsh", "pinv", "svdvals"])


def can_capture(program: Program) -> bool:
    """Whether the program launches the same kernels whatever the data, and never waits for them."""
    inner = [f.op_types for signature in program.signatures for f in signature.functions.values()]
    ops = {signature.op for signature in program.signatures}
    ops.update(OPS[name] for names in inner for name in names)
    # torch may free the plan of an fft while a graph still uses it.
    return not any(
        op.name in _READ_ON_HOST
        or op.effect is Effect.ORDERED
        or op.capability in ("linalg", "fft")
        for op in ops
    )


class CudaGraphs:
    """The executor for one device. Its graphs take turns, since they share cuBLAS's workspace."""

    def __init__(self, context: TorchContext) -> None:
        self._context = context
        self._turn = threading.Lock()
        self._side_stream: Any = None
        self._last_stream: Any = None

    def __call__(self, program: Program) -> Callable[..., tuple[Any, ...]] | None:
        if not can_capture(program):
            return None
        device = self._context.torch_device
        graph: _Graph | None = None

        def run(*arrays: Tensor) -> tuple[Tensor, ...]:
            nonlocal graph
            with self._turn:
                stream = torch.cuda.current_stream(device)
                # The lock orders only the launches, and streams would run them side by side.
                if self._last_stream is not None and stream != self._last_stream:
                    stream.wait_stream(self._last_stream)
                self._last_stream = stream
                if graph is None:
                    with compiling(program.name):
                        graph = self._capture(program, arrays)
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


class _Graph:
    """One capture, with the buffers whose addresses it holds."""

    def __init__(
        self, context: TorchContext, program: Program, arrays: Sequence[Tensor], stream: Any
    ) -> None:
        self._context = context
        inputs = [x.clone(memory_format=torch.contiguous_format) for x in arrays]
        # Libraries set themselves up and loop bodies are compiled here, as a capture forbids it.
        with context.own_bad_index():
            for _ in range(_WARM_UPS):
                program.run(*inputs)
        gc.collect()  # Nor may the collector destroy an older graph during one.
        self._graph = torch.cuda.CUDAGraph()
        try:
            with (
                context.own_bad_index(),
                torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"),
            ):
                torch.zeros((), device=context.torch_device)  # torch warns of an empty graph.
                outputs = [x.contiguous() for x in program.run(*inputs)]
                self._flag = context.bad_index
        except RuntimeError as error:
            raise BackendError(
                f"cannot capture {program.name} as a CUDA graph on {context.name} ({error}). "
                "Leave out `executor` to run it without one."
            ) from error
        self._outputs = outputs
        self._inputs_by_dtype, self._outputs_by_dtype = _by_dtype(inputs), _by_dtype(outputs)

    def replay(self, arrays: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for copy, places, buffers in self._inputs_by_dtype:
            copy(buffers, [arrays[i] for i in places])
        self._graph.replay()
        # Views of one block would be quicker to make, but a kept loss would then keep the rest.
        results = tuple(map(torch.empty_like, self._outputs))
        for copy, places, buffers in self._outputs_by_dtype:
            copy([results[i] for i in places], buffers)
        if self._flag is not None:
            held = self._context.bad_index
            self._context.bad_index = self._flag.clone() if held is None else held | self._flag
        return results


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
