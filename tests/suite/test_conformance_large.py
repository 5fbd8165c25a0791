"""The large samples: that they catch what the small ones cannot, and that GPU paths pass them."""

import gc
import math

import numpy as np
import pytest
import torch
from cuda_stand_in import LikeCuda, gpu_paths
from faulty_backend import backend_with

import abstract_api as ab
from abstract_conformance._checks.collection import collect
from abstract_conformance._checks.compare import compare
from abstract_conformance._checks.verdicts import Status
from abstract_conformance._runner.selection import matcher
from abstract_conformance._samples import large_sample
from abstract_conformance._samples.large_sample import LARGE_GENERATORS, LargeSample, case
from abstract_conformance._samples.sample import GENERATORS
from abstract_torch._context import TorchContext


class Planted(TorchContext):
    """torch on the CPU, where `fault` gets the real kernel of one op, its inputs and attributes."""

    def __init__(self, op, fault):
        super().__init__(torch.device("cpu"))
        self.op, self.fault = op, fault
        self.on_host = op != "adam"  # Only a GPU has a kernel for it.

    def kernel(self, signature):
        kernel = super().kernel(signature)
        if kernel is None or signature.op.name != self.op:
            return kernel
        return lambda *xs: self.fault(kernel, *xs, **signature.params)


def changed_from(start, change):
    """The fault that changes a result from one position on."""

    def fault(kernel, *xs, **attrs):
        y = kernel(*xs).clone(memory_format=torch.contiguous_format)
        y.view(-1)[start:] = change(y.view(-1)[start:])
        return y

    return fault


def drifting_rows(kernel, x, axis):
    if x.ndim < 2 or axis != x.ndim - 1 or x.numel() <= 4096:
        return kernel(x)
    return kernel(x) * torch.linspace(1, 1.005, x.shape[-1])


def wrapping_cast(kernel, x, dtype):
    return x.to(torch.int32) if x.numel() > 4096 and dtype is ab.int32 else kernel(x)


