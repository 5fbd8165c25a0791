"""The public array functions, gathered from their families."""

# ruff: noqa: F403, I001
# Tensor comes first: every family needs it as it loads.
from abstract_api._array.tensor import Tensor as Tensor, to_native as to_native
from abstract_api._array.arithmetic import *
from abstract_api._array.bitwise import *
from abstract_api._array.comparisons import *
from abstract_api._array.complex_numbers import *
from abstract_api._array.conversion import *
from abstract_api._array.creation import *
from abstract_api._array.cumulative import *
from abstract_api._array.einstein import *
from abstract_api._array.exchange import *
from abstract_api._array.float_bits import *
from abstract_api._array.indexing import *
from abstract_api._array.inspection import *
from abstract_api._array.joining import *
from abstract_api._array.linear_algebra import *
from abstract_api._array.manipulation import *
from abstract_api._array.rearranging import *
from abstract_api._array.reductions import *
from abstract_api._array.sets import *
from abstract_api._array.sorting import *
from abstract_api._array.statistics import *
from abstract_api._array.stop_gradient import *
from abstract_api._array.transcendental import *

# Their functions belong to ab.linalg, ab.fft and ab.nn, but backends name their ops as they load.
from abstract_api._array import (  # noqa: F401
    determinants as _determinants,
    fourier as _fourier,
    neural as _neural,
    pseudo_inverse as _pseudo_inverse,
)
