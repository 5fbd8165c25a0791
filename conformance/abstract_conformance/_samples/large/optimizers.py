"""Large samples of the ops behind the optimisers."""

from __future__ import annotations

import math
from collections.abc import Iterator

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import Index
from abstract_conformance._samples.inputs import unless_half
from abstract_conformance._samples.large.arithmetic import mapped, wide
from abstract_conformance._samples.large.inputs import LONG, noise
from abstract_conformance._samples.large_sample import LargeSample, case, large_samples

# A fused kernel takes 65,536 elements in a block, and a few dozen parameters in a launch.
_MODELS: list[list[Index]] = [[(LONG,), (33, 131)], [(n,) for n in range(30, 71)]]
_DECAY = 0.25


def _step(decoupled: bool, *arrays: HostArray) -> tuple[HostArray, ...]:
    """Step 3, with a rate of 1/8, betas of 1/2 and 3/4, and an eps of 1/64."""
    p, g, m, v = map(wide, arrays)
    g = g if decoupled else g + _DECAY * p
    m, v = 0.5 * m + 0.5 * g, 0.75 * v + 0.25 * g * g
    direction = m / (1 - 0.5**3) / (mapped(math.sqrt, v / (1 - 0.75**3)) + 1 / 64)
    return p - (direction + _DECAY * p * decoupled) / 8, m, v


@large_samples("adam", dt.bfloat16, dt.float32)
def _adam(dtype: DType) -> Iterator[LargeSample]:
    for shapes, decoupled in [(_MODELS[0], False), (_MODELS[0], True), (_MODELS[1], True)]:
        inputs: dict[str, HostArray] = {}
        expected: list[HostArray] = []
        for i, shape in enumerate(shapes):
            own = {f"{name}{i}": noise(shape, dtype, seed) for seed, name in enumerate("pgm")}
            own[f"v{i}"] = noise(shape, dtype, 3, (0.5, 2))
            inputs |= own
            expected += _step(decoupled, *own.values())
        scalars = [f"ab.asarray({n}, dtype=ab.{dtype})" for n in (0.125, 3)]
        attrs = f"beta1=0.5, beta2=0.75, eps=1 / 64, decay={_DECAY}, {decoupled=}"
        code = f"outputs('adam', {', '.join([*scalars, *inputs])}, {attrs})"
        yield case(code, inputs, tuple(expected), dtype, ulps=unless_half(dtype, 8), scale=2)


@large_samples("add_product", dt.float32)
def _descent(dtype: DType) -> Iterator[LargeSample]:
    x, g = noise((LONG,), dtype), noise((LONG,), dtype, 1)
    code = "ab.optim.sgd(0.375).update(g, ab.optim.sgd(0.375).init(x), x)[0]"
    yield case(code, {"x": x, "g": g}, wide(x) - 0.375 * wide(g), dtype, ulps=2, scale=2)
