"""The large samples, a module for each family. Importing this package registers them."""

from abstract_conformance._large import (  # noqa: F401
    attention,
    elementwise,
    fourier,
    indexing,
    linalg,
    manipulation,
    normalization,
    optimizers,
    products,
    reductions,
    sorting,
    windows,
)
