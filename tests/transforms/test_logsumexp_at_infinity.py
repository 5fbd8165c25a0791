"""The forward algorithm of a hidden Markov model, in which most states start out impossible."""

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab

pytestmark = pytest.mark.usefixtures("device")

# Each state stays or goes on to the next, and the chain starts in the first.
ALLOWED, START = np.eye(4) + np.eye(4, k=1), np.eye(4)[0]
LOGITS, EMISSIONS, DIRECTION = np.random.default_rng(0).normal(size=(3, 4, 4))


def with_probabilities(logits):
    alpha = torch.tensor(START)
    for emission in torch.tensor(EMISSIONS).exp():
        alpha = alpha @ (logits.exp() * torch.tensor(ALLOWED)) * emission
    return alpha.sum().log()


def in_python(step, alpha, emissions):
    for emission in emissions:
        alpha, _ = step(alpha, emission)
    return alpha, None


@pytest.mark.parametrize("loop", [in_python, ab.scan])
def test_the_likelihood_has_its_derivatives(loop, mode):
    def likelihood(logits):
        transitions = logits + ab.log(ab.asarray(ALLOWED))

        def step(alpha, emission):
            return ab.logsumexp(alpha[:, None] + transitions, axis=0) + emission, None

        return ab.logsumexp(loop(step, ab.log(ab.asarray(START)), ab.asarray(EMISSIONS))[0])

    found = mode(lambda x, t: ab.jvp(ab.value_and_grad(likelihood), (x,), (t,)))
    (value, gradient), (slope, curvature) = found(ab.asarray(LOGITS), ab.asarray(DIRECTION))
    x, t = torch.tensor(LOGITS), torch.tensor(DIRECTION)
    expected = torch.autograd.functional.jacobian(with_probabilities, x)
    np.testing.assert_allclose(value, with_probabilities(x))
    np.testing.assert_allclose(gradient, expected, atol=1e-12)
    np.testing.assert_allclose(slope, (expected * t).sum())
    np.testing.assert_allclose(
        curvature, torch.autograd.functional.hvp(with_probabilities, x, t)[1], atol=1e-12
    )
