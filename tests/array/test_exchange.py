import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab

pytestmark = pytest.mark.usefixtures("device")


class Foreign:
    """An array of a library that speaks only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "consume", [np.from_dlpack, lambda x: torch.from_dlpack(x), ab.from_dlpack]
)
@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (lambda x: x[::-1], [3j, 2j, 1j]),
        (lambda x: x[::-1][:1], [3j]),
        (lambda x: x[1], 2j),
        (lambda x: x[:0], []),
        (ab.conj, [-1j, -2j, -3j]),
        (lambda x: ab.imag(ab.conj(x)), [-1, -2, -3]),
        (lambda x: ab.broadcast_to(x[0], (2,)), [1j, 1j]),
    ],
)
def test_any_view_is_exported_with_its_value(consume, view, expected):
    assert consume(view(ab.asarray([1j, 2j, 3j]))).tolist() == expected


def test_an_export_shares_memory_unless_a_copy_is_asked_for():
    x = ab.arange(3)
    assert np.shares_memory(np.from_dlpack(x), np.asarray(x))
    assert not np.shares_memory(np.from_dlpack(x, copy=True), np.asarray(x))


@pytest.mark.parametrize("wrap", [lambda a: a, Foreign])
def test_an_import_takes_any_strides_and_borrows_where_it_can(wrap, device):
    data = np.arange(3)
    reversed_, borrowed, own = (
        ab.from_dlpack(wrap(a), copy=c) for a, c in [(data[::-1], None), (data, None), (data, True)]
    )
    assert (reversed_.tolist(), reversed_.device) == ([2, 1, 0], device)
    data[0] = 7
    assert (borrowed.tolist(), own.tolist()) == ([7, 1, 2], [0, 1, 2])


def test_torchs_lazy_conjugate_and_bfloat16_come_across():
    z = torch.tensor([1 + 2j]).conj()
    assert (ab.from_dlpack(z).tolist(), ab.asarray(z.imag).tolist()) == ([1 - 2j], [-2])
    half = ab.from_dlpack(torch.tensor([1.5], dtype=torch.bfloat16))
    assert (half.tolist(), half.dtype) == ([1.5], ab.bfloat16)


def test_a_gradient_is_not_dropped_in_either_direction():
    with pytest.raises(ab.errors.ArgumentError, match="detach"):
        ab.from_dlpack(torch.ones(1, requires_grad=True))
    with pytest.raises(ab.errors.TracingError, match="stop_gradient"):
        ab.grad(torch.from_dlpack)(1.0)


def test_torchs_global_settings_change_nothing_and_are_not_changed(mode):
    x = ab.full((2, 2), 1 + 2**-12)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.device("meta"):
            product = mode(lambda x: x @ ab.eye(2))(x)
            assert torch.is_autocast_enabled("cpu")
        assert torch.get_default_dtype() is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(np.asarray(product), np.asarray(x), strict=True)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_the_choice_of_tf32_is_left_to_the_user(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        ab.jit(ab.matmul)(ab.eye(2), ab.eye(2))
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
