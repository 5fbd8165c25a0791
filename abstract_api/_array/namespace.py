"""The public array functions, gathered from their families."""

# ruff: noqa: F403, I001
# Tensor comes first: every family needs it as it loads.
from abstract_api._array.tensor import Tensor as Tensor, to_native as to_native
from abstract_api._array.math.arithmetic import *
from abstract_api._array.math.bitwise import *
from abstract_api._array.math.comparisons import *
from abstract_api._array.math.complex_numbers import *
from abstract_api._array.conversion import *
from abstract_api._array.creation import *
from abstract_api._array.reduce.cumulative import *
from abstract_api._array.linalg.einsum import *
from abstract_api._array.math.float_bits import *
from abstract_api._array.index.indexing import *
from abstract_api._array.inspection import *
from abstract_api._array.shape.joining import *
from abstract_api._array.linalg.products import *
from abstract_api._array.shape.manipulation import *
from abstract_api._array.shape.rearranging import *
from abstract_api._array.reduce.reductions import *
from abstract_api._array.reduce.sets import *
from abstract_api._array.reduce.sorting import *
from abstract_api._array.reduce.statistics import *
from abstract_api._array.stop_gradient import *
from abstract_api._array.math.transcendental import *

# Their functions belong to ab.linalg, ab.fft and ab.nn, but backends name their ops as they load.
from abstract_api._array.linalg import determinants as _determinants  # noqa: F401
from abstract_api._array.linalg import fourier as _fourier  # noqa: F401
from abstract_api._array.nn import namespace as _neural  # noqa: F401
from abstract_api._array.linalg import pseudo_inverse as _pseudo_inverse  # noqa: F401
