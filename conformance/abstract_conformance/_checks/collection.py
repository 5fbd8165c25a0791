"""The list of checks for a backend, and running one."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import itertools
import textwrap
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import abstract_api as ab
from abstract_api.backend import OPS, DType, EagerContext, Tier, dtypes as dt
from abstract_api.rtti import cast, isa
from abstract_conformance._checks import (
    buffers,  # noqa: F401 - it registers checks
    derivatives,
    fused_programs,
    in_use,  # noqa: F401 - likewise
    models,
    modes,
)
from abstract_conformance._checks.executors import CHAINS, in_one_graph, programs, why_unusable
from abstract_conformance._checks.interfaces import INTERFACE_CHECKS, Workbench
from abstract_conformance._checks.locations import defined_at
from abstract_conformance._checks.modes import Target
from abstract_conformance._checks.parallel_parts import readers_of
from abstract_conformance._checks.probe import REQUIRED_DTYPES, Need, Probe
from abstract_conformance._checks.verdicts import (
    Result,
    Status,
    blocked,
    judge,
    judge_executor,
    rehearse,
)
from abstract_conformance._checks.watch import WATCH
from abstract_conformance._samples import large, small  # noqa: F401 - they register samples
from abstract_conformance._samples.large_sample import large_dtypes_of, large_samples_of
from abstract_conformance._samples.models import MODELS
from abstract_conformance._samples.sample import (
    GENERATORS,
    Sample,
    dtypes_of,
    evaluate,
    floating_inputs,
    load_plugin_samples,
    samples_of,
    traceable_samples,
)


@dataclass(frozen=True)
class Check:
    """An op on one dtype in one mode, or a rule of the interfaces in one mode."""

    subject: str
    dtype: DType | None
    mode: str
    body: Callable[[], Result]
    known_failure: str | None = None
    may_compile: bool = False
    """Whether it may take minutes."""

    @property
    def name(self) -> str:
        return f"{self.subject}-{self.dtype or 'interface'}-{self.mode}"

    def run(self) -> Result:
        """Run the check. A warning fails it, and so does passing when it is known to fail."""
        started, WATCH.worst_ulps, WATCH.program = time.perf_counter(), None, ""
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            result = self.settled(self.body())
        # A decomposition's error is not one that a user of this backend would see.
        ulps = None if self.mode == "decomposed" else WATCH.worst_ulps
        return result._replace(ulps=ulps, seconds=time.perf_counter() - started)

    def settled(self, result: Result) -> Result:
        """`result`, in the light of `known_failure`."""
        if self.known_failure is None or result.status in (Status.UNSUPPORTED, Status.BLOCKED):
            return result
        if result.status is Status.FAILED:
            return Result(Status.KNOWN, self.known_failure)
        return Result(
            Status.FAILED, f"passes, but is listed as known to fail: {self.known_failure}"
        )


def _target(backend: str | ab.AbstractContext) -> Target:
    several = isinstance(backend, str) and "," in backend
    context = ab.parallel(str(backend).split(",")) if several else ab.context(backend)
    traces = isa(context, ab.TracingContext)
    host = cast(ab.context("numpy") if traces else context, ab.ImmediateContext)
    return Target(str(backend), host, traces)


def collect(
    backend: str | ab.AbstractContext,
    wanted: Callable[[str], bool] = lambda name: True,
    known_failures: Mapping[str, str] | None = None,
    executors: bool = False,
) -> list[Check]:
    """The checks of a backend, given by name or as an eager context, whose names are `wanted`.

    Names with commas between them are a parallel context, whose checks hold for each part. With
    `executors`, the checks are instead those of every op and model under each of its executors.
    """
    target = _target(backend)
    known = {**({} if target.traces else target.host.known_failures), **(known_failures or {})}
    for pattern, reason in known.items():
        if not isinstance(reason, str) or not reason.strip():
            raise ab.errors.ArgumentError(f"the known failure {pattern!r} needs a reason")

    def reason_for(name: str) -> str | None:
        return next(
            (known[pattern] for pattern in known if fnmatch.fnmatchcase(name, pattern)), None
        )

    def checks_of(host: ab.ImmediateContext) -> list[Check]:
        one = replace(target, host=host)
        if executors:
            whole = (c for c in _model_checks(one, host.executor_names()) if wanted(c.name))
            return [replace(c, may_compile=True) for c in (*_executor_checks(one, wanted), *whole)]
        return [
            *(c for c in _interface_checks(one) if wanted(c.name)),
            *_op_checks(one, wanted),
            *(c for c in _combined_checks(one) if wanted(c.name)),
            *(c for c in _brief_executor_checks(one) if wanted(c.name)),
            *(c for c in _model_checks(one, ["eager", "traced"]) if wanted(c.name)),
        ]

    if isa(target.host, ab.ParallelContext):
        rows = zip(*map(checks_of, readers_of(target.host)), strict=True)
        checks = [replace(row[0], body=functools.partial(_in_each_part, row)) for row in rows]
    else:
        checks = checks_of(target.host)
    return [replace(check, known_failure=reason_for(check.name)) for check in checks]


def _in_each_part(checks: Sequence[Check]) -> Result:
    for part, check in enumerate(checks):
        if (result := check.body()).status is not Status.PASSED:
            return result._replace(detail=f"in part {part}: {result.detail}")
    return Result(Status.PASSED)


def _interface_checks(target: Target) -> Iterator[Check]:
    def body(rule: Callable[[Workbench], None], traced: bool) -> Result:
        return judge(target, lambda target: rule(Workbench(target, traced)))

    for rule, chosen_modes in INTERFACE_CHECKS:
        for mode in chosen_modes:
            if mode == "traced" or not target.traces:
                yield Check(
                    rule.__name__, None, mode, functools.partial(body, rule, mode == "traced")
                )


# These modes test code above the backend, so one dtype of each kind is enough.
_ALIKE_WITHIN_A_KIND = modes.symbolic, modes.vmap
# Large inputs test kernels and decompositions. Derivative and batching rules ignore size.
_FOR_LARGE_SAMPLES = modes.eager, modes.traced, modes.decomposed


def _applies(target: Target, mode: modes.Function, sample: Sample) -> bool:
    """Whether it makes sense to run this sample in this mode."""
    if sample.large:
        return mode in _FOR_LARGE_SAMPLES
    if mode in (derivatives.gradient, derivatives.jvp):
        runs = sample.traceable or not target.traces
        return (
            runs and sample.smooth and bool(floating_inputs(sample)) and sample.dtype in dt.FLOATING
        )
    if mode is modes.vmap:
        return bool(sample.inputs)
    return mode is not modes.symbolic or (sample.symbolic and sample.traceable)


def _is_primitive(op: str) -> bool:
    return op in OPS and OPS[op].tier is Tier.PRIMITIVE


def _op_checks(target: Target, wanted: Callable[[str], bool]) -> Iterator[Check]:
    load_plugin_samples()
    for op in sorted(GENERATORS):
        chosen_modes: list[modes.Function] = [
            modes.traced,
            modes.symbolic,
            modes.vmap,
            derivatives.gradient,
            derivatives.jvp,
        ]
        if not target.traces:
            chosen_modes.insert(0, modes.eager)
            if not _is_primitive(op) and isa(target.host, EagerContext):
                chosen_modes.append(modes.decomposed)
        for dtype in dtypes_of(op):
            for mode in chosen_modes:
                repeats = mode in _ALIKE_WITHIN_A_KIND and dtype not in modes.ONE_OF_EACH_KIND
                if repeats or not wanted(f"{op}-{dtype}-{mode.__name__}"):
                    continue
                if chosen := [s for s in samples_of(op, dtype) if _applies(target, mode, s)]:
                    body = functools.partial(_run_samples, target, op, dtype, mode, chosen)
                    yield Check(op, dtype, mode.__name__, body)
        for dtype in large_dtypes_of(op):
            if wanted(f"{op}-{dtype}-large"):
                yield Check(op, dtype, "large", functools.partial(_run_large, target, op, dtype))


def _run_large(target: Target, op: str, dtype: DType) -> Result:
    mode = functools.partial(modes.large, decomposes=not _is_primitive(op))
    return _run_samples(target, op, dtype, mode, list(large_samples_of(op, dtype)))


def _executor_checks(target: Target, wanted: Callable[[str], bool]) -> Iterator[Check]:
    load_plugin_samples()
    for op, executor in itertools.product(sorted(GENERATORS), target.host.executor_names()):
        for dtype in dtypes_of(op):
            if wanted(f"{op}-{dtype}-{executor}"):
                found = [s for s in samples_of(op, dtype) if s.traceable and not s.raises]
                if chosen := [s for s in found if not _lacking(target, s)]:
                    trial = functools.partial(in_one_graph, executor, chosen)
                    yield Check(op, dtype, executor, functools.partial(judge, target, trial))
        for dtype in large_dtypes_of(op):
            if wanted(f"{op}-{dtype}-large-{executor}"):
                body = functools.partial(_run_large_with, executor, target, op, dtype)
                yield Check(op, dtype, f"large-{executor}", body)


def _brief_executor_checks(target: Target) -> Iterator[Check]:
    """Two graphs for each executor: samples of every primitive and dtype, and a whole program."""

    def primitives(executor: str, target: Target) -> None:
        chosen: list[Sample] = []
        for op in filter(_is_primitive, sorted(GENERATORS)):
            found = (s for dtype in (dt.float32, dt.int64) for s in traceable_samples(op, dtype))
            chosen += itertools.islice((s for s in found if not _lacking(target, s)), 1)
        for dtype in dt.in_order(target.host.dtypes - {dt.bool}):
            found = (s for s in traceable_samples("subtract", dtype) if not _lacking(target, s))
            chosen += itertools.islice(found, 3)
        in_one_graph(executor, [*chosen, *(s for s in CHAINS if not _lacking(target, s))], target)

    def body(check: Callable[[str, Target], None], executor: str) -> Result:
        if reason := why_unusable(executor, target):
            return Result(Status.UNSUPPORTED, reason)
        WATCH.program = (
            f"    abstract-api conformance {target.name} -k executor_runs_{check.__name__}"
        )
        return _with_program(judge_executor(target, check, executor))

    for executor in () if target.traces else target.host.executor_names():
        for check in primitives, programs:
            run = functools.partial(body, check, executor)
            yield Check(f"executor_runs_{check.__name__}", None, executor, run, may_compile=True)


def _with_program(result: Result) -> Result:
    has_failed = result.status is Status.FAILED
    return result._replace(detail=f"{result.detail}\n\n{WATCH.program}") if has_failed else result


def _model_checks(target: Target, chosen_modes: Sequence[str]) -> Iterator[Check]:
    def body(name: str, mode: str) -> Result:
        WATCH.program = textwrap.indent(models.program(name, target.host.name), "    ")
        return _with_program(judge(target, functools.partial(models.run_model, name, mode)))

    for name, mode in () if target.traces else itertools.product(MODELS, chosen_modes):
        run = functools.partial(body, name, mode)
        yield Check(f"model_{name}", dt.float32, mode, run, may_compile=True)


def _run_large_with(executor: str, target: Target, op: str, dtype: DType) -> Result:
    found = [s for s in large_samples_of(op, dtype) if s.traceable and not _lacking(target, s)]
    if not found:
        return Result(Status.UNSUPPORTED, f"{target.host.name} can trace none of its large samples")
    return judge(target, functools.partial(in_one_graph, executor, found))


def _lacking(target: Target, sample: Sample) -> set[DType | str | None]:
    """The dtypes and capabilities that the sample takes, and the backend does not declare."""
    used = {sample.dtype, sample.needs, *(dt.as_dtype(x.dtype) for x in sample.inputs.values())}
    return used - {*target.host.dtypes, *REQUIRED_DTYPES, *target.host.capabilities, None}


def _combined_checks(target: Target) -> Iterator[Check]:
    for hook in () if target.traces else fused_programs.hooks_of(target.host):
        for dtype in dt.in_order(target.host.dtypes):
            body = functools.partial(_run_hook, target, hook, dtype)
            yield Check(hook.name, dtype, "traced", body)


def _run_hook(target: Target, hook: fused_programs.Hook, dtype: DType) -> Result:
    where = defined_at(hook.function)
    if unknown := [op for op in hook.ops if op not in OPS]:
        return Result(Status.FAILED, f"there is no op named {unknown[0]!r}\nin the hook: {where}")
    if not (found := hook.programs(dtype)):
        return Result(Status.UNSUPPORTED, "the samples of its ops make no program")
    with hook.watched(target.host) as answers:
        result = _run_samples(target, hook.ops[0], dtype, fused_programs.as_op_by_op, found)
    if result.status is Status.FAILED and result.culprit is None:
        line, _, rest = result.detail.partition("\n")
        note = f"expected is what it gives under ab.disable_jit()\nin the hook: {where}"
        return result._replace(detail=f"{line}\n{note}\n{rest}")
    if result.status in (Status.FAILED, Status.BLOCKED):
        return result
    if any(answer is not None for answer in answers):
        return Result(Status.PASSED)
    why = "it declined every program" if answers else f"it is asked only where {hook.rule}"
    return Result(Status.UNSUPPORTED, why)


def _run_samples(
    target: Target, op: str, dtype: DType, mode: modes.Function, chosen: list[Sample]
) -> Result:
    tests_kernel = mode is modes.eager and dtype in target.host.dtypes
    results = []
    for sample in chosen:
        if lacking := _lacking(target, sample):
            result = _refused(target, sample, lacking)
        else:
            trial = functools.partial(mode, sample=sample)
            WATCH.program = _program(target, sample) if WATCH.tell else ""
            result = judge(target, trial, op if tests_kernel else None)
        if result.status is Status.FAILED:
            program = _program(target, sample)
            return result._replace(detail=f"{sample.code}: {result.detail}\n\n{program}")
        results.append(result)
    if needs := frozenset().union(*(result.needs for result in results)):
        tested = (
            tests_kernel
            and Need(op, dtype.name) not in needs
            and any(op in _probed(target, sample).usable for sample in chosen)
        )
        return Result(Status.PASSED) if tested else blocked(needs)
    # Refusing bad input needs no kernel, so such samples alone cannot pass an unsupported op.
    valid = [result for sample, result in zip(chosen, results, strict=True) if not sample.raises]
    return min(valid or results, key=lambda result: result.status is not Status.PASSED)


def _program(target: Target, sample: Sample) -> str:
    return textwrap.indent(sample.snippet(target.host.name), "    ")


def _refused(target: Target, sample: Sample, lacking: Iterable[object]) -> Result:
    def trial(target: Target) -> None:
        with contextlib.suppress(ab.errors.UnsupportedError), target.host:
            evaluate(sample)
            raise AssertionError("expected UnsupportedError, but nothing was raised")

    if not sample.raises and (result := judge(target, trial)).status is Status.FAILED:
        return result
    names = ", ".join(sorted(map(str, lacking)))
    return Result(Status.UNSUPPORTED, f"{target.host.name} lacks {names}")


def has_kernel(backend: str | ab.AbstractContext, op: str) -> bool:
    """Whether the backend has a kernel of its own that the samples of `op` would reach."""
    target = _target(backend)
    if not isa(target.host, EagerContext) or target.traces or op not in OPS or op not in GENERATORS:
        return False
    return any(
        op in _probed(target, sample).kernels
        for dtype in dtypes_of(op)
        if dtype in target.host.dtypes | REQUIRED_DTYPES
        for sample in _valid(samples_of(op, dtype))
    )


def _valid(samples: list[Sample]) -> list[Sample]:
    """A few of the samples that give a result."""
    return [sample for sample in samples if not sample.raises][:3]


def _probed(target: Target, sample: Sample) -> Probe:
    return rehearse(target, functools.partial(modes.eager, sample=sample))[0]
