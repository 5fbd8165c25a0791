"""The suite catches a backend that is broken in use, and spares one that only gives views."""

from pathlib import Path

import lazy_backend
import numpy as np
import pytest
from faulty_backend import backend_with

import abstract_api as ab
from abstract_api.backend import OPS, EagerContext, KernelTable
from abstract_conformance._checks.collection import collect
from abstract_conformance._checks.verdicts import Status
from abstract_conformance._checks.watch import CONVERSIONS
from abstract_conformance._runner.report import Report
from abstract_conformance._runner.selection import matcher
from abstract_numpy._kernels import KERNELS


def report(context, expression):
    return Report(context, [(c, c.run()) for c in collect(context, matcher(expression))])


@pytest.mark.parametrize("rule", ["in_any_thread", "after_synchronize", "no_more_memory"])
def test_a_lazy_backend_needs_the_hook(rule, python):
    """In a new process, where no memory that other tests have freed can hide growth."""
    program = f"""if True:
        import sys; sys.path.append({str(Path(lazy_backend.__file__).parent)!r})
        from lazy_backend import Evaluating, Forgetful
        from abstract_conformance._checks.collection import collect
        for context in Evaluating(), Forgetful():
            checks = collect(context, lambda name: {rule!r} in name)
            print(*{{check.run().status.value for check in checks}})"""
    assert python("-c", program).split() == ["passed", "failed"]


def update_slice(x, updates, key):
    if updates.shape == x.shape and all(
        k in (slice(0, n, 1), slice(None)) for k, n in zip(key, x.shape, strict=False)
    ):
        return updates
    result = np.array(x)
    result[key] = updates
    return result


class Immutable(EagerContext):
    from_numpy = to_numpy = staticmethod(np.asarray)
    guard = staticmethod(ab.context("numpy").guard)


def immutable(kind=Immutable, **kernels):
    table = KernelTable()
    table.specialize(*(name for name, op in OPS.items() if not op.decomposition))(KERNELS.find)
    table.add(kernels)
    return kind("immutable", table)


def test_a_backend_that_is_never_written_to_may_give_views():
    context = immutable(
        update_slice=update_slice, concat=lambda *xs, axis: np.concat(xs, axis) if xs[1:] else xs[0]
    )
    found = report(
        context, "float32-eager and (update_slice or concat or all_ or copy or broadcast)"
    )
    assert set(found.counts) == {Status.PASSED}
    owner = np.zeros(3)
    copied = ab.asarray(ab.asarray(owner, device=context), copy=True)
    owner[0] = 1
    assert copied.tolist() == [0, 0, 0]


def test_where_arrays_are_written_a_view_is_blamed_on_its_kernel():
    context = immutable(update_slice=update_slice)
    context.buffers = backend_with().buffers
    (fault,) = report(context, "float32-eager and (update_slice or all_ or broadcast)").faults
    assert (fault.culprit, fault.failures[0][0].subject) == ("update_slice", "update_slice")
    assert len(fault.failures) > 1


@pytest.mark.parametrize(
    "convert",
    [
        np.ascontiguousarray,  # It makes a 0-d array a vector.
        lambda x: np.asarray(x) if x.size else np.zeros(0, x.dtype),
        lambda x: x + np.zeros((), x.dtype),  # It loses the sign of -0.0.
        lambda x: x.ravel("K").reshape(x.shape),
        lambda x: np.nan_to_num(x).astype(x.dtype),
    ],
)
def test_a_fault_in_a_conversion_is_one_fault(convert):
    kind = type(
        "Broken", (Immutable,), {"from_numpy": staticmethod(lambda x: np.asarray(convert(x)))}
    )
    found = report(immutable(kind), "float32-eager and (exp or sum or max or slice) and not large")
    assert [fault.culprit for fault in found.faults] == [CONVERSIONS]
    assert len(found.faults[0].failures) == found.counts[Status.FAILED] > 1
    assert not found.is_unfinished


def test_every_executor_is_checked():
    context = backend_with()
    context.executors = {
        "honest": lambda program: program.run,
        "doubling": lambda program: lambda *xs: tuple(y + y for y in program.run(*xs)),
        "scribbling": lambda program: lambda *xs: _then_zeroed(program, xs),
        "narrow": lambda program: lambda *xs: program.run(*map(_narrowed, xs)),
        "careless": lambda program: lambda *xs: _or_zeros(program, xs),
    }
    results = report(context, "executor_ and not native").results
    assert [check.name for check, result in results if result.status is not Status.PASSED] == [
        "executor_runs_primitives-interface-doubling",
        "executor_runs_programs-interface-doubling",
        "executor_runs_primitives-interface-scribbling",
        "executor_runs_primitives-interface-narrow",
        "executor_runs_programs-interface-careless",
    ]


def _then_zeroed(program, arrays):
    results = tuple(map(np.array, program.run(*arrays)))
    for x in arrays:
        if x.dtype == np.float32:
            x[...] = 0
    return results


def _narrowed(x):
    return x.astype(np.float32).astype(float) if x.dtype == float else x


def _or_zeros(program, arrays):
    try:
        return program.run(*arrays)
    except IndexError:
        return tuple(np.zeros(y.shape, y.dtype.numpy) for y in program.outputs)


def test_the_models_catch_what_small_samples_miss():
    def matmul(a, b):
        return (a.astype(float) @ b * (1.01 if a.shape[-1] in (12, 16) else 1)).astype(a.dtype)

    found = report(immutable(matmul=matmul), "model_mlp or model_decoding or matmul-float32-eager")
    assert found.counts == {Status.PASSED: 1, Status.FAILED: 4}
    assert [fault.culprit for fault in found.faults] == ["matmul"]


def test_a_models_failure_comes_with_a_program(python):
    ((_, result),) = report(immutable(tanh=np.sin), "model_mlp-float32-eager").results
    program = result.detail.split("\n\n")[1].replace("'immutable'", "'torch'")
    assert python("-c", f"if True:\n{program}").strip()


def test_the_worst_error_is_measured():
    def exp(x):
        exact = np.exp(x.astype(float)).astype(x.dtype)
        return np.where((x > 0) & (x < 9), np.nextafter(np.nextafter(exact, 0), 0), exact)

    results = report(immutable(exp=exp), "exp-float32-eager and not log").results
    assert [(result.status, result.ulps) for _, result in results] == [(Status.PASSED, 2)]
