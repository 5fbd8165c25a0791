import runpy
from pathlib import Path

import numpy as np
import pytest

import abstract_api as ab

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_transformer.py"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))["main"].__globals__


def test_both_backends_and_a_resumed_run_give_one_curve(example, tmp_path, monkeypatch):
    curves, plot, picture = {}, example["plot"], tmp_path / "loss.png"
    monkeypatch.setitem(example, "plot", lambda *args: (curves.update(args[0]), plot(*args)))
    options = ["--steps", "40", "--plot", str(picture), "--backends", "numpy", "torch:cpu"]
    monkeypatch.setattr("sys.argv", ["example", *options])
    assert example["main"]() == 0

    assert picture.read_bytes().startswith(b"\x89PNG")
    on_numpy = curves["numpy"]
    assert len(on_numpy) == 40
    # Guessing among ten digits costs log(10).
    assert on_numpy[-1] < 0.6 * np.log(10) < on_numpy[0]
    np.testing.assert_allclose(curves["torch:cpu"], on_numpy, rtol=0, atol=1e-4)
    np.testing.assert_allclose(curves["numpy, then torch:cpu"], on_numpy, rtol=0, atol=1e-4)


def test_the_model_uses_dropout(example):
    model, digits = example["start"]("numpy")[0], ab.arange(8)[None]
    assert not np.allclose(model(digits, ab.random.key(0)), model(digits, ab.random.key(1)))
