"""Prints docs/reference/primitives.md, from the op records."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from abstract_api.backend import OPS, DType, OpRecord, TensorSpec, Tier, dtypes as dt
from abstract_api.errors import DTypeError

HEAD = """\
# Primitives

<!-- `make docs` writes this page from the op records, with generators/primitives.py. -->

These are the kernels that a [backend](../extending/backends.md) has. One that is named as a
function of the Array API standard means the same, with our [rules](semantics.md) where the standard
is silent; the notes point out those that libraries often break. Elementwise kernels broadcast.
Arguments after `*` come as keywords.
With `buffers`, only a kernel marked as a view may return its input's memory.

The dtypes are those that need a kernel, if the context declares them. `float` is `float32` and
`float64`. Where `half` or `complex` is missing although the op takes it, the library builds it from
the others, and a kernel is optional.
"""
SECTIONS = {
    None: "Every backend",
    "complex": "With a complex dtype",
    "linalg": "With the capability `linalg`",
    "fft": "With the capability `fft`",
}
_KINDS = {
    "bool": dt.BOOLEAN,
    "int": dt.INTEGRAL,
    "signed": dt.SIGNED,
    "int64": frozenset([dt.int64]),
    "uint64": frozenset([dt.uint64]),
    "half": dt.HALF,
    "float": dt.WIDE_REAL_FLOATING,
    "complex": dt.COMPLEX,
}
_NOTES = {
    "abs negative subtract": "Integers wrap",
    "add multiply": "Integers wrap. On bools, `add` is or and `multiply` is and.",
    "argmax argmin": "`axis` is a tuple of one axis or of all, which flattens. The first NaN or "
    "else the first extreme wins. Gives `int64`.",
    "argsort": "Stable and ascending, with NaN last. Gives `int64`.",
    "astype": "Floats truncate and saturate on their way to integers, and NaN becomes 0",
    "bitcast": "The same bits, as another dtype of the same width",
    "bitwise_left_shift bitwise_right_shift": "A count that is negative, or the width or more, "
    "shifts every bit out",
    "cholesky": "The lower factor. NaN for a matrix that is not positive definite.",
    "complex": "From two parts that broadcast, keeping infinities and signed zeros",
    "cumulative_sum cumulative_prod": "Keeps the dtype. The error must not grow with the length.",
    "eig": "`(values, vectors)`, complex and in any order",
    "eigh": "`(values, vectors)` of Hermitian matrices, ascending",
    "erf erfc": "The error function and its complement, which stays accurate in the tail",
    "fft ifft rfft irfft": "As NumPy's. The input already has the length that `n` asks for.",
    "floor_divide": "An integer over 0 gives 0. With an infinity it is as `divide`.",
    "full": "`fill_value` is a Python number that fits `dtype`",
    "gather": "`x[index, *indices]` in NumPy. The indices are `int64`, broadcast together, and may "
    "be negative. Raises as `check_indices` does.",
    "iota": "0, 1, ... up to `size`",
    "matmul": "Also vectors, and stacks that broadcast",
    "max min": "`axis` is as for `sum`. NaN propagates.",
    "maximum minimum": "NaN propagates",
    "pow": "An integer to a negative power is 0, unless the base is 1 or -1",
    "qr": "`(q, r)`, complete if `full`",
    "remainder": "Has the divisor's sign. An integer over 0 gives 0.",
    "reshape": "`shape` has no -1",
    "round": "Halves go to even",
    "scatter": "A copy of `x` in which what `gather` would read is `updates`. The last write wins.",
    "scatter_add scatter_max": "As `scatter`, but combines every update with what is there",
    "searchsorted": "`x1` is a sorted vector with NaN last. Gives `int64`.",
    "slice": "`x[key]`. `key` has an int in range or a slice for each axis, and None for a new "
    "axis. Steps may be negative.",
    "slogdet": "`(sign, log of the magnitude)`",
    "solve": "`b` is a stack of matrices too. NaN for a singular matrix.",
    "sum prod": "`axis` is a sorted tuple, and `()` reduces nothing. Keeps the dtype.",
    "svd": "`(u, s, vh)`, complete if `full`",
    "update_slice": "A copy of `x` after `x[key] = updates`, which broadcasts",
}
NOTES = {OPS[name].name: note for names, note in _NOTES.items() for name in names.split()}


def keywords(op: OpRecord) -> list[str]:
    """What the kernel gets: the attributes, less any that `normalize` drops."""
    if "dtype" in op.attrs and op.inputs and op.normalize:
        return list(op.resolve((TensorSpec((1,), dt.float32),), op.bind({"axis": 0})).params)
    return list(op.attrs)


def kernel_dtypes(op: OpRecord) -> Iterator[DType]:
    """Each dtype that the op may be left to work in."""
    for dtype in dt.ALL_DTYPES:
        fixed = {"condition": dt.bool, "index": dt.int64, "*indices": dt.int64}
        given = [fixed.get(name, dtype) for name in op.inputs]
        attrs = {name: dtype if name == "dtype" else None for name in op.attrs}
        with contextlib.suppress(DTypeError):
            operands, result = op.dtype(*given, **attrs)
            working = operands[op.typed_by] if operands else result
            if not ((op.widens and working in dt.HALF) or (op.by_parts and working in dt.COMPLEX)):
                yield working


def describe(dtypes: set[DType]) -> str:
    """A set of dtypes, in the fewest of our words for them."""
    if dtypes == dt.ALL_DTYPES:
        return "all"
    words = []
    for word, kind in _KINDS.items():
        if kind <= dtypes:
            words.append(word)
            dtypes = dtypes - kind
    return ", ".join([*words, *map(str, dt.in_order(frozenset(dtypes)))])


def row(op: OpRecord) -> str:
    """One op's line of the table."""
    named = keywords(op)
    star = ["*"] if named and not any(name.startswith("*") for name in op.inputs) else []
    kernel = f"`{op.name}({', '.join([*op.inputs, *star, *named])})`"
    cells = kernel, describe(set(kernel_dtypes(op))), "yes" * op.may_alias, NOTES.get(op.name, "")
    return f"| {' | '.join(cells)} |"


def page() -> str:
    """The whole page."""
    ops = [op for _, op in sorted(OPS.items()) if op.tier is not Tier.COMPOSITE and not op.plugin]
    lines = [HEAD]
    for capability, title in SECTIONS.items():
        rows = [row(op) for op in ops if op.capability == capability]
        header = "| Kernel | Dtypes | View | Notes |\n|---|---|---|---|"
        lines += [f"## {title}: {len(rows)} kernels\n", header, *rows, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
