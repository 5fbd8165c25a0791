"""The list of checks for a backend, and running one."""

from __future__ import annotations

import enum
import functools
import textwrap
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import abstract_api as ab
from abstract_api.backend import OPS, DType, EagerContext, Tier, dtypes as dt
from abstract_api.rtti import cast, isa
from abstract_conformance import _modes, _ops  # noqa: F401 - _ops registers the samples
from abstract_conformance._interfaces import INTERFACE_CHECKS, Workbench
from abstract_conformance._modes import Target
from abstract_conformance._samples import GENERATORS, Sample, dtypes_of, samples_of


class Status(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"


class Result(NamedTuple):
    status: Status
    detail: str = ""


@dataclass(frozen=True)
class Check:
    """An op on one dtype in one mode, or a rule of the interfaces in one mode."""

    subject: str
    dtype: DType | None
    mode: str
    body: Callable[[], Result | None]

    @property
    def name(self) -> str:
        return f"{self.subject}-{self.dtype or 'interface'}-{self.mode}"

    def run(self) -> Result:
        """Run the check. A warning fails it."""
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                return self.body() or Result(Status.PASSED)
            except Exception as error:
                return Result(Status.FAILED, _describe(error))


def _describe(error: Exception) -> str:
    return str(error) if type(error) is AssertionError else f"{type(error).__name__}: {error}"


def collect(
    backend: str | ab.AbstractContext, wanted: Callable[[str], bool] = lambda name: True
) -> list[Check]:
    """The checks of a backend, given by name or as an eager context, whose names are `wanted`."""
    context = ab.context(backend)
    traces = isa(context, ab.TracingContext)
    host = cast(ab.context("numpy") if traces else context, ab.ImmediateContext)
    target = Target(str(backend), host, traces)
    return [*(c for c in _interface_checks(target) if wanted(c.name)), *_op_checks(target, wanted)]


def _interface_checks(target: Target) -> Iterator[Check]:
    def body(rule: Callable[[Workbench], None], traced: bool) -> None:
        rule(Workbench(target, traced))

    for rule, modes in INTERFACE_CHECKS:
        for mode in modes:
            if mode == "traced" or not target.traces:
                yield Check(
                    rule.__name__, None, mode, functools.partial(body, rule, mode == "traced")
                )


def _op_checks(target: Target, wanted: Callable[[str], bool]) -> Iterator[Check]:
    for op in sorted(GENERATORS):
        modes = [_modes.traced, _modes.symbolic, _modes.gradient]
        if not target.traces:
            modes.insert(0, _modes.eager)
            if OPS[op].tier is Tier.COMPOSITE and isa(target.host, EagerContext):
                modes.append(_modes.decomposed)
        for dtype in dtypes_of(op):
            for mode in modes:
                if not wanted(f"{op}-{dtype}-{mode.__name__}"):
                    continue
                if chosen := [s for s in samples_of(op, dtype) if _modes.applies(mode, s)]:
                    body = functools.partial(_run_samples, target, mode, chosen)
                    yield Check(op, dtype, mode.__name__, body)


def _run_samples(
    target: Target, mode: Callable[[Target, Sample], None], chosen: list[Sample]
) -> Result | None:
    lacking: set[DType] = set()
    ran = False
    for sample in chosen:
        used = {dt.as_dtype(x.dtype) for x in sample.inputs.values()} | {sample.dtype or dt.bool}
        try:
            if used <= target.host.dtypes:
                mode(target, sample)
                ran = True
            else:
                lacking |= used - target.host.dtypes
                with _modes.raising(ab.errors.UnsupportedError), target.host:
                    sample.function(*map(ab.asarray, sample.inputs.values()))
        except Exception as error:
            snippet = textwrap.indent(sample.snippet(target.host.name), "    ")
            return Result(Status.FAILED, f"{sample.code}: {_describe(error)}\n\n{snippet}")
    names = ", ".join(sorted(map(str, lacking)))
    return None if ran else Result(Status.UNSUPPORTED, f"{target.host.name} lacks {names}")
