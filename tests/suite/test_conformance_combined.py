"""The suite reaches a backend's fusions and pairings, and fails the wrong ones."""

import numpy as np
import pytest
from faulty_backend import backend_with

import abstract_api as ab
from abstract_conformance._checks.collection import collect
from abstract_conformance._checks.verdicts import Status
from abstract_conformance._runner.report import Report


def result_of(name, kernels=(), **hooks):
    context = backend_with({ab.bool, ab.int64, ab.float32}, **dict(kernels))
    vars(context).update(hooks)
    (check,) = collect(context, f"{name}-float32-traced".__eq__)
    return check.run()


def fusing(first, second, kernel):
    def fusion(signature, following, position):
        if signature.dtype is not ab.float32:
            return None
        return lambda *arrays: np.asarray(kernel(position, *arrays))

    return result_of(f"fusion_of_{first}_and_{second}", fusions={(first, second): fusion})


def product(a, b):
    return (a.astype("f8") @ b.astype("f8")).astype("f4")


def in_place(position, a, b, c):
    y = np.array(product(a, b))
    y += c
    return y


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


FUSIONS = {
    "position ignored": (
        "matmul subtract",
        lambda position, a, b, c: c - product(a, b) if position else product(a, b) - c,
        lambda position, a, b, c: product(a, b) - c,
    ),
    "larger operand": ("matmul add", lambda position, a, b, c: product(a, b) + c, in_place),
    "bias of the last axis assumed": (
        "matmul add",
        lambda position, a, b, c: product(a, b) + c,
        lambda position, a, b, c: product(a, b) + (c.ravel() if c.shape[1:] == (1,) else c),
    ),
    "strides ignored": (
        "negative exp",
        lambda position, x: np.exp(-x),
        lambda position, x: np.exp(-x.ravel("K").reshape(x.shape)),
    ),
    "dropped NaN": (
        "matmul relu",
        lambda position, a, b: np.maximum(product(a, b), 0),
        lambda position, a, b: np.fmax(product(a, b), 0),
    ),
    "NaN dropped from the other operand": (
        "matmul add",
        lambda position, a, b, c: product(a, b) + c,
        lambda position, a, b, c: product(a, b) + np.where(np.isnan(c), 0, c),
    ),
    "sign of zero": (
        "subtract negative",
        lambda position, a, b: -(a - b),
        lambda position, a, b: b - a,
    ),
}


@pytest.mark.parametrize("fault", FUSIONS)
def test_a_wrong_fusion_is_caught(fault):
    ops, right, wrong = FUSIONS[fault]
    assert fusing(*ops.split(), right)[:4] == (Status.PASSED, "", frozenset(), None)
    assert fusing(*ops.split(), wrong).status is Status.FAILED


def test_an_elementwise_op_is_fused_with_every_sample_of_the_next():
    def status(axis_of):
        def fusion(first, second, position):
            return lambda a, b: softmax(a * b, axis_of(second))

        name, fusions = "fusion_of_multiply_and_softmax", {("multiply", "softmax"): fusion}
        return result_of(name, {"softmax": softmax}, fusions=fusions).status

    assert status(lambda signature: signature.params["axis"]) is Status.PASSED
    assert status(lambda signature: -1) is Status.FAILED


def summing(first, terms, total=np.sum):
    """The status of a fusion with `sum` that adds in float64, so more exactly than op by op."""

    def fusion(signature, following, position):
        axis, keepdims = following.params["axis"], following.params["keepdims"]

        def kernel(*arrays):
            wide = np.asarray(terms(signature, *arrays), "f8")
            return np.asarray(total(wide, axis, keepdims=keepdims), "f4")

        return kernel if signature.dtype is following.dtype is ab.float32 else None

    return result_of(f"fusion_of_{first}_and_sum", fusions={(first, "sum"): fusion}).status


def test_operands_are_broadcast_before_a_reduction():
    def repeated(signature, a, b):
        shape = signature.outputs[0].shape
        return np.resize(a, shape) * np.resize(b, shape)

    assert summing("multiply", lambda signature, a, b: a * b) is Status.PASSED
    assert summing("multiply", repeated) is Status.FAILED


