import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import abstract_api as ab

EXAMPLE = Path(__file__).parents[2] / "examples" / "digits.py"
digits = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


def test_four_ways_of_training_agree_and_classify_well():
    ways = itertools.product(["numpy", "torch"], [False, True])
    runs = [digits.train(backend, traced, range(30)) for backend, traced in ways]
    for run in runs:
        np.testing.assert_allclose(run.losses[:20], runs[0].losses[:20], rtol=1e-5)
        assert run.accuracy >= 0.95


def test_the_gradients_are_those_of_torchs_autograd(device, mode):
    params = digits.initial_params()
    images, labels = (array[:64] for array in digits.load_data()[0])
    first, last = theirs = ab.tree.map(lambda p: torch.tensor(p, requires_grad=True), params)
    logits = torch.tanh(torch.tensor(images) @ first["w"] + first["b"]) @ last["w"] + last["b"]
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
    expected.backward()

    value, ours = mode(ab.value_and_grad(digits.loss))(
        *ab.to_device((params, images, labels), device)
    )
    assert value.item() == pytest.approx(expected.item(), rel=1e-6)
    for found, reference in zip(ab.tree.leaves(ours), ab.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(found, reference.grad, rtol=1e-5, atol=1e-7)


def test_the_demo_prints_its_table(python):
    output = python(str(EXAMPLE), "--epochs", "1")
    assert "held-out accuracy" in output
    assert output.count("traced") == 4


@pytest.mark.parametrize("backend", ["numpy", "torch:cpu"])
def test_the_per_sample_gradients_add_up(backend, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    monkeypatch.setattr("sys.argv", ["example", backend])
    assert runpy.run_path(str(EXAMPLE.with_name("per_sample_gradients.py")))["main"]() == 0
    assert "The mean of 1440 gradients" in capsys.readouterr().out
