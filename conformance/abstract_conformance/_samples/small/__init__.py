"""The samples of every op, a module for each family. Importing this package registers them."""

from abstract_conformance._samples.small import (
    collectives,  # noqa: F401
    complex_functions,  # noqa: F401
    control_flow,  # noqa: F401
    conversion,  # noqa: F401
    elementwise,  # noqa: F401
    fourier,  # noqa: F401
    hard_derivatives,  # noqa: F401
    indexing,  # noqa: F401
    linalg,  # noqa: F401
    long_sums,  # noqa: F401
    manipulation,  # noqa: F401
    neural,  # noqa: F401
    neural_extremes,  # noqa: F401
    optimizers,  # noqa: F401
    products,  # noqa: F401
    rearranging,  # noqa: F401
    reductions,  # noqa: F401
    semantics,  # noqa: F401
    sets,  # noqa: F401
    sorting,  # noqa: F401
)
