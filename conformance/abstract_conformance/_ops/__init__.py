"""The samples of every op, a module for each family. Importing this package registers them."""

from abstract_conformance._ops import (  # noqa: F401
    conversion,
    elementwise,
    indexing,
    manipulation,
    products,
    reductions,
    sorting,
)
