import collections
import copy
import dataclasses
import functools
import pickle
from pathlib import Path

import numpy as np
import pytest

import abstract_api as ab
from abstract_api import nn
from abstract_api.errors import ArgumentError, IndexingError, ShapeError

Pair = collections.namedtuple("Pair", "low high")


class Scale(nn.Module):
    weight: ab.Tensor
    bias: ab.Tensor | None = None
    power: int = nn.static(default=1)

    def __call__(self, x):
        y = self.weight * x**self.power
        return y if self.bias is None else y + self.bias


class Chain(nn.Module):
    layers: list
    name: str = "chain"

    def __init__(self, *layers):
        self.layers = []
        self.layers.extend(layers)

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Holder(nn.Module):
    held: object


def scale(weight, bias=None):
    return Scale(ab.asarray(weight), None if bias is None else ab.asarray(bias))


def tied():
    """3 * (3 * x + 1), where both threes are one parameter."""
    first = scale(3.0, 1.0)
    return Chain(first, Scale(first.weight))


def values(module):
    return {name: x.tolist() for name, x in module.named_parameters().items()}


def at_two(module):
    return module(ab.asarray(2.0))


def test_leaves_are_named_by_their_path():
    one = ab.ones(())
    model = Holder({"b": [scale(1.0, 2.0), ab.tanh, scale(3.0)], "a": Pair(one, 7)})
    names = ["held.b.0.weight", "held.b.0.bias", "held.b.2.weight", "held.a.low"]
    assert ab.tree.names(model) == list(model.named_parameters()) == names
    assert ab.tree.names({"model": model})[0] == "model.held.b.0.weight"
    assert ab.tree.names(model.held) == [
        *(n[5:] for n in names[:2]),
        "b.1",
        "b.2.weight",
        "a.low",
        "a.high",
    ]
    assert [field.name for field in dataclasses.fields(Scale)] == ["weight", "bias", "power"]


def test_a_module_is_immutable():
    model = Holder({"layers": [scale(1.0)]})
    with pytest.raises(dataclasses.FrozenInstanceError, match=r"replace\(held=") as caught:
        model.held = 1
    assert isinstance(caught.value, ab.errors.Error)
    with pytest.raises(AttributeError, match="immutable"):
        del model.held
    with pytest.raises(ArgumentError, match="immutable"):
        model.held["layers"] = 1
    assert type(model.held["layers"]) is tuple


def test_a_subclass_extends_or_inherits_an_init():
    class Longer(Chain):
        last: Scale
        notes: list = dataclasses.field(default_factory=list)

        def __init__(self):
            super().__init__(scale(2.0))
            self.last = scale(5.0)
            self.undeclared = ab.zeros(())

    class Same(Chain):
        def __call__(self, x):
            return -super().__call__(x)

    assert values(Longer()) == {"layers.0.weight": 2, "last.weight": 5, "undeclared": 0}
    assert (Longer().name, Longer().notes) == ("chain", ())
    assert at_two(Same(scale(2.0), scale(3.0))).item() == -12


def test_bad_fields_are_refused():
    class Forgetful(nn.Module):
        weight: ab.Tensor

        def __init__(self):
            pass

    @dataclasses.dataclass(frozen=True)
    class Decorated(nn.Module):
        size: int

    with pytest.raises(ArgumentError, match="Remove its @dataclass"):
        Decorated(1)
    with pytest.raises(ArgumentError, match=r"did not assign self\.weight"):
        Forgetful()
    with pytest.raises(ArgumentError, match=r"Scale\.power is static"):
        Scale(ab.ones(()), power=ab.ones(()))
    with pytest.raises(ArgumentError, match=r"Holder\.held\.0 .* hashable. A set"):
        Holder([{1}])
    with pytest.raises(ArgumentError, match=r"two parameters named 'held\.1'"):
        Holder({1: ab.ones(1), "1": ab.ones(1)})


@pytest.mark.parametrize(
    "field",
    [
        lambda self: self.named_parameters,
        lambda self: lambda x: self.inner(x),
        lambda self: self.inner.__call__,
        lambda self: functools.partial(self.inner.__call__),
        lambda self: Chain(functools.partial(self.inner)),
    ],
)
def test_a_function_that_would_hide_parameters_is_refused(field):
    class Hiding(nn.Module):
        def __init__(self):
            self.inner = scale(1.0)
            self.f = field(self)

    with pytest.raises(ArgumentError, match="wraps or is bound to a module"):
        Hiding()


@pytest.mark.parametrize("leaf", [0, "text", ab.TensorSpec(()), ab.ones(())], ids=repr)
def test_mapping_to_anything_keeps_the_structure(leaf):
    model = Chain(tied(), ab.tanh, scale(1.0, 2.0))
    mapped = ab.tree.map(lambda _: leaf, model)
    assert ab.tree.structure(mapped) == ab.tree.structure(model)
    assert ab.tree.structure(mapped.layers[0]) == ab.tree.structure(model.layers[0])
    assert mapped.layers[2].bias is leaf


