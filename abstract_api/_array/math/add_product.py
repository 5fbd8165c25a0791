"""`x + a * b` as one op, of which the optimisers' steps are mostly made."""

from abstract_api._array.define.elementwise import elementwise
from abstract_api._array.define.op import promoting
from abstract_api._core import dtypes as dt

ADD_PRODUCT = elementwise(
    "add_product",
    "x a b",
    promoting(dt.REAL_FLOATING),
    lambda g, y, x, a, b: g,
    lambda g, y, x, a, b: g * b,
    lambda g, y, x, a, b: g * a,
    decomposition=lambda x, a, b: x + a * b,
)
"""A kernel may round the product, or only the sum."""
