"""Rotary embeddings, sampling, LoRA, quantised weights and saved caches."""

import numpy as np
import pytest
from under_transforms import assert_agrees, assert_trees_close

import abstract_api as ab
from abstract_api import errors, nn

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 3, 64)).astype("f")


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_multiplies_pairs_as_complex_numbers(interleaved, device):
    x, positions = RNG.normal(size=(2, 3, 8)), np.array([[5, 6, 7], [0, 9, 2]])
    pairs = np.s_[..., 0::2], np.s_[..., 1::2]
    pairs = pairs if interleaved else (np.s_[..., :4], np.s_[..., 4:])
    turned = (x[pairs[0]] + 1j * x[pairs[1]]) * np.exp(
        1j * positions[..., None] * [1, 0.1, 0.01, 0.001]
    )
    expected = x.copy()
    expected[pairs[0]], expected[pairs[1]] = turned.real, turned.imag
    assert_agrees(
        lambda x, at: nn.rotary_embedding(x, at, interleaved=interleaved), expected, x, positions
    )


def test_rotary_embedding_may_turn_a_part_and_refuses_positions_that_could_be_heads():
    found = nn.rotary_embedding(ab.ones((2, 3)), frequencies=[np.pi / 2])
    np.testing.assert_allclose(found, [[1, 1, 1], [-1, 1, 1]], atol=1e-6)
    with pytest.raises(errors.ShapeError, match=r"positions\[:, None\]"):
        nn.rotary_embedding(ab.ones((2, 2, 3, 4)), ab.zeros((2, 3)))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [0, 1, 2, 3]),
        ({"top_k": 2}, [1, 3]),
        ({"top_k": 9}, [0, 1, 2, 3]),
        ({"top_p": 0.8}, [0, 1, 3]),
        ({"top_p": 0}, [1]),
        ({"top_p": 1}, [0, 1, 2, 3]),
        ({"top_k": 2, "top_p": 0.6}, [1]),
    ],
)
def test_sampling_draws_only_the_likeliest(options, kept, mode):
    p = np.array([0.15, 0.5, 0.1, 0.25])
    draws = mode(nn.sample_logits)(ab.random.key(0), np.log(np.tile(p, (4000, 1))), **options)
    expected = np.where(np.isin(range(4), kept), p, 0)
    np.testing.assert_allclose(
        np.bincount(draws, minlength=4) / 4000, expected / expected.sum(), rtol=0.15
    )


def test_temperature_sharpens_down_to_the_likeliest(mode):
    logits, key = ab.log(ab.tile(ab.asarray([1.0, 2]), (4000, 1))), ab.random.key(0)
    assert nn.sample_logits(key, logits, temperature=0.5).mean().item() == pytest.approx(
        0.8, abs=0.02
    )
    for zero in (0, ab.asarray(0.0)):
        assert mode(nn.sample_logits)(key, logits, temperature=zero).all()


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_lora_starts_as_its_base_trains_alone_and_merges(bits, device):
    key = ab.random.key(0)
    base = nn.Linear(64, 5, key=key)
    base = nn.quantize(base, bits) if bits else base
    layer = nn.LoRA(base, 2, alpha=6, key=key)
    assert_trees_close(layer(X), base(X))
    assert list(nn.partition(layer)[0]) == ["lora_A", "lora_B"]
    layer = layer.replace(lora_B=ab.ones((5, 2)))
    expected = np.asarray(base(X)) + 3 * X @ np.asarray(layer.lora_A).T @ np.ones((2, 5))
    assert_trees_close([layer(X), layer.merge()(X)], [expected] * 2, 1e-4, 1e-5)
    assert type(layer.merge()) is nn.Linear
    assert all(nn.trainable(layer.merge()))


