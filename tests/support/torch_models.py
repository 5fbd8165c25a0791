"""For the tests of the torch importer: small modules, and comparisons with torch's own results."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import abstract_api as ab

DYNAMIC = torch.export.Dim.DYNAMIC


def module_of(forward, **members):
    """A module with this `forward(self, ...)`, and these parameters, buffers and submodules."""
    module = type("Model", (torch.nn.Module,), {"forward": forward})()
    for name, member in members.items():
        is_buffer = torch.is_tensor(member) and not isinstance(member, torch.nn.Parameter)
        (module.register_buffer if is_buffer else module.__setattr__)(name, member)
    return module


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def ours(tree):
    """Copies of a tree's torch tensors, on the current context."""
    return ab.tree.map(
        lambda x: ab.asarray(x.detach().numpy().copy()) if torch.is_tensor(x) else x, tree
    )


def assert_same(found, expected, tolerance=1e-5):
    found, expected = (tree_leaves(tree) for tree in (found, expected))
    for actual, wanted in zip(found, expected, strict=True):
        if torch.is_tensor(wanted):
            wanted = wanted.detach().numpy()
            np.testing.assert_allclose(
                np.asarray(actual), wanted, tolerance, tolerance, strict=True
            )
        else:
            assert actual == wanted


def assert_same_gradients(model, module, loss, args=(), kwargs=None, tolerance=1e-4):
    """`loss(result)` is written in what both kinds of tensor have."""
    kwargs = kwargs or {}
    module.zero_grad()
    loss(module(*args, **kwargs)).backward()
    found = ab.grad(lambda m: loss(m(*ours(args), **ours(kwargs))))(model).named_parameters()
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    expected = {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in trained.items()}
    scale = max(float(g.abs().max()) for g in expected.values())
    assert scale > 0
    for name, wanted in expected.items():
        actual = np.asarray(found[name])
        np.testing.assert_allclose(actual, wanted.numpy(), 0, tolerance * scale, err_msg=name)
