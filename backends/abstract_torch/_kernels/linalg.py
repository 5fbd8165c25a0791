"""The torch kernels for linear algebra, Fourier transforms and special functions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abstract_api.backend import Kernel, Signature, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._dtypes import TO_TORCH
from abstract_torch._kernels.basic import KERNELS


def _nan_where_failed(result: Tensor, info: Tensor) -> Tensor:
    return torch.where((info != 0)[..., None, None], result * torch.nan, result)


def _solve(a: Tensor, b: Tensor) -> Tensor:
    # With ranks that differ by one, torch may take `b` for a stack of vectors.
    missing = (None,) * abs(a.ndim - b.ndim)
    a, b = (a[missing], b) if a.ndim < b.ndim else (a, b[missing])
    return _nan_where_failed(*torch.linalg.solve_ex(a, b))


def _solve_triangular(a: Tensor, b: Tensor, *, lower: bool, unit: bool) -> Any:
    return torch.linalg.solve_triangular(a, b, upper=not lower, unitriangular=unit)


def _lu(x: Tensor) -> tuple[Tensor, Tensor]:
    packed, swaps, _ = torch.linalg.lu_factor_ex(x)
    if not x.numel():
        return packed, torch.arange(x.shape[-2], device=x.device).expand(x.shape[:-1]).clone()
    return packed, torch.lu_unpack(packed, swaps, unpack_data=False)[0].real.argmax(-2)


def _det(x: Tensor) -> Tensor:
    # The running product of the pivots may leave the range, although the whole does not.
    product, (sign, log) = torch.linalg.det(x), torch.linalg.slogdet(x)
    return torch.where(product.isfinite() & (product != 0), product, sign * log.exp())


def _svd(x: Tensor, *, full: bool) -> tuple[Tensor, ...]:
    return tuple(part.resolve_conj() for part in torch.linalg.svd(x, full_matrices=full))


KERNELS.add(
    {
        "solve": _solve,
        "cholesky": lambda x: _nan_where_failed(*torch.linalg.cholesky_ex(x)),
        "solve_triangular": _solve_triangular,
        "lu": _lu,
        "det": _det,
        "slogdet": torch.linalg.slogdet,
        "eigh": torch.linalg.eigh,
        "eigvalsh": torch.linalg.eigvalsh,
        "eig": torch.linalg.eig,
        "svd": _svd,
        "svdvals": torch.linalg.svdvals,
        "qr": lambda x, full: torch.linalg.qr(x, "complete" if full else "reduced"),
    },
    dt.FLOATING - dt.HALF,
)
# Its other special functions lose digits in places, or differ at their poles.
KERNELS.add_from(torch.special, "erfcx gammaln i0e i1e", dt.WIDE_REAL_FLOATING)


@KERNELS.specialize("fft", "ifft", "rfft", "irfft")
def _fourier(signature: Signature, context: TorchDevice) -> Kernel:
    transform, params = getattr(torch.fft, signature.op.name), signature.params
    (spec,) = signature.outputs
    if 0 in spec.shape:  # MKL refuses an empty batch.
        return lambda x: x.new_zeros(spec.shape, dtype=TO_TORCH[spec.dtype])
    n, axis = params["n"], params["axis"]

    def kernel(x: Tensor) -> Any:
        return transform(x, n, axis, params["norm"]).resolve_conj()

    def with_real_ends(x: Tensor) -> Any:
        # A real signal has no imaginary part at these frequencies. At some sizes cuFFT reads one.
        x = x.clone()
        for end in {0, n // 2 if n % 2 == 0 else 0}:
            if end < x.shape[axis]:
                x.select(axis, end).imag.zero_()
        return kernel(x)

    return with_real_ends if signature.op.name == "irfft" and not context.on_host else kernel
