"""Linear algebra: the standard's `linalg` extension. Functions take stacks of matrices.

Results are the same on every backend. Where a matrix is singular, not positive definite or not
finite, its result is NaN, and the rest of the stack is unharmed.
"""

from abstract_api._array.namespace import matmul, matrix_transpose, tensordot, vecdot
from abstract_api._support.public_paths import publish as _publish
from abstract_api.linalg._factors import (
    cholesky,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    inv,
    matrix_power,
    matrix_rank,
    pinv,
    qr,
    slogdet,
    solve,
    svd,
    svdvals,
)
from abstract_api.linalg._norms import matrix_norm, vector_norm
from abstract_api.linalg._products import cross, diagonal, outer, trace

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
_publish(__name__, globals())
