import itertools
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from under_transforms import assert_agrees, assert_trees_close

import abstract_api as ab
from abstract_api import errors, nn

RNG = np.random.default_rng(0)
LINE, IMAGE, VOLUME = (RNG.normal(size=(2, 4, *shape)) for shape in [(9,), (7, 6), (4, 5, 3)])


def check(ours, theirs, *arrays):
    """The values, and the gradients of a weighted sum of them."""
    given = [torch.tensor(x, requires_grad=x.dtype == float) for x in arrays]
    expected = theirs(*given)
    assert_agrees(ours, expected.detach().numpy(), *arrays, smooth=False)
    weights, floats = (
        RNG.normal(size=expected.shape),
        [i for i, x in enumerate(given) if x.requires_grad],
    )
    slopes = torch.autograd.grad(
        expected, [given[i] for i in floats], torch.tensor(weights), materialize_grads=True
    )
    found = ab.grad(lambda *xs: ab.sum(ours(*xs) * weights), floats)(*map(ab.asarray, arrays))
    assert_trees_close(found, [slope.numpy() for slope in slopes], 1e-8, 1e-10)


def ported(layer, theirs):
    for parameter in theirs.double().parameters():
        torch.nn.init.normal_(parameter)
    weights = {name: ab.asarray(x.detach().numpy()) for name, x in theirs.named_parameters()}
    assert weights.keys() == layer.named_parameters().keys()
    return layer.replace(weights)


@pytest.mark.parametrize(
    ("ours", "theirs", "x"),
    [
        ("GroupNorm(2, 4)", "GroupNorm(2, 4)", IMAGE),
        ("InstanceNorm(4, affine=True)", "InstanceNorm1d(4, affine=True)", LINE),
        ("InstanceNorm(4)", "InstanceNorm3d(4)", VOLUME),
        ("Conv3d(4, 2, 2, stride=(1, 2, 1), key=key)", "Conv3d(4, 2, 2, (1, 2, 1))", VOLUME),
        ("ConvTranspose3d(4, 2, 2, stride=2, key=key)", "ConvTranspose3d(4, 2, 2, 2)", VOLUME),
        *(
            (f"Conv2d(4, 2, 3, {rest}, key=key)", f"Conv2d(4, 2, 3, {rest})", IMAGE)
            for rest in (
                "padding=(1, 2), padding_mode='reflect'",
                "padding='same', padding_mode='circular', dilation=2",
                "padding=1, padding_mode='replicate', stride=2",
            )
        ),
        ("MaxPool(3, 2, 1, ceil_mode=True)", "MaxPool2d(3, 2, 1, ceil_mode=True)", IMAGE),
        ("MaxPool(2, 2, 1, ceil_mode=True)", "MaxPool1d(2, 2, 1, ceil_mode=True)", LINE),
        ("MaxPool(2, 2, 1, 3, True)", "MaxPool2d(2, 2, 1, 3, ceil_mode=True)", IMAGE),
        ("AvgPool(3, 2, 1, ceil_mode=True)", "AvgPool2d(3, 2, 1, True, False)", IMAGE),
        ("AdaptiveAvgPool((3, None))", "AdaptiveAvgPool2d((3, None))", IMAGE),
        ("AdaptiveAvgPool(1)", "AdaptiveAvgPool3d(1)", VOLUME),
        ("AdaptiveMaxPool((5, 9))", "AdaptiveMaxPool2d((5, 9))", IMAGE.round()),
        ("Flatten()", "Flatten()", VOLUME),
        ("Identity()", "Identity()", LINE),
        *(
            (
                f"TransformerEncoderLayer(9, 3, 5, {rest}, key=key)",
                f"TransformerEncoderLayer(9, 3, 5, 0, batch_first=True, {rest})",
                LINE,
            )
            for rest in ("activation='gelu'", "norm_first=True, bias=False")
        ),
    ],
)
def test_a_layer_is_torch_s(ours, theirs, x, device):
    theirs = eval(theirs, vars(torch.nn).copy())
    check(ported(eval(ours, {**vars(nn), "key": ab.random.key(0)}), theirs), theirs, x)


