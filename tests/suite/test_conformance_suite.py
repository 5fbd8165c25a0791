"""The suite itself: that it covers every op, and that it can fail."""

import inspect
from collections import Counter

import numpy as np
import pytest
from faulty_backend import backend_with

import abstract_api as ab
from abstract_api.backend import OPS, Tier, dtypes
from abstract_conformance._checks.collection import collect
from abstract_conformance._checks.verdicts import Status
from abstract_conformance._runner import running
from abstract_conformance._runner.selection import matcher, sampled
from abstract_conformance._samples.sample import GENERATORS, dtypes_of, samples_of
from abstract_numpy._context import NumpyContext
from abstract_numpy._kernels import KERNELS


def results(context, expression):
    return [check.run() for check in collect(context, matcher(expression))]


def test_every_op_has_samples():
    # A move involves two backends and an effect needs Python, so the interface checks cover them.
    # A rank has no one value to expect, and takes no kernel.
    assert set(OPS) - set(GENERATORS) == {"to_device", "debug_print", "callback", "rank"}


def test_every_array_function_has_samples():
    code = " ".join(
        s.code for name in GENERATORS for d in dtypes_of(name)[-3:] for s in samples_of(name, d)
    )
    functions = {
        prefix + name
        for prefix, module in [("ab.", ab), ("ab.linalg.", ab.linalg), ("ab.fft.", ab.fft)]
        for name, f in vars(module).items()
        if inspect.isfunction(f)
        and not name.startswith("_")
        and getattr(module, "__all__", [name]).count(name)
        and (module is ab or name not in vars(ab))
        and inspect.unwrap(f)
        .__globals__["__name__"]
        .startswith(("abstract_api._array", "abstract_api.linalg", "abstract_api.fft"))
    }
    not_on_values = (
        "broadcast_shapes can_cast finfo iinfo isdtype result_type synchronize to_device to_native"
    )
    assert {name for name in functions if f"{name}(" not in code} == {
        f"ab.{name}" for name in not_on_values.split()
    }


@pytest.mark.parametrize("op", sorted(GENERATORS.keys() & OPS.keys()))
def test_the_samples_of_an_op_use_it(op):
    used = set()
    for sample in [
        s
        for dtype in {ab.bool, ab.int32, ab.float32, ab.complex64} & set(dtypes_of(op))
        for s in samples_of(op, dtype)
    ]:
        if not sample.raises and sample.traceable:
            function = ab.trace(sample.function, *sample.inputs.values())
            used |= {node.type for node in function.operations}
    assert op in used


def test_the_set_of_primitives_is_closed():
    primitives = """full iota astype bitcast
        add subtract multiply divide floor_divide remainder pow negative abs maximum minimum
        floor round exp expm1 log log1p log2 log10 sqrt erf erfc hypot
        sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
        equal less less_equal where
        bitwise_and bitwise_or bitwise_xor bitwise_invert bitwise_left_shift bitwise_right_shift
        reshape permute_dims broadcast_to concat slice update_slice
        gather scatter scatter_add scatter_max
        sum prod max min argmax argmin cumulative_sum cumulative_prod
        argsort searchsorted matmul"""
    assert {op.name for op in OPS.values() if op.tier is Tier.PRIMITIVE} == set(primitives.split())


def overwrite(x):
    return np.negative(x, out=x) if isinstance(x, np.ndarray) else -x


def lose_duplicates(x, updates, *indices):
    result = np.array(x)
    result[indices] += updates
    return result


def first_write_wins(x, updates, *indices):
    result = np.array(x)
    indices = np.broadcast_arrays(*indices)
    for i in reversed(list(np.ndindex(indices[0].shape))):
        result[tuple(index[i] for index in indices)] = updates[i]
    return result


def warn(x):
    with np.errstate(all="warn"):
        return np.log(x)


def unstable(x, axis):
    return x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, kind="stable")


