"""The layers and losses of ab.nn on hard inputs. The suite holds the ops themselves to such."""

import functools
import math
import re

import numpy as np
import pytest

import abstract_api as ab
from abstract_api import monitoring, nn
from abstract_conformance._checks.collection import collect
from abstract_conformance._checks.verdicts import Status

torch = pytest.importorskip("torch")
F = torch.nn.functional
NAN, INF = math.nan, math.inf


def filled(cls, *args, dtype=ab.float32, **options):
    rng = np.random.default_rng(0)
    specs = ab.infer_shapes(lambda: cls(*args, **options, key=ab.random.key(0)))
    return ab.tree.map(lambda s: ab.asarray(rng.normal(size=s.shape) / 2, dtype=dtype), specs)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


def doubles(x):
    return np.asarray(ab.astype(x, ab.float64))


# Norms


def test_running_statistics_of_constant_offset_and_huge_features(device, mode):
    x = np.tile(np.float32([[1000.1, 1e7, 3e19], [1000.1, 1e7 + 1, -3e19]]), (2048, 1))
    layer = nn.BatchNorm(3, momentum=0.25)
    y, state = mode(lambda x: layer(x, layer.initial_state(), training=True))(ab.asarray(x))
    np.testing.assert_allclose(y[:2], [[0, -1, 1], [0, 1, -1]], rtol=1e-4)
    exact = x.astype("f8")
    np.testing.assert_allclose(state.running_mean, exact.mean(0) / 4, rtol=1e-6)
    np.testing.assert_allclose(state.running_var, 0.75 + exact.var(0, ddof=1) / 4, rtol=1e-6)


@pytest.mark.parametrize("channels_last", [False, True])
def test_batch_norm_of_many_pixels_in_any_layout(device, channels_last):
    x = np.tile(np.float32([0.1, 0.4, 1.3]), (8, 2, 3000))
    given = ab.asarray(x.swapaxes(1, 2).copy()).mT if channels_last else ab.asarray(x)
    exact = x[0, 0, :3].astype("f8")
    expected = (exact - exact.mean()) / np.sqrt(exact.var() + 1e-5)
    np.testing.assert_allclose(nn.batch_norm(given)[0, 0, :3], expected, rtol=2e-6)


def test_a_nan_stays_in_its_row_beside_an_offset_one(device, mode):
    y = mode(nn.layer_norm)(ab.asarray([[NAN, 1], [1e7, 1e7 + 1], [INF, 0]]))
    np.testing.assert_allclose(y, [[NAN] * 2, [-1, 1], [NAN] * 2], rtol=1e-4)


# Losses


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("smoothing", [0, 1e-6])
def test_a_weighted_loss_over_a_vocabulary_on_the_first_axis(device, mode, soft, smoothing):
    logits = np.zeros((20_000, 2), "f4")
    logits[0, 0], logits[7, 1] = 22, 24
    labels, weight = np.array([0, 7]), np.linspace(1, 2, len(logits), dtype="f4")
    labels = np.float32(np.arange(len(logits))[:, None] == labels) if soft else labels
    wide = torch.tensor(logits.T, dtype=torch.float64, requires_grad=True)
    targets = torch.tensor(labels.T).double() if soft else torch.tensor(labels)
    loss = F.cross_entropy(wide, targets, torch.tensor(weight).double(), label_smoothing=smoothing)
    loss.backward()

    def f(x):
        return nn.cross_entropy(x, labels, axis=0, weight=weight, label_smoothing=smoothing)

    found, slopes = mode(ab.value_and_grad(f))(ab.asarray(logits))
    assert found.item() == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(slopes, wide.grad.numpy().T, rtol=1e-4)


def test_a_loss_of_more_rows_than_a_block_holds(device, mode):
    logits, labels = normal(70, 4000), np.arange(70) * 50
    expected = F.cross_entropy(
        torch.tensor(logits).double(), torch.tensor(labels), reduction="none"
    )
    found = mode(lambda x: nn.cross_entropy(x + 0, labels, reduction="none"))(ab.asarray(logits))
    np.testing.assert_allclose(found, expected.numpy(), rtol=1e-6)


@pytest.mark.parametrize("f", [lambda i: nn.one_hot(i, 5), lambda i: filled(nn.Embedding, 5, 2)(i)])
def test_a_negative_token_is_named_as_it_is(device, mode, f):
    with pytest.raises(ab.errors.IndexingError, match=" -2 "):
        mode(f)(ab.asarray([1, -2]))


