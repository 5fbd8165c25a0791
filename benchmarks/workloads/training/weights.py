"""The weights that every contestant starts from, and the results by which training is compared."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import abstract_api as ab
from harness.rows import Results

TOLERANCE = 1e-2
"""Relative to a parameter's change. Rounding can flip a relu, and Adam magnifies tiny gradients."""


def initial(name: str, shape: tuple[int, ...]) -> Any:
    """A parameter in torch's layout. It follows from its name, so no one need keep a copy."""
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    values *= 1 / math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 0.02
    return values + 1 if name.endswith("norm.weight") else values


def shapes_of(make: Callable[[ab.Tensor], ab.nn.Module]) -> Any:
    """The model that `make` builds from a key, with a spec for each parameter."""
    return ab.infer_shapes(make, ab.random.key(0))


def initial_weights(make: Callable[[ab.Tensor], ab.nn.Module]) -> dict[str, Any]:
    specs = shapes_of(make).named_parameters()
    return {name: initial(name, spec.shape) for name, spec in specs.items()}


def outcome(loss: Any, parameters: Mapping[str, Any]) -> Results:
    """The loss, and how far each parameter has moved, which its value would all but hide."""
    changes = {name: np.asarray(p) - initial(name, p.shape) for name, p in parameters.items()}
    return {"loss": float(loss), **changes}
