"""torch's transforms cannot follow a tensor through our ops, and are told so."""

import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import abstract_api as ab
from abstract_api.errors import ArgumentError
from abstract_api.interop import from_torch, to_torch

ENTRIES = {
    "asarray": ab.asarray,
    "from_torch": lambda t: from_torch(t, device=ab.ones(1).device),
    "from_dlpack": ab.from_dlpack,
    "to_device": lambda t: ab.to_device([t], ab.ones(1).device)[0],
    "operand": lambda t: ab.ones(2) * t,
    "assignment": lambda t: ab.ones(2).at[:].set(t),
    "jit": ab.jit(lambda x: x + 0),
}


def with_a_dual(f, x):
    with forward_ad.dual_level():
        return f(forward_ad.make_dual(x, x))


TRANSFORMS = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "grad in jvp": lambda f, x: torch.func.jvp(
        lambda x: torch.func.grad(lambda y: (f(x) * y).sum())(x), (x,), (x,)
    ),
    "vmap": lambda f, x: torch.vmap(f)(x[None]),
    "dual": with_a_dual,
    "trace": torch.jit.trace,
}


@pytest.fixture(autouse=True)
def _without_torchs_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", ".*torch.jit"
        )  # It is deprecated, and torch.func uses it.
        yield


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_tensor_that_torch_follows_is_refused(transform, entry, device):
    def f(t):
        return to_torch(ENTRIES[entry](t) ** 2)

    x = torch.tensor([2.0, 3.0])
    assert f(x).tolist() == [4, 9]
    with pytest.raises(ArgumentError, match="cannot see through our ops"):
        TRANSFORMS[transform](f, x)


def test_a_detached_dual_is_a_constant(device):
    def tangent(t):
        return forward_ad.unpack_dual(t * to_torch(ab.asarray(t.detach()) + 1)).tangent

    assert with_a_dual(tangent, torch.tensor(2.0)).item() == 6


def test_a_recorded_graph_does_not_keep_the_values_of_its_example():
    with pytest.raises(ArgumentError, match="for a constant"):
        make_fx(lambda t: to_torch(ab.asarray(t, device="numpy") ** 2))(torch.ones(2))
