"""The NumPy kernels for slicing, gathering and scattering."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from abstract_api.backend import HostArray as Array, Kernel, Signature, check_indices
from abstract_numpy._in_place import IN_PLACE
from abstract_numpy._kernels import KERNELS

KERNELS.specialize("slice")(lambda use, _: operator.itemgetter(use.params["key"]))


@KERNELS.specialize("gather")
def _gather(signature: Signature, context: object) -> Kernel:
    # NumPy may skip its own check when nothing is selected.
    unchecked = any(0 in spec.shape for spec in signature.inputs)

    def kernel(x: Array, *indices: Array) -> Any:
        if unchecked:
            check_indices(x.shape, indices)
        try:
            return x[indices]
        except IndexError:
            check_indices(x.shape, indices)
            raise

    if any(spec.shape for spec in signature.inputs[1:]):
        return kernel
    # A computed 0-d index is a NumPy scalar, for which NumPy gives a view as it does for an int.
    return lambda x, *indices: kernel(x, *map(np.asarray, indices))


@KERNELS.specialize("update_slice", "scatter", "scatter_add", "scatter_max")
def _write_to_copy(signature: Signature, context: object) -> Kernel | None:
    write = IN_PLACE.find(signature, context)
    if write is None:
        return None
    return lambda x, *rest: write(np.array(x), *rest)