FAULTS = {
    "off by 0.1%": ("exp-float32", lambda x: np.exp(x) * np.float32(1.001)),
    "off by a few ULP": ("add-float64", lambda a, b: (a + b) * (1 + 5e-16)),
    "lower precision": ("tanh-float64", lambda x: np.tanh(x.astype("f4")).astype("f8")),
    "naive expm1": ("expm1-float32", lambda x: np.exp(x) - 1),
    "naive hypot": ("hypot-float32", lambda a, b: np.sqrt(a * a + b * b)),
    "dropped NaN": ("maximum-float32", np.fmax),
    "dropped NaN in a reduction": ("max-float32", lambda x, **k: np.fmax.reduce(x, **k)),
    "lost sign of zero": ("negative-float32", lambda x: 0 - x),
    "mutated input": ("negative-int32", overwrite),
    "wrong dtype": ("sqrt-float32", lambda x: np.sqrt(x.astype("f8"))),
    "wrong shape": ("sum-int64", lambda x, axis, keepdims: np.sum(x, axis)),
    "empty axis means all": ("sum-int64", lambda x, axis, **k: np.sum(x, axis or None, **k)),
    "16-bit accumulation": ("sum-float16", lambda x, **k: np.add.reduce(x, **k)),
    "unstable sort": ("argsort-int32", unstable),
    "lost duplicate update": ("scatter_add-float32", lose_duplicates),
    "first write wins": ("scatter-int32", first_write_wins),
    "wrapped index": ("gather-int32", lambda x, *i: x[tuple(map(np.mod, i, x.shape))]),
    "truncating remainder": ("remainder-int32", np.fmod),
    "halves away from zero": ("round-float32", lambda x: np.trunc(x + np.copysign(0.5, x))),
    "wrapping cast": ("astype-float32", lambda x, dtype: x.astype(dtype.numpy)),
    "shift count masked": ("bitwise_left_shift-int32", lambda a, b: a << (b & 31)),
    "strides ignored": ("reshape-int32", lambda x, shape: x.ravel("K").reshape(shape)),
    "input returned": ("floor-int32", lambda x: x),
    "16-bit running sum": ("cumulative_sum-float16", np.cumsum),
    "early overflow": ("cosh-float32", lambda x: (np.exp(x) + np.exp(-x)) / 2),
    "a warning": ("log-float32", warn),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_backend_is_caught(fault):
    name, kernel = FAULTS[fault]

    def status(kernels):
        checks = collect(backend_with(**kernels), f"{name}-eager".__eq__)
        return [check.run().status for check in checks]

    assert status({}) == [Status.PASSED]
    assert status({name.split("-")[0]: kernel}) == [Status.FAILED]


def test_a_wrong_gradient_is_caught(monkeypatch):
    monkeypatch.setattr(OPS["sin"], "vjp", lambda step, g: [g * ab.cos(step.inputs[0]) * 1.001])
    assert {r.status for r in results("numpy", "sin-float32-gradient and not asin")} == {
        Status.FAILED
    }


@pytest.mark.parametrize(
    ("op", "rule", "wrong"),
    [
        ("sin", "jvp", lambda step, t: [t * ab.cos(step.inputs[0]) * 1.001]),
        ("sin", "batch", lambda lanes: ab.sin(ab.flip(lanes.inputs[0], axis=0))),
        ("subtract", "batch", lambda lanes: ab.subtract(*lanes.inputs)),
        ("cumulative_sum", "batch", lambda lanes: lanes.again(*lanes.inputs)),
    ],
)
def test_a_wrong_forward_or_batching_rule_is_caught(monkeypatch, op, rule, wrong):
    (check,) = collect("numpy", f"{op}-float32-{rule.replace('batch', 'vmap')}".__eq__)
    assert check.run().status is Status.PASSED
    monkeypatch.setattr(OPS[op], rule, wrong)
    assert check.run().status is Status.FAILED


def test_an_executor_is_checked_on_request():
    context = backend_with()
    context.executors = {
        "honest": lambda program: program.run,
        "doubling": lambda program: lambda *xs: tuple(2 * y for y in program.run(*xs)),
    }
    wanted = matcher("floor_divide-float32 and not large and not native")
    honest, doubling = (check.run() for check in collect(context, wanted, executors=True))
    assert (honest.status, doubling.status) == (Status.PASSED, Status.FAILED)
    assert "executor='doubling'" in doubling.detail
    assert {check.mode for check in collect(context, wanted)}.isdisjoint(context.executors)


def test_a_failure_prints_a_program_that_reproduces_it(python):
    (result,) = results(backend_with(cosh=np.sinh), "cosh-float32-eager and not acosh")
    program = result.detail.split("\n\n")[1].replace("'faulty'", "'numpy'")
    assert "dtype=float32" in python("-c", f"if True:\n{program}")


def test_many_checks_are_shared_among_processes(monkeypatch):
    monkeypatch.setattr(running, "_CHECKS_PER_WORKER", 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # Only this process has the fault, so a pass shows that others ran the checks.
    monkeypatch.setattr(OPS["sin"], "jvp", None)
    monkeypatch.setattr(OPS["sin"], "vjp", None)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1}, raising=False)
    request = running.Request("numpy", "sin-float32")
    found = [result.status for _, result in running.results_of(request, running.selected(request))]
    assert found == [Status.PASSED] * len(collect("numpy", matcher("sin-float32")))


