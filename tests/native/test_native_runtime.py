"""When jit compiles to machine code, and how that code lives in a process."""

import gc
import os
import re
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from model_steps import STEPS, assert_steps_agree
from optional_packages import torch

import abstract_api as ab
import abstract_native
from abstract_api.backend import ir
from abstract_native._codegen.machine import Machine


def layer(x, w):
    return ab.nn.layer_norm(x + ab.tanh(x @ w))


def count_down(n):
    return ab.while_loop(lambda n: n != 0, lambda n: n - 1, n)


@pytest.fixture
def compiled(monkeypatch):
    """The text of each module that LLVM is given from here on."""
    from abstract_native._runtime import linker

    texts, compile = [], linker.object_code
    monkeypatch.setenv("ABSTRACT_API_CACHE", "")
    monkeypatch.setattr(linker, "_loaded", type(linker._loaded)())
    monkeypatch.setattr(linker, "object_code", lambda *a: texts.append(a[0]) or compile(*a))
    return texts


@pytest.mark.parametrize("model", STEPS, ids=lambda model: model.__name__)
def test_models_train_and_decode_as_they_do_op_by_op(model, device):
    assert_steps_agree(model, device, "native")


@pytest.mark.parametrize(
    ("f", "size", "reason"),
    [
        (lambda x: x + 1, 3, "too small"),
        (lambda x: x + 1, 100_000, "one call"),
        (lambda x: ab.sort(x + 1), 100_000, "backend's kernels, such as argsort"),
        (lambda x: ab.exp(x + 1), 100_000, None),
        (lambda x: count_down(ab.sum(x)), 3, None),
    ],
)
def test_plain_jit_compiles_what_repays_it_and_says_why_not(f, size, reason, device, compiled):
    x = ab.ones(size + os.getpid() % 2)
    report = abstract_native.explain(f, x)
    assert report.reason is None if reason is None else reason in report.reason
    with ab.profile() as profile:
        ab.jit(f)(x)
    assert len([row for row in profile.rows("op") if "+" in row.name]) == (
        reason is None and size > 3
    )


def test_the_python_executor_compiles_nothing(compiled):
    assert ab.jit(count_down, executor="python")(ab.asarray(3.0)).item() == 0
    assert not compiled


def test_a_report_shows_loops_code_and_what_python_runs():
    def f(x):
        y = ab.scan(lambda c, row: (ab.exp(c) * row, None), x[0], x)[0]
        return y + ab.sum(ab.fft.irfft(y[:3] + 0j)) + ab.sum(x * x * x * x + x + 1) / 2 - 3

    report = abstract_native.explain(
        lambda x: f(ab.tanh(x * 2 + 1) - x / 3 + ab.sin(x)), ab.ones((9, 40))
    )
    assert "scan:" in report.plan
    assert f"    loop over [40]: exp, multiply  # {__file__}:" in report.plan
    assert "irfft in Python, as it is complex" in report.plan
    assert "define i1 @program" in report.llvm


def test_equal_layers_and_other_lengths_share_their_loops(compiled):
    def model(x, ws):
        for w in ws:
            x = layer(x, w)
            x = ab.nn.attention(x, x * 0.123, x, causal=True)
        return x

    f, w = ab.jit(model), ab.ones((48, 48))
    f(ab.ones((3, 273, 48)), [w, w + 1])
    assert "@loop" in "".join(compiled)
    compiled.clear()
    f(ab.ones((3, 273, 48)), [w + i for i in range(4)])
    assert [text.count("define ") for text in compiled] == [1]  # Only the list of calls.
    f(ab.ones((3, 341, 48)), [w, w + 1])
    assert not re.findall("define void @(?:loop|product)", "".join(compiled))


def test_an_error_keeps_no_array_that_was_only_lent():
    f = ab.jit(lambda x, i: x[i * 2 + 1], executor="native")
    with pytest.raises(IndexError) as caught:
        f(ab.ones(3), ab.arange(100_000))
    frames = [frame for frame, _ in traceback.walk_tb(caught.value.__traceback__)]
    assert not [f for f in frames if "found" in f.f_locals]


