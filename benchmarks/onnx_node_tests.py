"""Runs the node tests of the onnx package through `from_onnx`, and prints how many pass.

Those count whose inputs and outputs are tensors of our dtypes, less random ops and image decoding.
"""

from __future__ import annotations

import argparse
import functools
import re
import sys
import warnings
from collections import Counter
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import abstract_api as ab
from abstract_api.errors import TracingError, UnsupportedError

_OUR_TYPES = {*range(1, 8), *range(9, 17)}
_LEFT_OUT = re.compile(r"bernoulli|image_decoder|training_dropout(?!_zero_ratio)")
_INVERSE_DFTS = "test_dft_inverse", "test_dft_inverse_opset19"
MODES = ("eager", "jit", "symbolic")


@functools.cache
def all_cases() -> list[Any]:
    """Every node test. They are generated, from random numbers that are seeded here."""
    state = np.random.get_state()
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        found: list[Any] = load_model_tests(kind="node")
    np.random.set_state(state)
    return found


def counts(case: Any) -> bool:
    values = [*case.model.graph.input, *case.model.graph.output]
    is_ours = all(value.type.tensor_type.elem_type in _OUR_TYPES for value in values)
    return is_ours and not _LEFT_OUT.search(case.name)


def _array(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)


def _results(proto: onnx.ModelProto, inputs: list[Any], mode: str) -> Any:
    if mode == "eager":
        return ab.interop.from_onnx(proto)(*ab.tree.map(ab.asarray, inputs))
    # Traced, a few numbers stay on the host, as they may decide a shape.
    traced = [i for i, x in enumerate(inputs) if x.size > 8 or (x.ndim > 1 and x.size)]
    model, tensors = ab.interop.from_onnx(proto), [ab.asarray(inputs[i]) for i in traced]

    def call(*given: ab.Tensor) -> Any:
        replaced = dict(zip(traced, given, strict=True))
        return model(*(replaced.get(i, x) for i, x in enumerate(inputs)))

    if mode == "jit":
        return ab.jit(call)(*tensors)
    specs = [ab.TensorSpec([f"n{n}" if n > 1 else n for n in x.shape], x.dtype) for x in tensors]
    return ab.trace(call, *specs)(*tensors)


def _compare(found: Any, expected: Any, case: Any) -> None:
    if expected is None or isinstance(expected, list):
        assert type(found) is type(expected)
        for pair in zip(found or [], expected or [], strict=True):
            _compare(*pair, case)
        return
    found, rtol = np.asarray(found), case.rtol
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (
        found.dtype,
        found.shape,
    )
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected)
        return
    if expected.dtype.name == "bfloat16":  # As in onnx's own runner.
        found, expected, rtol = found.astype("f4"), expected.astype("f4"), max(rtol, 2**-6)
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=case.atol)


def _is_exact_inverse(case: Any, found: ab.Tensor) -> bool:
    """Whether a result is within the test's tolerance of the transform in double precision."""
    pairs = _array(case.data_sets[0][0][0]).astype(np.float64)
    exact = np.fft.ifft(pairs[..., 0] + 1j * pairs[..., 1], axis=1)
    return np.allclose(found, np.stack([exact.real, exact.imag], -1), case.rtol, case.atol)


def outcome(case: Any, device: str, mode: str = "eager") -> tuple[str, str]:
    """One of "pass", "exact", "refused", "wrong" and "error", and what there is to say about it."""
    refusals = UnsupportedError if mode == "eager" else (UnsupportedError, TracingError)
    try:
        for inputs, outputs in case.data_sets:
            with ab.context(device):
                found = _results(case.model, list(map(_array, inputs)), mode)
            found = list(found) if isinstance(found, tuple) else [found]
            _compare(found, list(map(_array, outputs)), case)
    except refusals as error:
        return "refused", str(error)
    except AssertionError as error:
        if case.name in _INVERSE_DFTS and _is_exact_inverse(case, found[0]):
            return "exact", "the test expects its own rounding error, 1.9e-7, where the answer is 0"
        return "wrong", " ".join(str(error).split())
    except Exception as error:
        return "error", f"{type(error).__name__}: {error} {getattr(error, '__notes__', '')}"
    return "pass", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="*", default=["numpy", "torch:cpu"])
    parser.add_argument("-k", default="", help="run the tests whose names match this pattern")
    parser.add_argument("--mode", choices=MODES, default="eager")
    arguments = parser.parse_args()
    cases = [case for case in all_cases() if counts(case) and re.search(arguments.k, case.name)]
    failed = False
    for device in arguments.devices:
        totals: Counter[str] = Counter()
        for case in cases:
            result, detail = outcome(case, device, arguments.mode)
            totals[result] += 1
            if result != "pass":
                print(f"  {result} {case.name}: {detail[:300]}")
        print(f"{device}: of {len(cases):,} tests, {dict(totals)}")
        failed |= bool(totals["wrong"] or totals["error"])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
