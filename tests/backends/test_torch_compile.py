"""The executor "torch.compile". Only the tests marked `compiler` generate code, which is slow."""

import contextlib
import math

import numpy as np
import pytest
import torch
from model_steps import STEPS, assert_steps_agree, mlp

import abstract_api as ab
from abstract_api import nn
from abstract_api.backend import OPS
from abstract_conformance import awkward
from abstract_conformance._checks.collection import collect
from abstract_conformance._checks.verdicts import Status
from abstract_conformance.shorthand import run


def compiled(f):
    return ab.jit(f, executor="torch.compile")


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with ab.context("torch:cpu"):
        yield


@pytest.fixture
def graphs(monkeypatch):
    """Runs each traced graph with its dead code dropped, in place of Inductor, and lists them."""
    seen = []

    def compile(graph, examples, options):
        graph.graph.eliminate_dead_code()
        graph.recompile()
        seen.append(graph)
        return graph

    monkeypatch.setattr("torch._inductor.compile", compile)
    return seen


@pytest.fixture(params=["traced", pytest.param("inductor", marks=pytest.mark.compiler)])
def _either(request):
    if request.param == "traced":
        request.getfixturevalue("graphs")


either = pytest.mark.usefixtures("_either")


def test_a_training_step_is_one_graph_and_is_compiled_once(graphs):
    assert_steps_agree(mlp, "torch:cpu", "torch.compile")
    assert len(graphs) == 1


def test_every_shape_is_compiled(graphs):
    f = ab.jit(lambda x: x * 2, [ab.TensorSpec((None,), ab.float32)], executor="torch.compile")
    for size in range(12):
        assert f(ab.ones(size)).tolist() == [2] * size
    assert len(graphs) == 12


@either
def test_a_bad_index_raises_even_if_its_result_is_unused():
    f = compiled(lambda x, i: (x[i], x + 1)[1])
    assert f(ab.zeros(3), ab.asarray([-3])).tolist() == [1, 1, 1]
    with pytest.raises(ab.errors.IndexingError, match="7"):
        f(ab.zeros(3), ab.asarray([7]))


@either
def test_prints_happen_once_a_call_in_order_and_not_after_an_error(capsys):
    @compiled
    def f(x, i):
        ab.debug_print("a {}", i * 2)
        ab.debug_print("b")
        ab.debug_print("b")
        ab.debug_print("c {}", x[i])

    f(ab.arange(3), ab.asarray(1))
    with pytest.raises(ab.errors.IndexingError):
        f(ab.arange(3), ab.asarray(5))
    assert capsys.readouterr().out.splitlines() == ["a 2", "b", "b", "c 1", "a 10", "b", "b"]


@either
def test_control_flow_follows_the_data_and_leaves_its_inputs_alone():
    @compiled
    def f(x):
        y = ab.while_loop(lambda y: y < 10, lambda y: y * 2, x)
        return ab.cond(x > 2, lambda: x, lambda: -y) + 1

    xs = [ab.asarray(1.0), ab.asarray(3.0)]
    assert [f(x).item() for x in xs] == [-15, 4]
    assert [x.item() for x in xs] == [1, 3]


@either
def test_a_loop_body_can_hold_a_backward_kernel():
    def f(x):
        descend = ab.grad(lambda x: ab.sum(nn.rms_norm(x)[0]))
        return ab.scan(lambda x, _: (x - descend(x), None), x, None, length=2)[0]

    x = ab.asarray([1.0, 2.0])
    np.testing.assert_allclose(compiled(f)(x), f(x.to_device("numpy")), rtol=1e-5)


@either
def test_any_layout_and_any_of_torchs_modes_give_the_same_result():
    f, x = compiled(lambda a, b: a @ b), ab.asarray([[1.0, 257.0], [0.0, 1.0]])
    with torch.inference_mode(), torch.autocast("cpu"):
        first = f(x, x)
    assert f(x.T, ab.broadcast_to(x[0], (2, 2))).tolist() == [[1, 257], [258, 66306]]
    assert first.tolist() == [[1, 514], [0, 1]]


@pytest.mark.compiler
@pytest.mark.parametrize("make", STEPS)
def test_compiled_steps_agree_with_numpy(make):
    assert_steps_agree(make, "torch:cpu", "torch.compile")


