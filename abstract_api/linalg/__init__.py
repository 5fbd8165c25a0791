"""Linear algebra: the standard's `linalg` extension, and more of SciPy's. All take stacks.

Results are the same on every backend. Where a matrix is singular, not positive definite or not
finite, its result is NaN, and the rest of the stack is unharmed.
"""

from abstract_api._array.namespace import (
    matmul as matmul,
    matrix_transpose as matrix_transpose,
    tensordot as tensordot,
    vecdot as vecdot,
)
from abstract_api._support.public_paths import export_all as _export_all
from abstract_api.linalg._factors import (
    cholesky as cholesky,
    det as det,
    eig as eig,
    eigh as eigh,
    eigvals as eigvals,
    eigvalsh as eigvalsh,
    inv as inv,
    matrix_power as matrix_power,
    matrix_rank as matrix_rank,
    pinv as pinv,
    qr as qr,
    slogdet as slogdet,
    solve as solve,
    svd as svd,
    svdvals as svdvals,
)
from abstract_api.linalg._functions import expm as expm, sqrtm as sqrtm
from abstract_api.linalg._norms import matrix_norm as matrix_norm, vector_norm as vector_norm
from abstract_api.linalg._products import (
    cross as cross,
    diagonal as diagonal,
    outer as outer,
    trace as trace,
)
from abstract_api.linalg._solving import (
    cho_factor as cho_factor,
    cho_solve as cho_solve,
    lstsq as lstsq,
    lu as lu,
    solve_triangular as solve_triangular,
)

_export_all(globals())
