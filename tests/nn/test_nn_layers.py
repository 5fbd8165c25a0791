"""What layers and losses do where torch is no guide: bad input, randomness, tracing, dtypes."""

import functools
import math

import numpy as np
import pytest

import abstract_api as ab
from abstract_api import nn
from abstract_api.errors import ArgumentError, DTypeError, IndexingError, ShapeError

KEY = np.array([0, 7], np.uint32)
INF = math.inf


@functools.cache
def shaped(cls, *args, **options):
    return ab.infer_shapes(lambda: cls(*args, **options, key=KEY))


def filled(cls, *args, **options):
    """A layer with fixed weights, which are quicker to come by than drawn ones."""
    rng = np.random.default_rng(0)
    specs = shaped(cls, *args, **options)
    return ab.tree.map(lambda s: ab.asarray(rng.normal(size=s.shape), dtype=s.dtype), specs)


def normal(*shape):
    return ab.asarray(np.random.default_rng(shape).normal(size=shape), dtype=ab.float32)


TAKE_AN_INDEX = {
    "Embedding": lambda w, i: ab.sum(filled(nn.Embedding, 3, 3).replace(weight=w)(i)),
    "cross_entropy": nn.cross_entropy,
    "ignoring": lambda w, i: nn.cross_entropy(w, i, ignore_index=-100, label_smoothing=1.0),
    "one_hot": lambda w, i: ab.sum(w * nn.one_hot(i, 3)),
}


@pytest.mark.parametrize("name", TAKE_AN_INDEX)
def test_a_label_or_token_out_of_range_raises(device, mode, name):
    run, w = mode(ab.grad(TAKE_AN_INDEX[name])), ab.ones((3, 3))
    assert run(w, ab.asarray([0, 2, 1])).shape == (3, 3)
    for bad in 3, -1, -3, -(2**63):
        with pytest.raises(IndexingError, match="out of range" if mode is ab.jit else f" {bad} is"):
            run(w, ab.asarray([0, bad, 1]))


def test_a_token_out_of_range_raises_under_vmap(device):
    with pytest.raises(IndexingError, match=r"a token is out of range\. It must be from 0 to 2"):
        ab.vmap(filled(nn.Embedding, 3, 2))(ab.asarray([0, -1]))


@pytest.mark.parametrize("dtype", [ab.int8, ab.uint8, ab.uint64])
def test_any_integer_dtype_serves_for_labels(device, dtype):
    labels = ab.asarray([127], dtype=dtype)
    assert ab.argmax(nn.one_hot(labels, 300)).item() == 127
    loss = nn.cross_entropy(ab.zeros((1, 300)), labels, ignore_index=-100, weight=[1] * 300)
    assert loss.item() == pytest.approx(math.log(300))


def test_repeated_tokens_add_up_in_the_gradient(device, mode):
    grads = mode(ab.grad(lambda m: ab.sum(m([2, 0, 2, 2]))))(filled(nn.Embedding, 3, 1))
    assert grads.weight.tolist() == [[1], [0], [3]]


def test_average_pooling_does_not_count_padding(device, mode):
    assert mode(nn.AvgPool(3, 2, "same"))(ab.asarray([[[4.0, 8.0]]])).tolist() == [[[6]]]


@pytest.mark.parametrize("key", [None, KEY], ids=["plain", "dropout"])
@pytest.mark.parametrize("mask", [[[True, True], [False, False]], [[0, 0], [-INF, -INF]]], ids=str)
def test_a_fully_masked_row_gives_zeros_and_finite_gradients(device, mode, mask, key):
    layer = filled(nn.MultiHeadAttention, 4, 2, bias=False, dropout=0.25)
    y, pullback = ab.vjp(mode(lambda m, x: m(x, mask=mask, key=key)), layer, normal(2, 4))
    assert y[1].tolist() == [0] * 4
    assert ab.any(y[0] != 0)
    assert all(ab.all(ab.isfinite(g)) for g in ab.tree.leaves(pullback(ab.ones_like(y))))


def test_attention_dropout_drops_whole_weights(device):
    eye = ab.eye(2)
    layer = filled(nn.MultiHeadAttention, 2, 1, bias=False, dropout=0.5)
    layer = layer.replace({"in_proj_weight": ab.concat([eye] * 3), "out_proj.weight": eye})
    y = layer(ab.ones((200, 2)), ab.asarray([[1.0, 3.0]]), key=KEY)
    assert set(map(tuple, y.tolist())) == {(0, 0), (2, 6)}