def test_a_decoder_layer_is_torch_s_and_decodes_by_steps():
    theirs = torch.nn.TransformerDecoderLayer(9, 3, 5, 0, batch_first=True)
    layer = ported(nn.TransformerDecoderLayer(9, 3, 5, key=ab.random.key(0)), theirs)
    memory, hidden = LINE[:, :3] + 1, torch.ones(4, 4).triu(1).bool()
    check(lambda x, m: layer(x, m, causal=True), lambda x, m: theirs(x, m, hidden), LINE, memory)
    cache = nn.KeyValueCache.empty(2, 3, 4, 3, dtype=ab.float64)
    cache = layer(LINE[:, :3], memory, causal=True, cache=cache)[1]
    assert_trees_close(
        layer(LINE[:, 3:], memory, cache=cache)[0], layer(LINE, memory, causal=True)[:, 3:]
    )
    assert not ab.allclose(layer(LINE, memory), layer(LINE, memory, key=ab.random.key(1)))


def test_a_dilated_mean_leaves_out_the_padding():
    assert nn.avg_pool([[[1.0, 2, 4, 8]]], 2, 1, 1, dilation=2).tolist() == [[[2, 2.5, 5, 4]]]


def test_the_padding_token_starts_at_zero_and_never_trains():
    layer = nn.Embedding(4, 2, padding_idx=-1, key=ab.random.key(0))
    assert layer([3]).tolist() == [[0, 0]]
    assert ab.grad(lambda m: m([3, 1, 1]).sum())(layer).weight[:, 0].tolist() == [0, 2, 0, 0]


@pytest.mark.parametrize(
    ("x", "options"),
    [
        *(
            (IMAGE, {"size": (10, 4), "mode": mode})
            for mode in ("nearest", "nearest-exact", "area")
        ),
        *(
            (IMAGE, {"scale_factor": (1.7, 0.6), "mode": mode})
            for mode in ("nearest", "bilinear", "bicubic")
        ),
        *(
            (IMAGE, {"size": (3, 11), "mode": mode, "antialias": True})
            for mode in ("bilinear", "bicubic")
        ),
        *(
            (IMAGE, {"size": (1, 9), "mode": mode, "align_corners": True})
            for mode in ("bilinear", "bicubic")
        ),
        (LINE, {"scale_factor": 1.3, "mode": "linear", "recompute_scale_factor": True}),
        (VOLUME, {"scale_factor": 2, "mode": "trilinear"}),
    ],
)
def test_interpolate_is_torch_s(x, options, device):
    check(lambda x: nn.interpolate(x, **options), lambda x: F.interpolate(x, **options), x)


def test_resizing_and_pooling_take_symbolic_sizes():
    def f(x, m=nn, pool=nn.adaptive_avg_pool):
        return pool(
            m.interpolate(m.interpolate(x, scale_factor=2), scale_factor=1.5, mode="bilinear"), 4
        )

    compiled = ab.jit(f, [ab.TensorSpec((None, 4, "h", "w"), ab.float64)], executor="python")
    for x in (IMAGE, IMAGE[:1, :, :3]):
        assert_trees_close(compiled(x), f(torch.tensor(x), F, F.adaptive_avg_pool2d).numpy())


@pytest.mark.parametrize(
    "options",
    list(
        itertools.product(
            ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"], [False, True]
        )
    ),
)
def test_grid_sample_is_torch_s(options):
    for x, shape in [(IMAGE, (2, 3, 5, 2)), (VOLUME, (2, 2, 2, 3, 3))][
        : 1 + (options[0] != "bicubic")
    ]:
        grid = RNG.normal(size=shape) * 1.5
        check(
            lambda *xs: nn.grid_sample(*xs, *options),
            lambda *xs: F.grid_sample(*xs, *options),
            x,
            grid,
        )