def test_static_values_choose_the_trace(device):
    traces = []

    @ab.jit
    def run(model):
        traces.append(None)
        return model(ab.asarray(2))

    results = [run(Scale(ab.asarray(3), power=power)) for power in (2, 2, 3, 2.0)]
    assert [y.item() for y in results] == [12, 12, 24, 12]
    assert (len(traces), results[0].dtype, results[3].dtype) == (3, ab.int64, ab.float32)


def test_replace_reaches_any_depth():
    model = Chain(scale(2.0), Holder({"a.b": scale(1.0)}))
    changed = model.replace(
        {"layers.0.bias": ab.asarray(7.0), "layers.0.power": 2, "layers.1.held.a.b": None}, name="n"
    )
    assert values(changed) == {"layers.0.weight": 2, "layers.0.bias": 7}
    assert (changed.name, at_two(changed.layers[0]).item()) == ("n", 15)
    assert values(model) == {"layers.0.weight": 2, "layers.1.held.a.b.weight": 1}
    with pytest.raises(ArgumentError, match=r"no 'layers\.0\.wieght'. Did you mean 'layers\.0\.w"):
        model.replace({"layers.0.wieght": 1})
    with pytest.raises(ArgumentError, match=r"is a parameter, and \[1.0\] would be static"):
        model.replace({"layers.0.weight": [1.0]})


def test_replace_keeps_makes_and_breaks_ties():
    model = tied().replace({"layers.1.weight": ab.asarray(5.0)})
    assert values(model) == {"layers.0.weight": 5, "layers.0.bias": 1}
    apart = model.replace({"layers.1": scale(4.0)})
    assert values(apart) == {"layers.0.weight": 5, "layers.0.bias": 1, "layers.1.weight": 4}
    again = apart.replace({"layers.1.weight": apart.layers[0].weight})
    assert ab.tree.structure(again) == ab.tree.structure(model)


def test_a_tied_parameter_sums_its_gradients_and_stays_tied(device, mode):
    @mode
    def step(model):
        grads = ab.grad(at_two)(model)
        return ab.tree.map(lambda p, g: p - g, model, grads)

    model = step(tied())
    # The derivatives of w * (2 * w + b) are 4 * w + b and w.
    assert values(model) == {"layers.0.weight": 3 - 13, "layers.0.bias": 1 - 3}
    assert model.layers[0].weight is model.layers[1].weight


def test_a_module_placed_twice_is_tied(device, mode):
    layer = scale(3.0)
    assert values(mode(ab.grad(at_two))(Chain(layer, layer))) == {"layers.0.weight": 12}


def test_a_constructor_under_infer_shapes_gives_specs():
    model = ab.infer_shapes(lambda: nn.freeze(Chain(tied(), scale(1.0)), "layers.1"))
    names = ["layers.0.layers.0.weight", "layers.0.layers.0.bias", "layers.1.weight"]
    assert model.named_parameters() == dict.fromkeys(names, ab.TensorSpec(()))
    renamed = model.replace({"layers.0.name": "inner"})
    assert (ab.tree.names(renamed), nn.trainable(renamed)) == (names, [True, True, False])
    filled = ab.tree.map(lambda spec: ab.full(spec.shape, 2.0), model)
    assert at_two(filled).item() == 24


def test_frozen_parameters_get_zero_gradient_however_they_are_read(device, mode):
    def loss(model):
        return at_two(model) + sum(ab.tree.leaves(model))

    model = nn.freeze(tied(), "layers.1")
    expected = {"layers.0.weight": 0, "layers.0.bias": 4}
    assert values(mode(ab.grad(loss))(model)) == values(ab.grad(mode(loss))(model)) == expected
    assert values(ab.grad(mode(lambda m: loss(nn.freeze(m, "*.weight"))))(tied())) == expected
    assert ab.jvp(mode(loss), (model,), (ab.tree.map(ab.ones_like, model),))[1].item() == 4
    assert values(ab.grad(loss)(nn.unfreeze(model)))["layers.0.weight"] == 14


def test_replace_under_grad_keeps_a_frozen_tie(device):
    model = nn.freeze(tied(), "*.weight")

    def loss(model):
        changed = model.replace({"layers.0.power": 1, "layers.1.power": 1})
        assert ab.tree.structure(changed) == ab.tree.structure(model)
        return at_two(changed)

    assert values(ab.grad(loss)(model)) == {"layers.0.weight": 0, "layers.0.bias": 3}


