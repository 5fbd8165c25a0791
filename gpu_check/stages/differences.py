"""Checks of our semantics wherever torch on CUDA is known to differ from torch on the CPU."""

from __future__ import annotations

import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

import abstract_api as ab
import traffic
from abstract_api import nn
from abstract_torch._executors.cuda_graphs import _Graph
from gpu_check.stages.cases import cases
from gpu_check.worker import Checks
from workloads.training import transformer

HALVES = ab.bfloat16, ab.float16


def checks(device: str) -> Checks:
    floats = ab.float32, ab.bfloat16
    return {
        **cases(device, compiled_shifts_are_guarded, [ab.int8, ab.int64]),
        **cases(device, compiled_division_is_exact_and_keeps_subnormals),
        **cases(device, a_graph_is_replayed_after_another_is_destroyed),
        **cases(device, a_nan_with_its_sign_bit_set_sorts_last, [40, 200, 5000, 70_000]),
        **cases(device, irfft_ignores_the_imaginary_parts_of_the_ends, [8192, 16384]),
        **cases(device, convolutions_keep_float32_and_the_settings_under_threads),
        **cases(device, a_product_of_16_bits_is_added_up_in_float32, HALVES),
        **cases(device, a_long_cumulative_sum_does_not_drift, [(10**6, 2), (10**6,)]),
        **cases(device, the_same_inputs_give_the_same_bits, _REPEATED, floats),
        **cases(device, an_export_waits_for_the_stream_that_computes),
        **cases(device, a_mask_is_not_repeated_in_memory),
        **cases(device, masked_attention_has_the_right_gradients, floats, [192, 77]),
        **cases(device, a_bfloat16_step_moves_fewer_bytes_than_torchs),
    }


def _normal(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _assert_near(found: Any, expected: Any, tolerance: float) -> None:
    """Relative to the norm. A NaN fails."""
    found, expected = (np.asarray(x).astype(np.float64) for x in (found, expected))
    distance = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert distance <= tolerance, f"off by {distance:.3g} of the norm, over {tolerance:g}"


def compiled_shifts_are_guarded(device: str, dtype: ab.DType) -> None:
    x = np.array([[-100], [5]], dtype.numpy)
    counts = np.array([0, 3, dtype.bits - 1, dtype.bits, 100, -1], dtype.numpy)
    f = ab.jit(lambda x, n: (x << n, x >> n), executor="torch.compile")
    np.testing.assert_array_equal(f(ab.asarray(x), ab.asarray(counts)), (x << counts, x >> counts))


def compiled_division_is_exact_and_keeps_subnormals(device: str) -> None:
    x, y = _normal(2, 4099)
    tiny = x * np.float32(1e-40)
    f = ab.jit(lambda x, y, t: (x / y, t / y, t * y, t + t), executor="torch.compile")
    found = f(*map(ab.asarray, (x, y, tiny)))
    np.testing.assert_array_equal(found, (x / y, tiny / y, tiny * y, tiny + tiny))


def _graphs_alive() -> int:
    gc.collect()
    return sum(type(x) is _Graph for x in gc.get_objects())


def a_graph_is_replayed_after_another_is_destroyed(device: str) -> None:
    """Each donated address gets a graph by its eighth call, and the fifth evicts the first."""
    # cuBLAS splits so long a sum, and keeps the parts in its workspace.
    n = 65536 if device == "cuda" else 256
    add = ab.jit(lambda total, x: total + x @ x.T, donate_argnums=0, executor="cuda_graph")
    x, totals = ab.ones((64, n)), [ab.zeros((64, 64)) + 0 for _ in range(5)]
    before = _graphs_alive()
    for i in range(5):
        for _ in range(8):
            totals[i] = add(totals[i], x)
    assert _graphs_alive() == before + 4 or device == "cpu", "the graphs are not as planned"
    torch.cuda.empty_cache()
    bystanders = [ab.full(1 << 23, 7.0) + 0 for _ in range(4)]
    for total in totals[1:]:
        np.testing.assert_array_equal(add(total, x), 9 * n)
    assert all(ab.all(y == 7).item() for y in bystanders), "a replay wrote to freed memory"


def a_nan_with_its_sign_bit_set_sorts_last(device: str, n: int) -> None:
    x = np.arange(n, dtype=np.float32)
    x[[3, 20]] = -np.nan, np.nan
    np.testing.assert_array_equal(ab.argsort(ab.asarray(x))[-3:], [n - 1, 3, 20])
    np.testing.assert_array_equal(ab.sort(ab.asarray(x)), np.sort(x))


def irfft_ignores_the_imaginary_parts_of_the_ends(device: str, n: int) -> None:
    x = _normal(n // 2 + 1) + 1j * _normal(n // 2 + 1, seed=1)
    x[[0, -1]] += 100j
    _assert_near(ab.fft.irfft(ab.asarray(x), n=n), np.fft.irfft(x.astype(complex), n), 1e-5)


def _settings() -> list[object]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    names = "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"
    own = [getattr(matmul, name) for name in (*names, "allow_fp16_accumulation", "fp32_precision")]
    return [*own, cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision]  # type: ignore[attr-defined]


def convolutions_keep_float32_and_the_settings_under_threads(device: str) -> None:
    """TF32, which cuDNN uses by default, would be off by about 3e-4."""

    def results(where: str, dtype: ab.DType) -> list[ab.Tensor]:
        arrays = _normal(4, 64, 16, 16), _normal(64, 64, 3, 3, seed=1)
        x, w = (ab.asarray(array, dtype=dtype, device=where) for array in arrays)
        y, pullback = ab.vjp(nn.conv, x, w)
        return [y, *pullback(y), x @ x]

    def work(dtype: ab.DType) -> None:
        for _ in range(20 if device == "cuda" else 1):
            for y, z in zip(results(f"torch:{device}", dtype), expected, strict=True):
                _assert_near(y, z, 3e-5 if dtype is ab.float32 else 0.02)

    before, expected = _settings(), results("numpy", ab.float64)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [ab.float32, ab.bfloat16] * 2))
    assert _settings() == before, f"{before} became {_settings()}"