# 16 bits

LAYERS = {
    "Linear": (nn.Linear, (16, 8), (3, 5, 16)),
    "Conv1d": (nn.Conv1d, (4, 8, 3), (3, 4, 7)),
    "ConvTranspose1d": (nn.ConvTranspose1d, (4, 8, 3), (3, 4, 7)),
    "LSTM": (nn.LSTM, (4, 8), (3, 7, 4)),
    "GRU": (nn.GRU, (4, 8), (3, 7, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_of_16_bits_rounds_once(device, mode, name):
    cls, sizes, shape = LAYERS[name]
    layer, x = filled(cls, *sizes, dtype=ab.bfloat16), ab.asarray(normal(*shape), dtype=ab.bfloat16)
    theirs = getattr(torch.nn, name)(*sizes).double()
    theirs.batch_first = True
    theirs.load_state_dict(
        {k: torch.tensor(doubles(v)) for k, v in layer.named_parameters().items()}
    )
    expected = ab.tree.leaves(theirs(torch.tensor(doubles(x))))
    for found, exact in zip(ab.tree.leaves(mode(layer)(x)), expected, strict=True):
        assert found.dtype == ab.bfloat16
        np.testing.assert_allclose(doubles(found), exact.detach().numpy(), 2.0**-8, 1e-6)


def test_the_projections_of_attention_round_once(device, mode):
    layer = filled(nn.MultiHeadAttention, 2, 1).replace(
        {
            "in_proj_weight": ab.ones((6, 2)),
            "in_proj_bias": ab.full(6, -256.0),
            "out_proj.weight": ab.asarray([[256.0, 1], [0, 1]]),
            "out_proj.bias": ab.asarray([-256.0, 0]),
        }
    )
    layer = ab.tree.map(lambda x: ab.astype(x, ab.bfloat16), layer)
    assert mode(layer)(ab.asarray([[256, 1]], dtype=ab.bfloat16)).tolist() == [[1, 1]]


def test_a_float32_mask_is_not_rounded_to_16_bits(device, mode):
    zeros, v = ab.zeros((2, 1), dtype=ab.float16), ab.asarray([[0], [1]], dtype=ab.float16)
    mask = ab.asarray([[-1e9, -1e9], [20.007, 20]])
    y = mode(nn.attention)(zeros, zeros, v, mask=mask)
    assert y.dtype == ab.float16
    np.testing.assert_allclose(doubles(y), [[0.5], [1 / (1 + math.exp(0.007))]], rtol=2.0**-11)


# Attention's mask

REAL = np.array([[True, True, False], [True, False, False]])


def padded_with(value):
    return ab.asarray(np.where(REAL[..., None], normal(2, 3, 4), np.float32(value)))


def assert_alike(found, expected):
    for a, b in zip(ab.tree.leaves(found), ab.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("way", ["itself", "context", "dropout", "cache", "learnt mask"])
def test_padding_reaches_no_result_and_no_gradient(device, mode, way):
    def loss(layer, x, bias):
        mask = REAL[:, None, None]
        if way == "context":
            return ab.sum(layer(normal(2, 1, 4), x, mask=mask) ** 2)
        if way == "cache":
            stale = ab.full((2, 2, 4, 2), NAN)
            cache = nn.KeyValueCache(stale, stale, ab.asarray(0))
            y, _ = layer(x, mask=np.pad(mask, [(0, 0)] * 3 + [(0, 1)]), causal=True, cache=cache)
        elif way == "learnt mask":
            y = layer(x, mask=ab.where(mask, bias, -INF))
        else:
            y = layer(x, mask=mask, key=ab.random.key(1) if way == "dropout" else None)
        return ab.sum(ab.where(REAL[..., None], y, 0) ** 2)

    layer, bias = filled(nn.MultiHeadAttention, 4, 2, dropout=0.25), ab.asarray(normal(3))
    run = mode(ab.value_and_grad(loss, (0, 1, 2)))
    for value in NAN, -INF:
        assert_alike(run(layer, padded_with(value), bias), run(layer, padded_with(0), bias))


@pytest.mark.parametrize("value", [NAN, 3e38])
def test_padding_reaches_no_tangent_and_no_second_derivative(device, value):
    q = ab.asarray(normal(2, 1, 4) * 3)

    def f(x):
        return ab.sum(nn.attention(q, x, x, mask=REAL[:, None]) ** 2)

    def derivatives(x):
        curvature = ab.grad(lambda x: ab.sum(ab.grad(f)(x) ** 2))(x)
        return ab.jvp(f, [x], [x]), ab.vmap(f)(x[None]), curvature

    assert_alike(derivatives(padded_with(value)), derivatives(padded_with(0)))


@pytest.mark.parametrize("key", [None, 1])
def test_a_nan_that_is_seen_shows_in_the_result_and_the_gradients(device, mode, key):
    def loss(layer, x):
        drops = key and ab.random.key(key)
        return ab.sum(layer(normal(2, 1, 4), x, mask=[[True, True, False]], key=drops))

    layer = filled(nn.MultiHeadAttention, 4, 2, dropout=0.25)
    value, slopes = mode(ab.value_and_grad(loss))(layer, padded_with(NAN))
    assert ab.isnan(value)
    assert ab.any(ab.isnan(slopes.in_proj_weight))
    assert ab.any(ab.isnan(slopes.out_proj.weight))


# Pooling and convolution


def test_windows_of_any_geometry_are_torchs(device):
    rng = np.random.default_rng(0)
    for rank in [1, 2, 3] * 6:
        window = rng.integers(1, [40, 20, 7][rank - 1], rank).tolist()
        stride = [int(rng.choice([1, 2, 3, 4, span, span + 1])) for span in window]
        padding = [int(rng.integers(span // 2 + 1)) for span in window]
        shape = [span + int(rng.integers(span + 2)) for span in window]
        x = rng.choice([-INF, 0, 1, 2, 3, 4, 5], (1, 2, *shape))
        for name, more in [("max_pool", {}), ("avg_pool", {"count_include_pad": False})]:
            leaf = torch.tensor(x if name == "max_pool" else np.maximum(x, -1), requires_grad=True)
            expected = getattr(F, f"{name}{rank}d")(leaf, window, stride, padding, **more)
            g = rng.normal(size=expected.shape)
            expected.backward(torch.tensor(g))
            geometry = {"window": window, "stride": stride, "padding": padding}
            pool = functools.partial(getattr(nn, name), **geometry)
            y, pullback = ab.vjp(pool, ab.asarray(leaf.detach().numpy()))
            np.testing.assert_allclose(y, expected.detach().numpy(), 1e-12, 1e-12)
            np.testing.assert_allclose(pullback(g)[0], leaf.grad.numpy(), 1e-12, 1e-12)


@pytest.mark.parametrize("pool", [nn.max_pool, nn.avg_pool])
@pytest.mark.parametrize("stride", [1, 128])
def test_the_ops_for_a_window_are_far_fewer_than_its_values(pool, stride):
    x, before = ab.ones((1, 1, 130, 130), device="numpy"), monitoring.read("ops")
    ab.grad(lambda x: ab.sum(pool(x, 128, stride)))(x)
    assert 0 < monitoring.read("ops") - before < 400


@pytest.mark.parametrize("shape", [(5, 2, 90, 90), (1, 2, 301, 250)])
def test_a_weights_gradient_from_many_windows_is_torchs(shape):
    x, w = normal(*shape).astype("f8"), normal(2, 1, 3, 2).astype("f8")
    geometry = {"stride": (2, 1), "padding": (2, 1), "dilation": (2, 3), "groups": 2}
    leaf = torch.tensor(w, requires_grad=True)
    F.conv2d(torch.tensor(x), leaf, **geometry).square().sum().backward()
    with ab.context("torch:cpu"):
        found = ab.grad(lambda w: ab.sum(nn.conv(x, w, **geometry) ** 2))(ab.asarray(w))
    np.testing.assert_allclose(found, leaf.grad.numpy(), 1e-11)


def test_the_paths_meant_for_a_gpu_conform():
    from abstract_torch._context import TorchContext

    context = TorchContext(torch.device("cpu"))
    context.on_host = False
    # A GPU's kernels add as trees, and so the large samples cannot be tried with the CPU's.
    wanted = r"(\w{3,5}_norm|attention)(_backward)?-float64-eager|linear-b?float16-eager"
    results = [check.run() for check in collect(context, lambda name: re.fullmatch(wanted, name))]
    assert [result for result in results if result.status is Status.FAILED] == []
    assert sum(result.status is Status.PASSED for result in results) == 10