def test_freezing_follows_a_module_around(mode):
    model = Chain(nn.freeze(scale(1.0, 2.0)), scale(3.0, 4.0))
    model = mode(lambda m: m)(ab.to_device(nn.unfreeze(model, "layers.0.bias"), "torch:cpu"))
    assert nn.trainable({"a": 1.0, "b": (model, None)}) == [True, False, True, True, True]
    assert nn.trainable(model.layers[0]) == [False, True]
    assert nn.trainable(model.replace({"layers.0.weight": ab.ones(())}))[0] is False
    assert nn.trainable(model.replace({"layers.0": scale(1.0)})) == [True] * 3
    assert (nn.trainable(ab.ones(1)), nn.trainable(None)) == ([True], [])


def test_freeze_refuses_what_it_cannot_find():
    with pytest.raises(ArgumentError, match="no parameter matches 'layer'"):
        nn.freeze(tied(), "layer")
    with pytest.raises(ArgumentError, match="takes a Module, not a Tensor"):
        nn.freeze(ab.ones(1))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_copies_keep_ties_and_frozen_parameters(device, clone):
    model = Holder({"net": nn.freeze(tied(), "*.bias"), "pair": Pair(ab.ones(()), 0.5)})
    other = clone(model)
    assert ab.tree.structure(other) == ab.tree.structure(model)
    assert (values(other), nn.trainable(other)) == (values(model), [True, False, True])
    assert other.held["net"].layers[0].weight is other.held["net"].layers[1].weight


def test_a_pickle_loads_in_another_process(tmp_path, python):
    model = nn.freeze(nn.Sequential(nn.LayerNorm((2, 3))), "0.bias")
    model = model.replace({"0.eps": {"scales": [ab.ones(1), 0.5]}})
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    script = """
import pickle, pathlib, abstract_api as ab
model = pickle.loads(pathlib.Path("model.pickle").read_bytes())
rebuilt = model.replace({"0.eps.scales.1": 0.5})
structures = {ab.tree.structure(model), ab.tree.structure(rebuilt)}
print(ab.tree.names(model), ab.nn.trainable(model), len(structures))
"""
    names = ["0.weight", "0.bias", "0.eps.scales.0"]
    assert (
        python("-c", script, PYTHONPATH=str(Path(ab.__file__).parents[1]))
        == f"{names} [True, False, True] 1\n"
    )


def test_a_call_places_new_tensors_beside_its_arguments():
    class Mixin:
        def __call__(self, x):
            return ab.ones(1)

    class Shift(Mixin, nn.Module):
        weight: ab.Tensor | None = None

    x = ab.ones(1, device="torch:cpu")
    for y in Shift()(x), Shift()(x={"a": x}), Shift(x)(np.ones(1)):
        assert y.device is x.device
    assert Shift()(1.0).device is ab.ones(1).device is ab.context("numpy")


def test_an_ensemble_is_a_module_under_vmap(device, mode):
    ensemble = ab.vmap(lambda w: Chain(Scale(w), Scale(w)))(ab.asarray([1.0, 2.0, 3.0]))
    assert mode(ab.vmap(at_two))(ensemble).tolist() == [2, 8, 18]


def test_repr_shows_shapes_and_static_values():
    assert repr(Chain(Scale(ab.ones((2, 3))), ab.tanh)) == (
        "Chain(layers=(Scale(weight=float32[2, 3], bias=None, power=1), tanh), name='chain')"
    )


def test_the_cache_fills_up_in_one_trace_and_then_raises(device, mode):
    traces = []

    @mode
    def step(cache, x):
        traces.append(None)
        cache = cache.append(x, -x)
        return cache, cache.mask(2)

    cache = nn.KeyValueCache.empty(1, 1, 5, 1)
    for start in 1.0, 3.0:
        cache, mask = step(cache, ab.asarray([start, start + 1]).reshape(1, 1, 2, 1))
    assert (
        cache.keys.reshape(-1).tolist() == (-cache.values).reshape(-1).tolist() == [1, 2, 3, 4, 0]
    )
    assert (cache.length.item(), mask.tolist()) == (4, [[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]])
    assert len(traces) == (1 if mode is ab.jit else 2)
    with pytest.raises(IndexingError, match="size 5"):
        step(cache, ab.ones((1, 1, 2, 1)))


def test_the_cache_does_not_broadcast_what_is_appended():
    with pytest.raises(ShapeError, match=r"keys float32\[1, 2, 1, 4\]"):
        nn.KeyValueCache.empty(3, 2, 5, 4).append(ab.ones((1, 2, 1, 4)), ab.ones((1, 2, 1, 4)))


def test_an_augmented_assignment_goes_into_the_tensor_and_does_not_raise_after_that():
    model, holder = nn.LayerNorm(1), Holder({"w": ab.zeros(1)})
    model.bias += 1
    holder.held["w"] += 2
    assert [x.tolist() for x in ab.tree.leaves((model, holder))] == [[1], [1], [2]]
    with pytest.raises(AttributeError, match="immutable"):
        model.bias = model.bias + 1
