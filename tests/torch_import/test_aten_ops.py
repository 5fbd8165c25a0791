"""Our ATen functions against torch's kernels, on the samples of OpInfo."""

import random

import pytest
import torch
from torch_models import module_of, randn

import abstract_api as ab
import aten_coverage
from abstract_api.interop._aten.ops import OPS
from aten_coverage import ABOUT_MEMORY, AGREES, WRONG, direct, imported, op_infos, samples_of

aten = torch.ops.aten
X, IMAGE, MATRIX = randn(2, 3), randn(2, 4, 5, 5), randn(3, 3)
ROWS, C = torch.tensor([0, 2, 2]), randn(4, seed=1)
_, MEAN, RSTD = aten.native_layer_norm(X, [3], None, None, 1e-5)
_, GROUP_MEAN, GROUP_RSTD = aten.native_group_norm(IMAGE, C, C, 2, 4, 25, 2, 1e-5)
POOLED, INDICES = aten.max_pool2d_with_indices(IMAGE, [3, 3], [2, 2])
ALL = [True] * 3
# The core ops that no sample of OpInfo reaches: the backward ones, and overloads of others.
CALLS = {
    "_embedding_bag": (MATRIX, ROWS, torch.tensor([0, 1]), False, 1),
    "_log_softmax": (X, 0, False),
    "_softmax": (X, 1, False),
    "col2im": (randn(2, 12, 12), [5, 6], [2, 3], [2, 1], [1, 0], [2, 1]),
    "native_dropout": (X, 0.5, True),
    "native_group_norm": (IMAGE, C, C, 2, 4, 25, 2, 1e-5),
    "rand": ([2, 3],),
    "randperm": (5,),
    "sym_numel": (X,),
    "sym_size.int": (X, -1),
    "var.dim": (X, [1], False),
    "_adaptive_avg_pool2d_backward": (POOLED, IMAGE),
    "avg_pool2d_backward": (POOLED, IMAGE, [3, 3], [3, 3], [1, 1], False, True, None),
    "convolution_backward": (
        *(POOLED, IMAGE, randn(4, 2, 3, 3), [4]),
        *([2, 2], [0, 0], [1, 1], False, [0, 0], 2, ALL),
    ),
    "embedding_dense_backward": (MATRIX, ROWS, 4, 0, True),
    "max_pool2d_with_indices_backward": (POOLED, IMAGE, [3], [2], [0], [1], False, INDICES),
    "native_group_norm_backward": (IMAGE.sin(), IMAGE, GROUP_MEAN, GROUP_RSTD, C, 2, 4, 25, 2, ALL),
    "native_layer_norm_backward": (X.sin(), X, [3], MEAN, RSTD, C[:3], C[:3], ALL),
}


def test_no_core_op_is_missing():
    core = aten_coverage.core_ops()
    assert len(core) > 150
    assert [name for name in core if name not in OPS] == []


@pytest.mark.parametrize("name", CALLS)
def test_an_op_without_samples_gives_what_torch_does(name, device):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(aten, packet), overload or "default")
    expected = op(*CALLS[name])
    found = aten_coverage.call_ours(op, CALLS[name], {}, expected)
    assert aten_coverage.difference(found, expected, name) is None


def findings_of(way, names, dtypes, count, **options):
    chosen = ((name, samples_of(name, dtype, count)) for name in names for dtype in dtypes)
    return [found for name, samples in chosen if samples for found in way(name, samples, **options)]


@pytest.mark.interop
@pytest.mark.parametrize(
    ("backend", "dtypes", "count"),
    [("numpy", aten_coverage.DTYPES, 12), ("torch:cpu", ["float32", "int64"], 12)],
)
def test_every_op_agrees_with_torch_on_its_samples(backend, dtypes, count):
    with ab.context(backend):
        findings = findings_of(direct, op_infos(), dtypes, count)
    assert [found for found in findings if found.outcome == WRONG] == []
    checked = {OPS[found.subject] for found in findings if found.outcome == AGREES}
    checked |= {OPS[f"aten.{name}" + ".default" * ("." not in name)] for name in CALLS}
    wanted = [name for name in aten_coverage.core_ops() if not ABOUT_MEMORY.search(name)]
    assert [name for name in wanted if OPS[name] not in checked] == []


@pytest.mark.interop
def test_a_sample_of_ops_is_imported_with_its_gradients():
    names = ["as_strided", "resize_", *random.Random(0).sample(sorted(op_infos()), 40)]
    findings = findings_of(imported, names, ["float32"], 3, gradients=True)
    assert [found for found in findings if found.outcome == WRONG] == []
    assert sum(found.outcome == AGREES for found in findings) > 80


def test_gradients_are_torchs_where_its_decompositions_give_nan_or_another_slope():
    functional, labels = torch.nn.functional, torch.tensor([0.0, 1, 1, 0, 0.3])
    cases = [
        (torch.std, [2.0, 2]),
        (lambda x: sum(torch.std_mean(x, 0)), [2.0, 2]),
        (torch.sinc, [0, 0.3]),
        (lambda x: functional.celu(x, 2.0), [600.0, -1]),
        (functional.hardswish, [-3.0, 1, 3]),
        (functional.hardsigmoid, [-3.0, 1, 3]),
        (lambda x: functional.binary_cross_entropy(x, labels), [0, 1, 0, 1, 0.6]),
    ]
    module = module_of(lambda _, xs: sum(f(x).sum() for (f, _), x in zip(cases, xs, strict=True)))
    xs = [torch.tensor(values, requires_grad=True) for _, values in cases]
    model = ab.interop.from_torch_module(module, (xs,))
    found = ab.jit(ab.value_and_grad(model))([x.detach().numpy() for x in xs])
    expected = module(xs), torch.autograd.grad(module(xs), xs)
    for y, z in zip(ab.tree.leaves(found), ab.tree.leaves(expected), strict=True):
        torch.testing.assert_close(torch.tensor(y.tolist()), z)
