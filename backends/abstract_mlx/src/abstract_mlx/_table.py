"""The table of kernels, and the executor that traces them."""

from __future__ import annotations

import atexit
import functools
import shutil
import threading
import time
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
from abstract_api.errors import UnsupportedError
from abstract_mlx._arrays import from_numpy, to_numpy

KERNELS = KernelTable()
_ON_HOST: set[tuple[str, dt.DType]] = set()


def _lacks(step: ir.Step) -> bool:
    """NumPy cannot be traced, and mx.compile's C++ is wrong for complex numbers and -0.0."""
    is_complex = any(x.dtype in dt.COMPLEX for x in step.inputs + step.outputs)
    has_minus_zero = any(str(x.fill) == "-0.0" for x in step.inputs)
    return (step.op.name, step.signature.dtype) in _ON_HOST or is_complex or has_minus_zero


def _compile(function: Kernel) -> Kernel:
    if not shutil.which("g++"):
        raise UnsupportedError(
            "mx.compile needs g++ on a CPU. Install it, or leave out `executor`."
        )

    def traced(*arrays: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            _pause_at_exit()
        return function(*arrays)

    return mx.compile(traced)  # type: ignore[no-any-return]


@functools.cache
def _pause_at_exit() -> None:
    """MLX frees a thread's traces after it has been joined, and aborts if Python has ended."""
    atexit.register(time.sleep, 0.2)


COMPILER = TracingExecutor(_compile, mx, _lacks)


def on_host(names: str, dtypes: dt.DTypes) -> None:
    """Leave these to NumPy, as MLX lacks them or is far off."""
    _ON_HOST.update((name, dtype) for name in names.split() for dtype in dtypes)

    @KERNELS.specialize(*names.split(), dtypes=dtypes)
    def specialize(signature: Signature, context: object) -> Kernel:
        compute: Any = host_kernel(signature)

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