def dropped_tail(kernel, x, axis, **attrs):
    if axis == (1,) and x.ndim == 3 and x.shape[1] > 128:
        x = x.clone()
        x[:, x.shape[1] // 32 * 32 :] = 0
    return kernel(x)


def last_of_equals(kernel, x, axis, **attrs):
    if isinstance(axis, tuple) and len(axis) != 1:
        return kernel(x)
    axis = axis if isinstance(axis, int) else axis[0]
    is_long = x.numel() > 4096 and x.shape[axis] > 4096
    return x.shape[axis] - 1 - kernel(x.flip(axis)) if is_long else kernel(x)


def negative_nan_first(kernel, x, axis, **attrs):
    return kernel(torch.where(x.isnan() & x.signbit(), -math.inf, x) if x.shape[axis] > 128 else x)


def in_sixteen_bits(kernel, *xs, **attrs):
    y = kernel(*xs)
    return y.to(torch.int16).to(y.dtype)


def any_write_wins(kernel, x, updates, *indices, **attrs):
    if updates.numel() > 4096 and all(i.ndim for i in indices):
        return kernel(x, updates.flip(0), *(i.flip(0) for i in indices))
    return kernel(x, updates, *indices)


def lost_duplicates(kernel, x, updates, *indices, **attrs):
    if updates.numel() <= 4096:
        return kernel(x, updates, *indices)
    x = x.clone()
    x[indices] += updates
    return x


def misplaced_block(kernel, *xs, **attrs):
    y = kernel(*xs).clone()
    if len(xs) > 128:
        y[128:] = y[: len(y) - 128]
    return y


def tf32(kernel, x, w, *rest, **attrs):
    """Tensor cores take over where there is enough work."""
    if min(x.numel(), w.numel()) > 4096 and x.ndim == w.ndim > 1 and min(*x.shape[-2:], len(w)) > 8:
        x, w = ((a.contiguous().view(torch.int32) & -8192).view(torch.float32) for a in (x, w))
    return kernel(x, w, *rest)


def lost_pivots(kernel, a, b, **attrs):
    return kernel(a.flip(-2), b) if a.shape[-1] > 32 else kernel(a, b)


def imaginary_end(kernel, x, **attrs):
    y = kernel(x)
    return y + x.imag[..., :1] / 8192 if y.shape[-1] in (8192, 16_384) else y


def one_warp(kernel, x, axis):
    """Each 1,024 elements of a row of middling length are normalised alone."""
    if not 1024 < x.shape[axis] < 8192:
        return kernel(x)
    return torch.cat([part.softmax(axis) for part in x.split(1024, axis)], axis)


def lost_last_rows(kernel, g, *xs, **attrs):
    if g.ndim > 1 and 4096 < len(g) < 8192:
        g = torch.cat([g[:4096], 0 * g[4096:]])
    return kernel(g, *xs)


def blind_rows_are_nan(kernel, q, *xs, **attrs):
    y = kernel(q, *xs)
    return torch.where((y == 0).all(-1, True), math.nan, y) if q.shape[-1] == 64 else y


def lost_last_keys(kernel, g, q, k, v, *mask, **attrs):
    by_q, by_k, *rest = kernel(g, q, k, v, *mask)
    if k.shape[-2] > 64:
        by_k = by_k.clone()
        by_k[..., k.shape[-2] // 64 * 64 :, :] = 0
    return by_q, by_k, *rest


def dropped_nan(kernel, x, **attrs):
    return kernel(x.nan_to_num(-math.inf) if x.numel() > 4096 else x)


def first_block_only(kernel, rate, step, p, *rest, **attrs):
    new, *others = kernel(rate, step, p, *rest)
    if p.numel() > 65_536:
        new = torch.cat([new[:65_536], p[65_536:]])
    return new, *others


FAULTS = {
    "wrong after 4,096 elements": ("exp-float32", changed_from(4096, lambda y: y * 1.001)),
    "rows drift by 0.5%": ("cumulative_sum-float32", drifting_rows),
    "nothing written after 65,536": ("less-float32", changed_from(65_536, torch.zeros_like)),
    "5 ULP off after 1,024": ("add-bfloat16", changed_from(1024, lambda y: y * 1.04)),
    "a cast that does not saturate": ("astype-float32", wrapping_cast),
    "a middle axis loses its tail": ("sum-float32", dropped_tail),
    "the last of equals": ("argmax-float32", last_of_equals),
    "a negative NaN sorts first": ("argsort-float32", negative_nan_first),
    "a long sort is unstable": ("argsort-int64", last_of_equals),
    "positions of 16 bits": ("searchsorted-float32", in_sixteen_bits),
    "any write wins": ("scatter-float32", any_write_wins),
    "repeated indices race": ("scatter_add-int32", lost_duplicates),
    "a second launch starts over": ("concat-float32", misplaced_block),
    "a product in TF32": ("matmul-float32", tf32),
    "a convolution in TF32": ("conv-float32", tf32),
    "rows left unswapped": ("solve-float32", lost_pivots),
    "an imaginary end counts": ("irfft-complex64", imaginary_end),
    "a row longer than a warp": ("softmax-float32", one_warp),
    "a gradient loses rows": ("layer_norm_backward-float32", lost_last_rows),
    "a fully masked row is NaN": ("attention-bfloat16", blind_rows_are_nan),
    "the last keys get no gradient": ("attention_backward-bfloat16", lost_last_keys),
    "a pool drops NaN": ("max_pool-float32", dropped_nan),
    "only one block is stepped": ("adam-float32", first_block_only),
}


def result_of(context, name):
    (check,) = collect(context, name.__eq__)
    return check.run()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_needs_size_is_caught_only_by_a_large_sample(fault):
    name, wrong = FAULTS[fault]
    context = Planted(name.split("-")[0], wrong)
    assert result_of(context, f"{name}-eager").status is Status.PASSED
    result = result_of(context, f"{name}-large")
    assert (result.status, result.culprit) == (Status.FAILED, context.op)
    assert ", expected " in result.detail.partition("\n")[0], "a wrong value, and not a crash"


def test_the_planting_alone_fails_nothing():
    context = Planted("exp", lambda kernel, x: kernel(x))
    assert result_of(context, "exp-float32-large").status is Status.PASSED


@pytest.mark.parametrize(
    "family",
    [
        *("adam", "argsort", "attention", "avg_pool", "batch_norm", "conv", "cross_entropy"),
        *("cumulative", "gather", "gelu", "irfft", "layer_norm", "linear", "log_softmax"),
        *("matmul", "max_pool", "rms_norm", "scatter", "sigmoid", "silu", "softmax", "sum"),
    ],
)
def test_the_kernels_for_a_gpu_pass_the_large_samples(family):
    def is_wanted(name):
        kinds = ("complex64",) if family == "irfft" else ("float32", "bfloat16")
        return name.startswith(family) and name.endswith(tuple(f"-{k}-large" for k in kinds))

    with LikeCuda():
        results = {check.name: check.run() for check in collect(gpu_paths(), is_wanted)}
    assert results
    assert {name: r for name, r in results.items() if r.status is not Status.PASSED} == {}


def test_every_subject_of_a_large_sample_is_collected():
    assert {subject for subject, _ in LARGE_GENERATORS} <= set(GENERATORS)


def test_large_samples_are_built_only_to_be_run_and_are_not_kept(monkeypatch):
    built = []

    def generate(dtype):
        built.append(dtype)
        yield case("ab.exp(x)", {"x": np.zeros(9, "f")}, np.ones(9), dtype)

    monkeypatch.setitem(large_sample.LARGE_GENERATORS, ("exp", ab.float32), [generate])
    (check,) = collect("numpy", "exp-float32-large".__eq__)
    assert not built
    assert check.run().status is check.run().status is Status.PASSED
    assert built == [ab.float32] * 2
    gc.collect()
    assert not [x for x in gc.get_objects() if type(x) is LargeSample]


def test_an_executor_gets_the_large_samples():
    def truncating(program):
        def cut(y):
            return np.where(np.arange(y.size).reshape(y.shape) < 4096, y, np.zeros_like(y))

        return lambda *xs: tuple(map(cut, program.run(*xs)))

    context = backend_with()
    context.executors = {"honest": lambda program: program.run, "truncating": truncating}
    checks = collect(context, matcher("floor-float32 and not native"), executors=True)
    failed = {check.mode: check.run().status is Status.FAILED for check in checks}
    assert failed == {
        "honest": False,
        "large-honest": False,
        "truncating": False,
        "large-truncating": True,
    }


def test_a_failure_prints_a_short_program_that_reproduces_it(python):
    result = result_of(backend_with(cosh=np.sinh), "cosh-float32-large")
    program = result.detail.split("\n\n")[1].replace("'faulty'", "'numpy'")
    assert len(program) < 500
    assert "dtype=float32" in python("-c", f"if True:\n{program}")


@pytest.mark.parametrize(
    ("found", "expected", "options", "passes"),
    [
        (1 + 2**-22, 1.0, {"ulps": 2}, True),
        (1 + 3 * 2**-23, 1.0, {"ulps": 2}, False),
        (2**-21, 0.0, {"ulps": 1, "cancels": True}, True),
        (2**-20, 0.0, {"ulps": 1, "cancels": True}, False),
        (-0.0, 0.0, {}, False),
        (-math.nan, math.nan, {}, True),
        (math.nan, 1.0, {"ulps": 8}, False),
        (1.0, math.nan, {"ulps": 8}, False),
        (3e38, math.inf, {"ulps": 8}, False),
    ],
)
def test_one_element_decides_a_large_comparison(found, expected, options, passes):
    sample = case("x", {}, [4.0] * 99 + [expected], ab.float32, **options)
    result = ab.asarray([4.0] * 99 + [found], dtype=ab.float32, device="numpy")
    if passes:
        compare(result, sample, result.device)
    else:
        with pytest.raises(AssertionError, match=r"at \[99\]"):
            compare(result, sample, result.device)
