"""Our meaning holds where CUDA's kernels differ from the CPU's, as `cuda_stand_in` has them."""

import ctypes
import functools
import inspect
import itertools
import math
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch._inductor
from cuda_stand_in import LikeCuda, gpu_paths
from model_steps import STEPS, assert_steps_agree

import abstract_api as ab
import traffic
from abstract_api import nn
from abstract_conformance._checks.collection import collect
from abstract_conformance._checks.verdicts import Status
from abstract_torch._executors.inductor import _FOR_TRITON
from abstract_torch._kernels import pointwise
from abstract_torch._kernels.pointwise import FORMULAS

RNG = np.random.default_rng(0)
MATMUL, CUDNN = torch.backends.cuda.matmul, torch.backends.cudnn


@pytest.fixture
def gpu():
    with LikeCuda(), gpu_paths() as context:
        yield context


def normal(*shape, dtype=ab.float32):
    return ab.asarray(RNG.normal(size=shape), dtype=dtype)


@pytest.mark.parametrize(
    "family",
    [
        *("adam", "argsort", "attention", "avg_pool", "batch_norm", "checked_index", "conv"),
        *("cross_entropy", "cumulative", "gelu", "irfft", "layer_norm", "linear", "log_softmax"),
        *("matmul", "max_pool", "rms_norm", "scatter", "sigmoid", "silu", "sum", "tanh_backward"),
    ],
)
def test_the_kernels_for_a_gpu_conform(family):
    def is_wanted(name):
        kind = "int64" if family == "checked_index" else "float32", "bfloat16", "complex64"
        return name.startswith(family) and name.endswith(tuple(f"-{k}-traced" for k in kind))

    with LikeCuda():
        results = {check.name: check.run() for check in collect(gpu_paths(), is_wanted)}
    assert results
    assert {name: r for name, r in results.items() if r.status is not Status.PASSED} == {}


@pytest.mark.parametrize("make", STEPS)
def test_steps_agree_with_numpy(make, gpu):
    assert_steps_agree(make, gpu, None)


def test_a_nan_with_its_sign_bit_set_sorts_last(gpu):
    x = np.arange(200, dtype=np.float32)
    x[[3, 50]] = -np.nan, np.nan
    assert torch.argsort(torch.from_numpy(x), stable=True)[0] == 3, "the stand-in has the fault"
    assert ab.argsort(ab.asarray(x))[-3:].tolist() == [199, 3, 50]


@pytest.mark.parametrize("n", [8192, 8193])
def test_irfft_ignores_the_imaginary_parts_of_the_ends(gpu, n):
    x = RNG.normal(size=4097) + 1j * RNG.normal(size=4097)
    np.testing.assert_allclose(ab.fft.irfft(ab.asarray(x), n=n), np.fft.irfft(x, n), atol=1e-14)


@pytest.mark.parametrize("dtype", [ab.bfloat16, ab.float16])
def test_a_product_of_16_bits_is_added_up_in_float32(gpu, dtype):
    x, w = ab.full((2, 8192), 1 / 16, dtype=dtype), ab.full((8192, 2), 17 / 16, dtype=dtype)
    assert (ab.to_native(x) @ ab.to_native(w))[0, 0] != 544, "the stand-in has the fault"
    layer = nn.Linear(8192, 2, key=ab.random.key(0)).replace({"weight": w.T, "bias": w[0] * 0})
    for y in (x @ w, x[None] @ w[None], layer(x), ab.jit(lambda x, w: x @ w + w[0] * 0)(x, w)):
        assert (np.asarray(y) == 544).all()


@pytest.mark.parametrize(("shape", "axis"), [((10**6, 2), 0), ((10**6,), 0), ((2, 70_001, 2), 1)])
def test_a_long_cumulative_sum_does_not_drift(gpu, shape, axis):
    found = np.moveaxis(ab.cumulative_sum(ab.full(shape, 0.1), axis=axis), axis, -1)
    expected = np.arange(1, shape[axis] + 1) * float(np.float32(0.1))
    np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), rtol=1e-7)


def gradient_of(f):
    return lambda x: ab.grad(lambda x: ab.sum(ab.sin(f(x))))(x)


