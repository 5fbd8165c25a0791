"""The kernels of the primitives, by family. The library builds every other op from these.

A kernel gets native arrays, already promoted and validated, and the op's attributes as keywords. It
never writes to them. To swap a family, change `placeholders({...})` to `KERNELS.add({...})` with
your own functions, and `elementwise("add ...")` to `KERNELS.add_from(framework, "add ...")`. Give
`dt.WIDE` for the dtypes of whatever computes: the library then does 16-bit floats in float32.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from abstract_api.backend import (
    EagerContext,
    HostArray as Array,
    Kernel,
    KernelTable,
    Signature,
    cast_array,
    check_indices,
    dtypes as dt,
    host_kernel,
)

KERNELS = KernelTable()  # Of two kernels for one op and dtype, the later one wins.


def _through_host(function: Kernel, context: EagerContext) -> Kernel:
    """A NumPy function as a kernel. It goes through the conversions, so suits any native array."""

    def kernel(*arrays: Any) -> Any:
        with np.errstate(all="ignore"):  # Kernels never warn.
            return context.from_numpy(np.asarray(function(*map(context.to_numpy, arrays))))

    return kernel


def placeholders(functions: Mapping[str, Kernel], dtypes: dt.DTypes = dt.WIDE) -> None:
    """Let these NumPy functions stand in for kernels."""

    @KERNELS.specialize(*functions, dtypes=dtypes)
    def specialize(signature: Signature, context: EagerContext) -> Kernel:
        return _through_host(partial(functions[signature.op.name], **signature.params), context)


def elementwise(names: str, dtypes: dt.DTypes = dt.WIDE) -> None:
    """Let the library's own NumPy functions stand in for the kernels of these elementwise ops."""

    @KERNELS.specialize(*names.split(), dtypes=dtypes)
    def specialize(signature: Signature, context: EagerContext) -> Kernel | None:
        function = host_kernel(signature)
        return None if function is None else _through_host(function, context)


# Creation, casts and shapes. These only move values, so they take 16-bit floats as they are.

placeholders(
    {
        "full": lambda shape, fill_value, dtype: np.full(shape, fill_value, dtype.numpy),
        "iota": lambda size: np.arange(size, dtype=np.int64),
        "astype": cast_array,  # Floats saturate on their way to integers, and NaN becomes 0.
        "bitcast": lambda x, dtype: x.view(dtype.numpy),
        "reshape": lambda x, shape: x.reshape(shape),
        "permute_dims": np.transpose,
        "broadcast_to": np.broadcast_to,
        "concat": lambda *xs, axis: np.concatenate(xs, axis),
    },
    dt.ALL_DTYPES,
)


# Arithmetic, comparisons and bits. Integers wrap, and their division by zero gives 0. The comments
# here and below say where frameworks often differ from the library.

elementwise("add subtract multiply divide remainder negative abs maximum minimum")
elementwise("equal less less_equal where bitwise_and bitwise_or bitwise_xor")
elementwise("bitwise_invert bitwise_left_shift bitwise_right_shift")
elementwise("floor round", dt.WIDE - dt.COMPLEX)  # Halves go to even, and integers stay integers.
elementwise("floor_divide")  # If either float is infinite, this is true division.
elementwise("pow", dt.WIDE_REAL_FLOATING)  # To the power 0.5, -inf gives inf and -0.0 gives 0.0.
elementwise("pow", dt.INTEGRAL)  # A negative exponent gives 0, unless the base is 1 or -1.


# Exponentials and trigonometry.

elementwise("exp log sqrt sin cos tan asin acos atan sinh cosh asinh acosh atanh")
elementwise("tanh")  # If the real part is infinite, the imaginary zero has the sign of the input's.
elementwise("expm1 log1p log2 log10 hypot atan2 erf", dt.WIDE_REAL_FLOATING)
elementwise("erfc", dt.WIDE_REAL_FLOATING)  # Rounding x * x would lose digits in the tail.


# Complex numbers. Delete this family if the context declares no complex dtype.

elementwise("real imag")
elementwise("complex")  # real + 1j * imag would turn inf into NaN.


# Indexing. Index arrays select along the leading axes. One out of range must raise.


def _update_slice(x: Array, updates: Array, key: Any) -> Array:
    result = x.copy()
    result[key] = updates
    return result


def _gather(x: Array, *indices: Array) -> Any:
    check_indices(x.shape, indices)
    return x[tuple(map(np.asarray, indices))]  # NumPy's scalars would give a view.


def _scatter(write: Kernel, x: Array, updates: Array, *indices: Array) -> Array:
    check_indices(x.shape, indices)
    # Of repeated indices the last write must win, and NumPy keeps the order only of flat arrays.
    flat = tuple(index.ravel() for index in np.broadcast_arrays(*indices))
    result = x.copy()
    write(result, flat, updates.reshape(flat[0].size, *x.shape[len(flat) :]).copy())
    return result


def _in_double(function: Kernel, *arrays: Array, **params: Any) -> Any:
    # Where NumPy adds in a row, the error in single precision would grow with the length.
    wide = [x.astype(np.result_type(x, np.float64)) if x.dtype.kind in "fc" else x for x in arrays]
    return function(*wide, **params).astype(arrays[0].dtype)


placeholders({"slice": lambda x, key: x[key], "update_slice": _update_slice}, dt.ALL_DTYPES)
placeholders({"gather": _gather, "scatter": partial(_scatter, np.ndarray.__setitem__)})
placeholders({"scatter_add": partial(_in_double, partial(_scatter, np.add.at))})
placeholders({"scatter_max": partial(_scatter, np.maximum.at)})


# Reductions, order and products. `axis` is a sorted tuple in a reduction, and otherwise an int.


def _reduce(function: Kernel, x: Array, axis: tuple[int, ...], keepdims: bool) -> Any:
    # NumPy sums pairwise only along contiguous memory, and its argmax takes a single axis.
    kept = [size for i, size in enumerate(x.shape) if i not in axis]
    rows = np.moveaxis(x, axis, range(len(kept), x.ndim))
    rows = rows.reshape(*kept, math.prod(x.shape[i] for i in axis))
    result = function(np.ascontiguousarray(rows), axis=-1)
    return np.expand_dims(result, axis) if keepdims else result


placeholders(
    {
        "max": partial(_reduce, np.max),
        "min": partial(_reduce, np.min),
        "argmax": partial(_reduce, np.argmax),
        "argmin": partial(_reduce, np.argmin),
        "sum": partial(_reduce, lambda x, axis: x.sum(axis, x.dtype)),
        "prod": partial(_reduce, lambda x, axis: x.prod(axis, x.dtype)),
        "cumulative_sum": partial(_in_double, np.cumsum),
        "cumulative_prod": partial(_in_double, np.cumprod),
        "argsort": partial(np.argsort, stable=True),
        "searchsorted": np.searchsorted,
        "matmul": partial(_in_double, np.matmul),
    }
)
