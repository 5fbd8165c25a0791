"""Complex arithmetic, on real and imaginary parts."""

from __future__ import annotations

import math
from typing import Any

from abstract_api.backend import OPS, DType, HostArray, TensorSpec, dtypes as dt, ir
from abstract_graph._onnx.export.carriers import Complex
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import Use, find_rule, lowers_complex
from abstract_graph._onnx.export.selection import where
from abstract_graph._onnx.export.sizes import expand, filled, same_shape


def _of_reals(use: Use, *inputs: Expr, name: str = "", **changes: Any) -> Expr:
    """The same op, or the one of this name, with real tensors in the place of complex ones."""
    op = OPS[name] if name else use.signature.op
    given = use.signature.inputs[: len(inputs)]
    specs = tuple(TensorSpec(x.shape, dt.real_dtype(x.dtype)) for x in given)
    attrs = {} if name else {**use.signature.attrs, **changes}
    if attrs.get("dtype") in dt.COMPLEX:
        attrs["dtype"] = dt.real_dtype(attrs["dtype"])
    signature = op.resolve(specs, op.bind(attrs))
    rule = find_rule(signature)
    assert rule is not None
    step = ir.Step.new(signature, use.step.inputs)
    result: Expr = rule.emit(use._replace(step=step), *inputs, **signature.params)
    return result


@lowers_complex("sum", "cumulative_sum", "where", "copy", "concat")
@lowers_complex("reshape", "broadcast_to", "permute_dims", "slice", "update_slice")
@lowers_complex("gather", "scatter", "scatter_add")
def _on_each_part(use: Use, *inputs: Expr | Complex, **_: object) -> Complex:
    real, imag = ([x[i] if isinstance(x, Complex) else x for x in inputs] for i in range(2))
    return Complex(_of_reals(use, *real), _of_reals(use, *imag))


lowers_complex("complex")(
    lambda use, *xs: Complex(
        *(
            x if same_shape(shape, use.result_shape) else expand(x, use.result_shape)
            for x, shape in zip(xs, use.shapes, strict=True)
        )
    )
)
lowers_complex("real")(lambda use, z: z.real)
lowers_complex("imag")(lambda use, z: z.imag)
lowers_complex("equal")(lambda use, z, w: z.real.equals(w.real) & z.imag.equals(w.imag))


@lowers_complex("constant")
def _constant(use: Use, *, value: HostArray) -> Complex:
    dtype = dt.real_dtype(use.dtype)
    return Complex(*(use.builder.constant(part, dtype) for part in (value.real, value.imag)))


@lowers_complex("full")
def _full(use: Use, *, fill_value: Any, **_: object) -> Complex:
    pair = (
        (fill_value.real, fill_value.imag) if isinstance(fill_value, complex) else (fill_value, 0)
    )
    return Complex(*(_of_reals(use, fill_value=n) for n in pair))


@lowers_complex("astype")
def _astype(use: Use, x: Expr | Complex, *, dtype: DType) -> Expr | Complex:
    part = dt.real_dtype(dtype)
    if isinstance(x, Expr):
        return Complex(
            _of_reals(use, x, dtype=part), filled(use.builder, use.result_shape, 0, part)
        )
    real, imag = (_of_reals(use, y, dtype=part) for y in x)
    return real | imag if dtype is dt.bool else Complex(real, imag)


@lowers_complex("multiply", "matmul")
def _product(use: Use, z: Complex, w: Complex) -> Complex:
    ac, ad, bc, bd = (_of_reals(use, x, y) for x in z for y in w)
    return Complex(ac - bd, ad + bc)


@lowers_complex("divide")
def _divide(use: Use, z: Complex, w: Complex) -> Complex:
    """Smith's method, which squares nothing and so does not overflow on the way."""
    (a, b), (c, d) = z, w
    steep = abs(c) < abs(d)
    larger, smaller = where(steep, d, c), where(steep, c, d)
    ratio = where(larger.equals(0), 0, smaller / larger)
    divisor = larger + smaller * ratio
    real = where(steep, a * ratio + b, a + b * ratio)
    imag = where(steep, b * ratio - a, b - a * ratio)
    return Complex(real / divisor, imag / divisor)


@lowers_complex("exp")
def _exp(use: Use, z: Complex) -> Complex:
    cosine, sine = (_of_reals(use, z.imag, name=name) for name in ("cos", "sin"))
    # The modulus may overflow where a part does not, so a large one comes as two factors.
    is_large = z.real > 80
    first = where(is_large, z.real * 0.5, z.real).op("Exp")
    second = where(is_large, first, 1)
    vanishes = z.real.equals(-math.inf)
    real = where(
        z.real.equals(math.inf) & ~cosine.equals(cosine), math.inf, cosine * first * second
    )
    imag = where(z.imag.equals(0), z.imag, sine * first * second)
    return Complex(where(vanishes, 0, real), where(vanishes, 0, imag))
