"""Random numbers from explicit keys, called as `jax.random` is.

A key is a uint32[2] tensor, and a draw is a pure function of it: the same bits on every backend,
eager, traced or batched. Use a key once, and `split` or `fold_in` to get more.
"""

from abstract_api._support.public_paths import publish as _publish
from abstract_api.random._continuous import normal, truncated_normal, uniform
from abstract_api.random._discrete import bernoulli, categorical, permutation, randint
from abstract_api.random._keys import bits, fold_in, key, split

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "fold_in",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "truncated_normal",
    "uniform",
]
_publish(__name__, globals())