def test_a_nan_reaches_a_reduction():
    assert summing("exp", lambda signature, x: np.exp(x)) is Status.PASSED
    assert summing("exp", lambda signature, x: np.exp(x), np.nansum) is Status.FAILED


def test_a_sum_that_cancels_may_be_more_exact_than_op_by_op():
    assert summing("slice", lambda signature, x: x[signature.params["key"]]) is Status.PASSED


@pytest.mark.parametrize(("ops", "unknown"), [("matmul ad", "ad"), ("einsum add", "einsum")])
def test_a_fusion_that_names_no_op_fails(ops, unknown):
    result = fusing(*ops.split(), None)
    assert result.status is Status.FAILED
    assert f"there is no op named '{unknown}'" in result.detail


def test_a_hook_that_gives_no_kernel_does_not_pass_and_is_listed_with_the_reason():
    def declining(*signatures):
        return None

    context = backend_with({ab.bool, ab.int64, ab.float32})
    context.fusions = {
        ("exp", "sin"): declining,
        ("exp", "cos"): lambda first, second, position: lambda x: np.asarray(np.cos(np.exp(x))),
        ("gather", "sin"): declining,
        ("qr", "bitwise_invert"): declining,
    }
    context.pairings = {"softmax": declining}
    checks = collect(context, lambda name: name.startswith(("fusion_of", "pairing_of")))
    report = Report("faulty", [(check, check.run()) for check in checks])
    listed = dict(line.split(": ")[1:] for line in report.describe_unused().splitlines())
    assert listed.pop("fusion_of_exp_and_sin") == "it declined every program"
    assert listed.pop("fusion_of_gather_and_sin").endswith("has one result and cannot raise")
    assert listed.pop("fusion_of_qr_and_bitwise_invert").endswith("make no program")
    assert listed.pop("pairing_of_softmax").endswith("then the inputs of the first")
    assert not listed


def test_a_failure_prints_a_program_that_compiles_both_ops(python):
    detail = fusing("matmul", "add", in_place).detail
    assert len(detail) < 1500
    assert "ab.disable_jit()" in detail
    assert f"in the hook: {__file__}" in detail
    program = detail.split("\n\n")[1].replace("'faulty'", "'numpy'")
    assert "ab.jit(" in program
    assert "dtype=float32" in python("-c", f"if True:\n{program}")


def scale_of(x, eps):
    return 1 / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


def rms_norm_backward(g, x, weight, scale):
    unit, h = x * scale, g * weight
    by_x = (h - unit * np.mean(h * unit, -1, keepdims=True)) * scale
    return by_x, np.sum(g * unit, tuple(range(x.ndim - 1)))


def pairing_rms_norm(saved_from=lambda scale: scale, after_use=lambda saved: None, factor=1):
    def pairing(forward, backward):
        def saving(x, weight):
            scale = scale_of(x, forward.params["eps"])
            return x * scale * weight * factor, saved_from(scale)

        def pulling(y, scale, *inputs):
            gradients = rms_norm_backward(*inputs, scale)
            after_use(scale)
            return gradients

        return saving, pulling

    kernels = {
        "rms_norm": lambda x, weight, eps: x * scale_of(x, eps) * weight,
        "rms_norm_backward": lambda g, x, w, eps: rms_norm_backward(g, x, w, scale_of(x, eps)),
    }
    return result_of("pairing_of_rms_norm", kernels, pairings={"rms_norm": pairing})


@pytest.mark.parametrize(
    "fault",
    [{"saved_from": np.square}, {"after_use": lambda saved: saved.fill(0)}, {"factor": 1.001}],
    ids=["wrong statistic", "serves only once", "wrong result"],
)
def test_a_wrong_pairing_is_caught(fault):
    assert pairing_rms_norm().status is Status.PASSED
    assert pairing_rms_norm(**fault).status is Status.FAILED


def test_each_fusion_and_pairing_of_torch_has_a_check():
    context = ab.context("torch:cpu")
    checks = collect(context, lambda name: name.startswith(("fusion_of", "pairing_of")))
    assert len({c.subject for c in checks}) == len(context.fusions) + len(context.pairings) > 0
