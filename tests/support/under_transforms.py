"""Holding one function to an outside reference, eagerly and under each transform."""

import numpy as np

import abstract_api as ab


def assert_trees_close(found, expected, rtol=1e-10, atol=1e-12):
    found, expected = ab.tree.leaves(found), ab.tree.leaves(expected)
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)


def assert_agrees(f, expected, *arrays, smooth=True, rtol=1e-10, atol=1e-12):
    """`f(*arrays)` is `expected`. If `smooth`, its derivatives fit finite differences."""
    xs = [ab.asarray(x, copy=True) for x in arrays]
    assert_trees_close(f(*xs), expected, rtol, atol)
    lanes = ab.jit(ab.vmap(f), executor="python")(*(ab.stack([x, x]) for x in xs))
    assert_trees_close(ab.tree.map(lambda y: y[1], lanes), expected, rtol, atol)
    if smooth:
        floats = [i for i, x in enumerate(xs) if ab.isdtype(x.dtype, "real floating")]

        def of_floats(*given):
            mixed = [given[floats.index(i)] if i in floats else x for i, x in enumerate(xs)]
            return [y for y in ab.tree.leaves(f(*mixed)) if not ab.isdtype(y.dtype, "integral")]

        ab.check_grads(of_floats, [xs[i] for i in floats], order=1)
