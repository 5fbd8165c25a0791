"""Exchange with JAX, and independence from its settings."""

import doctest
import re
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import abstract_api as ab
from abstract_api.backend import dtypes
from abstract_api.errors import BackendError, DTypeError, TracingError
from abstract_api.rtti import isa
from abstract_jax._context import JaxContext, JaxTensorHandle

pytestmark = pytest.mark.usefixtures("device")


def test_a_jax_array_is_adopted_and_given_back(device):
    array = jax.device_put(np.float32([1, 2]), jax.devices("cpu")[0])
    x = ab.asarray(array)
    assert x.device is device is ab.context("jax:cpu:0")
    assert ab.to_native(x).unsafe_buffer_pointer() == array.unsafe_buffer_pointer()
    assert isinstance(ab.to_native(x + x), jax.Array)
    assert (ab.asarray(jnp.asarray(1.5)) * x).tolist() == [1.5, 3]  # JAX calls that one weak.


def donate(array):
    with warnings.catch_warnings(action="ignore"):
        jax.jit(jnp.negative, donate_argnums=0)(array).block_until_ready()


@pytest.mark.parametrize("spend", [donate, lambda array: array.delete()], ids=["donate", "delete"])
def test_a_tensor_outlives_the_array_that_it_was_adopted_from_or_exported_as(spend):
    array = jnp.arange(100_000.0) + 1
    adopted, computed = ab.asarray(array), ab.arange(100_000.0) + 1
    spend(array)
    spend(ab.to_native(computed))
    jax.block_until_ready([jnp.zeros(100_000) - i for i in range(8)])  # These reuse freed memory.
    for x in adopted, computed:
        np.testing.assert_array_equal(x + 0, np.arange(1, 100_001))


@pytest.mark.parametrize("dtype", dtypes.in_order(dtypes.ALL_DTYPES), ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)], ids=str)
def test_every_dtype_goes_out_and_back(dtype, shape, device):
    values = np.ones(shape, dtype.numpy)
    back = ab.asarray(ab.to_native(ab.asarray(values)))
    assert back.device is device
    np.testing.assert_array_equal(np.asarray(back), values, strict=True)


def test_it_has_kinds_of_its_own(device):
    assert isa(device, JaxContext)
    assert isa(device, ab.ImmediateContext)
    assert isa(ab.ones(1).handle, JaxTensorHandle)
    assert not isa(ab.context("numpy"), JaxContext)
    assert not isa(ab.ones(1, device="numpy").handle, JaxTensorHandle)


def test_what_cannot_be_adopted_is_refused():
    with pytest.raises(TracingError, match=r"ab\.jit"):
        jax.jit(ab.asarray)(1.0)
    with pytest.raises(DTypeError, match="key"):
        ab.asarray(jax.random.key(0))
    (deleted := jnp.ones(3)).delete()
    with pytest.raises(BackendError, match="deleted"):
        ab.asarray(deleted)
    with pytest.raises(BackendError, match=r"no device 'abacus'.*'cpu'"):
        ab.context("jax:abacus")


def test_ops_inside_a_trace_of_the_users_give_values():
    def constant():
        return np.asarray(ab.jit(lambda x: x * 3)(ab.asarray([1.0, 2.0]) + 1))

    with jax.checking_leaks():
        assert jax.jit(lambda x: x + constant())(1.0).tolist() == [7, 10]


SETTINGS = [
    ("enable_x64", False),
    ("enable_x64", True),
    ("numpy_rank_promotion", "raise"),
    ("numpy_dtype_promotion", "strict"),
    ("default_matmul_precision", "bfloat16"),
    ("debug_nans", True),
    ("debug_infs", True),
    ("disable_jit", True),
    ("transfer_guard", "disallow"),
]


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_the_users_settings_change_nothing_and_are_left_alone(setting, mode):
    def f(n, x):
        total, _ = ab.scan(lambda total, row: (total + row, None), n[0], n)
        return total + 2**40, (x @ x.mT)[0, 0], x // x[0], ab.log(-x[0, :2] * ab.arange(2))

    size = 2 + SETTINGS.index(setting)  # New shapes are compiled anew.
    with getattr(jax, setting[0])(setting[1]):
        before = dict(jax.config.values)
        x = ab.asarray(np.full((2, size), 1 + 2**-20))
        total, product, ones, logs = mode(f)(ab.asarray(np.full(size, 2**41)), x)
        assert total.item() == (size + 1) * 2**41 + 2**40
        assert product.item() == size * (1 + 2**-20) ** 2
        assert ones.tolist() == [[1] * size] * 2
        np.testing.assert_array_equal(np.asarray(logs), [-np.inf, np.nan])
        assert dict(jax.config.values) == before


def test_jax_is_imported_only_when_it_is_used():
    program = (
        "import sys, abstract_api as ab, abstract_jax; ab.ones(1) + 1; print('jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_the_manual_runs():
    page = Path(__file__).parents[3] / "docs/guide/jax.md"
    code = "\n".join(re.findall(r"^```pycon.*\n((?s:.*?))^```", page.read_text("utf-8"), re.M))
    test = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted
    assert not failed