def test_normalize_and_the_kl_divergence_are_torch_s():
    check(nn.normalize, F.normalize, IMAGE)
    check(lambda x: nn.normalize(x, 1, -1), lambda x: F.normalize(x, 1, -1), LINE)
    for options in ({"reduction": "batchmean"}, {"reduction": "none", "log_target": True}):
        check(partial(nn.kl_div, **options), partial(F.kl_div, **options), LINE, LINE**2)
    assert nn.kl_div([-np.inf, 0], [0, 1], reduction="sum").item() == 0


@pytest.mark.parametrize("options", [{}, {"reduction": "none", "blank": 4}])
@pytest.mark.parametrize(
    "labels", [[[1, 1, 2], [3, 9, 9], [9, 9, 9], [2, 2, 2]], [1, 1, 2, 3, 2, 2, 2]]
)
def test_the_ctc_loss_is_torch_s(labels, options, device):
    def loss(m):
        return lambda x, *rest: m.ctc_loss(
            m.log_softmax(x, -1), *rest, zero_infinity=True, **options
        )

    lengths = np.array([[6, 3, 2, 4], [3, 1, 0, 3]])  # The last target needs five frames.
    check(loss(nn), loss(F), RNG.normal(size=(6, 4, 5)), np.array(labels), *lengths)


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize(
    "mask", [None, "causal", (5,), (3, 5), (6, 3, 5), (2, 1, 1, 5), (2, 6, 1, 5)]
)
def test_attention_with_fewer_key_heads_is_torch_s(mask, heads, device):
    q, k, v = (
        RNG.normal(size=shape) for shape in [(2, 6, 3, 4), (2, heads, 5, 4), (2, heads, 5, 7)]
    )
    bias = None if mask in (None, "causal") else RNG.normal(size=mask)
    theirs = (
        np.tri(3, 5, 2, bool)
        if mask == "causal"
        else np.zeros((3, 5)) + (0 if bias is None else bias)
    )
    check(
        lambda *xs: nn.attention(*xs, mask=bias, causal=mask == "causal"),
        lambda *xs: F.scaled_dot_product_attention(*xs, torch.tensor(theirs), enable_gqa=True),
        *(q, k, v),
    )


def test_the_keys_are_not_repeated():
    q, k = ab.TensorSpec((1, 8, 1, 4)), ab.TensorSpec((1, 2, 100, 4))
    sizes = [
        np.prod(s.shape)
        for op in ab.trace(nn.attention, q, k, k).operations
        for s in op.output_specs
    ]
    assert max(sizes) < 2 * 100 * 4


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("nn.GroupNorm(3, 4)", errors.ArgumentError, "must divide"),
        ("nn.InstanceNorm(3)(x)", errors.ShapeError, "batch, 3"),
        ("nn.interpolate(x, 3, 2.0)", errors.ArgumentError, "either"),
        ("nn.interpolate(x, 3, mode='linear')", errors.ShapeError, "1 spatial"),
        ("nn.grid_sample(x, x)", errors.ShapeError, "needs a grid"),
        ("nn.attention(x, x[:, :3], x[:, :3])", errors.ShapeError, "must divide"),
        ("nn.ctc_loss(x[0], [[0]] * 7, [4] * 7, [1] * 7)", errors.IndexingError, "blank"),
        ("nn.ctc_loss(x[0], [[1]] * 7, [5] * 7, [1] * 7)", errors.IndexingError, "length"),
        ("nn.LayerNorm(2, dtype=ab.int8)", errors.DTypeError, "real float"),
    ],
)
def test_bad_input_is_named(code, error, words):
    with pytest.raises(error, match=words):
        eval(code, {"ab": ab, "nn": nn, "x": IMAGE})


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("kind", ["bilinear", "bicubic"])
def test_a_factor_that_leaves_a_size_as_it_is(kind, antialias):
    x = np.random.default_rng(0).random((1, 2, 5, 5))
    options = {"scale_factor": (1.1, 1.7), "mode": kind, "antialias": antialias}
    expected = torch.nn.functional.interpolate(torch.from_numpy(x), **options)
    np.testing.assert_allclose(nn.interpolate(x, **options), expected, 1e-9)
