"""Samples for the ops behind the optimisers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from abstract_api.backend import DType, dtypes as dt
from abstract_conformance._samples.inputs import ordinary
from abstract_conformance._samples.sample import Sample, samples


def _as_published(decay: float, decoupled: bool, which: int) -> Any:
    """Step 3 of Adam or AdamW, with a rate of 1/8, betas of 1/2 and 3/4, and an eps of 1/64."""

    def reference(p: Any, g: Any, m: Any, v: Any) -> Any:
        p, g, m, v = (np.asarray(x, np.float64) for x in (p, g, m, v))
        g = g if decoupled else g + decay * p
        m, v = 0.5 * m + 0.5 * g, 0.75 * v + 0.25 * g * g
        direction = m / (1 - 0.5**3) / (np.sqrt(v / (1 - 0.75**3)) + 1 / 64)
        return (p - (direction + decay * p * decoupled) / 8, m, v)[which]

    return reference


@samples("adam", dt.REAL_FLOATING)
def _adam(dtype: DType) -> Iterator[Sample]:
    for shape, decay, decoupled in [((2, 3), 0.0, False), ((), 0.5, True), ((5,), 0.25, False)]:
        inputs = {name: ordinary(shape, dtype, seed) for seed, name in enumerate("pgm")}
        inputs["v"] = ordinary(shape, dtype, 3, (0.5, 2))
        scalars = ", ".join(f"ab.asarray({n}, dtype=p.dtype)" for n in (0.125, 3))
        attrs = f"beta1=0.5, beta2=0.75, eps=1 / 64, decay={decay}, decoupled={decoupled}"
        # The second parameter's results show that each goes with its own operands.
        code = f"run('adam', {scalars}, g, p, v, v * v, p, g, m, v, {attrs}"
        for i in range(3):
            reference = _as_published(decay, decoupled, i)
            yield Sample(
                f"{code}, output={3 + i})", inputs, reference, dtype, ulps=8, scale=2, smooth=True
            )
