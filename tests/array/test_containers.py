"""A function of trees never passes over the arrays in a container that is not one."""

import dataclasses
import functools
import logging
from collections import UserDict, UserList
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab
from abstract_api import interop, nn, optim
from abstract_api.errors import ArgumentError


class Batch(dict):
    pass


class Encoding(UserDict):
    """Like the result of a tokenizer, it has attributes besides its items."""

    truncated = False


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Slotted:
    x: object


class Plain:
    def __init__(self, x):
        self.x, self.itself = x, self

    def __call__(self, y):
        return self.x * y


def nested(x):
    return functools.reduce(lambda inner, _: Slotted([inner]), range(8), x)


MAPPINGS = [Batch, Encoding, MappingProxyType]
HOLDERS = [
    *(Slotted, Plain, nested),
    lambda x: SimpleNamespace(x=x),
    lambda x: Attributes(x=x),
    lambda x: UserList([x]),
    lambda x: {Slotted(x)},
    lambda x: functools.partial(ab.add, x),
    lambda x: ab.jit(Plain(x)),
]


@pytest.mark.parametrize("kind", MAPPINGS)
def test_to_device_moves_the_arrays_of_a_mapping_into_a_new_one(kind, device):
    array = np.arange(2)
    given = kind({"ids": array, "more": [kind({"mask": ab.ones(1, device="numpy")})], "text": "a"})
    moved = ab.to_device({"batch": given}, device)["batch"]
    assert type(moved) is kind
    assert (moved["ids"].device, moved["ids"].tolist()) == (device, [0, 1])
    assert (moved["more"][0]["mask"].device, moved["text"]) == (device, "a")
    assert given["ids"] is array


def test_a_rebuilt_mapping_keeps_its_attributes():
    given = Encoding(ids=np.arange(2))
    given.truncated = True
    assert ab.to_device(given, "numpy").truncated


@pytest.mark.parametrize("hold", HOLDERS)
def test_any_other_holder_is_refused_only_if_it_holds_an_array(hold):
    with pytest.raises(ArgumentError, match=r"to_device: a \w+ holds arrays"):
        ab.to_device([hold(np.ones(2))], "numpy")
    for kept in hold(2.0), hold(ab.ones(2, device="numpy")):
        assert ab.to_device([kept], "numpy")[0] is kept


def test_what_belongs_to_the_program_is_kept():
    x, relu = np.ones(2), ab.jit(nn.relu)
    relu(x)
    kept = [lambda: x, relu, np, Plain, logging.getLogger(), np.random.default_rng(0), ab.float32]
    assert all(a is b for a, b in zip(ab.to_device(kept, "numpy"), kept, strict=True))


def test_tensors_among_the_settings_of_a_registered_class_are_not_left_behind():
    class Scaled(SimpleNamespace):
        pass

    ab.tree.register(Scaled, lambda s: ([], Slotted(s.x)), lambda static, _: Scaled(x=static.x))
    with pytest.raises(ArgumentError, match="not among its leaves"):
        ab.to_device(Scaled(x=ab.ones(1, device="numpy")), ab.parallel(["numpy"]))


def test_stop_gradient_stops_it_in_a_mapping_or_refuses(mode):
    def square(hold, take):
        return mode(ab.grad(lambda x: x * take(ab.stop_gradient(hold(x)))))(ab.asarray(3.0))

    assert square(lambda x: UserDict(x=x), lambda held: held["x"]).item() == 3
    with pytest.raises(ArgumentError, match="stop_gradient: a Slotted holds arrays"):
        square(Slotted, lambda held: held.x)


@pytest.mark.parametrize(
    "call",
    [
        lambda held: ab.vmap(lambda held, y: y)(held, ab.ones(2)),
        lambda held: optim.sgd(0.1).init(held),
        optim.global_norm,
        lambda held: next(ab.prefetch([held])),
        lambda held: ab.parallel(["numpy"]).unpack([held]),
    ],
)
@pytest.mark.parametrize("hold", [lambda x: UserDict(x=x), lambda x: SimpleNamespace(x=x)])
def test_functions_that_flatten_a_tree_refuse(call, hold):
    with pytest.raises(ArgumentError, match="holds arrays, but is not a tree"):
        call(hold(ab.ones(2)))


def test_vmap_shares_a_holder_that_has_no_axis():
    f = ab.vmap(lambda held, y: held.x * y, in_axes=(None, 0))
    assert f(Slotted(ab.ones(1)), ab.arange(2)).tolist() == [[0], [1]]


def test_conversions_with_torch_follow_the_same_rule():
    theirs = interop.to_torch(Encoding(x=ab.arange(2)))
    assert isinstance(theirs["x"], torch.Tensor)
    assert isinstance(interop.from_torch(theirs)["x"], ab.Tensor)
    with pytest.raises(ArgumentError, match="to_torch: a Slotted holds arrays"):
        interop.to_torch(Slotted(ab.ones(1)))
    net = torch.nn.Sequential(torch.nn.Linear(1, 1))
    for convert in interop.from_torch, interop.torch_module, lambda x: ab.to_device(x, "numpy"):
        with pytest.raises(ArgumentError, match=r"Sequential holds arrays.*state_dict\(\)"):
            convert(net)
    assert interop.from_torch(net.state_dict())["0.bias"].tolist() == net[0].bias.tolist()
