import doctest
import re
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import abstract_api as ab
from abstract_api.errors import BackendError, IndexingError, UnsupportedError

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def _on_mlx():
    with ab.context("mlx"):
        yield


def test_an_array_and_its_tensor_do_not_follow_each_others_assignments():
    array = mx.arange(3) + 1
    x = ab.asarray(array)
    array[0] = 9
    ab.to_native(x)[1] = 9
    x[2] = 0
    assert (x.device.name, x.tolist(), array.tolist()) == ("mlx", [1, 2, 0], [9, 2, 3])


def test_what_it_lacks_is_refused():
    with pytest.raises(UnsupportedError, match="complex128"):
        ab.asarray(np.ones(1, complex))
    with pytest.raises(UnsupportedError, match="linalg"):
        ab.linalg.det(ab.eye(2))
    with pytest.raises(BackendError, match="'cpu' alone"):
        ab.context("mlx:gpu")


def test_plain_jit_hands_a_large_graph_to_mx_compile(monkeypatch):
    def f(x, i):
        for _ in range(12):
            x = x[i] + 1
        return x

    given, compile = [], mx.compile
    monkeypatch.setattr(mx, "compile", lambda f: given.append(f) or compile(f))
    compiled, x = ab.jit(f), ab.arange(2)
    assert compiled(x, ab.asarray([1, -2])).tolist() == [12, 13]
    assert len(given) == 1
    with pytest.raises(IndexingError, match="index 2 is out of range for an axis of size 2"):
        compiled(x, ab.asarray([1, 2]))


def test_a_graph_that_mx_compile_fails_on_still_runs(monkeypatch, caplog):
    monkeypatch.setattr(mx, "compile", lambda f: lambda *arrays: [][0])
    f = ab.jit(lambda x: sum(x * i for i in range(30)))
    assert [f(ab.arange(3)).tolist() for _ in range(2)] == [[0, 435, 870]] * 2
    assert caplog.text.count("mx.compile failed") == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_compiled_constants_keep_every_digit(dtype):
    third, x = dtype(1 / 3), np.array([1, 3], dtype)
    f = ab.jit(lambda x: -(x * float(third)), executor="mx.compile")
    assert f(ab.asarray(x)).tolist() == (-(x * third)).tolist()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_wrap_in_a_fused_chain(dtype):
    def f(x):
        return x * 1103515245 % 3 + (x * x < 0) + (abs(x) < 0) + (x + 1 < x) + ((x << 9) < 0)

    x = np.array([123456, 77777, np.iinfo(dtype).max, np.iinfo(dtype).min], dtype)
    assert ab.jit(f, executor="mx.compile")(ab.asarray(x)).tolist() == f(x).tolist()


def test_a_step_that_numpy_computes_splits_the_graph():
    def f(x):
        return ((x * 2 + 1) % 3.0) * 4 - 1

    x = np.arange(5, dtype=np.float32)
    assert ab.jit(f, executor="mx.compile")(ab.asarray(x)).tolist() == f(x).tolist()


def test_the_digits_example_agrees_with_numpy():
    command = sys.executable, ROOT / "examples/digits.py", "numpy", "mlx"
    assert "mlx" in subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_the_manual_runs():
    text = (ROOT / "docs/guide/mlx.md").read_text("utf-8")
    (code,) = re.findall(r"^```pycon.*\n((?s:.*?))^```", text, re.M)
    test = doctest.DocTestParser().get_doctest(code, {}, "mlx.md", None, 0)
    assert doctest.DocTestRunner().run(test) == (0, 4)


def test_compiled_parts_hand_each_other_arrays_that_any_thread_may_read():
    devices = ab.parallel(["mlx", "mlx"])
    total = ab.jit(lambda x: ab.distributed.all_reduce(x * 2), executor="python")
    parts = devices.unpack(total(devices.pack([[1.0], [2.0]])))
    assert [part.tolist() for part in parts] == [[6], [6]]