def test_a_cache_without_causal_shows_all_that_is_filled(device):
    layer, x = filled(nn.MultiHeadAttention, 4, 2), normal(1, 3, 4)
    y, _ = layer(x, cache=nn.KeyValueCache.empty(1, 2, 8, 2))
    np.testing.assert_allclose(y, layer(x), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("labels", [[0, 2], [[1.0, 0, 0], [0, 0, 1]]], ids=["hard", "soft"])
def test_a_logit_of_minus_infinity_is_a_class_that_cannot_be(device, mode, labels):
    logits = ab.asarray([[0, -INF, 0], [-INF, -INF, 5]])
    loss, grad = mode(ab.value_and_grad(lambda x: nn.cross_entropy(x, labels)))(logits)
    assert loss.item() == pytest.approx(math.log(2) / 2)
    np.testing.assert_allclose(grad, [[-0.25, 0, 0.25], [0, 0, 0]], atol=1e-7)
    assert nn.cross_entropy(ab.flip(logits, axis=1), labels).item() == INF


def test_ignored_rows_cost_nothing_whatever_they_hold(device, mode):
    run = mode(ab.value_and_grad(lambda x, y: nn.cross_entropy(x, y, ignore_index=-100)))
    logits = ab.asarray([[-INF, -INF], [0, 0]])
    loss, grad = run(logits, ab.asarray([-100, 1]))
    assert (loss.item(), grad.tolist()) == (pytest.approx(math.log(2)), [[0, 0], [0.5, -0.5]])
    loss, grad = run(logits, ab.asarray([-100, -100]))
    assert (loss.item(), grad.tolist()) == (0, [[0, 0], [0, 0]])


def test_infinite_errors_have_their_limits(device):
    def both(loss, x, y):
        x = ab.asarray(x)
        grad = ab.grad(lambda x: loss(x, y, reduction="sum"))(x)
        return loss(x, y, reduction="none").tolist(), grad.tolist()

    found = both(nn.binary_cross_entropy_with_logits, [INF, -INF, INF], [True, False, False])
    assert found == ([0, 0, INF], [0, 0, 1])
    assert both(nn.huber_loss, [INF, -1e30, 1], 0) == (pytest.approx([INF, 1e30, 0.5]), [1, -1, 1])


def test_dropout_keeps_the_mean_and_repeats_with_its_key(device, mode):
    x, layer = ab.ones(4000, dtype=ab.bfloat16), nn.Dropout(0.75)
    y, grad = mode(lambda x, key: (layer(x, key), ab.grad(lambda x: layer(x, key).sum())(x)))(
        x, KEY
    )
    assert (y.dtype, set(y.tolist()), y.tolist()) == (ab.bfloat16, {0, 4}, grad.tolist())
    assert np.mean(y.tolist()) == pytest.approx(1, abs=0.1)
    assert layer(x).tolist() == x.tolist()
    assert nn.dropout(ab.asarray([INF, 1]), 1, KEY).tolist() == [0, 0]


def test_sequential_gives_each_layer_its_own_key():
    model = nn.Sequential(nn.Dropout(0.5), abs, nn.Sequential(nn.Dropout(0.5)), nn.Dropout(0.5))
    assert ab.mean(model(ab.ones(4000), key=KEY) > 0).item() == pytest.approx(1 / 8, abs=0.02)
    assert (len(model), model[1], len(model[2:]), model[-1].rate) == (4, abs, 2, 0.5)


def test_recurrent_dropout_is_between_layers_only():
    x = normal(5, 3)
    for layers, differs in (1, False), (2, True):
        layer = filled(nn.GRU, 3, 4, layers=layers, dropout=0.5)
        y = layer(x, key=KEY)[0]
        assert (ab.any(y != layer(x)[0]).item(), ab.any(y == 0).item()) == (differs, False)


def test_what_pads_a_sequence_is_never_read(device):
    layer, x = filled(nn.LSTM, 3, 2, bidirectional=True), normal(2, 3)
    grad = ab.grad(lambda m, x, n: ab.sum(m(x, lengths=n)[0]))
    padded = grad(layer, ab.concat([x, ab.full((1, 3), math.nan)]), 2)
    for a, b in zip(*map(ab.tree.leaves, (padded, grad(layer, x, None))), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(3, 5), (5, 2, 2)])
def test_orthogonal_weights_are_orthogonal(device, shape):
    w = np.asarray(nn.init.orthogonal(ab.asarray(KEY), shape, gain=2)).reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(w, compute_uv=False), 2, rtol=1e-5)


