"""The samples of every op, a module for each family. Importing this package registers them."""

from abstract_conformance._ops import (  # noqa: F401
    collectives,
    complex_functions,
    control_flow,
    conversion,
    elementwise,
    fourier,
    indexing,
    linalg,
    long_sums,
    manipulation,
    neural,
    neural_extremes,
    optimizers,
    products,
    rearranging,
    reductions,
    semantics,
    sets,
    slopes,
    sorting,
)
