"""Ctrl-C, at each point where Python could act on it, leaves a whole state and no transform."""

import contextvars
import itertools
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import abstract_api as ab
from abstract_api._transforms.jit import signals
from abstract_api.backend.tracing import active, placement

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(autouse=True)
def default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


class Interrupter:
    """Sends a signal at the library's n-th call, or return from C, which is when handlers run."""

    def __init__(self, n, number=signal.SIGINT, where=lambda frame: True):
        self.left, self.number, self.where, self.has_sent = n, number, where, False

    def __call__(self, frame, event, arg):
        is_ours = frame.f_globals.get("__name__", "").startswith(("abstract_", "contextlib"))
        if event == "c_return" and arg.__name__ == "__enter__":
            return  # Python 3.14 reports it for `with lock:`, before it has undertaken to release.
        if event in ("call", "c_return") and is_ours and self.where(frame):
            self.left -= 1
            if self.left < 0:
                sys.setprofile(None)
                self.has_sent = True
                signal.raise_signal(self.number)


@pytest.fixture
def no_reminder(monkeypatch):
    """A handler that was put off then runs at the next step, however slow the machine is."""
    monkeypatch.setattr(signals, "_SECONDS_TO_ASSIGN", 30)


def elementwise(a, b, i):
    return a + 1, b + 1


def writes_and_reads(a, b, i):
    a = a.at[i].add(1)
    return a, b.at[i].set(a[i])


def loop(a, b, i):
    a = ab.scan(lambda a, j: (a.at[j].add(1), None), a, ab.arange(2))[0]
    return a, b + 1


@pytest.mark.parametrize("f", [elementwise, writes_and_reads, loop])
def test_an_interrupted_donating_loop_has_a_whole_state(device, no_reminder, f):
    step, i = ab.jit(f, donate_argnums=(0, 1)), ab.asarray(0)
    step(ab.zeros(10_000), ab.zeros(10_000), i)
    for n in itertools.count():
        a, b, steps, interrupter = ab.zeros(10_000) + 0, ab.zeros(10_000) + 0, 0, Interrupter(n)
        try:
            sys.setprofile(interrupter)
            for steps in (1, 2):  # noqa: B007
                a, b = step(a, b, i)
                sys.setprofile(None)
        except KeyboardInterrupt:
            assert a[0].item() == b[0].item() == steps - 1
        else:
            assert not interrupter.has_sent
            break
    assert n > 20


@pytest.mark.parametrize("f", [elementwise, writes_and_reads, loop])
def test_a_handler_that_returns_sees_a_whole_state_once(device, no_reminder, f):
    step, i, seen = ab.jit(f, donate_argnums=(0, 1)), ab.asarray(0), []
    step(ab.zeros(10_000), ab.zeros(10_000), i)
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append((np.asarray(a), np.asarray(b))))
    try:
        for n in itertools.count():
            a, b = ab.zeros(10_000) + 0, ab.zeros(10_000) + 0
            sys.setprofile(interrupter := Interrupter(n, signal.SIGTERM))
            for _ in range(2):
                a, b = step(a, b, i)
                sys.setprofile(None)
            if not interrupter.has_sent:
                break
            assert [(x[0], y[0]) for x, y in seen] in ([(0, 0)], [(1, 1)])
            assert (a[0].item(), b[0].item()) == (2, 2)
            seen.clear()
    finally:
        signal.signal(signal.SIGTERM, before)


def test_an_interrupt_in_the_last_step_still_comes_and_ends_a_wait():
    step, x = ab.jit(lambda x: x + 1, donate_argnums=0), ab.zeros(10_000) + 0
    x = step(x)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        sys.setprofile(Interrupter(0, where=lambda frame: frame.f_code.co_name == "_release"))
        x = step(x)
        time.sleep(60)
    assert x[0].item() == 2


def test_an_interrupt_in_the_last_step_lets_the_save_after_it_finish(tmp_path, no_reminder):
    step, x = ab.jit(lambda x: x + 1, donate_argnums=0), ab.zeros(10_000) + 0
    x = step(x)
    sys.setprofile(Interrupter(0, where=lambda frame: frame.f_code.co_name == "_release"))
    x = step(x)
    with pytest.raises(KeyboardInterrupt):
        ab.save(tmp_path, {"x": x})
    assert ab.load(tmp_path)["x"][0].item() == 2


@pytest.mark.parametrize("executor", [None, "python"])
def test_an_endless_loop_on_donated_tensors_can_be_interrupted(device, executor):
    spin = ab.jit(
        lambda x: ab.while_loop(lambda x: x[0] >= 0, lambda x: x + 1, x), None, 0, executor=executor
    )
    spin(ab.full(10_000, -1.0))
    x = ab.zeros(10_000) + 0
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        spin(x)
    assert not np.asarray(x).any()


LAYER = ab.nn.Linear(2, 2, key=ab.random.key(0, device="numpy"))
TRANSFORMED = {
    "grad": lambda x: ab.grad(ab.sum)(x),
    "vjp": lambda x: ab.vjp(ab.sin, x)[1](x),
    "jvp": lambda x: ab.jvp(ab.sin, (x,), (x,)),
    "vmap": lambda x: ab.vmap(ab.sin)(x),
    "jit": lambda x: ab.jit(ab.sin)(x),
    "trace": lambda x: ab.trace(ab.sin, x)(x),
    "infer_shapes": lambda x: ab.infer_shapes(ab.sin, x),
    "cond": lambda x: ab.cond(x[0] > 0, ab.sin, ab.cos, x),
    "scan": lambda x: ab.scan(lambda c, r: (c, r), 0, x),
    "while_loop": lambda x: ab.while_loop(lambda x: x[0] < 0, ab.sin, x),
    "remat": lambda x: ab.remat(ab.sin)(x),
    "module": LAYER,
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_no_transform_or_placement_is_left_behind(name):
    def opens_or_closes(frame):
        return frame.f_code.co_name in ("__enter__", "__exit__", "running", "trace")

    x = ab.ones(2, device="numpy")
    with ab.parallel(["numpy"]) as outer:
        for n in itertools.count():
            try:
                sys.setprofile(interrupter := Interrupter(n, where=opens_or_closes))
                TRANSFORMED[name](x)
            except KeyboardInterrupt:
                assert (active(), placement()) == (None, outer)
            finally:
                sys.setprofile(None)
            assert (active(), placement()) == (None, outer)
            if not interrupter.has_sent:
                break


@pytest.mark.parametrize("transform", [ab.jit, ab.grad, lambda f: lambda x: ab.trace(f, x)(x)])
def test_a_thread_that_inherits_the_variables_is_under_no_transform(transform):
    found = []

    def f(x):
        within = contextvars.copy_context().run
        thread = threading.Thread(target=within, args=[lambda: found.append(ab.ones(1).tolist())])
        thread.start()
        thread.join()
        return ab.sum(x)

    transform(f)(ab.ones(2))
    assert found == [[1]]


def test_a_thread_inherits_an_eager_placement_but_no_graph():
    with ThreadPoolExecutor(1) as pool, ab.parallel(["numpy"]) as outer, ab.context("graph"):
        assert pool.submit(contextvars.copy_context().run, placement).result() is outer
