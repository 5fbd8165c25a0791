"""An array that a tree holds is stored, or the save is refused. It is never just left out."""

import collections
import dataclasses
import functools
import logging
import types

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab
from abstract_api import nn
from abstract_api.errors import ArgumentError


class Layer(nn.Module):
    bias: ab.Tensor
    other: object


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Record:
    value: object


class Scaler:
    def __init__(self, w):
        self.w = w

    def apply(self, x):
        return x * self.w


class Labelled:
    """A tree whose label is static data."""

    def __init__(self, child, label):
        self.child, self.label = child, label


ab.tree.register(Labelled, lambda x: ((x.child,), x.label), lambda label, xs: Labelled(*xs, label))


def closure(w):
    return lambda x: x * w


def decorated(w):
    return functools.wraps(ab.tanh)(closure(w))


def with_attribute(w):
    def f(x):
        return x * f.w

    f.w = w
    return f


def with_a_rule(w):
    f = ab.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (g * w,))
    return f


HOLDERS = {
    "closure": closure,
    "default": lambda w: lambda x, w=w: x * w,
    "keyword default": lambda w: lambda x, *, w=w: x * w,
    "attribute": with_attribute,
    "decorated": decorated,
    "jit": lambda w: ab.jit(closure(w)),
    "vmap of grad": lambda w: ab.vmap(ab.grad(closure(w))),
    "remat": lambda w: ab.remat(closure(w)),
    "custom_vjp": with_a_rule,
    "cached": lambda w: functools.cache(closure(w)),
    "partial": lambda w: functools.partial(ab.multiply, w),
    "method": lambda w: Scaler(w).apply,
    "traced": lambda w: ab.trace(closure(w), ab.TensorSpec((2,))),
    "traced branch": lambda w: ab.trace(
        lambda x: ab.cond(x[0] > 0, closure(w), ab.tanh, x), ab.TensorSpec((2,))
    ),
    "dataclass": Record,
    "deep": lambda w: Record({"a": collections.deque([types.SimpleNamespace(w=w)])}),
    "object": Scaler,
    "module in a closure": lambda w: closure(Layer(w, None)),
    "static data": lambda w: Labelled(None, Record(w)),
    "numpy": lambda w: closure(np.asarray(w)),
    "torch": lambda w: Record(torch.nn.Linear(1, 1)),
}
PLACES = {
    "top": lambda x: x,
    "tree": lambda x: {"step": 1, "x": [x]},
    "field": lambda x: Layer(ab.ones(1), x),
    "nested field": lambda x: [Layer(ab.ones(1), {"a": Layer(ab.ones(1), (1, x))})],
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_hidden_array_stops_a_save_and_a_load(tmp_path, holder):
    ab.save(tmp_path, {"good": 7})
    for place in PLACES.values():
        tree = place(HOLDERS[holder](ab.ones(2)))
        for save in (ab.save, ab.distributed.save):
            with pytest.raises(ArgumentError, match=r"no leaf of the tree.*left out.*nn\.Module"):
                save(tmp_path, tree)
        with pytest.raises(ArgumentError, match="keep its old values"):
            ab.load(tmp_path, like=tree, strict=False)
    assert ab.load(tmp_path, like={"good": 0}) == {"good": 7}


def test_the_holder_is_named_and_no_folder_is_made(tmp_path, device):
    class Declared(nn.Module):
        inner: object = nn.static()

    model = nn.Linear(2, 2, key=ab.random.key(0))
    for tree, name in [
        (ab.jit(model), "the function holds"),
        ({"net": ab.jit(model), "step": 1}, "the function 'net' holds"),
        (Layer(ab.ones(1), Record(ab.ones(1))), "Layer.other holds"),
        (Declared(model), "Declared.inner holds"),
    ]:
        with pytest.raises(ArgumentError, match=name):
            ab.save(tmp_path / "run", tree)
    assert not list(tmp_path.iterdir())


def test_a_scripts_function_over_a_global_model(tmp_path):
    script = {"ab": ab, "model": nn.Linear(2, 2, key=ab.random.key(0))}
    exec("inner = ab.jit(model)\nf, g = ab.jit(lambda x: model(x)), lambda x: inner(x)", script)
    for name in "fg":
        with pytest.raises(ArgumentError, match="'net' holds"):
            ab.save(tmp_path, {"net": script[name], "step": 1})


def test_functions_without_arrays_are_fine_even_after_they_have_run(tmp_path, device):
    log = logging.getLogger(__name__)
    functions = [
        nn.gelu,
        ab.jit(nn.gelu),
        ab.jit(lambda x: x * np.float32([1, 2]) + ab.arange(2.0)),
        ab.vmap(ab.grad(ab.tanh)),
        ab.remat(lambda x, scale=np.float32(2): ab.to_device(x, device) * scale),  # noqa: B008
        lambda x: log.debug("called") or x,
    ]
    mask = functools.cache(ab.ones)
    static = [
        functools.partial(ab.clip, min=0),
        ab.trace(lambda x: 2 * x, ab.TensorSpec((2,))),
        lambda x: x * mask(2),
    ]
    for f in functions + static:
        f(ab.ones(2))
    others = [device, ab.float32, ab.optim.adam(0.1)]
    if device.name != "numpy":
        others += [torch.nn.ReLU(), torch.nn.functional.gelu]
    ab.save(tmp_path, [functions, Layer(ab.ones(1), functions + static + others)])
    loaded = ab.load(tmp_path, [functions, Layer(ab.zeros(1), functions + static + others)])
    assert (loaded[0], loaded[1].bias.tolist()) == (functions, [1])


def test_a_closure_over_what_is_saved_anyway_loses_nothing_until_it_is_loaded(tmp_path):
    w = ab.ones(2)
    tree = {"w": w, "f": ab.jit(closure(w))}
    ab.save(tmp_path, tree)
    assert ab.load(tmp_path)["w"].tolist() == [1, 1]
    with pytest.raises(ArgumentError, match="'f' holds"):
        ab.load(tmp_path, like=tree)


@pytest.mark.parametrize("nothing", [None, {}, ab.tanh, nn.Sequential(nn.relu)])
@pytest.mark.parametrize(("good", "limit"), [([1, 2], None), ([1, 2], 1), (["a"], None)])
def test_nothing_replaces_only_nothing(tmp_path, nothing, good, limit):
    for _ in range(2):
        ab.save(tmp_path, nothing)
    ab.save(tmp_path, good, max_shard_bytes=limit)
    with pytest.raises(ArgumentError, match=r"would leave .* empty"):
        ab.save(tmp_path, nothing)
    assert ab.load(tmp_path, like=good) == good
