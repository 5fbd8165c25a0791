"""Runs the conformance samples through `to_onnx` and onnxruntime, and prints the coverage.

The samples are judged by the suite's own modes, for which an exported model stands in for a graph.
"""

from __future__ import annotations

import argparse
import ctypes
import random
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import onnxruntime

import abstract_api as ab
from abstract_api.backend import OPS, AbstractTensorHandle, DType, HostArray, dtypes as dt
from abstract_api.rtti import cast
from abstract_conformance._checks import derivatives, modes
from abstract_conformance._checks.collection import _applies
from abstract_conformance._samples.sample import GENERATORS, Sample, dtypes_of, samples_of
from abstract_graph._context import GraphContext

MODES = {
    "concrete": modes.traced,
    "symbolic": modes.symbolic,
    "vmap": modes.vmap,
    "grad": derivatives.gradient,
    "jvp": derivatives.jvp,
}
AGREES, RAISES, REFUSED, WRONG = OUTCOMES = "agrees", "raises as it must", "refused", "wrong"
COMPLEX, OPSET = "complex numbers", "the opset"

# The samples of these subjects reach an op of ONNX whose error is absolute, as docs/guide/onnx.md
# states. In float32 and narrower, their own tolerance is taken at no less than this magnitude.
ABSOLUTE = dict.fromkeys(
    [
        *("sigmoid", "silu", "gelu", "gelu_tanh", "elu", "log_softmax", "cross_entropy"),
        *("silu_backward", "gelu_backward", "gelu_tanh_backward", "cross_entropy_backward"),
        *("softplus", "log_sigmoid"),
    ],
    1.0,
) | {"tanh": 1e-35}


class ModelFailed(ab.errors.IndexingError, ab.errors.ShapeError):
    """A running model failed. A runtime's errors do not tell a bad index from a bad size."""


def load(model: onnx.ModelProto) -> Callable[..., list[HostArray]]:
    """A checked model as a function of arrays, on one thread with the default optimisations."""
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )

    # Values go in and out as bytes, as onnxruntime converts no bfloat16 array.
    def run(*arrays: HostArray) -> list[HostArray]:
        copies = [np.array(array, order="C") for array in arrays]
        feeds = {
            declared.name: onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
                array, onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            )
            for declared, array in zip(model.graph.input, copies, strict=True)
        }
        try:
            return list(map(_array_of, session.run_with_ort_values(None, feeds)))
        except Exception as error:
            raise ModelFailed(str(error)) from None

    return run


def _array_of(value: Any) -> HostArray:
    result = np.empty(value.shape(), onnx.helper.tensor_dtype_to_np_dtype(value.element_type()))
    if result.size:
        ctypes.memmove(result.ctypes.data, value.data_ptr(), result.nbytes)
    return result


def as_pairs(x: Any) -> HostArray:
    """An array as a model takes it: a complex one has its parts along a last axis."""
    array = np.asarray(x)
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def from_pairs(array: HostArray, dtype: DType) -> HostArray:
    """An output of a model as an array of the function's dtype."""
    return array.view(dtype.numpy)[..., 0] if dtype in dt.COMPLEX else array


class _ExportingGraph(GraphContext):
    opset = 18

    def finalize(self, outputs: Sequence[AbstractTensorHandle], name: str = "function") -> Any:
        function = super().finalize(outputs, name)
        run = load(function.to_onnx(opset=self.opset))

        def call(*tensors: ab.Tensor) -> Any:
            arrays = zip(run(*map(as_pairs, tensors)), function.output_specs, strict=True)
            results = [ab.asarray(from_pairs(array, spec.dtype)) for array, spec in arrays]
            return results[0] if len(results) == 1 else results

        return call


class _Exporting(modes.Target):
    def new_graph(self) -> ab.AbstractContext:
        return _ExportingGraph()


TARGET = _Exporting("graph", cast(ab.context("numpy"), ab.ImmediateContext), traces=True)


@dataclass
class Report:
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The number of samples, by mode and outcome."""
    refused: Counter[str] = field(default_factory=Counter)
    """The number of refusals, by the op that was named or else by `COMPLEX`."""
    wrong: list[str] = field(default_factory=list)

    def run(self, subject: str, dtype: DType, mode: str, sample: Sample) -> None:
        declines = mode == sample.refuses
        outcome = RAISES if sample.raises or not sample.traceable or declines else AGREES
        if subject in ABSOLUTE and dt.real_dtype(dtype) is not dt.float64:
            sample = replace(sample, scale=max(sample.scale, ABSOLUTE[subject]))
        try:
            MODES[mode](TARGET, sample)
        except Exception as error:
            if cause := _cause_of_refusal(error):
                outcome = REFUSED
                self.refused[cause] += 1
            else:
                outcome = WRONG
                shapes = [x.shape for x in sample.inputs.values()]
                self.wrong.append(f"{subject}-{dtype}-{mode}: {sample.code} on {shapes}: {error}")
        self.counts[mode, outcome] += 1


def _cause_of_refusal(error: Exception) -> str | None:
    if not isinstance(error, ab.errors.UnsupportedError) or "to_onnx" not in str(error):
        return None
    if "Pass opset=" in str(error):
        return OPSET
    named = re.search(r"export (\w+) on \w+(?:, a part of (\w+))?", str(error))
    if not named:
        return None
    is_linalg = OPS[named[1]].capability == "linalg" or named[1] in ("lu", "solve_triangular")
    return COMPLEX if " on complex" in named[0] and not is_linalg else named[2] or named[1]


def cases(subject: str) -> Iterator[tuple[DType, str, Sample]]:
    """Each sample of an op or a function, in each mode that applies to it."""
    for dtype in dtypes_of(subject):
        for sample in samples_of(subject, dtype):
            for name, mode in MODES.items():
                if _applies(TARGET, mode, sample):
                    yield dtype, name, sample


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", help="ops and functions; by default all")
    parser.add_argument("--share", type=float, default=1, help="run a seeded share of the samples")
    parser.add_argument("--opset", type=int, default=_ExportingGraph.opset)
    arguments = parser.parse_args()
    _ExportingGraph.opset = arguments.opset
    if unknown := set(arguments.subjects) - set(GENERATORS):
        parser.error(f"there are no samples of {', '.join(sorted(unknown))}")

    report, source = Report(), random.Random(0)
    for subject in arguments.subjects or sorted(GENERATORS):
        for case in cases(subject):
            if source.random() < arguments.share:
                report.run(subject, *case)

    print(*report.wrong, sep="\n")
    print(f"onnx {onnx.__version__}, onnxruntime {onnxruntime.__version__}\n")
    print(f"| Mode | {' | '.join(map(str.capitalize, OUTCOMES))} |\n|---{'|--:' * len(OUTCOMES)}|")
    for mode in MODES:
        counts = (f"{report.counts[mode, outcome]:,}" for outcome in OUTCOMES)
        print(f"| {mode} | {' | '.join(counts)} |")
    print("\nRefused:", ", ".join(f"{cause} {n:,}" for cause, n in report.refused.most_common()))
    return 1 if report.wrong else 0


if __name__ == "__main__":
    sys.exit(main())
