"""The large samples, a module for each family. Importing this package registers them."""

from abstract_conformance._samples.large import (
    attention,  # noqa: F401
    elementwise,  # noqa: F401
    fourier,  # noqa: F401
    indexing,  # noqa: F401
    linalg,  # noqa: F401
    manipulation,  # noqa: F401
    normalization,  # noqa: F401
    optimizers,  # noqa: F401
    products,  # noqa: F401
    reductions,  # noqa: F401
    sorting,  # noqa: F401
    windows,  # noqa: F401
)