def test_torchs_lazy_zeros_are_given_memory():
    x = torch.ones(100_000, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert ab.sum(ab.jit(lambda g: g * 2 + 1)(ab.asarray(zeros))).item() == 100_000


def test_compiling_leaves_the_garbage_collector_as_it_was():
    for switch, is_enabled in (gc.disable, False), (gc.enable, True):
        switch()
        ab.jit(count_down)(ab.asarray(2.0))
        assert gc.isenabled() == is_enabled


def test_the_bits_are_the_same_on_any_number_of_threads_and_from_many_callers(monkeypatch):
    rng, buffers = np.random.default_rng(0), ab.context("numpy").buffers
    x, w = rng.normal(size=(512, 96)).astype("f"), rng.normal(size=(96, 96)).astype("f")
    allowed = [1]
    monkeypatch.setattr(
        buffers, "host_memory", buffers.host_memory._replace(threads=lambda: allowed[0])
    )
    f = ab.jit(ab.value_and_grad(lambda w, x: ab.sum(layer(x, w) ** 3)))

    def bits(_=None):
        return [np.asarray(y).tobytes() for y in f(w, x)]

    wanted = bits()
    for allowed[0] in 2, 5, 3:
        with ThreadPoolExecutor(3) as pool:
            assert all(found == wanted for found in pool.map(bits, range(30)))


def test_a_bad_index_in_a_loop_raises_and_costs_no_donated_tensor(device):
    def f(state, indices):
        state = state.at[0].set(5.0) * 2
        return ab.scan(lambda state, i: (state.at[i].add(1.0), None), state, indices)[0]

    def g(state, indices):
        return (state.at[0].set(5.0) * 2).at[indices].add(1.0)

    for step in f, g:
        step, state = ab.jit(step, donate_argnums=0, executor="native"), ab.zeros(40) + 1
        with pytest.raises(ab.errors.IndexingError, match="index -41 is out of range"):
            step(state, ab.asarray([1, -41, 2]))
        assert state.tolist() == [1] * 40
        assert step(state, ab.asarray([1, 1, -1])).tolist() == [10, 4, *[2] * 37, 3]


def test_donated_state_and_a_cache_stay_where_they_are(device):
    from addresses import address

    def step(w, cache, i, g):
        return w - 0.1 * g, cache.at[i].set(g[:100])

    f = ab.jit(step, donate_argnums=(0, 1), executor="native")
    state = ab.ones(50_000) * 1, ab.ones((500, 100)) * 1
    before = list(map(address, state))
    state = f(*state, ab.asarray(3), ab.zeros(50_000))
    assert list(map(address, state)) == before
    assert state[1][2:5, 0].tolist() == [1, 0, 1]


def test_prints_come_in_order_and_stop_at_an_error(capsys):
    def step(x, i):
        ab.debug_print("{}", x[i])
        return x + 1, None

    with pytest.raises(IndexError):
        ab.jit(lambda x, i: ab.scan(step, x, i)[0])(ab.arange(2), ab.asarray([0, 1, 2, 0]))
    assert capsys.readouterr().out == "0\n2\n"


def test_a_profile_charges_each_line(device):
    def f(x, w):
        y = x @ w
        return ab.sum(ab.exp(y))

    f, inputs = ab.jit(f), (ab.ones((300, 200)), ab.zeros((200, 200)))
    f(*inputs)
    with ab.profile() as profile:
        assert f(*inputs).item() == 60_000
    first = f.__wrapped__.__code__.co_firstlineno
    assert {first + 1, first + 2} <= {row.line for row in profile.rows("line")}
    assert {"matmul", "exp+sum"} <= {row.name for row in profile.rows("op")}


def test_other_threads_run_meanwhile():
    flag = np.zeros(40, np.float32)

    def wait(flag):
        return ab.while_loop(lambda i: flag[i] == 0, lambda i: (i + 1) % 40, 0)

    threading.Timer(0.3, flag.__setitem__, [7, 1]).start()
    assert ab.jit(wait)(ab.asarray(flag)).item() == 7


def test_ctrl_c_stops_an_endless_loop_and_a_daemon_in_one_does_not_hold_up_the_exit(python):
    program = """if True:
        import signal, threading, abstract_api as ab
        f = ab.jit(lambda n: ab.while_loop(lambda n: n != 0, lambda n: n - 1, n))
        f(ab.asarray(1.0))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            f(ab.asarray(ab.nan))
        except KeyboardInterrupt:
            print(f(ab.asarray(2.0)).item())
        threading.Thread(target=f, args=[ab.asarray(ab.nan)], daemon=True).start()"""
    assert python("-c", program) == "0.0\n"


def test_a_forked_child_has_threads_of_its_own(python):
    program = """if True:
        import os, signal, threading, warnings, abstract_api as ab
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        buffers = ab.context("numpy").buffers
        buffers.host_memory = buffers.host_memory._replace(threads=lambda: 3)
        f, x, going = ab.jit(lambda x: ab.sum(ab.exp(x))), ab.zeros(1 << 20), [True]
        f(x)
        busy = threading.Thread(target=lambda: [f(x) for _ in iter(lambda: going[0], False)])
        busy.start()
        for i in range(5):
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(f(x).item() != 1 << 20 or f(x[i:]).item() != (1 << 20) - i)
            print(os.waitpid(child, 0)[1], end="", flush=True)
        going[0] = False"""
    assert python("-c", program) == "00000"


def test_without_llvmlite_jit_runs_in_python(python):
    program = """if True:
        import sys, abstract_api as ab, abstract_native
        f = lambda n: ab.while_loop(lambda n: n != 0, lambda n: n - 1, n)
        ab.jit(lambda x: x + 1)(ab.ones(3))
        assert "llvmlite" not in sys.modules
        sys.modules["llvmlite"] = None
        print(ab.jit(f)(ab.asarray(2.0)).item(), abstract_native.explain(f, ab.asarray(2.0)))
        ab.jit(f, executor="native")(ab.asarray(2.0))"""
    output = python("-c", program, status=1)
    assert output.startswith("0.0 It stays in Python: llvmlite cannot be imported")
    assert 'UnsupportedError: executor="native" cannot be used: llvmlite' in output


@pytest.mark.parametrize(
    "machine",
    [
        Machine("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma,+f16c"),
        Machine("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx2,+fma,+f16c,+avx512bw"),
        Machine("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
        Machine("arm64-apple-darwin", "apple-m1", ""),
    ],
    ids=lambda machine: machine.cpu,
)
def test_the_code_compiles_for_other_processors(machine):
    from abstract_native._codegen import runtime
    from abstract_native._layout import Layout, c_strides
    from abstract_native._runtime import linker
    from abstract_native._target import NativeTarget

    def f(x, w, i):
        y = ab.scan(lambda x, w: (layer(x, ab.astype(w.T, ab.float32)), None), x, w)[0]
        return ab.linalg.solve(y[:4, :4], ab.erf(y[i, :4]) ** ab.sin(y[0, :4]))

    linker.llvm.initialize_all_targets()
    linker.llvm.initialize_all_asmprinters()
    function = ab.trace(
        f, ab.ones((500, 43)), ab.ones((2, 43, 43), dtype=ab.float16), ab.asarray(0)
    )
    target, strides = NativeTarget(ab.context("numpy")), list(map(c_strides, function.input_specs))
    code = Layout(ir.lower(function, target=target), target, strides, {}, machine).code
    text = linker.module_text(linker.reachable([code.symbol]))
    assert f"<{machine.vector_bytes // 4} x float> @llvm.fma" in text
    assert linker.object_code(text, machine)
    assert linker.object_code(
        linker.module_text(linker.reachable([runtime.entry(), runtime.worker(machine)])), machine
    )
