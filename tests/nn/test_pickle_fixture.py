"""Tensors and modules that the first release pickled, which must open forever.

`write` made the file. Never run it again for this version.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

import abstract_api as ab
from abstract_api import nn

FIXTURE = Path(__file__).parents[1] / "fixtures" / "pickle_v1.pkl"
DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
]


class Model(nn.Module):
    embed: ab.Tensor
    parts: dict
    activation: object
    scale: float = nn.static()

    def __call__(self, x):
        head, bias = self.parts["head"]
        return self.activation(x @ self.embed @ head.T + bias) * self.scale


def model():
    w = ab.asarray([[1.0, 2.0], [3.0, -4.0]])
    return nn.freeze(Model(w, {"head": [w, ab.asarray([0.5, 1.0])]}, nn.relu, 2.0), "parts.head.1")


def layers():
    """Each stock layer, and the shape of an input."""
    key = ab.random.key(0)
    return {
        "Linear": (nn.Linear(2, 3, key=key), (4, 2)),
        "Embedding": (nn.Embedding(3, 2, key=key), (2,)),
        "LayerNorm": (nn.LayerNorm(3), (2, 3)),
        "RMSNorm": (nn.RMSNorm(3), (2, 3)),
        "BatchNorm": (nn.BatchNorm(2), (3, 2)),
        "Conv1d": (nn.Conv1d(2, 2, 2, key=key), (2, 2, 2)),
        "Conv2d": (nn.Conv2d(2, 1, 2, padding=1, key=key), (1, 2, 2, 2)),
        "ConvTranspose1d": (nn.ConvTranspose1d(2, 1, 2, stride=2, key=key), (1, 2, 2)),
        "ConvTranspose2d": (nn.ConvTranspose2d(2, 1, 2, key=key), (1, 2, 2, 2)),
        "MaxPool": (nn.MaxPool(2), (1, 2, 2, 2)),
        "AvgPool": (nn.AvgPool(2), (1, 2, 2, 2)),
        "MultiHeadAttention": (nn.MultiHeadAttention(4, 2, key=key), (1, 3, 4)),
        "LSTM": (nn.LSTM(2, 2, bidirectional=True, key=key), (1, 3, 2)),
        "GRU": (nn.GRU(2, 2, layers=2, key=key), (1, 3, 2)),
        "Dropout": (nn.Dropout(0.5), (8,)),
        "Sequential": (nn.Sequential(nn.Linear(2, 2, key=key), ab.tanh), (3, 2)),
    }


def run(layer, shape):
    x = ab.asarray(np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape))
    if isinstance(layer, nn.Embedding):
        y = layer(ab.asarray([2, 0]))
    elif isinstance(layer, nn.BatchNorm):
        y = layer(x, layer.initial_state(), training=True)
    else:
        y = layer(x, key=ab.random.key(1)) if isinstance(layer, nn.Dropout) else layer(x)
    return [value for leaf in ab.tree.leaves(y) for value in np.ravel(leaf).tolist()]


def step(optimizer, params, state):
    return optimizer.update(ab.tree.map(ab.ones_like, params), state, params)


def write():
    optimizer, x = ab.optim.adam(0.5), ab.asarray([[0, 1, 2], [3, 4, 5]])
    contents = {
        "tensors": {name: ab.astype(x, getattr(ab, name)).T for name in DTYPES},
        "others": [ab.bfloat16, ab.TensorSpec((2, 3), ab.int8), x.device, ab.random.key(7)],
        "on torch": pickle.dumps(ab.to_device([x, model()], "torch:cpu"), 4),
        "model": model(),
        "layers": {k: (layer, run(layer, shape)) for k, (layer, shape) in layers().items()},
        "training": (optimizer, *step(optimizer, model(), optimizer.init(model()))),
    }
    FIXTURE.write_bytes(pickle.dumps(contents, 4))


@pytest.fixture(scope="module")
def stored():
    return pickle.loads(FIXTURE.read_bytes())


def test_tensors_dtypes_specs_devices_and_keys(stored):
    for name in DTYPES:
        x, expected = stored["tensors"][name], [[0, 3], [1, 4], [2, 5]]
        assert x.dtype is getattr(ab, name)
        assert x.tolist() == (np.bool_(expected).tolist() if name == "bool" else expected)
    dtype, spec, device, key = stored["others"]
    assert dtype is ab.bfloat16
    assert spec == ab.TensorSpec((2, 3), ab.int8)
    assert device is ab.context("numpy")
    assert key.tolist() == ab.random.key(7).tolist()


def test_tensors_return_to_their_device(stored):
    x, module = pickle.loads(stored["on torch"])
    assert x.device is module.embed.device is ab.context("torch:cpu")
    assert x.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_module_keeps_its_ties_and_what_is_frozen(stored, mode):
    module = stored["model"]
    assert ab.tree.structure(module) == ab.tree.structure(model())
    assert module.embed is module.parts["head"][0]
    assert ab.tree.leaves(nn.trainable(module)) == [True, False]
    assert mode(module)(ab.asarray([1.0, 0.0])).tolist() == [11, 0]


@pytest.mark.parametrize("name", layers())
def test_a_stock_layer_gives_what_it_gave(stored, name):
    (layer, expected), (fresh, shape) = stored["layers"][name], layers()[name]
    assert ab.tree.structure(layer) == ab.tree.structure(fresh)
    np.testing.assert_allclose(run(layer, shape), expected, rtol=1e-5, atol=1e-6)


def test_training_goes_on(stored):
    # With a constant gradient, each of Adam's steps is the learning rate.
    params, state = step(*stored["training"])
    assert state.step.item() == 2
    np.testing.assert_allclose(params.embed, [[0, 1], [2, -5]], atol=1e-4)
    assert params.parts["head"][1].tolist() == [0.5, 1]