@pytest.mark.parametrize(
    ("bits", "group", "steps"), [(8, None, 254), (8, 16, 254), (4, None, 15), (4, 2, 15)]
)
def test_quantised_layers_are_within_half_a_step(bits, group, steps, device, mode):
    weight = RNG.uniform(-1, 1, (6, 64)).astype("f") * np.float32([[0], [1], [9], [1], [1e-9], [1]])
    linear = nn.Linear(64, 6, key=ab.random.key(0)).replace(weight=ab.asarray(weight))
    table = nn.Embedding(6, 64, key=ab.random.key(0)).replace(weight=linear.weight)
    model = nn.quantize(nn.Sequential(table, linear), bits, group_size=group)
    rounded = np.asarray(mode(model[0])(ab.arange(6)))
    assert np.all(abs(rounded - weight) <= 1.001 * abs(weight).max(1, keepdims=True) / steps)
    assert model[0].weight is model[1].weight
    assert model[1].weight.nbytes == weight.size * bits // 8
    for x in (X, X[0, :1]):
        assert_trees_close(
            mode(model[1])(ab.asarray(x)), x @ rounded.T + np.asarray(linear.bias), 1e-4, 1e-4
        )
    assert_trees_close(
        ab.grad(lambda x: model[1](x).sum())(ab.asarray(X[0, 0])), rounded.sum(0), 1e-4, 1e-5
    )
    assert_trees_close([layer.dequantize().weight for layer in model], [rounded] * 2, 1e-6, 1e-6)


def test_a_quantised_model_is_saved_and_loaded_like_its_shapes(tmp_path):
    def make(key):
        return nn.quantize(
            nn.Sequential(nn.Linear(64, 4, key=key), nn.Linear(4, 2, key=key)),
            4,
            where=lambda name, _: name == "0",
        )

    model = make(ab.random.key(0))
    ab.save(tmp_path / "m.safetensors", model)
    loaded = ab.load(tmp_path / "m.safetensors", ab.infer_shapes(make, ab.random.key(1)))
    assert [type(layer) for layer in loaded] == [nn.QuantizedLinear, nn.Linear]
    assert_trees_close(loaded(X), model(X))


def test_what_cannot_be_quantised_is_named():
    layer = nn.Linear(3, 1, key=ab.random.key(0))
    with pytest.raises(errors.ArgumentError, match="of 0: 4 bits need rows of an even length"):
        nn.quantize(nn.Sequential(layer), 4)
    with pytest.raises(errors.IndexingError, match="not finite"):
        nn.quantize(layer.replace(weight=ab.asarray([[1, ab.nan, 0]])))


def test_a_cache_goes_in_and_out_of_a_saved_graph(tmp_path, python):
    layer = nn.MultiHeadAttention(64, 2, key=ab.random.key(0))
    empty = nn.KeyValueCache.empty(2, 2, 3, 32)
    ab.trace(lambda x, cache: layer(x, cache=cache), X[:, :1], empty).save(tmp_path / "f.abf")
    np.savez(tmp_path / "data.npz", x=X, y=layer(X, causal=True))
    code = """
import numpy as np, abstract_api as ab
f, data = ab.load_function("f.abf"), dict(np.load("data.npz"))
cache = ab.nn.KeyValueCache.empty(2, 2, 3, 32)
for i in range(3):
    y, cache = f(data["x"][:, i : i + 1], cache)
print(type(cache).__name__, int(cache.length), np.allclose(y, data["y"][:, 2:], atol=1e-5))
"""
    assert python("-c", code) == "KeyValueCache 3 True\n"


def test_sampling_takes_a_setting_for_each_row(mode):
    logits, top_p = ab.tile(ab.asarray([1.0, 2, 3, 4]), (4, 1)), ab.asarray([0.1, 0.1, 1, 1])
    kept = ab.isfinite(mode(nn.filter_logits)(logits, top_p=top_p)).sum(1)
    assert kept.tolist() == [1, 1, 4, 4]
    heat, masked = ab.asarray([0, np.inf] * 50), ab.tile(ab.asarray([1, 2, -np.inf]), (100, 1))
    tokens = mode(nn.sample_logits)(ab.random.key(0), masked, temperature=heat)
    assert (set(tokens[::2].tolist()), set(tokens[1::2].tolist())) == ({1}, {0, 1})
    with pytest.raises(ab.errors.ShapeError, match="one for each row"):
        nn.filter_logits(logits[:3], top_p=top_p)


@pytest.mark.parametrize("temperature", [0, 1])
def test_sampling_refuses_what_has_no_answer(temperature, mode):
    draw = mode(
        lambda x, **more: nn.sample_logits(ab.random.key(0), x, temperature=temperature, **more)
    )
    for row in [1, np.nan], [-np.inf, -np.inf]:
        with pytest.raises(ab.errors.IndexingError, match="has a NaN, or is all -inf"):
            draw(ab.asarray([[0, 1], row]))
    with pytest.raises(ab.errors.ArgumentError, match="top_p"):
        draw(ab.ones(2), top_p=7)
