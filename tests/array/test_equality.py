"""A dtype or a device equals whatever else names it."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab
from abstract_api.backend import dtypes

NAMES = [dtype.name for dtype in dtypes.in_order(dtypes.ALL_DTYPES)]


def numpy_type(name):
    return getattr(ml_dtypes if name == "bfloat16" else np, name)


@pytest.mark.parametrize(
    "spell",
    [str, numpy_type, lambda name: np.dtype(numpy_type(name)), lambda name: getattr(torch, name)],
)
def test_a_dtype_equals_its_own_spellings_and_no_other(spell):
    for ours in NAMES:
        for theirs in NAMES:
            a, b, same = getattr(ab, ours), spell(theirs), ours == theirs
            assert [a == b, b == a, a in [b], b in (a,)] == [same] * 4
            assert [a != b, b != a] == [not same] * 2


def test_other_names_of_dtypes():
    assert ab.float32 == "f4" == ab.float32 != "f8"
    assert ab.float64 == "double" and ab.int64 == np.longlong  # noqa: PT018
    for kind in bool, int, float, complex:
        assert ab.asarray(1, dtype=kind).dtype == kind
    for other in None, "auto", "", object, np.floating, np.longdouble, np.dtype("U1"), 32:
        assert ab.float32 != other != ab.float64


def test_a_dtype_is_found_among_numpys_as_a_key():
    assert {np.dtype("f4"): "single", np.dtype("f8"): "double"}[ab.ones(1).dtype] == "single"
    assert np.ones(1).dtype in {ab.float64}
    assert pickle.loads(pickle.dumps({ab.bfloat16})) == {ab.bfloat16}


def test_jit_tells_a_dtype_from_what_it_equals():
    f = ab.jit(lambda x, dtype: x + isinstance(dtype, ab.DType))
    assert [f(ab.zeros(()), d).item() for d in (ab.float32, np.dtype("f4"), "float32")] == [1, 0, 0]


def test_a_device_equals_its_names(device):
    x = ab.ones(1)
    assert x.device == device.name == x.device
    assert x.device in {device.name}
    for other in "graph", "numpy:7", "torch:cuda:99", "nowhere", None, ab.parallel([device]):
        assert x.device != other
    assert (x.device == "numpy") is (device.name == "numpy")


def test_a_torch_device_has_more_names():
    x = ab.ones(1, device="torch")
    assert x.device == "torch"
    assert x.device == ab.to_native(x).device != ab.context("numpy")
    assert x.device != torch.device("meta")
