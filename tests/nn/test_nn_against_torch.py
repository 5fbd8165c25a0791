"""Values and gradients of each layer and loss against torch.nn's, in float64."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import abstract_api as ab
from abstract_api import nn

KEY = np.array([0, 7], np.uint32)
T = torch.nn


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def close(actual, expected):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-9, atol=1e-11, strict=True)


def given_weights(layer, reference):
    """Both with the same random float64 parameters, whose names and shapes must agree."""
    theirs = dict(reference.double().named_parameters())
    shapes = [(name, x.shape) for name, x in layer.named_parameters().items()]
    assert shapes == [(name, tuple(x.shape)) for name, x in theirs.items()]
    for seed, x in enumerate(theirs.values()):
        x.data = torch.tensor(normal(*x.shape, seed=seed + 10) / 2)
    return layer.replace({name: ab.asarray(x.detach().numpy()) for name, x in theirs.items()})


def hold(mode, layer, reference, inputs, ours=None, theirs=None):
    """Compare `ours(layer, *inputs)` with `theirs(reference, *inputs)`, and all their gradients."""
    ours, theirs = (f or (lambda m, *xs: m(*xs)) for f in (ours, theirs))
    layer = given_weights(layer, reference)
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    expected = ab.tree.leaves(theirs(reference, *tensors))
    cotangents = [normal(*y.shape, seed=99) for y in expected]
    sum((y * torch.tensor(g)).sum() for y, g in zip(expected, cotangents, strict=True)).backward()

    def loss(arguments):
        results = ab.tree.leaves(ours(*arguments))
        return sum(ab.sum(y * g) for y, g in zip(results, cotangents, strict=True)), results

    grads, results = mode(ab.grad(loss, has_aux=True))((layer, *map(ab.asarray, inputs)))
    expected += [x.grad for x in (*reference.parameters(), *tensors)]
    for actual, wanted in zip([*results, *ab.tree.leaves(grads)], expected, strict=True):
        close(actual, wanted)


@functools.cache
def shaped(cls, *args, **options):
    """A layer without the cost of drawing its weights."""
    return ab.infer_shapes(lambda: cls(*args, **options, key=KEY))


def alike(name, shape, *args, **options):
    def layers():
        ours = shaped(getattr(nn, name), *args, **options)
        return ours, getattr(T, name)(*args, **options)

    return pytest.param(layers, shape, id=f"{name}-{shape}-{list(options)}")


def pair(name, shape, layers):
    return pytest.param(layers, shape, id=name)


SIMPLE = [
    alike("Linear", (2, 5, 3), 3, 4),
    alike("Linear", (3,), 3, 4, bias=False),
    alike("Conv1d", (2, 4, 9), 4, 6, 3, stride=2, padding=2, dilation=2, groups=2),
    alike("Conv1d", (2, 2, 5), 2, 3, 3, padding="same", bias=False),
    alike("Conv2d", (2, 4, 6, 7), 4, 2, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2)),
    alike("Conv2d", (1, 3, 4, 4), 3, 6, 2, groups=3),
    alike("ConvTranspose1d", (2, 4, 5), 4, 6, 3, stride=3, output_padding=2, groups=2),
    alike("ConvTranspose2d", (2, 2, 3, 4), 2, 3, (3, 2), stride=2, padding=(1, 0), dilation=2),
    pair("MaxPool", (2, 2, 5, 6), lambda: (nn.MaxPool(3, 2, 1), T.MaxPool2d(3, 2, 1))),
    pair("AvgPool", (2, 2, 7), lambda: (nn.AvgPool(3, 2, 1), T.AvgPool1d(3, 2, 1, False, False))),
    pair("LayerNorm", (2, 3, 4), lambda: (nn.LayerNorm(4), T.LayerNorm(4))),
    pair(
        "LayerNorm-2d",
        (2, 3, 4),
        lambda: (nn.LayerNorm((3, 4), eps=0.1, bias=False), T.LayerNorm((3, 4), 0.1, bias=False)),
    ),
    pair("RMSNorm", (2, 3, 4), lambda: (nn.RMSNorm(4, eps=0.1), T.RMSNorm(4, 0.1))),
    pair(
        "Sequential",
        (5, 3),
        lambda: (
            nn.Sequential(shaped(nn.Linear, 3, 4), nn.relu, nn.Dropout(0.5), nn.RMSNorm(4)),
            T.Sequential(T.Linear(3, 4), T.ReLU(), T.Dropout(0.5), T.RMSNorm(4, 1e-6)).eval(),
        ),
    ),
]


@pytest.mark.parametrize(("layers", "shape"), SIMPLE)
def test_a_layer_of_one_input(device, mode, layers, shape):
    hold(mode, *layers(), [normal(*shape)])


def test_embedding_with_repeated_tokens(device, mode):
    tokens = np.array([[0, 4, 4], [2, 4, 0]])
    layers = shaped(nn.Embedding, 5, 3), T.Embedding(5, 3)
    hold(mode, *layers, [], lambda m: m(tokens), lambda m: m(torch.tensor(tokens)))


@pytest.mark.parametrize(
    ("cls", "shape"), [(T.BatchNorm1d, (4, 3)), (T.BatchNorm2d, (2, 3, 2, 4))], ids=["1d", "2d"]
)
def test_batch_norm_trains_twice_and_then_evaluates(device, mode, cls, shape):
    def ours(model, first, second, third):
        a, state = model(first, model.initial_state(), training=True)
        b, state = model(second, state, training=True)
        c, state = model(third, state, training=False)
        return a, b, c, *state["0"]

    def theirs(model, first, second, third):
        results = model(first), model(second), model.eval()(third)
        return *results, model[0].running_mean, model[0].running_var

    layer = nn.Sequential(nn.BatchNorm(3, eps=0.01, momentum=0.3), ab.tanh)
    reference = T.Sequential(cls(3, eps=0.01, momentum=0.3), T.Tanh())
    hold(mode, layer, reference, [normal(*shape, seed=i) + i for i in range(3)], ours, theirs)


def attentions(kdim=6, vdim=6, bias=True, dropout=0.0):
    options = {"key_width": kdim, "value_width": vdim, "bias": bias, "dropout": dropout}
    ours = shaped(nn.MultiHeadAttention, 6, 2, **options)
    return ours, T.MultiheadAttention(6, 2, bias=bias, kdim=kdim, vdim=vdim, batch_first=True)


PADDING = np.array([[True, True, True, True], [True, True, False, False]])
FUTURE = torch.ones(4, 4, dtype=torch.bool).triu(1)
MASKS = {
    "none": ({}, {}),
    "float": ({"mask": normal(4, 4)}, {"attn_mask": torch.tensor(normal(4, 4))}),
    "causal and padding": (
        {"causal": True, "mask": PADDING[:, None, None]},
        {"attn_mask": FUTURE, "key_padding_mask": torch.tensor(~PADDING)},
    ),
}


@pytest.mark.parametrize("masks", MASKS)
# A rate this small drops nothing, but takes the path that computes the weights.
@pytest.mark.parametrize("rate", [0.0, 1e-15])
def test_self_attention(device, mode, masks, rate):
    ours, theirs = MASKS[masks]
    hold(
        mode,
        *attentions(dropout=rate),
        [normal(2, 4, 6)],
        lambda m, x: m(x, **ours, key=KEY),
        lambda m, x: m(x, x, x, **theirs)[0],
    )


@pytest.mark.parametrize(("kdim", "vdim", "bias"), [(6, 6, True), (3, 5, False)])
def test_cross_attention_without_a_batch(device, mode, kdim, vdim, bias):
    inputs = [normal(2, 6), normal(4, kdim), normal(4, vdim, seed=1)]
    hold(mode, *attentions(kdim, vdim, bias), inputs, theirs=lambda m, *xs: m(*xs)[0])


@pytest.mark.parametrize("mask", [PADDING, np.where(PADDING, 0, -math.inf)], ids=["bool", "float"])
def test_attention_through_a_cache(device, mode, mask):
    mask = np.pad(mask, [(0, 0), (0, 2)], constant_values=1)[:, None, None]

    def ours(layer, x):
        cache, results = nn.KeyValueCache.empty(2, 2, 6, 3, dtype=ab.float64), []
        for part in x[:, :1], x[:, 1:]:
            y, cache = layer(part, mask=mask, causal=True, cache=cache)
            results.append(y)
        return ab.concat(results, axis=1)

    options = MASKS["causal and padding"][1]
    hold(mode, *attentions(), [normal(2, 4, 6)], ours, lambda m, x: m(x, x, x, **options)[0])


def recurrent(name, layers=1, **options):
    ours = shaped(getattr(nn, name), 3, 2, layers=layers, **options)
    return ours, getattr(T, name)(3, 2, layers, batch_first=True, **options)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_recurrent_layer_without_a_batch(device, mode, name):
    hold(mode, *recurrent(name, bias=False), [normal(4, 3)])


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_stacked_bidirectional_layers_with_a_state_and_lengths(device, mode, name):
    lengths = [2, 3, 1]
    state = [normal(4, 3, 2, seed=i) for i in range(2 if name == "LSTM" else 1)]

    def ours(layer, x, *state):
        return layer(x, state if name == "LSTM" else state[0], lengths=lengths)

    def theirs(layer, x, *state):
        packed = T.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        y, state = layer(packed, state if name == "LSTM" else state[0])
        return T.utils.rnn.pad_packed_sequence(y, True)[0], state

    hold(mode, *recurrent(name, 2, bidirectional=True), [normal(3, 3, 3), *state], ours, theirs)


def hold_loss(mode, name, inputs, *fixed, only_ours=(), **options):
    """Compare the losses of one name, under each reduction."""

    def losses(f, convert, extra, _, *xs):
        given = {k: convert(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
        f = functools.partial(f, *xs, *map(convert, fixed), **given, **dict(extra))
        return [f(reduction=reduction) for reduction in ("mean", "sum", "none")]

    ours = functools.partial(losses, getattr(nn, name), ab.asarray, only_ours)
    theirs = functools.partial(losses, getattr(functional, name), torch.tensor, ())
    hold(mode, nn.Sequential(), T.Sequential(), inputs, ours, theirs)


WEIGHT = np.array([0.5, 2.0, 0.0, 1.0])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ignore_index": 3},
        {"label_smoothing": 0.2},
        {"label_smoothing": 0.2, "ignore_index": 3, "weight": WEIGHT},
    ],
    ids=lambda options: "-".join(options),
)
def test_cross_entropy_of_classes(device, mode, options):
    labels = np.array([[0, 3, 1], [2, 1, 3]])
    hold_loss(mode, "cross_entropy", [normal(2, 4, 3)], labels, only_ours={"axis": 1}, **options)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.3, "weight": WEIGHT}], ids=len)
def test_cross_entropy_of_probabilities(device, mode, options):
    labels = np.array([[0.1, 0.2, 0.3, 0.4], [0, 0, 1, 0]])
    hold_loss(mode, "cross_entropy", [normal(2, 4) * 300, labels], **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mse_loss", {}),
        ("l1_loss", {}),
        ("huber_loss", {"delta": 0.5}),
        ("binary_cross_entropy_with_logits", {}),
        ("binary_cross_entropy_with_logits", {"pos_weight": np.array([0.5, 2.0, 3.0])}),
    ],
)
def test_a_loss_of_each_element(device, mode, name, options):
    x = np.array([[0.0, 0.5, -800], [800, 0.2, -0.3]])
    hold_loss(mode, name, [x, np.array([[0.0, 1, 1], [0, 0.4, 0.7]])], **options)


def spreads(x):
    """Statistics that tell the scale and the family of a distribution."""
    x = np.asarray(x, np.float64).ravel()
    return np.array([x.mean(), x.std(), *np.quantile(x, [0.02, 0.25, 0.75, 0.98])])


def same_distribution(actual, expected):
    expected = spreads(expected.detach())
    np.testing.assert_allclose(spreads(actual), expected, rtol=0, atol=0.2 * expected[1])


@pytest.mark.parametrize(
    ("ours", "theirs", "args"),
    [
        (nn.Linear, T.Linear, (5, 2000)),
        (nn.Embedding, T.Embedding, (500, 20)),
        (nn.Conv2d, T.Conv2d, (2, 2000, 2)),
        (nn.ConvTranspose1d, T.ConvTranspose1d, (2, 2000, 2)),
        (nn.MultiHeadAttention, T.MultiheadAttention, (64, 4)),
        (nn.GRU, T.GRU, (3, 400)),
    ],
)
def test_parameters_start_as_in_torch(ours, theirs, args):
    torch.manual_seed(0)
    parameters = ours(*args, key=KEY).named_parameters()
    for name, expected in theirs(*args).named_parameters():
        same_distribution(parameters[name], expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("xavier_uniform", {"gain": 3.0}),
        ("xavier_normal", {}),
        ("kaiming_uniform", {}),
        ("kaiming_normal", {"mode": "fan_out"}),
        ("orthogonal", {"gain": 2.0}),
    ],
)
def test_initialisers_draw_as_in_torch(name, options):
    torch.manual_seed(0)
    expected = getattr(T.init, f"{name}_")(torch.empty(200, 10, 5), **options)
    same_distribution(getattr(nn.init, name)(KEY, (200, 10, 5), **options), expected)


@pytest.mark.parametrize("shape", [(1, 3, 4, 5), (2, 3, 1, 5), (2, 3, 5, 1), (1, 3, 2, 1, 4)])
def test_a_batch_norms_gradient_holds_for_any_layout(device, mode, shape):
    x, g, weights = normal(*shape), normal(*shape, seed=1), normal(3, 2)
    theirs = torch.tensor(x, requires_grad=True)
    weight = torch.tensor(weights[:, 0].copy())
    functional.batch_norm(theirs, None, None, weight, training=True).backward(torch.tensor(g))

    @mode
    def pulled(x, g, weights):
        return ab.vjp(lambda x: nn.batch_norm(x, weights[:, 0], weights[:, 1]), x)[1](g)[0]

    for order in itertools.permutations(range(len(shape))):
        for flags in (True, False), (False, True), (True, True):
            given = [
                ab.permute_dims(ab.asarray(a.transpose(order).copy()), tuple(np.argsort(order)))
                if permuted
                else ab.asarray(a)
                for a, permuted in zip((x, g), flags, strict=True)
            ]
            close(pulled(*given, ab.asarray(weights)), theirs.grad)


@pytest.mark.parametrize("masks", [(None, 0), (0, None), (0, 1)])
def test_attentions_that_differ_only_in_the_mask_have_their_own_gradients(device, mode, masks):
    q, k, v = (normal(2, 4, 8, seed=seed) for seed in range(3))
    masks = [None if i is None else np.tri(4, k=i, dtype=bool) for i in masks]
    theirs = [torch.tensor(x, requires_grad=True) for x in (q, k, v)]
    for mask in masks:
        seen = None if mask is None else torch.tensor(mask)
        functional.scaled_dot_product_attention(*theirs, seen).square().sum().backward()

    def loss(operands):
        return sum(ab.sum(nn.attention(*operands, mask=mask) ** 2) for mask in masks)

    for found, x in zip(mode(ab.grad(loss))([*map(ab.asarray, (q, k, v))]), theirs, strict=True):
        close(found, x.grad)


def test_a_window_that_sees_only_padding_gives_the_bias(device, mode):
    x = ab.moveaxis(ab.ones((17, 5, 1, 4)), -1, 1)
    conv = mode(lambda *operands: nn.conv(*operands, stride=2, padding=1, dilation=2))
    found = conv(x, ab.ones((4, 4, 3, 1)), ab.arange(4.0))
    assert found.tolist() == [[[[bias] * 2] * 2 for bias in range(4)]] * 17
