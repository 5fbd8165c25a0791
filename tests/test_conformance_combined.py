"""The suite reaches a backend's fusions and pairings, and fails the wrong ones."""

import numpy as np
import pytest
from faulty_backend import backend_with

import abstract_api as ab
from abstract_conformance._checks import collect
from abstract_conformance._verdicts import Status


def result_of(name, kernels=(), **hooks):
    context = backend_with({ab.bool, ab.int64, ab.float32}, **dict(kernels))
    vars(context).update(hooks)
    (check,) = collect(context, f"{name}-interface-traced".__eq__)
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
}


@pytest.mark.parametrize("fault", FUSIONS)
def test_a_wrong_fusion_is_caught(fault):
    ops, right, wrong = FUSIONS[fault]
    assert fusing(*ops.split(), right) == (Status.PASSED, "", frozenset(), None)
    assert fusing(*ops.split(), wrong).status is Status.FAILED


def test_an_elementwise_op_is_fused_with_every_sample_of_the_next():
    def status(axis_of):
        def fusion(first, second, position):
            return lambda a, b: softmax(a * b, axis_of(second))

        name, fusions = "fusion_of_multiply_and_softmax", {("multiply", "softmax"): fusion}
        return result_of(name, {"softmax": softmax}, fusions=fusions).status

    assert status(lambda signature: signature.params["axis"]) is Status.PASSED
    assert status(lambda signature: -1) is Status.FAILED


@pytest.mark.parametrize("ops", ["less softmax", "matmul ad", "einsum add"])
def test_a_fusion_that_no_program_reaches_does_not_pass(ops):
    assert fusing(*ops.split(), None).status is Status.UNSUPPORTED


def test_a_fusion_that_always_declines_does_not_pass():
    fusions = {("exp", "sin"): lambda first, second, position: None}
    result = result_of("fusion_of_exp_and_sin", fusions=fusions)
    assert result.status is Status.UNSUPPORTED
    assert "declined" in result.detail


def test_a_failure_prints_a_program_that_compiles_both_ops(python):
    detail = fusing("matmul", "add", in_place).detail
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
    assert len(checks) == len(context.fusions) + len(context.pairings) > 0
