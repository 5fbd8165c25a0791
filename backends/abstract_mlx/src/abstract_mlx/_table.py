"""The table of kernels, and the executor that traces them."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from abstract_api.backend import (
    Kernel,
    KernelTable,
    Signature,
    TracingExecutor,
    dtypes as dt,
    host_kernel,
    ir,
)
from abstract_mlx._arrays import from_numpy, to_numpy

KERNELS = KernelTable()
_ON_HOST: set[tuple[str, dt.DType]] = set()


def _lacks(step: ir.Step) -> bool:
    """What NumPy computes cannot be traced, and the C++ for complex numbers may not compile."""
    is_complex = any(x.dtype in dt.COMPLEX for x in step.inputs + step.outputs)
    return is_complex or (step.op.name, step.signature.dtype) in _ON_HOST


def _compile(function: Kernel) -> Kernel:
    """`mx.compile`, which needs g++ and fails on some graphs. Those then run unfused."""

    run: Kernel

    def first(*arrays: Any) -> Any:
        nonlocal run
        compiled = mx.compile(function)
        try:
            mx.eval(results := compiled(*arrays))
        except (IndexError, RuntimeError) as error:
            results, run = function(*arrays), function  # An error of the graph's own comes again.
            logging.getLogger("abstract_mlx").warning("mx.compile failed on a graph: %.200s", error)
        else:
            run = compiled
        return results

    run = first
    return lambda *arrays: run(*arrays)


COMPILER = TracingExecutor(_compile, mx, _lacks)


def on_host(names: str, dtypes: dt.DTypes, function: Callable[..., Any] | None = None) -> None:
    """Leave these to NumPy, as MLX lacks them or is far off."""
    _ON_HOST.update((name, dtype) for name in names.split() for dtype in dtypes)

    @KERNELS.specialize(*names.split(), dtypes=dtypes)
    def specialize(signature: Signature, context: object) -> Kernel:
        compute: Any = (
            functools.partial(function, **signature.params) if function else host_kernel(signature)
        )

        def kernel(*arrays: Any) -> Any:
            with np.errstate(all="ignore"):
                return from_numpy(np.asarray(compute(*map(to_numpy, arrays))))

        return kernel


def to_complex(real: Any, imag: Any) -> Any:
    """`real + 1j * imag` would turn an infinity into NaN."""
    return mx.stack(mx.broadcast_arrays(real, imag), axis=-1).view(mx.complex64).squeeze(-1)


def in_double(function: Kernel) -> Kernel:
    """For float32, where MLX's own result has too few digits."""
    return lambda *xs, **params: function(*(x.astype(mx.float64) for x in xs), **params).astype(
        xs[0].dtype
    )
