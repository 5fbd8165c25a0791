"""What the suite tells the author of a backend that is half written, or wrong."""

import inspect
import json
import re

import numpy as np
import pytest

import abstract_api as ab
from abstract_api.backend import OPS, EagerContext, KernelTable, Tier, dtypes
from abstract_conformance._checks.collection import collect
from abstract_conformance._checks.verdicts import Status
from abstract_conformance._runner.report import Report
from abstract_conformance._runner.selection import matcher
from abstract_numpy._buffers import NumpyBuffers
from abstract_numpy._context import NumpyContext
from abstract_numpy._kernels import KERNELS

PRIMITIVES = sorted(op.name for op in OPS.values() if op.tier is Tier.PRIMITIVE)
FLOAT32 = frozenset([ab.float32])
LEAST = FLOAT32 | {ab.bool, ab.int64}


class Plain(EagerContext):
    from_numpy = to_numpy = staticmethod(np.asarray)
    guard = NumpyContext.guard


def backend(names, own=(), held=LEAST, kind=Plain, kernel_dtypes=dtypes.ALL_DTYPES):
    table = KernelTable()
    table.specialize(*names, dtypes=kernel_dtypes)(KERNELS.find)
    table.add(dict(own))
    return kind("half", table, held)


def report(context, names):
    wanted = matcher(names) if isinstance(names, str) else set(names).__contains__
    return Report(context, [(check, check.run()) for check in collect(context, wanted)])


def result(context, name):
    return report(context, [name]).results[0][1]


def off_by_one(op):
    def specialize(signature, context):
        kernel = KERNELS.find(signature, context)
        flip = np.logical_not if signature.outputs[0].dtype is ab.bool else lambda y: y + 1
        return lambda *xs: np.asarray(flip(kernel(*xs)))

    context = backend([])
    context._kernels.specialize(op)(specialize)
    return context


@pytest.mark.parametrize("op", PRIMITIVES)
def test_a_kernel_passes_or_fails_with_no_other(op):
    name = f"{op}-{'int64' if op.startswith('bitwise') else 'float32'}-eager"
    assert result(backend([op]), name).status is Status.PASSED
    wrong = result(off_by_one(op), name)
    assert (wrong.status, wrong.culprit) == (Status.FAILED, op)
    assert op in {need.op for need in result(backend([]), name).needs}


def test_one_kernel_of_a_capability_declares_it_and_the_rest_are_then_missing():
    context = backend([*PRIMITIVES, "det"])
    assert context.capabilities == {"linalg"}
    assert result(context, "cholesky-float32-eager").needs == {("cholesky", "float32")}


def test_kernels_are_judged_without_bool_and_int64_which_are_asked_for_once():
    five = ["astype", "concat", "full", "sum", "update_slice"]
    names = [f"{op}-{d}-eager" for op in [*five, "less"] for d in ("bool", "int64", "float32")]
    found = report(backend(five, held=FLOAT32, kernel_dtypes=FLOAT32), names)
    assert found.kernels == {op: {ab.float32: {Status.PASSED}} for op in five}
    assert found.describe_gaps().count("Add bool and int64") == 1
    assert not found.faults


@pytest.mark.parametrize("name", ["softmax-float32-eager", "matmul-float32-gradient"])
def test_a_blocked_check_lists_all_that_it_needs_and_no_more(name):
    needs = {need.op for need in result(backend([]), name).needs}
    assert len(needs) > 3
    assert result(backend(needs), name).status is Status.PASSED
    for op in needs:
        assert result(backend(set(PRIMITIVES) - {op}), name).detail == f"needs {op}"


def test_the_most_needed_primitive_is_first():
    names = [f"{op}-float32-eager" for op in ("sin", "multiply", "square", "add")]
    found = report(backend(["add"]), names)
    rows = [(item.op, item.needed_by, item.unblocked) for item in found.missing]
    assert rows == [("multiply", 2, 2), ("sin", 1, 3)]


def test_a_primitive_that_lacks_some_dtypes_is_named_with_them():
    context = backend(["add"], kernel_dtypes=FLOAT32)
    names = [f"{op}-{d}-eager" for op in ("add", "maximum") for d in ("bool", "int64", "float32")]
    text = report(context, names).describe_gaps()
    assert "  add for bool, int64\n" in text
    assert "  maximum\n" in text


@pytest.mark.parametrize("name", ["rfft-float32-eager", "det-float32-eager", "add-int8-eager"])
def test_what_is_optional_is_unsupported_and_not_blocked(name):
    assert result(backend(PRIMITIVES), name).status is Status.UNSUPPORTED


def test_an_error_that_only_reads_like_a_missing_kernel_is_a_failure():
    def exp(x):
        raise ab.errors.UnsupportedError("exp on float32: half has no kernel for it")

    assert result(backend([], {"exp": exp}), "exp-float32-eager").status is Status.FAILED


def raises(x):
    return x.no_such_method()


def widens(x):
    return np.exp(x.astype("f8"))


def flattens(x):
    return np.exp(x).reshape(-1)


