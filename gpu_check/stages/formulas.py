"""NVRTC compiles each fused formula, and the kernel gives what the formula's steps give."""

from __future__ import annotations

import inspect
import math

import numpy as np
import torch

import abstract_api as ab
from abstract_torch._kernels.pointwise import FORMULAS, _compiled
from gpu_check.stages.cases import cases
from gpu_check.worker import Checks

# Both sides round once, so 16-bit results are at most one step apart.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2**-7, torch.float16: 2**-10}
_VALUES = [0, 1, 2, -0.75, 7.5, -12, math.inf, -math.inf, math.nan]


def checks(device: str) -> Checks:
    ab.context(f"torch:{device}")  # It imports the modules that define the formulas.
    return cases(device, a_formula_compiles_and_agrees, FORMULAS, _TOLERANCES)


def a_formula_compiles_and_agrees(device: str, name: str, dtype: torch.dtype) -> None:
    formula = FORMULAS[name]
    formula.has_failed = False
    count = len(inspect.signature(formula.formula).parameters)
    given = torch.tensor(np.random.default_rng(0).choice(_VALUES, (count, 64, 129)), dtype=dtype)
    # The jiterator compiles one kernel for contiguous operands, and another for the rest.
    for operands in list(given), [given[0].T, *(x[:1].T for x in given[1:])]:
        found = formula(*(there := [x.to(device) for x in operands]))
        if formula.has_failed:
            _compiled(formula)(*there)  # It raises the compiler's whole message.
        assert not formula.has_failed, "it did not compile, and ran by steps"
        torch.testing.assert_close(
            [y.cpu() for y in ([found] if isinstance(found, torch.Tensor) else found)],
            formula.by_steps(operands),
            rtol=_TOLERANCES[dtype],
            atol=1e-5,
            equal_nan=True,
        )
