"""The conformance samples in onnxruntime. benchmarks/onnx_coverage.py runs all of them."""

import random
import re
from collections import defaultdict
from pathlib import Path

import mpmath
import numpy as np
import pytest

import abstract_api as ab
from abstract_api.backend import dtypes as dt
from abstract_conformance._samples.sample import GENERATORS
from onnx_coverage import AGREES, COMPLEX, Report, cases, load

PAGE = (Path(__file__).parents[2] / "docs/guide/onnx.md").read_text(encoding="utf-8")


def rows(heading):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")][2:]


KINDS = {kind.strip(): set(re.findall(r"`(\w+)`", ops)) for kind, ops in rows("What is refused")}
IF_SYMBOLIC = KINDS.pop("At a symbolic size only")
REFUSED = set().union(*KINDS.values())


def some_cases(subject):
    """One case of each real dtype, the largest of three dtypes, and one that must raise."""
    source, by_dtype, failing = random.Random(subject), defaultdict(list), []
    for dtype, mode, sample in cases(subject):
        (failing if sample.raises else by_dtype[dtype]).append((dtype, mode, sample))
    for dtype, found in by_dtype.items():
        if dtype is not dt.complex128:
            yield source.choice(found)
        if dtype in (dt.float32, dt.float64, dt.int64):
            yield max(found, key=lambda case: sum(x.size for x in case[2].inputs.values()))
    yield from source.sample(failing, min(len(failing), 1))


@pytest.mark.parametrize("subject", sorted(GENERATORS))
def test_samples_agree_or_are_refused_as_the_manual_says(subject):
    report = Report()
    for case in some_cases(subject):
        report.run(subject, *case)
    assert not report.wrong
    assert set(report.refused) <= {*REFUSED, *IF_SYMBOLIC, COMPLEX}
    if subject in REFUSED:
        assert subject in report.refused
        assert not report.counts["concrete", AGREES]


def test_the_manual_refuses_only_ops_that_have_samples():
    assert set(GENERATORS) >= REFUSED


def spread(dtype, count):
    """Numbers around every change of formula, next to the zeros of sin and cos, and of any size."""
    source, limits = np.random.default_rng(0), np.finfo(dtype)
    logs = np.log([float(limits.smallest_subnormal), float(limits.max)])
    parts = [source.uniform(-reach, reach, count) for reach in (1, 3, 30, 1.1 * logs[1])]
    parts += [np.exp(source.uniform(*logs, count)) * source.choice([-1, 1], count)]
    parts += [np.arange(count) * np.pi / 2, 1 + source.normal(0, 1e-4, count)]
    return np.concatenate(parts).astype(dtype)


BOUNDS = [
    (name, dtype, float(cell))
    for names, *cells in rows("Accuracy")
    for name in re.findall(r"`(\w+)`", names)
    for dtype, cell in zip(["float32", "float64"], cells, strict=True)
]


@pytest.mark.parametrize(("name", "dtype", "ulps"), BOUNDS)
def test_functions_are_as_accurate_as_the_manual_says(name, dtype, ulps):
    x = spread(dtype, 40)
    arrays = [x, np.random.default_rng(1).permutation(x)] if name in ("atan2", "hypot") else [x]
    (found,) = load(ab.trace(getattr(ab, name), *arrays).to_onnx())(*arrays)
    precise = (lambda x: mpmath.log(x, 2)) if name == "log2" else getattr(mpmath, name)
    # Far beyond where these overflow or level off, mpmath takes for ever.
    reach = 800 if name in ("exp", "expm1", "sinh", "cosh", "tanh", "erf", "erfc") else np.inf
    with mpmath.workprec(100), np.errstate(over="ignore"):
        for y, *xs in zip(found.tolist(), *(a.tolist() for a in arrays), strict=True):
            exact = precise(*(max(-reach, min(x, reach)) for x in xs))
            if not isinstance(exact, mpmath.mpf):
                assert np.isnan(y), xs
            elif y != (nearest := np.dtype(dtype).type(float(exact))):
                floor = 1e-42 if (name, dtype) == ("tanh", "float32") else 0
                assert abs(y - exact) <= max(ulps * float(np.spacing(abs(nearest))), floor), xs


def gated_by_tanh(x):
    return x * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + 0.044715 * x**3))) / 2


ACTIVATIONS = {
    "sigmoid": (ab.nn.sigmoid, mpmath.sigmoid),
    "silu": (ab.nn.silu, lambda x: x * mpmath.sigmoid(x)),
    "gelu": (ab.nn.gelu, lambda x: x * mpmath.ncdf(x)),
    "approximate gelu": (lambda x: ab.nn.gelu(x, approximate=True), gated_by_tanh),
    "elu": (ab.nn.elu, lambda x: x if x > 0 else mpmath.expm1(x)),
    "softplus": (ab.nn.softplus, lambda x: mpmath.log1p(mpmath.exp(x))),
}


@pytest.mark.parametrize("opset", [18, 20])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_as_accurate_as_the_manual_says(name, opset):
    (f, precise), x = ACTIVATIONS[name], np.clip(spread("float32", 40), -2000, 2000)
    (found,) = load(ab.trace(f, x).to_onnx(opset=opset))(x)
    exact = np.array([float(precise(mpmath.mpf(n))) for n in x.tolist()])
    assert "`3e-7 * max(1, abs(x))`" in PAGE
    assert (abs(found - exact) <= 3e-7 * np.clip(abs(x), 1, None)).all()
    assert (abs(found - exact)[x < -100] < 1e-30).all()


@pytest.mark.parametrize("length", [100, 4096, 50_000])
@pytest.mark.parametrize("is_fixed", [True, False])
def test_softmax_is_as_accurate_as_the_manual_says(length, is_fixed):
    # The worst case: every term but one is just too small to count in a running sum.
    x = np.float32([0, *[-17] * (length - 1)])
    spec = ab.TensorSpec((length if is_fixed else "n",))
    found, logs = load(
        ab.trace(lambda x: (ab.nn.softmax(x), ab.nn.log_softmax(x)), spec).to_onnx()
    )(x)
    exact = x - np.log(np.exp(x, dtype=float).sum())
    bound = 1e-6 + 1e-8 * (min(length, 4096) if is_fixed else length)
    np.testing.assert_allclose(found, np.exp(exact), rtol=bound)
    np.testing.assert_allclose(logs, exact, rtol=1e-6, atol=bound)


@pytest.mark.parametrize("mean", [0, 100, 1e4])
def test_layer_norm_is_as_accurate_as_the_manual_says(mean):
    x = np.random.default_rng(0).normal(mean, 1, (20, 384)).astype("float32")
    wide = x.astype(float)
    exact = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)

    def f(x):
        return ab.nn.layer_norm(x), ab.nn.layer_norm(ab.clip(x, -1e6, 1e6))

    of_input, of_bounded = load(ab.trace(f, x).to_onnx())(x)
    np.testing.assert_allclose(of_input, exact, rtol=0, atol=3e-6)
    np.testing.assert_allclose(of_bounded, exact, rtol=0, atol=3e-6 + 1e-7 * mean)
