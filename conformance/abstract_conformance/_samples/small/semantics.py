"""Expressions on which libraries are known to differ, each with its one result.

They are written with the names in `shorthand`.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from abstract_api import errors
from abstract_api.backend import DType, dtypes as dt
from abstract_conformance._samples.promotion import BY_SHORT_NAME
from abstract_conformance._samples.sample import Sample, samples

_RULES = {
    "ab.asarray([0.1])": "f32([0.1])",
    "ab.asarray(np.array([0.1]))": "f64([0.1])",
    "f64([1 + 1e-12]) + f64([1 + 1e-12])": "f64([2 + 2e-12])",
    "i64([2**40 + 1]) + i64([2**40 + 1])": "i64([2**41 + 2])",
    "i8([100]) + i64(100)": "i64([200])",
    "f32([1]) + f64(1e-10)": "f64([1 + 1e-10])",
    "i64([3]) + f32([0.5])": "f32([3.5])",
    "i64([1]) / i64([4])": "f32([0.25])",
    "ab.sqrt(i8([4]))": "f32([2])",
    "ab.mean(i64([1, 2]))": "f32(1.5)",
    "f32([1]) * np.sqrt(4)": "f32([2])",
    "np.sqrt(4) * f32([1])": "f32([2])",
    "f32([[1]]) @ f64([[2]])": "f64([[2]])",
    "u8([1]) + 300": "RangeError",
    "u8([255]) == -1": "b([False])",
    "u32([1]) + u32([2])": "u32([3])",
    "u32([8]) >> 1": "u32([4])",
    "u64([2**63 + 1]) > u64([5])": "b([True])",
    "u32([2]) * i32([3])": "i64([6])",
    "u64([2]) * i64([3])": "DTypeError",
    "ab.sum(u8([200, 100]))": "u64(300)",
    "ab.astype(f32([nan, inf, -1, 300]), ab.uint8)": "u8([0, 255, 0, 255])",
    "i64([-9, 9]) // i64([4, -4])": "i64([-3, -3])",
    "f32([7.5, -7.5]) % f32([-2, 2])": "f32([-0.5, 0.5])",
    "f32([4]) % f32([-2])": "f32([-0.0])",
    "i64([1]) // i64([0])": "i64([0])",
    "i64([2, 1, -1]) ** i64([-1, -1, -1])": "i64([0, 1, -1])",
    "f32([1]) / f32([0])": "f32([inf])",
    "f32([-inf]) ** 0.5": "f32([inf])",
    "ab.sign(f32([nan]))": "f32([nan])",
    "ab.tanh(f32([1e-6]))": "f32([1e-6])",
    "ab.sum(f32([1, 2]), axis=())": "f32([1, 2])",
    "ab.sum(ab.ones((2100, 2), dtype=ab.float16), axis=0)": "f16([2100, 2100])",
    "ab.var(f32([1, 3]), correction=2)": "f32(nan)",
    "ab.max(f32([]))": "ShapeError",
    "ab.max(ab.zeros((0, 2)), axis=1)": "f32([])",
    "ab.argmax(f32([1, 3, 3]))": "i64(1)",
    "ab.argsort(ab.arange(20) % 2)[:6]": "i64([0, 2, 4, 6, 8, 10])",
    "ab.argsort(f32([1, 2, 2]), descending=True)": "i64([1, 2, 0])",
    "ab.searchsorted(f32([1, 2, nan]), f32([3]))": "i64([2])",
    "i64([0, 1, 2, 3, 4, 5])[::-2]": "i64([5, 3, 1])",
    "i64([10, 20, 30])[i64([5])]": "IndexingError",
    "ab.take_along_axis(i64([1, 2, 3]), i64([5]), axis=0)": "IndexingError",
    "ab.take_along_axis(i64([1, 2, 3]), i32([-1]), axis=0)": "i64([3])",
    "i64([10, 20, 30])[u8([1, 1, 0])]": "i64([20, 20, 10])",
    "ab.zeros((2, 3, 4))[0, :, i64([0, 1])]": "f32([[0, 0, 0], [0, 0, 0]])",
    "put(f32([0, 0]), i64([0, 0]), f32([1, 2]))": "f32([2, 0])",
    "f32([0, 0, 0]).at[i64([0, 0, 2])].add(f32([1, 2, 4]))": "f32([3, 0, 4])",
    "(lambda x: put(x, slice(1, None), x[:-1]))(i64([1, 2, 3]))": "i64([1, 1, 2])",
    "(lambda x: (put(ab.flip(x), 0, 9), x)[1])(i64([1, 2]))": "i64([1, 2])",
    "ab.from_dlpack(np.arange(3)[::-1], device=ab.zeros(1).device)": "i64([2, 1, 0])",
    'ab.asarray(np.arange(2, dtype=">i4"))': "i32([0, 1])",
    "ab.squeeze(ab.zeros((2, 3)), axis=0)": "ShapeError",
    "d(ab.max, f32([7, 7, 1]))": "f32([0.5, 0.5, 0])",
    "d(ab.abs, f32([0]))": "f32([0])",
    "d(lambda x: ab.clip(x, 0, 1), f32([0, 1, 2]))": "f32([1, 1, 0])",
    "d(ab.linalg.vector_norm, f32([0, 0]))": "f32([0, 0])",
    "d(ab.std, f32([1, 1]))": "f32([0, 0])",
    "d(ab.prod, f32([0, 2, 3]))": "f32([6, 0, 0])",
    "d(lambda x: x ** 0.0, f32([0]))": "f32([0])",
    "d(lambda x: d(lambda y: y ** f32([1, 2, 3]), x), f32(0))": "f32(2)",
    "d(lambda x: x[i64([0, 0, 2])], f32([1, 2, 3]))": "f32([2, 0, 1])",
    "d(lambda x: ab.where(b([[True, True], [True, False]]), x, 0), f32([1, 2]))": "f32([2, 1])",
    "d(lambda x: x * d(lambda y: x + y, f32(1)), f32(1))": "f32(1)",
    "d(lambda w: d(lambda x: w * x * x, f32(2)) ** 2 + w, f32(3))": "f32(97)",
    "d(lambda x: x * f64([2]), f32([1]))": "f32([2])",
    "d(lambda x: x * 2, i64([1]))": "DTypeError",
    "c64([1 + 2j]) ** 7": "c64([29 + 278j])",
    "ab.linalg.cross(f16([300] * 3), f16([300] * 3))": "f16([0, 0, 0])",
    "ab.clip(i8([1, 5]), i64([300, 0]))": "i8([127, 5])",
    "f32([1]) + 1j": "c64([1 + 1j])",
    "d(lambda z: ab.abs(z) ** 2, c64([3 + 4j]))": "c64([6 + 8j])",
    "ab.sort(f32([1, nan, 2]), descending=True)": "f32([nan, 2, 1])",
    "f32([inf, 1]) // f32([2, -inf])": "f32([inf, -0.0])",
    "ab.einsum('ij,ij->i', f32([[1], [2]]), f32([[3, 4]]))": "f32([7, 14])",
    "ab.linalg.vector_norm(f32([3 * 2.0**100, 4 * 2.0**100]))": "f32(5 * 2.0**100)",
}


def _sample(code: str, result: str) -> Sample:
    if hasattr(errors, result):
        return Sample(code, {}, getattr(errors, result))
    name, _, argument = result.partition("(")
    values: Any = eval(argument[:-1], {"inf": math.inf, "nan": math.nan})
    dtype = BY_SHORT_NAME[name]
    return Sample(code, {}, lambda: values, dtype, ulps=dtype in dt.COMPLEX)


def _with_result(cases: list[Sample], dtype: DType) -> list[Sample]:
    return [sample for sample in cases if (sample.dtype or dt.bool) is dtype]


_SAMPLES = [_sample(code, result) for code, result in _RULES.items()]
samples("semantics", frozenset(s.dtype or dt.bool for s in _SAMPLES))(
    partial(_with_result, _SAMPLES)
)
