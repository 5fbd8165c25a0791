"""The code paths for a GPU, as far as they can be run without one."""

import numpy as np
import pytest
import torch

import abstract_api as ab
from abstract_conformance._checks import Status, collect
from abstract_conformance._samples import GENERATORS, dtypes_of, samples_of
from abstract_torch._context import TorchContext

META = TorchContext(torch.device("meta"))


@pytest.mark.parametrize(
    "op", sorted(GENERATORS.keys() - {"nonzero", "unique", "cond", "while_loop"})
)
def test_kernels_stay_on_their_device_and_never_read_from_it(op):
    # A tensor on the meta device has no data, so a host read raises. Those four need one.
    checked = 0
    for dtype in {ab.bool, ab.float32, ab.int32, ab.uint64, ab.complex64} & set(dtypes_of(op)):
        for sample in samples_of(op, dtype):
            if not sample.raises and sample.traceable:
                with META:
                    result = sample.function(*map(ab.asarray, sample.inputs.values()))
                assert result.handle.native.device.type == "meta"
                assert result.handle.native.shape == sample.expected.shape
                checked += 1
    assert checked


@pytest.fixture
def as_gpu():
    """A context that takes the paths meant for a GPU, on the CPU."""
    context = TorchContext(torch.device("cpu"))
    context.on_host = False
    return context


def test_the_kernels_meant_for_a_gpu_conform(as_gpu):
    checks = collect(
        as_gpu, lambda name: name.startswith(("gather", "scatter", "matmul")) and "int32" in name
    )
    assert checks
    assert {check.run() for check in checks} == {(Status.PASSED, "")}


def test_on_a_gpu_a_bad_index_raises_at_the_next_read_and_only_once(as_gpu):
    x = ab.arange(3, device=as_gpu)
    y = x[np.array([7])] + 1
    with pytest.raises(ab.errors.IndexingError, match="earlier op"):
        y.tolist()
    assert x[np.array([-1])].tolist() == [2]
