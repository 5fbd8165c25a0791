import numpy as np
import pytest
from faulty_backend import backend_with

import abstract_api as ab


def model(x):
    y = ab.exp(x)
    z = ab.sqrt(y - 1)
    return ab.sum(ab.sin(z))


def line(offset):
    return f"test_numerical_debugging.py:{model.__code__.co_firstlineno + offset}"


def test_compare_finds_that_backends_agree(mode):
    result = ab.compare(mode(ab.grad(model)), np.float32([0.5, 1, -1]), on=["numpy", "torch"])
    assert result
    assert "agree" in str(result)


def test_compare_names_the_first_op_that_differs_with_its_size_and_line(mode):
    faulty = backend_with(sqrt=lambda x: np.sqrt(x) + np.float32(0.25))
    result = ab.compare(mode(model), ab.asarray([0.5, 1]), on=["numpy", "torch", faulty])
    assert not result
    assert (result.op, result.difference) == ("sqrt", pytest.approx(0.25))
    assert f"numpy and faulty first differ in sqrt at {result.source}: by 0.25" in str(result)
    assert str(result.source).endswith(line(2))


def test_compare_looks_into_the_backward_pass(mode):
    result = ab.compare(mode(ab.grad(model)), ab.ones(1), on=["numpy", backend_with(cos=np.sin)])
    assert result.op == "cos"
    assert f"{line(3)}, in the gradient of sin" in str(result)


def test_compare_holds_integers_and_nan_exactly():
    off_by_one = backend_with(negative=lambda x: 1 - x, maximum=np.fmax)
    assert ab.compare(ab.negative, ab.asarray(2**62), on=["numpy", off_by_one]).difference == 1
    assert not ab.compare(ab.maximum, ab.asarray(ab.nan), 1, on=["numpy", off_by_one])


def test_compare_leaves_the_arguments_alone():
    x = ab.zeros(2)
    assert ab.compare(lambda x: x.__iadd__(1), x)
    assert x.tolist() == [0, 0]


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    "wrap", [ab.grad, lambda f: ab.jit(ab.grad(f)), lambda f: ab.grad(ab.jit(f))]
)
def test_debug_nans_names_the_op_and_line_forward_and_backward(wrap):
    with (
        pytest.raises(ab.errors.NaNError, match=rf"sqrt.*{line(2)}; its inputs had none"),
        ab.debug_nans(),
    ):
        wrap(model)(ab.asarray([-1.0]))
    # The square root is finite at 0, but its gradient is 0 / 0.
    f = wrap(lambda x: model(x) * 0)
    with (
        pytest.raises(ab.errors.NaNError, match=f"{line(2)}, in the gradient of sqrt"),
        ab.debug_nans(),
    ):
        f(ab.zeros(1))
    assert ab.isnan(f(ab.zeros(1)))


def test_debug_nans_changes_nothing_else(device, mode):
    x = ab.ones(2)
    with ab.debug_nans():
        x += mode(ab.grad(ab.std))(x) + mode(ab.grad(ab.logsumexp))(x)
    assert x.tolist() == [1.5, 1.5]


@pytest.mark.parametrize(
    "f",
    [
        ab.linalg.eig,
        ab.linalg.eigh,
        ab.linalg.svd,
        ab.linalg.qr,
        lambda x: 2 * ab.sum(x - ab.mean(x)),
    ],
)
def test_compare_raises_no_alarm_over_signs_or_cancellation(f):
    result = ab.compare(f, np.random.default_rng(0).normal(size=(30, 30)).astype("float32"))
    assert result, str(result)


def test_compare_sees_plain_results_and_other_paths():
    assert ab.compare(lambda x: len(x.device.name), ab.ones(1)).op == "the result"
    result = ab.compare(lambda x: x + 1 if x.device.name == "numpy" else x * 2, ab.ones(1))
    assert "different paths, at multiply" in str(result)