class Everything(nn.Module):
    """One of each kind of layer, from tokens to a loss."""

    def __init__(self, key):
        self.embed = nn.Embedding(5, 4, key=key)
        self.attend = nn.MultiHeadAttention(4, 2, dropout=0.1, key=key)
        self.recur = nn.LSTM(4, 2, bidirectional=True, key=key)
        self.local = nn.Sequential(nn.Conv1d(4, 4, 3, padding="same", key=key), nn.BatchNorm(4))
        self.norm = nn.LayerNorm(4)
        self.head = nn.Linear(4, 5, key=key).replace(weight=self.embed.weight)

    def __call__(self, tokens, key=None):
        x = self.attend(self.embed(tokens), causal=True, key=key)
        x, _ = self.recur(x, lengths=ab.sum(tokens > 0, axis=-1))
        x, _ = self.local(x.mT, self.local.initial_state(), training=True)
        logits = self.head(self.norm(x.mT))
        return nn.cross_entropy(logits, tokens, ignore_index=0, label_smoothing=0.1)


TOKENS = np.array([[1, 4, 2], [3, 3, 0]])


def test_named_dimensions_pass_through_every_layer(device):
    model, run = filled(Everything), ab.value_and_grad(lambda m, x: m(x, KEY))
    traced = ab.trace(run, model, ab.TensorSpec(("batch", "length"), ab.int64))
    for tokens in TOKENS, TOKENS.T:
        pairs = zip(*(ab.tree.leaves(f(model, tokens)) for f in (traced, run)), strict=True)
        for actual, expected in pairs:
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_vmap_passes_through_every_layer(device):
    model, batches = filled(Everything), np.stack([TOKENS, TOKENS[::-1] // 2])
    expected = [model(tokens).item() for tokens in batches]
    np.testing.assert_allclose(ab.vmap(model)(batches), expected, rtol=1e-5)


def test_a_model_is_built_on_the_device_of_its_key():
    key = ab.random.key(0, "torch:cpu")
    model = Everything(key)
    assert {x.device for x in ab.tree.leaves(model)} == {key.device}
    assert model(TOKENS).device is key.device


def test_a_tied_and_frozen_model_trains_and_resumes(device, tmp_path):
    def build(key):
        embed = nn.Embedding(3, 2, key=key)
        head = nn.Linear(2, 3, key=key).replace(weight=embed.weight)
        return nn.freeze(nn.Sequential(embed, head), "1.bias")

    model, optimiser, tokens = filled(build), ab.optim.adamw(0.1), ab.arange(3)
    grads = ab.grad(lambda m: nn.cross_entropy(m(tokens), tokens))(model)
    trained, _ = ab.jit(optimiser.update)(grads, optimiser.init(model), model)
    ab.save(tmp_path / "model.safetensors", trained)
    loaded = ab.load(tmp_path / "model.safetensors", like=ab.infer_shapes(build, KEY))
    assert loaded[0].weight is loaded[1].weight
    assert loaded[0].weight.tolist() == trained[1].weight.tolist() != model[0].weight.tolist()
    assert (loaded[1].bias.tolist(), nn.trainable(loaded)) == (model[1].bias.tolist(), [1, 0])


def test_layers_keep_bfloat16_and_statistics_and_losses_are_float32(device):
    model = ab.tree.map(lambda x: x.astype(ab.bfloat16), filled(Everything))
    x, state = ab.ones((2, 4, 4), dtype=ab.bfloat16), model.local.initial_state()
    results = [model.attend(x, mask=ab.zeros((4, 4)), key=key) for key in (None, KEY)]
    results += [model.recur(x), model.norm(x), model.head(x)]
    for training in True, False:
        y, state = model.local(x, state, training=training)
        results.append(y)
    assert {y.dtype for y in ab.tree.leaves(results)} == {ab.bfloat16}
    assert {y.dtype for y in ab.tree.leaves((state, model(TOKENS)))} == {ab.float32}


def test_the_summary_counts_a_tied_parameter_once_and_shows_names_as_written():
    class Net(nn.Module):
        parts: dict

    layer = ab.infer_shapes(lambda: nn.Linear(1000, 2, key=KEY))
    model = nn.freeze(Net({"[b]:dog:\n": layer, "[/x]": layer}), "*.bias")
    assert nn.summary(model).splitlines() == [
        r"parameter                dtype    shape      count",
        r"parts.[b]:dog:\n.weight  float32  [2, 1000]  2,000",
        r"parts.[b]:dog:\n.bias    float32  [2]            2  frozen",
        r"parts.[/x].weight        float32  [2, 1000]         tied to parts.[b]:dog:\n.weight",
        r"parts.[/x].bias          float32  [2]               tied to parts.[b]:dog:\n.bias",
        r"Net: 2,002 parameters, 2,000 trainable, 8,008 bytes",
    ]


def train(layer, x):
    return layer(x, layer.initial_state(), training=True)


def attend(**options):
    return filled(nn.MultiHeadAttention, 4, 2)(ab.ones((2, 3, 4)), **options)


X = np.ones((2, 3), np.float32)
BAD = [
    (ArgumentError, "`in_features` must be at least 1", lambda: nn.Linear(0, 2, key=KEY)),
    (ArgumentError, "must be an int, not 2.0", lambda: nn.Embedding(3, 2.0, key=KEY)),
    (ArgumentError, "a key is", lambda: nn.Linear(2, 2, key=0)),
    (ShapeError, r"\(\.\.\., 4\), not a float32\[2, 3\]", lambda: filled(nn.Linear, 4, 2)(X)),
    (DTypeError, "token must be an integer", lambda: filled(nn.Embedding, 2, 2)(X > 0)),
    (ArgumentError, "2 groups must divide", lambda: nn.Conv2d(4, 3, 1, groups=2, key=KEY)),
    (ArgumentError, "`kernel_size`", lambda: nn.Conv1d(1, 1, (3, 3), key=KEY)),
    (ArgumentError, "`padding`", lambda: nn.Conv2d(1, 1, 3, padding="full", key=KEY)),
    (ArgumentError, "from 0 to 1, not nan", lambda: nn.Dropout(math.nan)),
    (ShapeError, r"\(batch, 1, \.\.\.\)", lambda: train(nn.BatchNorm(1), X)),
    (ShapeError, "two values or more", lambda: train(nn.BatchNorm(3), X[:1])),
    (ArgumentError, "initial_state", lambda: nn.BatchNorm(3)(X, None, training=True)),
    (ArgumentError, "layer 0, a BatchNorm, needs", lambda: nn.Sequential(nn.BatchNorm(3))(X)),
    (ArgumentError, "key=key", lambda: nn.Sequential(nn.Dropout(0.5))(X, KEY)),
    (ArgumentError, "one by one", lambda: nn.Sequential([nn.relu])),
    (IndexingError, "no layer 1", lambda: nn.Sequential(nn.relu)[1]),
    (ArgumentError, "3 heads must divide", lambda: nn.MultiHeadAttention(4, 3, key=KEY)),
    (ShapeError, r"mask\[:, None\]", lambda: attend(mask=ab.ones((2, 3, 3)))),
    (DTypeError, "bool or float", lambda: attend(mask=[1, 1, 0])),
    (IndexingError, "capacity of 2", lambda: attend(cache=nn.KeyValueCache.empty(2, 2, 2, 2))),
    (ArgumentError, r"a pair \(h, c\)", lambda: filled(nn.LSTM, 3, 2)(X, X)),
    (ShapeError, r"which is \(1, 2\)", lambda: filled(nn.GRU, 3, 2)(X, ab.ones(2))),
    (IndexingError, "the length 3 is", lambda: filled(nn.GRU, 3, 2)(X, lengths=3)),
    (ShapeError, r"shape \(2,\), not \(1,\)", lambda: nn.cross_entropy(X, [0])),
    (ShapeError, "float labels have", lambda: nn.cross_entropy(X, [0.0, 1.0])),
    (ShapeError, "`weight`", lambda: nn.cross_entropy(X, [0, 1], weight=[1])),
    (ArgumentError, "needs integer labels", lambda: nn.cross_entropy(X, X, ignore_index=0)),
    (ArgumentError, "`reduction`", lambda: nn.l1_loss(X, X, reduction=None)),
    (ShapeError, "the same shape", lambda: nn.mse_loss(X[:, :1], X[:, 0])),
    (ArgumentError, "`delta`", lambda: nn.huber_loss(X, X, delta=0)),
    (ShapeError, r"\(out, in, \*window\)", lambda: nn.init.xavier_normal(KEY, (3,))),
    (ArgumentError, "`mode`", lambda: nn.init.kaiming_normal(KEY, (3, 3), mode="in")),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD, ids=[case[1] for case in BAD])
def test_bad_input_is_explained(error, message, call):
    with pytest.raises(error, match=message):
        call()
