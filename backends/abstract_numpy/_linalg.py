"""The NumPy kernels for the `linalg` and `fft` capabilities."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

import numpy as np

from abstract_api.backend import HostArray as Array, Kernel, Signature, dtypes as dt
from abstract_numpy._kernels import KERNELS

_LAPACK: dict[str, Kernel] = {
    "solve": np.linalg.solve,
    "cholesky": np.linalg.cholesky,
    "det": np.linalg.det,
    "slogdet": np.linalg.slogdet,
    "eigh": np.linalg.eigh,
    "eigvalsh": np.linalg.eigvalsh,
    "eig": np.linalg.eig,
    "svd": lambda x, full: np.linalg.svd(x, full_matrices=full),
    "svdvals": np.linalg.svdvals,
    "qr": lambda x, full: np.linalg.qr(x, "complete" if full else "reduced"),
}


@KERNELS.specialize(*_LAPACK, dtypes=dt.FLOATING - dt.HALF)
def _lapack(signature: Signature, context: object) -> Kernel:
    routine, multiple, specs = _LAPACK[signature.op.name], signature.op.multiple, signature.outputs

    def run(*arrays: Array) -> Any:
        results = routine(*arrays, **signature.params)
        return results if multiple else [results]

    def one_by_one(*arrays: Array) -> list[Array]:
        # NumPy gives up on the whole stack when one matrix fails.
        batch = np.broadcast_shapes(*(x.shape[:-2] for x in arrays))
        stacks = [np.broadcast_to(x, batch + x.shape[-2:]) for x in arrays]
        results = [np.array(np.ones(spec.shape, spec.dtype.numpy) * np.nan) for spec in specs]
        for index in np.ndindex(batch):
            with contextlib.suppress(np.linalg.LinAlgError):
                for result, part in zip(results, run(*(x[index] for x in stacks)), strict=True):
                    result[index] = part
        return results

    def kernel(*arrays: Array) -> Any:
        try:
            results = run(*arrays)
        except np.linalg.LinAlgError:
            results = one_by_one(*arrays)
        # Real eigenvalues come back in a real dtype.
        results = [np.asarray(x, spec.dtype.numpy) for x, spec in zip(results, specs, strict=True)]
        return results if multiple else results[0]

    return kernel


@KERNELS.specialize("solve_triangular", dtypes=dt.FLOATING - dt.HALF)
def _solve_triangular(signature: Signature, context: object) -> Kernel | None:
    (result,), lower, unit = signature.outputs, signature.params["lower"], signature.params["unit"]
    *batch, size, _ = result.shape
    if 0 in result.shape or math.prod(batch) > 8 * size:
        return None  # The decomposition loops over the rows, and this over the stack.
    from scipy.linalg import get_lapack_funcs

    routine = get_lapack_funcs("trtrs", dtype=result.dtype.numpy)

    def solve(a: Array, b: Array) -> Any:
        # LAPACK reads by columns, so rows are handed over as a transpose, with no copy.
        flips = not a.flags.f_contiguous
        return routine(a.T if flips else a, b, lower != flips, int(flips), unit)[0]

    def stacked(a: Array, b: Array) -> Array:
        a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
        return np.reshape([solve(a[i], b[i]) for i in np.ndindex(*batch)], result.shape)

    return stacked if batch else solve


@KERNELS.specialize("lu", dtypes=dt.FLOATING - dt.HALF)
def _lu(signature: Signature, context: object) -> Kernel | None:
    packed, _ = signature.outputs
    *batch, rows, _ = packed.shape
    if 0 in packed.shape or math.prod(batch) > 8 * rows:
        return None
    from scipy.linalg import get_lapack_funcs

    routine = get_lapack_funcs("getrf", dtype=packed.dtype.numpy)

    def kernel(x: Array) -> tuple[Array, Array]:
        factors, orders = np.empty_like(x), np.empty(x.shape[:-1], np.int64)
        for index in np.ndindex(*batch):
            factors[index], swaps, _ = routine(x[index])
            order = list(range(rows))
            for i, j in enumerate(swaps.tolist()):
                order[i], order[j] = order[j], order[i]
            orders[index] = order
        return factors, orders

    return kernel


@KERNELS.specialize("fft", "ifft", "rfft", "irfft")
def _fourier(signature: Signature, context: object) -> Kernel:
    return functools.partial(getattr(np.fft, signature.op.name), **signature.params)
