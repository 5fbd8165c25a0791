"""The kernels of special functions, from SciPy, which is imported when the first is needed."""

from __future__ import annotations

from typing import Any

import numpy as np

from abstract_api.backend import HostArray as Array, Kernel, Signature, dtypes as dt
from abstract_numpy._kernels import KERNELS

_NAMES = "betainc erfcx erfinv gammainc gammaincc gammaln i0e i1e ndtri polygamma"


@KERNELS.specialize(*_NAMES.split(), dtypes=dt.WIDE_REAL_FLOATING)
def _special(signature: Signature, context: object) -> Kernel | None:
    if signature.params.get("n"):  # Of the polygamma functions, it serves only digamma.
        return None
    from scipy import special

    def gammaln(x: Array) -> Any:
        return np.where(np.isinf(x), np.inf, special.gammaln(x))

    def betainc(a: Array, b: Array, x: Array) -> Any:
        # SciPy's versions differ on the edges of the domain.
        is_valid = (a > 0) & (b > 0) & (np.minimum(a, b) <= 1e15)
        return np.where(is_valid, special.betainc(a, b, x), np.nan)

    name, dtype = signature.op.name, signature.dtype.numpy
    own = {"betainc": betainc, "gammaln": gammaln, "polygamma": special.digamma}
    function = own.get(name) or getattr(special, name)
    # Some of its float32 loops keep fewer digits.
    return lambda *xs: np.asarray(function(*(x.astype(float, copy=False) for x in xs)), dtype)
