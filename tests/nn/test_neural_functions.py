"""The composites of ab.nn against torch.nn.functional, at sizes that reach the fused kernels."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import abstract_api as ab
from abstract_api import monitoring
from abstract_api._array.nn import namespace as nn
from abstract_torch._context import TorchContext

MASK = np.random.default_rng(0).random((2, 1, 5, 7)) < 0.6
MASK[0, 0, 2] = False
FILLED = np.arange(130) < np.reshape([5, 0, 41], (3, 1, 1, 1))
sdpa = F.scaled_dot_product_attention
CASES = {
    "softmax": (lambda x: nn.softmax(x, 1), lambda x: F.softmax(x, 1), [(3, 40, 2)]),
    "log_softmax": (nn.log_softmax, lambda x: F.log_softmax(x, -1), [(3, 40)]),
    "layer_norm": (
        lambda *xs: nn.layer_norm(*xs, ndim=2),
        lambda x, w, b: F.layer_norm(x, (4, 9), w, b),
        [(3, 4, 9), (4, 9), (4, 9)],
    ),
    "rms_norm": (nn.rms_norm, lambda x, w: F.rms_norm(x, (9,), w, 1e-6), [(3, 4, 9), (9,)]),
    "batch_norm": (
        nn.batch_norm,
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        [(3, 4, 5, 2), (4,), (4,)],
    ),
    "causal attention": (
        lambda *xs: nn.attention(*xs, causal=True),
        lambda *xs: sdpa(*xs, is_causal=True),
        [(2, 3, 70, 8)] * 3,
    ),
    "masked attention with shared keys": (
        lambda *xs: nn.attention(*xs, mask=MASK, scale=0.3),
        lambda *xs: sdpa(*xs, torch.tensor(MASK), scale=0.3),
        [(2, 3, 5, 8), (2, 1, 7, 8), (2, 1, 7, 8)],
    ),
    "attention with a learnt bias": (
        lambda q, k, v, b: nn.attention(q, k, v, mask=b, causal=True),
        lambda q, k, v, b: sdpa(q, k, v, b.masked_fill(torch.ones(2, 4).triu(3) > 0, -np.inf)),
        [(2, 2, 3, 2, 8), (2, 2, 3, 4, 8), (2, 2, 3, 4, 5), (3, 2, 4)],
    ),
    "conv1d": (
        lambda *xs: nn.conv(*xs, padding="same", dilation=3),
        lambda x, w, b: F.conv1d(F.pad(x, (1, 2)), w, b, dilation=3),
        [(2, 3, 11), (4, 3, 2), (4,)],
    ),
    "conv2d": (
        lambda *xs: nn.conv(*xs, stride=(2, 3), padding=(1, 2), dilation=(2, 1), groups=2),
        lambda *xs: F.conv2d(*xs, stride=(2, 3), padding=(1, 2), dilation=(2, 1), groups=2),
        [(2, 4, 10, 9), (6, 2, 3, 2), (6,)],
    ),
    "conv3d": (nn.conv, F.conv3d, [(1, 2, 4, 3, 5), (3, 2, 2, 1, 3)]),
    "conv_transpose": (
        lambda *xs: nn.conv_transpose(
            *xs, stride=(2, 1), padding=1, output_padding=1, dilation=2, groups=2
        ),
        lambda *xs: F.conv_transpose2d(
            *xs, stride=(2, 1), padding=1, output_padding=1, dilation=2, groups=2
        ),
        [(2, 4, 5, 4), (4, 3, 3, 2), (6,)],
    ),
    "max_pool with ties": (
        lambda x: nn.max_pool(nn.relu(x - 1) + x - ab.stop_gradient(x), 3, 2, 1),
        lambda x: F.max_pool2d(F.relu(x - 1) + x - x.detach(), 3, 2, 1),
        [(2, 3, 8, 7)],
    ),
    "avg_pool": (
        lambda x: nn.avg_pool(x, (3, 2), padding=1),
        lambda x: F.avg_pool2d(x, (3, 2), padding=1, count_include_pad=False),
        [(2, 3, 8, 7)],
    ),
    "max_pool with more padding after": (
        lambda x: nn.max_pool(x, 3, 2, "same"),
        lambda x: F.max_pool3d(F.pad(x, (0, 1) * 3, value=-np.inf), 3, 2),
        [(1, 2, 4, 6, 4)],
    ),
    "max_pool with wide padding": (
        lambda x: nn.max_pool(x, 3, 1, 2),
        lambda x: F.max_pool1d(F.pad(x, (2, 2), value=-np.inf), 3, 1),
        [(2, 2, 5)],
    ),
    "max_pool with ties in lanes": (
        ab.vmap(lambda x: nn.max_pool(x - ab.stop_gradient(x), 2)),
        lambda x: F.max_pool1d((x - x.detach()).flatten(0, 1), 2).unflatten(0, (2, 3)),
        [(2, 3, 2, 4)],
    ),
    "avg_pool with more padding after": (
        lambda x: nn.avg_pool(x, 3, 2, "same"),
        lambda x: F.avg_pool3d(x, 3, 2, ceil_mode=True),
        [(1, 2, 4, 6, 4)],
    ),
    "softmax of many short rows": (nn.softmax, lambda x: F.softmax(x, -1), [(4, 9, 10)]),
    "layer_norm of long rows": (
        lambda x, w, b: nn.layer_norm(x.T, w, b),
        lambda x, w, b: F.layer_norm(x.T, (300,), w, b),
        [(300, 3), (300,), (300,)],
    ),
    "cross_entropy": (
        lambda x: ab.nn.cross_entropy(x.T, np.arange(30) % 7),
        lambda x: F.cross_entropy(x.T, torch.arange(30) % 7),
        [(7, 30)],
    ),
    "attention to a partly filled cache": (
        lambda *xs: nn.attention(*xs, mask=FILLED),
        lambda *xs: sdpa(*xs, torch.tensor(FILLED)),
        [(3, 2, 1, 8), (3, 2, 130, 8), (3, 2, 130, 8)],
    ),
    "gelu_tanh": (lambda x: nn.gelu(x, True), lambda x: F.gelu(x, approximate="tanh"), [(50,)]),
}


def with_zeros(name):
    """A third of the inputs are exactly 0, where the derivative is a matter of convention."""
    ours, theirs = getattr(nn, name), getattr(F, name.replace("log_", "log"))
    return (
        lambda x: ours(x - ab.stop_gradient(x) * (ab.arange(51) % 3 == 0)),
        lambda x: theirs(x - x.detach() * (torch.arange(51) % 3 == 0)),
        [(51,)],
    )


for name in ["relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "log_sigmoid", "softplus"]:
    CASES[name] = with_zeros(name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_torchs(case, dtype, device, mode):
    ours, theirs, shapes = CASES[case]
    source = np.random.default_rng(0)
    arrays = [source.normal(size=shape).astype(dtype) for shape in shapes]
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = theirs(*leaves)
    g = source.normal(size=expected.shape).astype(dtype)
    expected.backward(torch.tensor(g))

    def both(*xs):
        y, pullback = ab.vjp(ours, *xs)
        return y, *pullback(g)

    tolerance = 2e-5 if dtype == "float32" else 1e-12
    references = [expected.detach(), *(x.grad for x in leaves)]
    for found, reference in zip(mode(both)(*map(ab.asarray, arrays)), references, strict=True):
        np.testing.assert_allclose(found, reference.numpy(), tolerance, tolerance, strict=True)


def test_a_query_that_sees_nothing_gives_zeros_and_finite_gradients(device, mode):
    x = ab.ones((2, 4))
    y, pullback = ab.vjp(
        mode(lambda *xs: nn.attention(*xs, mask=[[True, True], [False, False]])), x, x, x
    )
    assert y.tolist() == [[1] * 4, [0] * 4]
    assert [g.tolist() for g in pullback(x)] == [[[0] * 4] * 2] * 2 + [[[0.5] * 4] * 2]


def test_a_row_masked_by_a_large_number_has_the_right_gradient(device, mode):
    x, mask = ab.ones((4, 8)), ab.asarray([-1e9, -1e9, 0, 0])
    slope = mode(ab.grad(lambda v: ab.sum(nn.attention(x, x, v, mask=mask, causal=True))))(x)
    np.testing.assert_allclose(slope[:, 0], [1.5, 0.5, 1.5, 0.5], rtol=1e-6)


def test_attention_does_not_read_the_empty_part_of_a_cache(device, mode):
    x = ab.where(ab.arange(200)[:, None] < 3, ab.ones((200, 8)), np.nan)
    y = mode(nn.attention)(x[:1], x, x, mask=ab.arange(200) < 3)
    np.testing.assert_allclose(y, np.ones((1, 8)), rtol=1e-6)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_keeps_its_digits_for_negative_inputs(approximate, device):
    x = torch.tensor([-6.0, -5, -4] * 8, dtype=torch.float64)
    expected = F.gelu(x, approximate="tanh" if approximate else "none")
    np.testing.assert_allclose(nn.gelu(x.float().numpy(), approximate), expected.numpy(), 2e-5)


@pytest.mark.parametrize("name", ["relu", "sigmoid", "gelu", "silu"])
def test_a_large_activation_may_be_written_over_its_input(name, device):
    array = np.random.default_rng(0).normal(size=(600, 500)).astype("f4")
    x = torch.tensor(array, requires_grad=True)
    y = getattr(F, name)(x * 2).square()
    y.sum().backward()

    def both(x):
        y, pullback = ab.vjp(lambda x: ab.square(getattr(nn, name)(x * 2)), x)
        return y, *pullback(ab.ones_like(y))

    for found, expected in zip(ab.jit(both)(ab.asarray(array)), (y.detach(), x.grad), strict=True):
        np.testing.assert_allclose(found, expected.numpy(), 2e-5, 2e-5)


def test_the_gradient_of_a_split_is_joined_and_not_padded():
    def f(x):
        a, _, c = ab.split(x, 3)
        return ab.sum(a * c)

    slope = ab.trace(ab.grad(f), ab.ones(6))
    assert slope(ab.arange(6.0)).tolist() == [4, 5, 0, 0, 0, 1]
    assert "update_slice" not in {node.type for node in slope.operations}


def test_average_pooling_does_not_count_the_padding(device):
    assert nn.avg_pool([[[4.0, 8.0]]], 3, 2, "same").tolist() == [[[6]]]


@pytest.mark.parametrize(("window", "stride"), [(3, 2), (2, 3), (4, 1)])
def test_same_padding_serves_every_size_from_one_trace(window, stride):
    w = ab.ones((1, 1, window))

    def f(x):
        options = {"stride": stride, "padding": "same"}
        return (
            nn.conv(x, w, **options),
            nn.max_pool(x, window, **options),
            nn.conv_transpose(x, w, **options),
        )

    traced = ab.trace(f, ab.TensorSpec(("batch", 1, "n")))
    for n in range(1, 7):
        x = ab.arange(n, dtype=ab.float32)[None, None]
        assert [y.shape[2] for y in traced(x)] == [-(-n // stride)] * 2 + [n * stride]
        assert [y.tolist() for y in traced(x)] == [y.tolist() for y in f(x)]


@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        ("softmax", ["_softmax", "_softmax_backward_data"]),
        ("layer_norm", ["native_layer_norm", "native_layer_norm_backward"]),
        ("batch_norm", ["native_batch_norm", "native_batch_norm_backward"]),
        ("max_pool with ties", ["max_pool2d_with_indices", "scatter_add_", "threshold_backward"]),
        ("max_pool with more padding after", ["max_pool3d_with_indices"]),
        ("avg_pool", ["avg_pool2d", "avg_pool2d_backward"]),
        ("conv2d", ["convolution", "convolution_backward"]),
        (
            "causal attention",
            [f"_scaled_dot_product_flash_attention_for_cpu{end}" for end in ("", "_backward")],
        ),
    ],
)
def test_torch_runs_its_fused_kernels_both_ways(case, kernels):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    seen, (ours, _, shapes) = set(), CASES[case]
    with Spy():
        ab.jit(ab.value_and_grad(lambda xs: ab.sum(ours(*xs))))(
            [ab.ones(s, device="torch:cpu") for s in shapes]
        )
    assert seen >= set(kernels)


@pytest.mark.parametrize("approximate", [False, True])
def test_torch_has_kernels_for_gelu_both_ways(approximate):
    # They are the backend's own, since torch's fused ones cancel for negative inputs.
    before = monitoring.breakdown("decompositions", "op", backend="torch:cpu")
    ab.value_and_grad(lambda x: ab.sum(nn.gelu(x, approximate)))(ab.ones(50, device="torch:cpu"))
    assert monitoring.breakdown("decompositions", "op", backend="torch:cpu") == before


@pytest.mark.parametrize("setting", [torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("case", ["causal attention", "conv2d", "rms_norm"])
def test_torchs_own_modes_change_nothing(case, setting):
    ours, _, shapes = CASES[case]
    arrays = [np.random.default_rng(0).normal(size=shape).astype("f4") for shape in shapes]

    def slope():
        return ab.grad(lambda *xs: ab.sum(ours(*xs) ** 2))(
            *ab.to_device(arrays, "torch:cpu")
        ).tolist()

    with setting():
        inside = slope()
    assert inside == slope()


def test_off_the_cpu_a_convolution_does_not_use_tf32(monkeypatch):
    context, seen, convolution = TorchContext(torch.device("cpu")), [], torch._convolution
    context.on_host = False
    before = torch.backends.cudnn.conv.fp32_precision
    monkeypatch.setattr(
        torch, "_convolution", lambda *a, **k: seen.append(k["allow_tf32"]) or convolution(*a, **k)
    )
    x = ab.ones((1, 1, 2), device=context)
    assert (nn.conv(x, x).tolist(), seen) == ([[[2]]], [False])
    assert torch.backends.cudnn.conv.fp32_precision == before == "tf32"


X = np.ones((1, 2, 5), "f4")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: nn.conv(X[0], X[0]), "batch, channels"),
        (lambda: nn.conv(X, X[:, :1]), r"float32\[1, 2, 5\] and the weight float32\[1, 1, 5\]"),
        (lambda: nn.conv(X, X[:, :1], groups=2), "2 groups"),
        (lambda: nn.conv(X, X, dilation=2), r"window of \[9\] does not fit"),
        (lambda: nn.conv(X, X, stride=0), "`stride`"),
        (lambda: nn.conv(X, X, padding="full"), "`padding`"),
        (lambda: nn.conv(X, X, padding=-1), "`padding`"),
        (lambda: nn.conv(X, X, X[0, 0]), "bias"),
        (lambda: nn.conv_transpose(X, X), "channels"),
        (lambda: nn.conv_transpose(X[:, :1], X, padding=5), "leaves nothing"),
        (lambda: nn.gelu(X, "none"), "True or False"),
        (lambda: nn.max_pool(X, 6), "max_pool: a window"),
        (lambda: nn.avg_pool(X, 2, padding=2), "whole window"),
        (lambda: nn.layer_norm(X, X[0, 0, :1]), r"shape \[5\]"),
        (lambda: nn.rms_norm(X, X[0].T, ndim=2), r"shape \[2, 5\]"),
        (lambda: nn.batch_norm(X[0, 0]), "2 dimensions"),
        (lambda: nn.attention(X, X[..., :3], X), "do not fit"),
        (lambda: nn.attention(X, X, X, mask=X), "cannot broadcast"),
        (lambda: nn.attention(X, X, X, mask=np.ones((2, 2), int)), "bool or float"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ab.errors.Error, match=cause):
        call()