TOKENS = RNG.integers(3, size=200)


@pytest.mark.parametrize("dtype", [ab.float32, ab.float64])
@pytest.mark.parametrize(
    "f",
    [
        gradient_of(lambda x: x.reshape(-1, 4)[TOKENS] * ab.arange(200)[:, None]),
        lambda x: ab.cumulative_sum(x.reshape(-1)),
        gradient_of(lambda x: nn.max_pool(x, 3, 1)),
        gradient_of(lambda x: nn.max_pool(x[0], 3, 1)),
        gradient_of(lambda x: nn.avg_pool(x, 3, 1)),
        gradient_of(lambda x: nn.conv(x, x[:, :, :2, :2, :2])),
        gradient_of(lambda x: nn.attention(x, x, x, causal=True)),
    ],
)
def test_the_same_inputs_give_the_same_bits_in_every_run(f, dtype):
    x, runs = np.random.default_rng(0).normal(size=(1, 2, 8, 8, 8)), set()
    for seed in range(2):
        with LikeCuda(seed), gpu_paths():
            runs.add(np.asarray(f(ab.asarray(x, dtype=dtype))).tobytes())
    assert len(runs) == 1


def test_a_window_of_nothing_but_minus_infinity_has_a_position_with_the_channels_last(gpu):
    pool = lambda x: ab.sum(nn.max_pool(ab.permute_dims(x, (0, 3, 1, 2)), 2))  # noqa: E731
    assert ab.grad(pool)(ab.full((1, 2, 4, 2), -math.inf))[0, 0, :, 1].tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(("beta", "is_fused"), [(0.999, True), (0.9999, False), (1 - 1e-8, False)])
def test_adam_is_not_fused_where_float32_would_lose_a_beta(gpu, beta, is_fused):
    optimizer, w = ab.optim.adam(0.5, betas=(0.9, beta)), ab.ones(2)
    with traffic.Counting() as counting:
        new, _ = optimizer.update(w, optimizer.init(w), w)
    assert ("_fused_adam_" in counting.launches) == is_fused
    np.testing.assert_allclose(new, 0.5, rtol=1e-6)


def settings():
    names = "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"
    own = [getattr(MATMUL, name) for name in (*names, "allow_fp16_accumulation", "fp32_precision")]
    return *own, CUDNN.deterministic, CUDNN.benchmark, CUDNN.conv.fp32_precision


def test_the_users_settings_are_left_as_found_under_many_threads(monkeypatch, request):
    MATMUL.allow_fp16_accumulation = True
    request.addfinalizer(lambda: setattr(MATMUL, "allow_fp16_accumulation", False))
    monkeypatch.setattr(torch._C, "_set_fp32_precision_setter", None)  # It is never called.
    before, device, start = settings(), gpu_paths(), threading.Barrier(4)

    def work(dtype):
        start.wait()
        with LikeCuda(), device:  # The stand-in checks each launch's settings.
            x = ab.ones((1, 2, 4, 4), dtype=dtype)
            for _ in range(30):
                ab.grad(lambda w: ab.sum(nn.conv(x @ x, w)))(x)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, [ab.float32, ab.bfloat16] * 2))
    finally:
        sys.setswitchinterval(interval)
    assert settings() == before


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_what_is_not_finite_reaches_what_it_does_on_numpy(gpu, seed, causal):
    rng = np.random.default_rng(seed)
    q, k, v, g = arrays = rng.normal(size=(4, 2, 3, 5, 4)).astype(np.float32)
    arrays.flat[rng.integers(arrays.size, size=8)] = rng.choice([np.nan, np.inf, -np.inf], 8)
    g[:, :, rng.integers(5)] = 0
    visible = None if causal or seed < 2 else rng.random((2, 3, 1, 5)) < seed / 14

    def both(q, k, v, g):
        y, pullback = ab.vjp(lambda *xs: nn.attention(*xs, mask=visible, causal=causal), q, k, v)
        return y, *pullback(g)

    with ab.context("numpy"):
        expected = both(*map(ab.asarray, (q, k, v, g)))
    for f in (both, ab.jit(both)):
        for found, wanted in zip(f(*map(ab.asarray, arrays)), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [ab.bfloat16, ab.float16])
