"""Modules among transforms, copies and each other."""

import dataclasses
import pickle

import numpy as np
import pytest

import abstract_api as ab
from abstract_api import nn
from abstract_api.errors import ArgumentError, ShapeError

pytestmark = pytest.mark.usefixtures("device")


def linear():
    return nn.Linear(2, 2, key=ab.random.key(0))


@pytest.mark.parametrize("inside", [lambda f: f, ab.jit, ab.remat])
def test_a_change_to_a_frozen_weight_can_be_trained(inside, mode):
    base, x = nn.freeze(linear()), ab.ones((3, 2))
    f = inside(lambda d: base.replace(bias=base.bias + d)(x).sum())
    assert mode(ab.grad(f))(ab.zeros(2)).tolist() == [3, 3]
    loss = inside(lambda model: model(x).sum())
    assert mode(ab.grad(loss))(base).bias.tolist() == [0, 0]
    assert ab.jvp(loss, (base,), (ab.tree.map(ab.ones_like, base),))[1].item() == 0


def test_a_module_with_integer_and_bool_tensors_trains(mode):
    class Picker(nn.Module):
        weight: ab.Tensor
        positions: ab.Tensor
        mask: ab.Tensor

    @mode
    def step(model):
        grads = ab.grad(lambda m: ab.sum(m.weight[m.positions] * m.mask))(model)
        return optimizer.update(grads, optimizer.init(model), model)[0]

    optimizer = ab.optim.sgd(1.0)
    model = step(Picker(ab.zeros(2), ab.asarray([1, 0]), ab.asarray([True, False])))
    assert [x.tolist() for x in ab.tree.leaves(model)] == [[0, -1], [1, 0], [True, False]]


@dataclasses.dataclass(frozen=True)
class Box:
    layer: object

    def __call__(self, x):
        return self.layer(x)


@pytest.mark.parametrize("wrap", [ab.remat, ab.jit, lambda f: ab.jit(ab.vmap(f)), Box])
def test_a_wrapper_that_would_hide_parameters_is_refused(wrap):
    with pytest.raises(ArgumentError, match="never train"):
        nn.Sequential(wrap(linear()))
    assert nn.Sequential(wrap(nn.relu))(ab.asarray([-1.0])).tolist() == [0]


def test_a_slice_refuses_the_state_of_the_whole():
    model = nn.Sequential(nn.BatchNorm(2), linear(), nn.BatchNorm(2))
    with pytest.raises(ArgumentError, match=r"\['2'\]"):
        model[2:](ab.ones((3, 2)), model.initial_state(), training=False)


def test_training_reaches_layers_without_a_state():
    model = nn.Sequential(
        nn.Dropout(0.5), lambda x, training=None: x + (10 if training is False else 0)
    )
    assert model(ab.ones(8), training=False, key=ab.random.key(0)).tolist() == [11] * 8
    assert set(model(ab.ones(32), training=True, key=ab.random.key(0)).tolist()) == {0, 2}


def test_replace_ties_nothing_that_was_apart():
    one = ab.ones(2)
    model = ab.tree.map(lambda _: one, nn.Sequential(nn.LayerNorm(2), nn.LayerNorm(2)))
    assert len(ab.tree.leaves(model.replace({"0.eps": 1e-3}))) == 4


def test_a_module_that_holds_a_function_is_pickled():
    assert pickle.loads(pickle.dumps(nn.Sequential(nn.relu)))(ab.asarray([-1, 2])).tolist() == [
        0,
        2,
    ]


def test_attention_dropout_does_not_overflow_in_float16():
    key = ab.random.key(0)
    layer = nn.MultiHeadAttention(8, 2, dropout=0.1, key=key)
    x = (ab.random.normal(key, (4, 8)) * 500).astype(ab.float16)
    assert np.isfinite(ab.tree.map(lambda p: p.astype(ab.float16), layer)(x, key=key)).all()


def test_a_mask_must_cover_the_cache():
    layer, cache = (
        nn.MultiHeadAttention(4, 2, key=ab.random.key(0)),
        nn.KeyValueCache.empty(1, 2, 5, 2),
    )
    with pytest.raises(ShapeError, match="all its 5 positions"):
        layer(ab.ones((1, 3, 4)), mask=np.ones((3, 3), bool), cache=cache)


def test_batch_norm_refuses_one_value_also_where_the_batch_has_a_name():
    norm = nn.BatchNorm(2)
    f = ab.jit(
        lambda x: norm(x, norm.initial_state(), training=True)[1], specs=[ab.TensorSpec(("n", 2))]
    )
    assert f(ab.ones((2, 2))).running_var.tolist() == pytest.approx([0.9, 0.9])
    with pytest.raises(ShapeError):
        f(ab.ones((1, 2)))


def test_a_model_of_specs_cannot_go_into_torch():
    with pytest.raises(ArgumentError, match="specs"):
        ab.interop.torch_module(ab.infer_shapes(linear))
