"""The MLX context."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import mlx.core as mx

from abstract_api.backend import (
    EagerContext,
    Executor,
    HostArray,
    ImmediateTensorHandle,
    Kernel,
    PartialExecutor,
    Program,
    TensorSpec,
)
from abstract_api.errors import UnsupportedError
from abstract_mlx import (  # noqa: F401 - they add kernels
    _arrays,
    _elementwise,
    _indexing,
    _neural,
    _reductions,
)
from abstract_mlx._table import COMPILER, KERNELS

# On a CPU, mx.compile runs the C++ compiler for half a second for each chain that it fuses.
_FEWEST_OPS, _FEWEST_STEPS = 24, 400


def _if_worthwhile(program: Program) -> Kernel | None:
    """The ops are those that were traced, and the steps what they decompose into."""
    region = program.region
    is_large = len(region.steps) >= _FEWEST_STEPS or len(region.function.operations) >= _FEWEST_OPS
    if not is_large:
        return None
    run: Kernel

    def first(*arrays: Any) -> Any:
        """mx.compile fails on some graphs, which then run op by op."""
        nonlocal run
        try:
            compiled: Any = COMPILER(program)
            mx.eval(results := compiled(*arrays))
        except (IndexError, RuntimeError, UnsupportedError) as error:
            results, run = program.run(*arrays), program.run  # The graph's own error comes again.
            logging.getLogger("abstract_mlx").warning("mx.compile failed on a graph: %.200s", error)
        else:
            run = compiled
        return results

    run = first
    return lambda *arrays: run(*arrays)


class MlxTensorHandle(ImmediateTensorHandle):
    """A handle that holds an `mx.array`."""

    __slots__ = ()


class MlxContext(EagerContext):
    """Runs ops with MLX, on the CPU."""

    handle_type = MlxTensorHandle
    folds_constants = False  # A folded -0.0 would be written into the C++ as 0.
    executors = MappingProxyType({"mx.compile": COMPILER})

    def from_numpy(self, array: HostArray) -> Any:
        return _arrays.from_numpy(array)

    def to_numpy(self, native: Any) -> HostArray:
        return _arrays.to_numpy(native)

    def to_native(self, native: Any) -> Any:
        return mx.array(native)  # `x[i] = v` would change the array object that the tensor holds.

    def adopt(self, array: Any) -> ImmediateTensorHandle:
        """A handle on the memory of a user's array."""
        self.evaluate([array])
        return self.wrap(mx.array(array), TensorSpec(array.shape, _arrays.FROM_MLX[array.dtype]))

    def evaluate(self, arrays: Sequence[Any]) -> None:
        mx.eval(*arrays)

    def guard(self, function: Kernel) -> Kernel:
        def on_cpu(*arrays: Any) -> Any:
            with mx.stream(mx.cpu):
                return function(*arrays)

        return on_cpu

    def executor(self, name: str | None) -> Executor | None:
        if name is not None:
            return super().executor(name)
        return PartialExecutor(_if_worthwhile, COMPILER.lacks)


CONTEXT = MlxContext("mlx", KERNELS, _arrays.DTYPES)