def test_a_nan_in_a_long_fused_projection_spoils_no_earlier_query_or_later_key(gpu, dtype):
    x, g = RNG.normal(size=(1, 700, 3, 8)), np.ones((1, 700, 8))
    x[0, 600, 2, 0], g[0, 651:] = np.nan, 0

    @ab.jit
    def both(x, g):
        y, pullback = ab.vjp(lambda x: nn.attention(*ab.unstack(x, axis=2), causal=True), x)
        return ab.isnan(y[0]), ab.any(ab.isnan(pullback(g)[0][0]), axis=-1)

    y, by_x = map(np.asarray, both(ab.asarray(x, dtype=dtype), ab.asarray(g, dtype=dtype)))
    assert np.argwhere(y).tolist() == [[i, 0] for i in range(600, 700)]
    expected = [list(range(600, 651)), list(range(651)), []]
    assert [np.flatnonzero(column).tolist() for column in by_x.T] == expected


@pytest.mark.parametrize("mask_shape", [(2, 1, 1, 13), (7, 13)])
def test_a_mask_is_not_repeated_in_memory(gpu, mask_shape, monkeypatch):
    sizes, forward = [], LikeCuda._efficient_attention_forward

    def noting(self, q, k, v, bias, *rest, scale):
        sizes.append(bias.untyped_storage().nbytes())
        return forward(self, q, k, v, bias, *rest, scale=scale)

    monkeypatch.setattr(LikeCuda, "_efficient_attention_forward", noting)
    mask = ab.asarray(RNG.random(mask_shape[::-1]) < 0.5)
    mask = ab.permute_dims(mask, range(mask.ndim)[::-1])
    nn.attention(normal(2, 5, 7, 8), normal(2, 5, 13, 8), normal(2, 5, 13, 8), mask=mask)
    assert sizes == [4 * mask.size // 13 * 16]


@pytest.mark.parametrize("make", STEPS)
def test_a_step_can_be_traced_for_inductor_on_fake_tensors(make, monkeypatch):
    """They refuse any read of a value, and any op of CUDA's that torch cannot trace."""
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graph)
    device = gpu_paths()
    with LikeCuda():
        assert_steps_agree(make, device, "torch.compile")


def test_inductor_knows_the_options_for_triton():
    assert _FOR_TRITON.keys() <= set(torch._inductor.list_options())


@pytest.mark.parametrize("dtype", [ab.int8, ab.uint8, ab.int64])
@pytest.mark.parametrize("shift", [ab.bitwise_left_shift, ab.bitwise_right_shift])
def test_triton_is_given_no_shift_by_the_width_or_more(shift, dtype, monkeypatch):
    def checking(graph, *_):
        for node in graph.graph.nodes:
            if "shift" in str(node.target):
                node.target = functools.partial(checked, node.target)
        return torch.fx.Interpreter(graph).run

    def checked(op, x, count):
        seen.append(bool(((count >= 0) & (count < dtype.bits)).all()))
        return op(x, count)

    monkeypatch.setattr("torch._inductor.compile", checking)
    seen, x = [], np.array([[-100], [5]]).astype(dtype.numpy)
    counts = np.array([0, 3, dtype.bits - 1, dtype.bits, 100, -1]).astype(dtype.numpy)
    with gpu_paths():
        found = ab.jit(shift, executor="torch.compile")(ab.asarray(x), ab.asarray(counts))
    assert seen == [True]
    assert found.tolist() == getattr(np, shift.__name__)(x, counts).tolist()


def test_an_export_names_its_stream_from_its_own_gpu_after_any_copy(monkeypatch):
    events, device = [], gpu_paths()
    x, device.is_cuda = ab.ones(2, device=device), True

    class Current:
        def __init__(self, place):
            pass

        __enter__ = lambda self: events.append("enter")  # noqa: E731
        __exit__ = lambda self, *error: events.append("exit")  # noqa: E731

    def export(native, **options):
        assert not options["copy"], "torch would copy after it has ordered the streams"
        events.append((options["stream"], native.data_ptr() == ab.to_native(x).data_ptr()))

    monkeypatch.setattr(torch.cuda, "device", Current)
    monkeypatch.setattr(torch.Tensor, "__dlpack__", export)
    x.__dlpack__()
    x.__dlpack__(stream=7, copy=True)
    assert events == ["enter", (None, True), "exit", "enter", (7, False), "exit"]


