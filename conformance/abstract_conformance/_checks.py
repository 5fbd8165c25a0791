"""The list of checks for a backend, and running one."""

from __future__ import annotations

import enum
import fnmatch
import functools
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import abstract_api as ab
from abstract_api.backend import OPS, DType, EagerContext, Tier, dtypes as dt
from abstract_api.rtti import cast, isa
from abstract_conformance import _derivatives, _modes, _ops  # noqa: F401 - _ops registers the samples
from abstract_conformance._interfaces import INTERFACE_CHECKS, Workbench
from abstract_conformance._modes import Target
from abstract_conformance._samples import (
    GENERATORS,
    Sample,
    dtypes_of,
    load_plugin_samples,
    samples_of,
)


class Status(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"
    KNOWN = "known to fail"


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
    known_failure: str | None = None

    @property
    def name(self) -> str:
        return f"{self.subject}-{self.dtype or 'interface'}-{self.mode}"

    def run(self) -> Result:
        """Run the check. A warning fails it, and so does passing when it is known to fail."""
        result = self._attempt()
        if self.known_failure is None or result.status is Status.UNSUPPORTED:
            return result
        if result.status is Status.FAILED:
            return Result(Status.KNOWN, self.known_failure)
        return Result(
            Status.FAILED, f"passes, but is listed as known to fail: {self.known_failure}"
        )

    def _attempt(self) -> Result:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                return self.body() or Result(Status.PASSED)
            except Exception as error:
                return Result(Status.FAILED, _describe(error))


def _describe(error: Exception) -> str:
    return str(error) if type(error) is AssertionError else f"{type(error).__name__}: {error}"


def collect(
    backend: str | ab.AbstractContext,
    wanted: Callable[[str], bool] = lambda name: True,
    known_failures: Mapping[str, str] | None = None,
) -> list[Check]:
    """The checks of a backend, given by name or as an eager context, whose names are `wanted`."""
    context = ab.context(backend)
    traces = isa(context, ab.TracingContext)
    host = cast(ab.context("numpy") if traces else context, ab.ImmediateContext)
    target = Target(str(backend), host, traces)
    known = {**({} if traces else host.known_failures), **(known_failures or {})}
    for pattern, reason in known.items():
        if not isinstance(reason, str) or not reason.strip():
            raise ab.errors.ArgumentError(f"the known failure {pattern!r} needs a reason")

    def reason_for(name: str) -> str | None:
        return next(
            (known[pattern] for pattern in known if fnmatch.fnmatchcase(name, pattern)), None
        )

    checks = [
        *(c for c in _interface_checks(target) if wanted(c.name)),
        *_op_checks(target, wanted),
    ]
    return [replace(check, known_failure=reason_for(check.name)) for check in checks]


def _interface_checks(target: Target) -> Iterator[Check]:
    def body(rule: Callable[[Workbench], None], traced: bool) -> None:
        rule(Workbench(target, traced))

    for rule, modes in INTERFACE_CHECKS:
        for mode in modes:
            if mode == "traced" or not target.traces:
                yield Check(
                    rule.__name__, None, mode, functools.partial(body, rule, mode == "traced")
                )


# What these add to the other modes happens above the backend.
_ALIKE_WITHIN_A_KIND = _modes.symbolic, _modes.vmap


def _applies(target: Target, mode: _modes.Function, sample: Sample) -> bool:
    """Whether it makes sense to run this sample in this mode."""
    if mode in (_derivatives.gradient, _derivatives.jvp):
        has_floats = any(dt.as_dtype(x.dtype) in dt.FLOATING for x in sample.inputs.values())
        runs = sample.traceable or not target.traces
        return runs and sample.smooth and has_floats and sample.dtype in dt.FLOATING
    if mode is _modes.vmap:
        return bool(sample.inputs)
    return mode is not _modes.symbolic or (sample.symbolic and sample.traceable)


def _op_checks(target: Target, wanted: Callable[[str], bool]) -> Iterator[Check]:
    load_plugin_samples()
    for op in sorted(GENERATORS):
        modes = [
            _modes.traced,
            _modes.symbolic,
            _modes.vmap,
            _derivatives.gradient,
            _derivatives.jvp,
        ]
        if not target.traces:
            modes.insert(0, _modes.eager)
            is_primitive = op in OPS and OPS[op].tier is Tier.PRIMITIVE
            if not is_primitive and isa(target.host, EagerContext):
                modes.append(_modes.decomposed)
        for dtype in dtypes_of(op):
            for mode in modes:
                repeats = mode in _ALIKE_WITHIN_A_KIND and dtype not in _modes.ONE_OF_EACH_KIND
                if repeats or not wanted(f"{op}-{dtype}-{mode.__name__}"):
                    continue
                if chosen := [s for s in samples_of(op, dtype) if _applies(target, mode, s)]:
                    body = functools.partial(_run_samples, target, mode, chosen)
                    yield Check(op, dtype, mode.__name__, body)


def _run_samples(
    target: Target, mode: Callable[[Target, Sample], None], chosen: list[Sample]
) -> Result | None:
    lacking: set[object] = set()
    offered = {*target.host.dtypes, *target.host.capabilities, None}
    ran = False
    for sample in chosen:
        used = {sample.dtype, sample.needs, *(dt.as_dtype(x.dtype) for x in sample.inputs.values())}
        try:
            if used <= offered:
                mode(target, sample)
                ran = True
                continue
            lacking |= used - offered
            if not sample.raises:
                with _modes.raising(ab.errors.UnsupportedError), target.host:
                    sample.function(*(ab.asarray(x, copy=True) for x in sample.inputs.values()))
        except Exception as error:
            snippet = textwrap.indent(sample.snippet(target.host.name), "    ")
            return Result(Status.FAILED, f"{sample.code}: {_describe(error)}\n\n{snippet}")
    names = ", ".join(sorted(map(str, lacking)))
    return None if ran else Result(Status.UNSUPPORTED, f"{target.host.name} lacks {names}")
