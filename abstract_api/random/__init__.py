"""Random numbers from explicit keys, called as `jax.random` is.

A key is a uint32[2] tensor, and a draw is a pure function of it: the same bits on every backend,
eager, traced or batched. Use a key once, and `split` or `fold_in` to get more.
"""

from abstract_api._support.public_paths import export_all as _export_all
from abstract_api.random._continuous import (
    exponential as exponential,
    gumbel as gumbel,
    laplace as laplace,
    multivariate_normal as multivariate_normal,
    normal as normal,
    truncated_normal as truncated_normal,
    uniform as uniform,
)
from abstract_api.random._counts import binomial as binomial, poisson as poisson
from abstract_api.random._discrete import (
    bernoulli as bernoulli,
    categorical as categorical,
    choice as choice,
    permutation as permutation,
    randint as randint,
)
from abstract_api.random._gamma import (
    beta as beta,
    dirichlet as dirichlet,
    gamma as gamma,
    loggamma as loggamma,
)
from abstract_api.random._keys import bits as bits, fold_in as fold_in, key as key, split as split

_export_all(globals())