def test_many_checks_of_indices_lose_no_bad_one(gpu):
    x = ab.arange(3)
    x[ab.asarray([3])]
    for _ in range(200):
        y = x[ab.asarray([1])]
    with pytest.raises(ab.errors.IndexingError):
        y.tolist()


def test_a_bfloat16_step_takes_no_more_launches_or_bytes_than_torchs():
    size = traffic.SIZE._replace(length=16, width=12, vocabulary=512)  # An eighth again
    ours, theirs = map(traffic.counted, traffic.training_steps(size))
    assert ours.launches <= theirs.launches
    assert ours.bytes <= theirs.bytes


@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_adam_and_the_casts_take_as_many_launches_for_any_number_of_parameters(donated):
    def launches(count):
        optimizer, params = ab.optim.adamw(0.1), [ab.ones(3) * i for i in range(count)]

        def step(params, state):
            halves = [p.astype(ab.bfloat16) for p in params]
            return optimizer.update([h.astype(ab.float32) for h in halves], state, params)

        step, progress = ab.jit(step, donate_argnums=donated), [params, optimizer.init(params)]
        return traffic.counted(lambda: progress.__setitem__(slice(2), step(*progress))).launches

    with traffic.gpu_paths():
        assert launches(2) == launches(20)


@pytest.mark.parametrize("name", FORMULAS)
def test_the_jiterator_can_parse_each_formula(name):
    assert torch.cuda.jiterator._CodeParser(FORMULAS[name].source()[0]).function_name.endswith(name)


def test_a_formula_that_cuda_cannot_compile_runs_by_steps(monkeypatch, caplog):
    def refuse(formula):
        raise RuntimeError("nvrtc: error")

    monkeypatch.setattr(pointwise, "_compiled", refuse)
    monkeypatch.setattr(FORMULAS["silu"], "has_failed", False)
    for _ in range(2):
        assert FORMULAS["silu"].on_cuda([torch.tensor([0.0, 100])])[0].tolist() == [0, 100]
    assert caplog.text.count("nvrtc: error") == 1


@pytest.mark.compiler
def test_the_cpp_of_each_formula_gives_what_its_steps_give(tmp_path):
    lines = ["#include <math.h>", "#include <bit>", "#define __int_as_float std::bit_cast<float>"]
    arities = {}
    for name, formula in FORMULAS.items():
        source, count = formula.source()
        arities[name] = len(inspect.signature(formula.formula).parameters), count
        operands = ", ".join(f"x[{i}]" for i in range(sum(arities[name])))
        call = f"for (; n--; x += {sum(arities[name])}) abstract_{name}<float>({operands});"
        lines += source, f'extern "C" void run_{name}(float* x, int n) {{ {call} }}'
    (tmp_path / "all.cpp").write_text("\n".join(lines))
    command = os.environ.get("CXX", "g++"), "-std=c++20", "-shared", "-fPIC", "all.cpp", "-oall.so"
    subprocess.run(command, cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "all.so"))
    values = [0, 1, -0.75, math.inf, math.nan, -math.inf, 2, 7.5, -12, 1e30]
    for name, (inputs, outputs) in arities.items():
        given = torch.tensor(
            list(itertools.product(values[: 5 if inputs > 5 else None], repeat=inputs)),
            dtype=torch.float32,
        )
        table = torch.cat([given, torch.zeros(len(given), outputs)], 1)
        getattr(library, f"run_{name}")(ctypes.c_void_p(table.data_ptr()), len(table))
        expected = torch.stack(FORMULAS[name].by_steps(given.unbind(1)), 1)
        np.testing.assert_allclose(table[:, inputs:], expected, rtol=1e-5, atol=1e-37, err_msg=name)
