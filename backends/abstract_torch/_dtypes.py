"""Our dtypes as torch's, and back."""

import torch

from abstract_api.backend import DType, dtypes

TO_TORCH: dict[DType, torch.dtype] = {d: getattr(torch, d.name) for d in dtypes.ALL_DTYPES}
FROM_TORCH = {native: dtype for dtype, native in TO_TORCH.items()}

WIDE_UNSIGNED = dtypes.UNSIGNED - {dtypes.uint8}
"""torch stores these, but has almost no kernels for them."""


def as_signed(x: torch.Tensor) -> torch.Tensor:
    """`x`, viewed as signed if its dtype is one of `WIDE_UNSIGNED`."""
    dtype = FROM_TORCH[x.dtype]
    if dtype not in WIDE_UNSIGNED:
        return x
    return x.view(TO_TORCH[dtypes.integer_dtype(dtype.bits, signed=True)])
