"""Estimating what each optional hook would save, from the time of each kernel in the models."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_api.backend import OPS, Signature, ir
from abstract_conformance._bench.timing import SCALE, SMALL, primitive_seconds, seconds
from abstract_conformance._samples.models import MODELS

_COMPILER = "a default executor, or `buffers.host_memory`"


class _OwnKernels(ir.Target):
    def __init__(self, context: ab.ImmediateContext) -> None:
        self.kernel = functools.cache(context.kernel)

    def keeps(self, signature: Signature) -> bool:
        return self.kernel(signature) is not None


def gains(context: ab.ImmediateContext) -> list[tuple[str, float]]:
    """Each hook that the backend lacks, with the mean share of a step that it might save."""
    target, found = _OwnKernels(context), Counter[str]()
    overhead = primitive_seconds(OPS["add"], SMALL, context)

    @functools.cache
    def time_of(signature: Signature) -> float:
        # An index of 0 is in range for any axis.
        arrays = [
            np.full(s.shape, s.dtype is not ab.int64, s.dtype.numpy) for s in signature.inputs
        ]
        handles: Any = [context.constant(array) for array in arrays]
        return seconds(lambda: context.execute(signature.op, handles, signature.attrs), context)

    for make in MODELS.values():
        with context:
            step, state = make(SCALE)
            region = ir.lower(ab.trace(step, state), target=target)
        times = {s: time_of(s.signature) for s in region.steps if s.inputs}
        for hook, saved in _savings(context, region, times, overhead).items():
            found[hook] += saved / sum(times.values()) / len(MODELS)  # type: ignore[assignment]
    return [(hook, share) for hook, share in found.most_common() if share > 0]


def _savings(
    context: ab.ImmediateContext, region: ir.Region, times: dict[ir.Step, float], overhead: float
) -> dict[str, float]:
    saved: dict[str, float] = defaultdict(float)
    if any(choose(region) for choose in context.executor_choosers().values()):
        return saved  # Machine code calls none of the backend's kernels.
    # A fused kernel still does the products, and its slowest other pass.
    passes: dict[tuple[str, Any], list[float]] = defaultdict(list)
    for step, time in times.items():
        if step.part_of and step.op is not OPS["matmul"]:
            passes[step.part_of.name, step.source].append(time)
    for (name, _), each in passes.items():
        saved[f"a kernel for `{name}`"] += sum(each) - max(each)
    if context.executor(None) is not None:
        return saved

    for step, time in times.items():
        producers = [x.producer for x in step.inputs if x.producer in times]
        is_fusible = step.op.elementwise and any(p and p.op.elementwise for p in producers)
        saved[_COMPILER] += time if is_fusible else min(time, overhead)
        if step.op.updates and context.buffers is None:
            saved["`buffers`, to update in place"] += max(time - overhead, 0)
        is_bias = step.op is OPS["add"] and any(p and p.op is OPS["matmul"] for p in producers)
        if is_bias and ("matmul", "add") not in context.fusions:
            saved["`fusions`, for `matmul` and `add`"] += time
    return saved
