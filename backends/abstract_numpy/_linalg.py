"""The NumPy kernels for the `linalg` and `fft` capabilities."""

from __future__ import annotations

import contextlib
import functools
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


@KERNELS.specialize("fft", "ifft", "rfft", "irfft")
def _fourier(signature: Signature, context: object) -> Kernel:
    return functools.partial(getattr(np.fft, signature.op.name), **signature.params)
