from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import abstract_api as ab
from abstract_api import nn, random
from abstract_conformance._samples.sample import GENERATORS, dtypes_of, evaluate, samples_of


@pytest.mark.parametrize(
    "code",
    [
        *("ab.asarray([0.1])", "ab.zeros(2)", "ab.full(2, 0.1)", "ab.eye(2)", "ab.arange(0.5)"),
        *(
            "ab.linspace(0, 1, 3)",
            "ab.sqrt(2)",
            "i * 0.1",
            "i / 3",
            "i / i",
            "ab.exp(i)",
            "i.mean()",
        ),
        *("i.std()", "ab.where(i > 1, 0.1, 0.2)", "ab.linalg.inv([[3]])", "ab.fft.fftfreq(3)"),
        *("ab.fft.rfft(i).real", "ab.asarray(1j).real", "ab.special.gammaln(i)", "nn.softplus(i)"),
        *("random.normal(key)", "random.gamma(key, 2)", "nn.Linear(2, 2, key=key).weight"),
        *("nn.LayerNorm(2).bias", "nn.one_hot(i, 4)", "nn.init.orthogonal(key, (2, 2))"),
        *("ab.grad(ab.sin)(0.1)", "ab.scan(lambda c, _: (c, None), 0.1, i)[0]", "ab.median(i)"),
        *("ab.cond(True, lambda: 0.1, lambda: 0.2)", "ab.optim.cosine_schedule(1, 0, 9)(i[0])"),
    ],
)
def test_new_floats_take_it_also_under_jit(code, device):
    f = eval(f"lambda i, key: {code}", {"ab": ab, "nn": nn, "random": random})
    compiled, arguments = ab.jit(f, executor="python"), (ab.arange(1, 4), random.key(0))
    for dtype in (ab.float32, ab.float64, ab.float32):
        with ab.default_dtype(dtype):
            assert f(*arguments).dtype is compiled(*arguments).dtype is dtype


def test_no_digit_is_lost_on_the_way():
    with ab.default_dtype(ab.float64):
        assert (ab.arange(3) * 0.1).tolist() == [0, 0.1, 0.2]
        assert (ab.arange(3) / 3).tolist() == [0, 1 / 3, 2 / 3]


def test_a_much_called_function_still_sees_it():
    f, x = ab.jit(lambda x: x * 0.1), ab.arange(2)
    for dtype in (ab.float64, ab.float32, ab.float64):
        with ab.default_dtype(dtype):
            assert {f(x).dtype for _ in range(40)} == {dtype}


def test_it_may_be_set_inside_a_jitted_function():
    @ab.jit
    def f(x):
        with ab.default_dtype(ab.float64):
            return x * 0.1

    assert [f(ab.asarray(1)).item() for _ in range(9)] == [0.1] * 9


def test_it_is_for_this_thread_and_ends_with_an_error():
    with (
        pytest.raises(KeyError, match="float32"),
        ab.default_dtype(ab.float64),
        ThreadPoolExecutor() as pool,
    ):
        raise KeyError(pool.submit(ab.ones, 1).result().dtype)
    assert ab.ones(1).dtype is ab.float32
    with pytest.raises(ab.errors.DTypeError, match="astype"), ab.default_dtype(ab.bfloat16):
        pass


def test_a_graph_means_the_same_under_any_default():
    function = ab.trace(lambda i: ab.sqrt(i) + ab.full((), 0.5), ab.arange(3))
    with ab.default_dtype(ab.float64):
        assert function(ab.arange(3)).dtype is ab.float32


def test_no_function_of_float32_tensors_changes_its_dtype():
    changed = []
    for op in [op for op in GENERATORS if ab.float32 in dtypes_of(op)]:
        found = [s for s in samples_of(op, ab.float32) if s.inputs and s.dtype == ab.float32]
        for sample in {s.code: s for s in found if s.smooth}.values():
            with ab.default_dtype(ab.float64):
                changed += [sample.code] * (evaluate(sample).dtype != np.float32)
    assert changed == []
