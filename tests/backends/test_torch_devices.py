"""The code paths for a GPU, as far as they can be run without one."""

import numpy as np
import pytest
import torch
from model_steps import STEPS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import abstract_api as ab
from abstract_conformance._checks.collection import collect
from abstract_conformance._checks.verdicts import Status
from abstract_conformance._samples.sample import GENERATORS, dtypes_of, samples_of
from abstract_torch._context import TorchContext

# On CUDA these check their input on the host, though they have no need to on the meta device.
CHECK_ON_HOST = ("linalg_", "_linalg_", "one_hot", "multinomial", "histc", "_assert")


@pytest.fixture(autouse=True, scope="module")
def _adam_on_meta():
    """torch has no kernel there for a rate that is a tensor. The op only writes to its inputs."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("_fused_adam_", "_fused_adamw_"):
            library.impl(f"{name}.tensor_lr", lambda *_, **__: None, "Meta")
        yield


def meta():
    """A fresh context. One that has indexed holds an error flag, which no later test could read."""
    return TorchContext(torch.device("meta"))


class Stalls(TorchDispatchMode):
    """Lists the aten ops that would make the host wait for a GPU, or copy data to it."""

    def __init__(self):
        super().__init__()
        self.found, self.count = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if name.startswith(("index_put", "_index_put")) or name == "index":
            # A mask is first turned into positions, and a 0-d index is read.
            waits = any(i is not None and (i.dtype is torch.bool or not i.ndim) for i in args[1])
        else:
            is_solver = (
                name.startswith(CHECK_ON_HOST) and name != "linalg_vector_norm"
            )  # a reduction
            waits = is_solver or {
                torch.Tag.data_dependent_output,
                torch.Tag.dynamic_output_shape,
            } & set(op.tags)
        result = op(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)]
        if waits or name == "lift_fresh" or not all(x.is_meta for x in tensors):
            self.found.append(name)
        self.count += 1
        return result


@pytest.mark.parametrize(
    "stall",
    [
        lambda x: x + ab.to_native(ab.asarray([1.0], device=meta())),
        lambda x: x.index_put((x > 0,), x[0]),
        lambda x: torch.linalg.cholesky(x[None]),
    ],
)
def test_stalls_are_noticed(stall):
    x = torch.ones(1, device="meta")
    with Stalls() as stalls:
        stall(x)
    assert stalls.found


@pytest.mark.parametrize("make", STEPS)
def test_a_jitted_step_neither_waits_for_the_device_nor_copies_to_it(make, monkeypatch):
    with meta():
        step, state, batch = make()
        step = ab.jit(step)
        state, _ = step(state, *batch)
        # On the meta device, these reach no dispatch mode.
        for name in "tensor", "as_tensor", "asarray", "from_numpy":
            monkeypatch.setattr(torch, name, lambda *_, **__: pytest.fail("made from host data"))
        with Stalls() as stalls:
            step(state, *batch)
    assert stalls.count
    assert stalls.found == []


# Values decide their shapes, or how many steps they take.
READ_VALUES = {
    "nonzero",
    "unique",
    "cond",
    "while_loop",
    "expm",
    "betainc",
    "gammainc",
    "gammaincc",
}


@pytest.mark.parametrize("op", sorted(GENERATORS.keys() - READ_VALUES))
def test_kernels_stay_on_their_device_and_never_read_from_it(op):
    # A tensor on the meta device has no data, so a host read raises.
    context, checked = meta(), 0
    for dtype in {ab.bool, ab.float32, ab.int32, ab.uint64, ab.complex64} & set(dtypes_of(op)):
        for sample in samples_of(op, dtype):
            if not sample.raises and sample.traceable:
                with context:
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


def test_the_integer_kernels_meant_for_a_gpu_conform(as_gpu):
    checks = collect(
        as_gpu, lambda name: name.startswith(("gather", "scatter", "matmul")) and "int32" in name
    )
    assert checks
    assert {check.run()[:2] for check in checks} == {(Status.PASSED, "")}


def test_on_a_gpu_a_bad_index_raises_at_the_next_read_and_only_once(as_gpu):
    x = ab.arange(3, device=as_gpu)
    y = x[np.array([7])] + 1
    with pytest.raises(ab.errors.IndexingError, match="earlier op"):
        y.tolist()
    assert x[np.array([-1])].tolist() == [2]