@pytest.mark.compiler
def test_special_values_and_random_bits_survive_compiling():
    def f(x, n, z, key):
        return (
            *(x + 0, x * 0, x - x, x + ab.zeros_like(x), ab.maximum(x, 1), x.astype(ab.uint8)),
            *(x.astype(ab.bfloat16).astype(ab.float32), n + 1, n // 0, n * n, z + z),
            ab.random.uniform(key, (5,)),
        )

    def run(f, device):
        with ab.context(device):
            x = ab.asarray([-0.0, np.inf, np.nan, -1.0, 257.0])
            n, z = ab.asarray([2**31 - 1, -5], dtype=ab.int32), ab.asarray([complex(np.inf, 1)])
            return [repr(y.tolist()) for y in f(x, n, z, ab.random.key(3))]

    assert run(compiled(f), "torch:cpu") == run(f, "numpy")


@pytest.mark.compiler
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint32", "uint64"])
def test_integers_wrap_around_also_where_the_result_is_used(dtype):
    def f(xp, x, y):
        return x + 1 > x, y - 1 < y, x * 2 // 2, -y < 0, abs(y) < 0, xp.square(x) // x, x << 1 > x

    limits = np.iinfo(dtype)
    x, y = np.array([limits.max], dtype), np.array([limits.min], dtype)
    found = compiled(f)(ab, ab.asarray(x), ab.asarray(y))
    assert [z.tolist() for z in found] == [z.tolist() for z in f(np, x, y)]


@pytest.mark.compiler
def test_functions_stay_accurate_for_small_and_large_values():
    def f(small, large):
        return ab.expm1(small), ab.atanh(small), ab.erf(small), ab.acosh(large), large % 2.5

    small, large = 2.0**-20, 2.0**127
    expected = math.expm1(small), math.atanh(small), math.erf(small), math.acosh(large), large % 2.5
    results = compiled(f)(ab.full(64, small), ab.full(64, large))
    np.testing.assert_allclose([y[0].item() for y in results], expected, rtol=1e-6)


def elementwise_ops(dtype):
    for op in OPS.values():
        # A kernel of add_product may round its product or not, which decides what overflows.
        if op.elementwise and not (op.attrs or op.plugin or op.name == "add_product"):
            with contextlib.suppress(ab.errors.Error):
                op.resolve((ab.TensorSpec((), dtype),) * len(op.inputs), op.bind({}))
                yield op


@pytest.mark.compiler
@pytest.mark.parametrize("dtype", [ab.float32, ab.int64], ids=str)
def test_every_elementwise_op_agrees_with_its_usual_kernel_on_edge_values(dtype):
    ops, values = list(elementwise_ops(dtype)), awkward(dtype)

    def f(*xs):
        return {op.name: run(op.name, *(xs * 2)[: len(op.inputs)]) for op in ops}

    xs = [ab.asarray(x.ravel()) for x in np.meshgrid(values, values)]
    usual, found = ab.jit(f, executor="python")(*xs), compiled(f)(*xs)
    wrong = {}
    for name in usual:
        a, b = np.asarray(usual[name]), np.asarray(found[name])
        same = np.isclose(a, b, 2e-6, 1e-44, equal_nan=True) if a.dtype.kind in "fc" else a == b
        if not same.all():
            at = int(np.argmin(same))
            wrong[name] = [x[at].item() for x in (*xs, a, b)]
    assert len(ops) > 50
    assert not wrong


@pytest.mark.compiler
@pytest.mark.parametrize(
    "name",
    [
        *("floor_divide-float32", "floor_divide-bfloat16", "floor_divide-uint64", "clip-float32"),
        *("gelu-float32", "max_pool_backward-float32", "sum-float32", "mean-float32"),
        *("matmul-float32", "matmul-int32", "cumulative_sum-int64", "cumulative_prod-int32"),
        *("min-uint8", "argmin-uint8"),
    ],
)
def test_what_the_compiler_would_get_wrong_conforms(name):
    (check,) = collect("torch:cpu", f"{name}-torch.compile".__eq__, executors=True)
    assert check.run()[:2] == (Status.PASSED, "")


@pytest.mark.compiler
def test_compiling_is_silent_and_leaves_torchs_settings_alone(python):
    code = """
import torch, torch._inductor.config as config, abstract_api as ab
def settings():
    return (config.emulate_precision_casts, torch.is_grad_enabled(), torch.get_num_threads(),
            torch.get_float32_matmul_precision(), torch.get_rng_state().tolist())
before = settings()
f = ab.jit(lambda x: x * x + 1, executor="torch.compile")
print(f(ab.ones(2, device="torch:cpu")).tolist())
assert settings() == before
"""
    assert python("-c", code) == "[2.0, 2.0]\n"


@pytest.mark.compiler
def test_a_missing_compiler_is_named(python, tmp_path):
    code = """
import abstract_api as ab
try:
    ab.jit(lambda x: x * x + 1, executor="torch.compile")(ab.ones(2, device="torch:cpu"))
except ab.errors.BackendError as error:
    print(error)
"""
    missing, cache = str(tmp_path / "c++"), str(tmp_path / "cache")
    output = python("-c", code, CXX=missing, TORCHINDUCTOR_CACHE_DIR=cache)
    assert "Install a C++ compiler" in output.splitlines()[-1]


@either
def test_norms_and_attention_are_right_for_hard_values():
    def f(x, k):
        y = nn.attention(nn.layer_norm(x), k, k, mask=[True, False])
        return ab.sum(y * nn.layer_norm(x))

    x, k = ab.asarray([[1e20, -1e20]]), ab.asarray([[3.0, 1], [math.nan, math.inf]])
    value, slopes = compiled(ab.value_and_grad(f, 1))(x, k)
    assert value.item() == pytest.approx(2)
    np.testing.assert_allclose(slopes, [[1, -1], [0, 0]], atol=1e-6)


def test_the_body_of_a_loop_is_compiled_too(graphs):
    f = compiled(lambda x: ab.scan(lambda x, _: (ab.sqrt(x), None), x, ab.zeros(2))[0])
    assert [f(ab.asarray(x)).item() for x in (16.0, 81.0)] == [2, 3]
    assert ["sqrt" in graph.code for graph in graphs] == [False, True]


@either
def test_a_compiled_body_fills_a_cache_and_a_bad_index_in_it_costs_nothing():
    def fill(cache, places):
        return ab.scan(lambda cache, i: (cache.at[i].add(1.0), None), cache, places)[0]

    f, cache = ab.jit(fill, donate_argnums=0, executor="torch.compile"), ab.zeros(3)
    with pytest.raises(ab.errors.IndexingError, match="7"):
        f(cache, ab.asarray([0, 1, 7]))
    assert f(cache, ab.asarray([0, 2, 2])).tolist() == [1, 0, 2]
