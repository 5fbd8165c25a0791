"""The kernels of the primitives, by family. The library builds every other op from these.

A kernel gets native arrays, already promoted and validated, and the op's attributes as keywords. It
never writes to them. To swap a family, change its `placeholders(...)` to `KERNELS.add(...)` with
your own functions. The helpers show where NumPy's meaning differs from ours; yours may too.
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
)
from scipy import special  # type: ignore[import-untyped, unused-ignore]

KERNELS = KernelTable()  # Of two kernels for one op and dtype, the later one wins.
WIDE = dt.ALL_DTYPES - dt.HALF  # With no kernel for 16-bit floats, the library uses float32.
FLOATS = dt.REAL_FLOATING - dt.HALF


def placeholders(kernels: Mapping[str, Kernel], dtypes: dt.DTypes = WIDE) -> None:
    """Add NumPy functions as kernels. They go through the host, so suit any native array."""

    def through_numpy(signature: Signature, context: EagerContext) -> Kernel:
        function = partial(kernels[signature.op.name], **signature.params)

        def kernel(*arrays: Any) -> Any:
            with np.errstate(all="ignore"):  # Kernels never warn.
                return context.from_numpy(np.asarray(function(*map(context.to_numpy, arrays))))

        return kernel

    KERNELS.specialize(*kernels, dtypes=dtypes)(through_numpy)


def same_name(names: str) -> dict[str, Kernel]:
    return {name: getattr(np, name) for name in names.split()}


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


# Arithmetic, comparisons and bits. Integers wrap, and their division by zero gives 0.


def _floor_divide(a: Array, b: Array) -> Any:
    # At infinities the standard follows true division, and NumPy follows Python.
    return np.where(np.isinf(a) | np.isinf(b), a / b, a // b)


def _float_power(a: Array, b: Array) -> Any:
    # NumPy may take a square root for 0.5, which differs at -inf and -0.0.
    return np.power(np.where((b == 0.5) & ((a == -np.inf) | (a == 0)), np.abs(a), a), b)


def _integer_power(a: Array, b: Array) -> Any:
    # A negative exponent gives 0, unless the base is 1 or -1.
    return np.where((b < 0) & (abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


placeholders(same_name("add subtract multiply divide remainder negative abs maximum minimum"))
placeholders(same_name("equal less less_equal where bitwise_and bitwise_or bitwise_xor"))
placeholders(same_name("bitwise_invert bitwise_left_shift bitwise_right_shift"))
placeholders({"floor_divide": _floor_divide, "pow": _float_power}, FLOATS)
placeholders({"floor_divide": np.floor_divide, "pow": _integer_power}, dt.INTEGRAL)
placeholders({"floor": np.floor, "round": np.rint}, FLOATS)
placeholders({"floor": np.copy, "round": np.copy}, dt.INTEGRAL)


# Exponentials and trigonometry.


def _double_erfc(x: Array) -> Any:
    # SciPy rounds x * x, which loses digits in the tail. The square of `head` is exact.
    tail = np.clip(x, 1, 30)
    head = np.floor(tail * 2**20) / 2**20
    precise = special.erfcx(tail) * np.exp((head - tail) * (head + tail)) * np.exp(-head * head)
    return np.where(x > 1, precise, special.erfc(x))


placeholders(same_name("exp log sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"))
placeholders(same_name("expm1 log1p log2 log10 hypot atan2"), FLOATS)
placeholders({"erf": special.erf, "erfc": special.erfc}, FLOATS)
placeholders({"erfc": _double_erfc}, frozenset([dt.float64]))


# Complex numbers. Delete this family if the context declares no complex dtype.


def _complex(real: Array, imag: Array) -> Array:
    result = np.empty(np.broadcast(real, imag).shape, np.result_type(real, np.complex64))
    result.real, result.imag = real, imag  # real + 1j * imag would turn inf into NaN.
    return result


def _complex_tanh(z: Array) -> Array:
    w = np.tanh(z)  # At infinity, the standard gives the imaginary zero the sign of z's.
    return _complex(w.real, np.where(np.isinf(z.real), np.copysign(w.imag, z.imag), w.imag))


placeholders({"complex": _complex, "real": np.real, "imag": np.imag})
placeholders({"tanh": _complex_tanh}, dt.COMPLEX)


# Indexing. Index arrays select along the leading axes. One out of range must raise.


def _update_slice(x: Array, updates: Array, key: Any) -> Array:
    result = x.copy()
    result[key] = updates
    return result


def _gather(x: Array, *indices: Array) -> Any:
    check_indices(x.shape, indices)
    return x[indices]


def _scatter(write: Kernel, x: Array, updates: Array, *indices: Array) -> Array:
    check_indices(x.shape, indices)
    # Of repeated indices the last write must win, and NumPy keeps the order only of flat arrays.
    flat = tuple(index.ravel() for index in np.broadcast_arrays(*indices))
    result = x.copy()
    write(result, flat, updates.reshape(flat[0].size, *x.shape[len(flat) :]).copy())
    return result


placeholders({"slice": lambda x, key: x[key], "update_slice": _update_slice}, dt.ALL_DTYPES)
placeholders({"gather": _gather, "scatter": partial(_scatter, np.ndarray.__setitem__)})
placeholders({"scatter_add": partial(_scatter, np.add.at)})
placeholders({"scatter_max": partial(_scatter, np.maximum.at)})


# Reductions, order and products. `axis` is a sorted tuple in a reduction, and otherwise an int.


def _reduce(function: Kernel, x: Array, axis: tuple[int, ...], keepdims: bool) -> Any:
    # NumPy sums pairwise only along contiguous memory, and its argmax takes a single axis.
    kept = [size for i, size in enumerate(x.shape) if i not in axis]
    rows = np.moveaxis(x, axis, range(len(kept), x.ndim))
    rows = rows.reshape(*kept, math.prod(x.shape[i] for i in axis))
    result = function(np.ascontiguousarray(rows), axis=-1)
    return np.expand_dims(result, axis) if keepdims else result


def _accumulate(ufunc: np.ufunc, x: Array, axis: int) -> Any:
    # In single precision, the error would grow with the length.
    wide = np.result_type(x, np.float64) if x.dtype.kind in "fc" else x.dtype
    return ufunc.accumulate(x, axis, wide).astype(x.dtype)


placeholders({name: partial(_reduce, f) for name, f in same_name("max min argmax argmin").items()})
placeholders(
    {
        "sum": partial(_reduce, lambda x, axis: x.sum(axis, x.dtype)),
        "prod": partial(_reduce, lambda x, axis: x.prod(axis, x.dtype)),
        "cumulative_sum": partial(_accumulate, np.add),
        "cumulative_prod": partial(_accumulate, np.multiply),
        "argsort": partial(np.argsort, stable=True),
        "searchsorted": np.searchsorted,
        "matmul": np.matmul,
    }
)
