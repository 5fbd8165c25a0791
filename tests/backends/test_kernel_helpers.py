"""What `abstract_api.backend` gives the author of kernels. The suite checks the values in full."""

import numpy as np
import pytest

import abstract_api as ab
from abstract_api.backend import OPS, KernelTable, TensorSpec, Tier, dtypes, host_kernel


def use(name, dtype, /, **attrs):
    op = OPS[name]
    specs = [TensorSpec((1,), dtype)] * len(op.inputs)
    if name == "where":
        specs[0] = TensorSpec((1,), ab.bool)
    return op.resolve(tuple(specs), op.bind(attrs))


def test_functions_are_added_under_their_own_names_for_the_given_dtypes():
    table = KernelTable()
    table.add_from(np, "exp  log", dtypes.WIDE)
    assert table.find(use("exp", ab.float32), None) is np.exp
    assert table.find(use("log", ab.complex64), None) is np.log
    assert table.find(use("exp", ab.float16), None) is None


def test_a_name_that_the_module_lacks_is_refused_and_nothing_is_added():
    table = KernelTable()
    with pytest.raises(ab.errors.ArgumentError, match="numpy has no function named erf, erfc"):
        table.add_from(np, "exp erf erfc")
    assert table.find(use("exp", ab.float32), None) is None


def test_every_elementwise_primitive_has_a_host_kernel_of_the_right_dtype():
    names = {name for name, op in OPS.items() if op.elementwise and op.tier is Tier.PRIMITIVE}
    for name in names - {"astype"}:
        signature = use(name, ab.int32 if name.startswith("bitwise") else ab.float32)
        with np.errstate(all="ignore"):
            result = host_kernel(signature)(*[np.ones(1, x.dtype.numpy) for x in signature.inputs])
        assert result.dtype == signature.outputs[0].dtype.numpy, name


@pytest.mark.parametrize(
    "signature",
    [
        use("exp", ab.bfloat16),
        use("log1p", ab.complex64),
        use("sigmoid", ab.float32),
        use("matmul", ab.float32),
        use("astype", ab.float32, dtype=ab.int8),
    ],
    ids=lambda signature: signature.op.name,
)
def test_there_is_no_host_kernel_for_the_rest(signature):
    assert host_kernel(signature) is None