def forgets(x):
    np.exp(x)


def overwrites(x):
    return np.exp(x, out=x)


@pytest.mark.parametrize(
    ("kernel", "phrase", "offset"),
    [
        (raises, "AttributeError", 1),
        (widens, "of float64[], not float32[]", 0),
        (flattens, "of float32[1], not float32[]", 0),
        (forgets, "returned NoneType", 0),
        (overwrites, "wrote to an input", 0),
    ],
)
def test_failures_are_listed_once_under_the_kernel_and_its_line(kernel, phrase, offset):
    names = [f"{op}-float32-{m}" for op in ("exp", "softmax", "sin") for m in ("eager", "traced")]
    found = report(backend(PRIMITIVES, {"exp": kernel}), names)
    assert [fault.culprit for fault in found.faults] == ["exp"]
    text = found.describe_faults()
    assert (text.count("FAILED"), text.count("more failed through exp")) == (1, 1)
    assert phrase in text
    assert f"{__file__}:{inspect.getsourcelines(kernel)[1] + offset}:" in text


def test_a_conversion_that_raises_is_one_fault():
    class Broken(Plain):
        def from_numpy(self, array):
            raise OSError("no driver")

    found = report(backend(["add"], kind=Broken), "add-float32 or exp-float32 or a_call")
    assert [fault.culprit for fault in found.faults] == ["from_numpy and to_numpy"]
    assert 'raise OSError("no driver")' in found.describe_faults()


def test_a_composite_kernel_may_not_return_its_input_where_arrays_are_written():
    own = {"ceil": lambda x: x}
    assert result(backend([], own), "ceil-int64-eager").status is Status.PASSED
    found = result(backend([], own, kind=NumpyContext), "ceil-int64-eager")
    assert "shares memory with an input" in found.detail


@pytest.mark.parametrize(
    ("method", "wrong", "caught_by"),
    [
        ("is_exclusive", lambda self, x: True, "buffers_call a_write_to"),
        ("into", lambda self, use: lambda x, *ys, out: np.copyto(x, out) or x, "a_compiled"),
        ("empty", lambda self, spec: np.empty(spec.shape), "buffers_fill"),
        ("into", lambda self, use: lambda *xs, out: KERNELS.find(use, None)(*xs), "buffers_fill"),
        ("in_place", lambda self, use: KERNELS.find(use, None), "a_write_to"),
    ],
)
def test_wrong_buffers_are_caught(method, wrong, caught_by):
    context = NumpyContext("wrong", KERNELS)
    context.buffers = type("Wrong", (NumpyBuffers,), {method: wrong})()
    for name in caught_by.split():
        assert report(context, name).counts == {Status.FAILED: 1}


PLUGIN = """
import functools
import numpy as np
from abstract_api.backend import Backend, EagerContext, KernelTable, dtypes, hookimpl

ABSTRACT_API_VERSION = 1
kernels = KernelTable()
kernels.add({"add": np.add, "exp": lambda x: x.exp()})

class Acme(EagerContext):
    from_numpy = to_numpy = staticmethod(np.asarray)

@hookimpl
def abstract_api_backends():
    return [Backend("acme", functools.cache(lambda _: Acme("acme", kernels, {dtypes.float32})))]
"""


def test_the_command_fails_on_blocked_checks_and_says_what_to_write(install, python, tmp_path):
    install("acme", PLUGIN)
    command = "-m", "abstract_api", "conformance", "acme", "--json", "out.json", "-k"
    assert re.search(r"\d+ +\d+  sinh\n", python(*command, "sinh-float32", status=1))
    text = python(*command, "exp-float32 or softmax-float32", status=1)
    assert re.search(r"^exp +FAIL", text, re.MULTILINE)
    assert (text.count("FAILED"), text.count("plugin_acme.py:8:")) == (1, 1)
    assert len(text.splitlines()) < 60
    data = json.loads((tmp_path / "out.json").read_text())
    assert data["kernels"] == {"exp": {"float32": "failed"}}
    assert [fault["culprit"] for fault in data["faults"]] == ["exp"]
    assert {"max", "sum"} <= {item["op"] for item in data["missing"]}
    assert data["blocked"] == sum(check["status"] == "blocked" for check in data["checks"]) > 0


def test_under_pytest_the_report_is_short(install, python, tmp_path):
    install("acme", PLUGIN)
    (tmp_path / "test_acme.py").write_text(
        "from abstract_conformance import BackendSuite\n"
        "from abstract_conformance._samples.sample import GENERATORS\n"
        "for op in set(GENERATORS) - {'exp', 'sin'}: del GENERATORS[op]\n"
        "class TestAcme(BackendSuite): backend = 'acme'\n"
    )
    arguments = "-m", "pytest", "-q", "-k", "float32 and not model_", "test_acme.py"
    text = python(*arguments, status=1, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert re.search(r"2 failed, \d+ skipped.* 1 error", text)
    assert re.search(r"\d+ +\d+  sin\n", text)
    assert len(text.splitlines()) < 70