def a_product_of_16_bits_is_added_up_in_float32(device: str, dtype: ab.DType) -> None:
    """The sums are exact in float32, so all but one rounding would show."""
    x, w = np.random.default_rng(0).integers(-8, 9, size=(2, 16, 32768))
    expected = (x @ w.T).astype(np.float32).astype(dtype.numpy)
    a, b = ab.asarray(x, dtype=dtype), ab.asarray(w, dtype=dtype).T
    for y in a @ b, (a[None] @ b[None])[0], ab.jit(lambda a, b: a @ b + b[0] * 0)(a, b):
        np.testing.assert_array_equal(y, expected)


def a_long_cumulative_sum_does_not_drift(device: str, shape: tuple[int, ...]) -> None:
    found = ab.cumulative_sum(ab.full(shape, 0.1), axis=0)
    expected = np.cumsum(np.full(shape, np.float32(0.1)), axis=0, dtype=np.float64)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def _gradient_of(f: Callable[[ab.Tensor], ab.Tensor]) -> Callable[[ab.Tensor], Any]:
    return ab.grad(lambda x: ab.sum(ab.sin(f(x))))


def _embedded(x: ab.Tensor) -> ab.Tensor:
    tokens = np.random.default_rng(0).integers(5, size=x.size // 64)
    return x.reshape((-1, 64))[tokens] * x.reshape((-1, 64))


_REPEATED: dict[str, Callable[[ab.Tensor], Any]] = {
    "embedding": _gradient_of(_embedded),
    "max_pool": _gradient_of(lambda x: nn.max_pool(x, 3, 1)),
    "max_pool in 3-d": _gradient_of(lambda x: nn.max_pool(x[None], 3, 1)),
    "avg_pool": _gradient_of(lambda x: nn.avg_pool(x, 3, 1)),
    "avg_pool in 3-d": _gradient_of(lambda x: nn.avg_pool(x[None], 3, 1)),
    "conv": _gradient_of(lambda x: nn.conv(x, x[:, :, :3, :3])),
    "attention": _gradient_of(lambda x: nn.attention(x, x, x, causal=True)),
    "cumulative_sum": lambda x: ab.cumulative_sum(x.reshape((-1,))),
}


def the_same_inputs_give_the_same_bits(device: str, name: str, dtype: ab.DType) -> None:
    shape = (4, 8, 1024, 64) if device == "cuda" else (3, 4, 8, 8)
    x, f = ab.asarray(_normal(*shape), dtype=dtype), _REPEATED[name]
    for run in f, ab.jit(f):
        count = len({np.asarray(run(x)).tobytes() for _ in range(4)})
        assert count == 1, f"4 runs gave {count} results"


def an_export_waits_for_the_stream_that_computes(device: str) -> None:
    module, n = torch.get_device_module(device), 4096 if device == "cuda" else 8
    reader = module.Stream()
    # The first turn loads kernels and allocates memory, and either may wait for the whole device.
    for turn, stream in enumerate([None, None, reader, None]):
        with module.stream(module.Stream()):
            x, eye = ab.full((n, n), turn + 1.0), ab.eye(n)
            for _ in range(30):
                x = x @ eye
            capsule = x.__dlpack__(stream=getattr(stream, "cuda_stream", None))
        with module.stream(stream):
            seen = torch.from_dlpack(capsule).clone()  # type: ignore[attr-defined]
            assert (seen == turn + 1).all().item(), f"turn {turn} read it before it was written"


def a_mask_is_not_repeated_in_memory(device: str) -> None:
    batch, heads, length = (8, 16, 1001) if device == "cuda" else (2, 2, 13)
    x = ab.asarray(_normal(batch, heads, length, 16))
    mask = ab.asarray(_normal(length, length) < 0).T
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if device == "cuda" else 0
    nn.attention(x, x, x, mask=mask)
    used = torch.cuda.max_memory_allocated() - before if device == "cuda" else 0
    assert used < 4 * batch * heads * length**2 / 2, f"it took {used:,} bytes"


def masked_attention_has_the_right_gradients(device: str, dtype: ab.DType, length: int) -> None:
    arrays = _normal(4, 2, 4, length, 64).astype(dtype.numpy)
    padding = np.arange(length) < np.array([length, 50]).reshape(2, 1, 1, 1)
    scattered = _normal(2, 1, length, length) < 0
    scattered[:, :, 5] = False  # This query sees no key.

    def both(q: ab.Tensor, k: ab.Tensor, v: ab.Tensor, g: ab.Tensor, mask: ab.Tensor) -> Any:
        y, pullback = ab.vjp(lambda q, k, v: nn.attention(q, k, v, mask=mask), q, k, v)
        return y, *pullback(g)

    for mask in padding, scattered:
        with ab.context("numpy"):
            expected = both(*map(ab.asarray, (*arrays.astype(np.float64), mask)))
        for f in both, ab.jit(both):
            found = f(*map(ab.asarray, (*arrays, mask)))
            for y, z in zip(found, expected, strict=True):
                _assert_near(y, z, 1e-4 if dtype is ab.float32 else 0.02)
            assert mask is padding or not ab.any(found[0][:, :, 5] != 0).item()


def a_bfloat16_step_moves_fewer_bytes_than_torchs(device: str) -> dict[str, Any]:
    size = traffic.SIZE if device == "cuda" else transformer.TINY
    our_step = transformer.ours(size, f"torch:{device}", mixed=True).measure
    their_step = transformer.with_torch(size, device, mixed=True).measure
    ours, theirs = traffic.counted(lambda: our_step(1)), traffic.counted(lambda: their_step(1))
    # The CPU has kernels of its own, which are not held to this.
    assert device == "cpu" or ours.bytes <= theirs.bytes, f"{ours}, and torch has {theirs}"
    return {"ours": ours._asdict(), "torch": theirs._asdict()}