def test_a_dtype_that_a_backend_lacks_is_unsupported_not_failed():
    context = backend_with(dtypes.ALL_DTYPES - {ab.float64})
    assert {r.status for r in results(context, "tanh-float64")} == {Status.UNSUPPORTED}
    assert {r.status for r in results(context, "tanh-float32")} == {Status.PASSED}


@pytest.mark.parametrize(
    ("expression", "matches"),
    [("add", True), ("ADD and not eager", False), ("(sum or add-int8) and eager", True)],
)
def test_checks_are_selected_by_words(expression, matches):
    assert matcher(expression)("add-int8-eager") is matches


@pytest.mark.parametrize("expression", ["add and", "add sum", "(add", "add(sum)", "()"])
def test_a_malformed_selection_is_refused(expression):
    with pytest.raises(ab.errors.ArgumentError):
        matcher(expression)


def test_a_sample_is_seeded_and_meets_every_subject_before_any_twice():
    checks = collect("numpy", matcher("interface or sin"))
    subjects = {check.subject for check in checks}
    size = len(subjects) + 5
    sample = sampled(checks, size, 1)
    met = Counter(check.subject for check in sample)
    assert (len(sample), set(met), max(met.values())) == (size, subjects, 2)
    assert sampled(checks, size, 1) == sample != sampled(checks, size, 2)
    assert sampled(checks, 10**6, 1) == checks
    with pytest.raises(ab.errors.ArgumentError, match="at least 1; got 0"):
        sampled(checks, 0, 1)


def test_a_capability_that_a_backend_lacks_is_refused_and_unsupported():
    context = NumpyContext("plain", KERNELS, capabilities=["fft"])
    assert {r.status for r in results(context, "rfft-float32")} == {Status.PASSED}
    assert Status.FAILED not in {r.status for r in results(context, "det-float32")}
    with pytest.raises(ab.errors.UnsupportedError, match="does not support linalg"):
        ab.linalg.det(ab.eye(2, device=context))


def test_a_known_failure_needs_a_reason_and_fails_if_it_passes():
    context = backend_with(cosh=np.sinh)
    context.known_failures = {"*cosh-float32-eager": "the vendor's library is off"}
    passing, failing = results(context, "cosh-float32-eager")
    assert passing.status is Status.FAILED
    assert (failing.status, failing.detail) == (Status.KNOWN, "the vendor's library is off")
    with pytest.raises(ab.errors.ArgumentError, match="reason"):
        collect("numpy", known_failures={"*": ""})


@pytest.mark.parametrize(
    ("declared", "below", "status"),
    [(False, 1, Status.FAILED), (True, 1, Status.PASSED), (True, 2, Status.FAILED)],
)
def test_a_backend_may_flush_only_subnormals_and_only_if_it_says_so(declared, below, status):
    def multiply(a, b):
        product = np.multiply(a, b)
        return np.where(np.abs(product) < below * np.finfo("f").tiny, product * 0, product)

    context = backend_with(multiply=multiply)
    context.flushes_subnormals = declared
    (check,) = collect(context, lambda name: name == "multiply-float32-eager")
    assert check.run().status is status
