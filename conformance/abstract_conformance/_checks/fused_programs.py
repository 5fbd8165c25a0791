"""Programs that reach a backend's `fusions` and `pairings`, which no single op does.

They are made from the ops' own samples, so a backend may combine any ops. Each must give under
`jit` what it gives op by op, where the kernels are held to exact values by the other checks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

import abstract_api as ab
from abstract_api.backend import DType, dtypes as dt
from abstract_conformance._checks import modes
from abstract_conformance._samples.chained import chained
from abstract_conformance._samples.inputs import unless_half
from abstract_conformance._samples.sample import (
    Sample,
    evaluate,
    floating_inputs,
    returning,
    traceable_samples,
)

_FUSION, _PAIRING = "fusion_of_", "pairing_of_"
PREFIXES = _FUSION, _PAIRING
"""How the names of these checks begin."""


@dataclass(frozen=True)
class Hook:
    """One of a backend's fusions or pairings: `function` stands at `key` in its `table`."""

    name: str
    table: str
    key: Hashable
    function: modes.Function
    ops: tuple[str, str]
    condition: str
    """What the compiler needs of the ops, besides their kernels."""
    source: Callable[[DType], list[Sample]]

    @property
    def rule(self) -> str:
        """The conditions under which the compiler asks the hook."""
        return f"the backend has its own kernels for {' and '.join(self.ops)}, and {self.condition}"

    def programs(self, dtype: DType) -> list[Sample]:
        """The programs that may reach the hook."""
        return list(map(_jitted, self.source(dtype)))

    @contextmanager
    def watched(self, host: ab.ImmediateContext) -> Iterator[list[object]]:
        """Record what the hook returns, since a check that reached no kernel has shown nothing."""
        answers: list[object] = []

        def watching(*arguments: object) -> object:
            answers.append(answer := self.function(*arguments))
            return answer

        with mock.patch.object(host, self.table, {**getattr(host, self.table), self.key: watching}):
            yield answers


def hooks_of(host: ab.ImmediateContext) -> Iterator[Hook]:
    """The backend's fusions and pairings."""
    for ops, fusion in host.fusions.items():
        yield Hook(
            name=_FUSION + "_and_".join(ops),
            table="fusions",
            key=ops,
            function=fusion,
            ops=ops,
            condition="the first has one result and cannot raise",
            source=functools.partial(chained, *ops),
        )
    for op, pairing in host.pairings.items():
        yield Hook(
            name=_PAIRING + op,
            table="pairings",
            key=op,
            function=pairing,
            ops=(op, f"{op}_backward"),
            condition="the second takes a gradient and then the inputs of the first",
            source=functools.partial(_paired, op),
        )


def _paired(op: str, dtype: DType) -> list[Sample]:
    """Programs that need both the result of `op` and its gradients."""
    programs = []
    for sample in traceable_samples(op, dtype):
        varied = ", ".join(floating_inputs(sample))
        if varied and sample.dtype in dt.FLOATING:
            code = f"with_gradients(lambda {varied}: {sample.code}, {varied})"
            imports = f"{sample.imports}\nfrom {__name__} import with_gradients".strip()
            programs.append(replace(sample, code=code, imports=imports, signed_zeros=False))
    return programs


def with_gradients(f: modes.Function, *inputs: ab.Tensor) -> ab.Tensor:
    """The result of `f` and two sets of its gradients, in one vector. What is saved serves both."""
    y, pull = ab.vjp(f, *inputs)
    gradients = [gradient for seed in (1, 2) for gradient in pull(_cotangent(y, seed))]
    # Which elements of a gradient a NaN reaches is up to the kernel. That it reaches one is not.
    is_finite = ab.all(ab.isfinite(y))
    gradients = [ab.where(is_finite | ab.all(ab.isfinite(g)), g, ab.nan) for g in gradients]
    return ab.concat([ab.astype(part, y.dtype) for part in (y, *gradients)], axis=None)


def _cotangent(y: ab.Tensor, seed: int) -> ab.Tensor:
    """Seeded values. With `ordinary`, `jit` would guard the thousands of arrays in its cache."""
    real, imag = np.random.default_rng(seed).uniform(-2, 2, (2, *y.shape))
    return ab.asarray(np.array(real + 1j * imag if y.dtype in dt.COMPLEX else real, y.dtype.numpy))


def as_op_by_op(target: modes.Target, sample: Sample) -> None:
    """Compiled, on contiguous, strided and reversed inputs."""
    try:
        with ab.disable_jit(), target.host:
            result = evaluate(sample)
    except ab.errors.IndexingError as error:
        modes.eager(target, replace(sample, reference=type(error)))
        return
    expected = np.array(result)
    sizes = np.abs(expected.astype(np.complex128))
    held = replace(
        sample,
        reference=returning(expected),
        dtype=result.dtype,
        # Either side may be off by the ops' tolerances, and one is spared a rounding between them.
        ulps=2 * sample.ulps + unless_half(result.dtype, 2),
        scale=float(sizes.max(initial=sample.scale, where=np.isfinite(sizes))),
    )
    modes.on_each_layout(target, held, _compiled(sample))


def _compiled(program: Sample) -> modes.Function:
    """The function that a jitted program calls. One trace then serves all of the layouts."""
    callee = program.code.removesuffix(f"({', '.join(program.inputs)})")
    return replace(program, code=callee, inputs={}).function()  # type: ignore[return-value]


def _jitted(sample: Sample) -> Sample:
    names = ", ".join(sample.inputs)
    code = f"ab.jit(lambda {names}: {sample.code})({names})"
    return replace(sample, code=code, reference=None, fresh=False)
