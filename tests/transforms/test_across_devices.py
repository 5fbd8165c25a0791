"""Functions that move tensors between devices, under jit, control flow, grad and vmap."""

import gc
import weakref

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab
from abstract_api.errors import BackendError, DonatedError, IndexingError, UnsupportedError

NEAR = ab.context("numpy")
FAR = NEAR.decomposing()  # A second eager context that needs no other package.
X, W = np.array([0.3, -0.7, 1.1]), np.array([0.5, -1.0, 2.0])


def layer(x, w):
    return ab.tanh(x.to_device(w.device) * w + 1).to_device(x.device) * x


def branch(x, w):
    return ab.cond(ab.sum(x) > 0, lambda: layer(x, w), lambda: 2 * x)


def scanned(x, w):
    def body(carry, row):
        here, there = carry
        return (layer(here, row), there + row * w), ab.sin(there)

    (here, there), ys = ab.scan(body, (x, w), ab.stack([w, w * w]), reverse=True)
    return here + (there + ab.sum(ys, axis=0)).to_device(x.device)


def looped(x, w):
    def body(carry):
        return carry[0] + 0.5, layer(carry[1], w), carry[2] * ab.cos(w)

    _, here, there = ab.while_loop(lambda carry: carry[0] < 1, body, (x[0], x, w))
    return here + there.to_device(x.device)


def nested(x, w):
    def body(i, y):
        there = y.to_device(w.device)
        return branch(ab.cond(there[0] > 0, ab.sin, lambda y: y * w, there).to_device(x.device), w)

    return ab.fori_loop(0, 2, body, x)


@ab.custom_jvp
def with_jvp(x, w):
    return layer(x, w)


with_jvp.defjvp(lambda primals, tangents: ab.jvp(layer, primals, tangents))

PROGRAMS = [ab.jit(layer), branch, scanned, looped, nested, ab.remat(layer), with_jvp]


def grad(f):
    return ab.grad(lambda x, w: ab.sum(f(x, w) ** 2), argnums=(0, 1))


def vmap(f):
    return lambda x, w: ab.vmap(f, in_axes=(0, None))(ab.stack([x, -x, 2 * x]), w)


def jvp(f):
    return lambda x, w: ab.jvp(f, (x, w), (x + 1, w - 1))[1]


TRANSFORMS = {
    "plain": lambda f: f,
    "jit": ab.jit,
    "grad": grad,
    "jvp": jvp,
    "vmap": vmap,
    "jit of grad": lambda f: ab.jit(grad(f)),
    "grad of jit": lambda f: grad(ab.jit(f)),
    "jit of grad of vmap": lambda f: ab.jit(grad(vmap(f))),
}


def tensors(far=FAR):
    return ab.asarray(X, device=NEAR), ab.asarray(W, device=far)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("f", PROGRAMS, ids=lambda f: f.__name__)
def test_a_program_on_two_devices_gives_what_it_does_on_one(f, name):
    g = TRANSFORMS[name](f)
    found = ab.tree.leaves(g(*tensors()))
    with ab.disable_jit():
        expected = ab.tree.leaves(g(*tensors(NEAR)))
    assert [y.device for y in found] == [NEAR, FAR][: len(found)]
    for y, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(y, wanted, rtol=1e-12)


def test_a_jitted_function_reads_weights_on_another_backend_at_each_call():
    x, w = tensors("torch:cpu")
    f = ab.jit(lambda x: (layer(x, w), ab.ones(2, device="torch:cpu"), x.to_device("torch:cpu")))
    for scale in (1, 3):
        y, ones, moved = f(x)
        np.testing.assert_allclose(y, np.tanh(X * W * scale + 1) * X)
        assert (y.device, ones.device, moved.device) == (NEAR, w.device, w.device)
        w *= 3


def test_the_devices_of_the_arguments_choose_the_trace():
    f, (x, w) = ab.jit(lambda a, b: (a + 1, b + 1)), tensors()
    for pair in [(x, x), (x, w), (w, x), (w, w)] * 2:
        assert [y.device for y in f(*pair)] == [y.device for y in pair]


def test_a_step_can_assign_to_and_donate_tensors_of_two_devices():
    def step(x, w):
        w -= ab.grad(lambda w: ab.sum(x.to_device(FAR) * w))(w)
        return x * 2

    x, w = tensors()
    assert ab.jit(step, donate_argnums=0)(x, w).tolist() == (2 * X).tolist()
    assert (w.device, w.tolist()) == (FAR, (W - X).tolist())
    with pytest.raises(DonatedError):
        x.tolist()


def test_one_trace_serves_symbolic_sizes():
    traced = []

    def f(x):
        traced.append(None)
        return ab.arange(x.shape[0], device=FAR) + ab.sum(x).to_device(FAR)

    f = ab.jit(f, specs=[ab.TensorSpec((None,), ab.int64)])
    assert [f(ab.arange(n)).tolist() for n in (2, 3)] == [[1, 2], [3, 4, 5]]
    assert len(traced) == 1


def test_only_what_must_cross_is_moved_and_each_device_gets_whole_stages():
    def staged(x, w):
        x.to_device(FAR) + 1
        a, b = ab.sin(x), ab.sin(w) * 2
        return ab.cos(a), ab.cos(b) + w.to_device(NEAR).to_device(FAR)

    def counts():
        compiled = ab.monitoring.read("compilations", function="staged")
        return np.array([compiled, ab.monitoring.read("bytes_moved")])

    x, w = tensors()
    f = ab.jit(staged)
    before = counts()
    f(x, w)
    first = counts()
    f(x, w)
    assert (first - before)[0] == 2
    assert (counts() - first).tolist() == [0, 2 * W.nbytes]


def test_prints_keep_their_order_and_unused_errors_are_raised(capsys):
    def f(x, w):
        for i in range(2):
            ab.debug_print("{} near {}", i, x[0])
            ab.cond(x[0] > 0, lambda: ab.debug_print("{} far {}", i, w[0]), lambda: None)  # noqa: B023
            ab.debug_print("{} far {}", i, w[1])
        return x

    ab.jit(f)(*tensors())
    lines = [f"{i} {text}" for i in range(2) for text in ("near 0.3", "far 0.5", "far -1.0")]
    assert capsys.readouterr().out.splitlines() == lines
    with pytest.raises(IndexingError, match="index 5"):
        ab.jit(lambda x, w, i: (w[i.to_device(FAR)], x)[1])(*tensors(), ab.asarray([5]))


def test_a_branch_not_taken_gives_no_nan_across_a_move():
    def f(x):
        root = ab.sqrt(x).to_device(FAR)
        return ab.cond(x > 0, lambda: root.to_device(NEAR), lambda: x)

    assert ab.jit(ab.grad(f))(ab.asarray(0.0)).item() == 1


def test_numbers_empty_loops_and_functions_without_inputs_land_on_the_right_device():
    x, w = tensors()
    y = ab.cond(x[0] < 0, lambda: w[0], lambda: 7.0)
    assert (y.device, y.item()) == (FAR, 7)
    _, ys = ab.scan(lambda carry, _: (carry, w), x, length=0)
    assert (ys.device, ys.shape) == (FAR, (0, 3))
    made = ab.remat(lambda x: ab.ones(2, device=FAR))
    assert ab.jit(lambda x: made(x) + 1)(x).device is FAR


def test_a_backends_own_array_keeps_its_device_in_a_function_without_tensor_arguments():
    native = torch.tensor(W)
    y = ab.jit(lambda a: ab.asarray(native) * a)(X)
    assert (y.device, y.tolist()) == ("torch:cpu", (W * X).tolist())


def test_a_function_without_tensor_arguments_can_move_to_the_default_device():
    x, w = tensors()
    for y in (
        ab.jit(lambda: (w * 2).to_device(NEAR) + x)(),
        ab.jit(lambda: ab.asarray(w * 2, device=NEAR) + x)(),
        ab.jit(lambda a: (ab.to_device(a, FAR) + w * 2).to_device(NEAR))(X),
        ab.cond(True, lambda: (w * 2).to_device(NEAR) + x, lambda: x),
    ):
        assert (y.device, y.tolist()) == (NEAR, (2 * W + X).tolist())


def test_arrays_and_new_tensors_can_meet_what_was_moved_to_the_default_device():
    x, w = tensors()

    def doubled():
        return (w * 2).to_device(NEAR) * ab.ones(3, dtype=ab.float64) * x

    for y in (
        ab.jit(lambda a: w.to_device(a.device) * (a + a))(X),
        ab.jit(lambda a: a * (w * 2).to_device(NEAR))(X),
        ab.jit(ab.grad(lambda a: ab.sum(w.to_device(NEAR) * a * a)))(X),
        ab.jit(doubled)(),
        ab.cond(False, doubled, doubled),
    ):
        assert y.device is NEAR
        np.testing.assert_allclose(y, 2 * W * X, rtol=1e-12)
    with pytest.raises(BackendError, match="do not mix"):
        ab.jit(lambda a: a * w + x)(X)


def test_a_number_in_a_carry_takes_the_device_of_its_successor():
    x, w = tensors()

    def total():
        return ab.fori_loop(0, 3, lambda i, c: c + w[i].to_device(NEAR) * x[i], 0.0)

    def count():
        return ab.while_loop(lambda c: c < 3, lambda c: c + w[2].to_device(NEAR), 0.0)

    for f, wanted in [(total, W @ X), (count, 4)]:
        for y in (f(), ab.jit(f)(), ab.jit(lambda _: f())(x)):  # noqa: B023
            assert (y.device, y.item()) == (NEAR, pytest.approx(wanted))


@pytest.mark.parametrize("wrap", [lambda f: f, ab.jit], ids=["eager", "jit"])
def test_gradients_on_two_devices_are_clipped_by_one_norm(wrap):
    norm = np.linalg.norm([*X, *W])
    assert wrap(ab.optim.global_norm)(tensors()).item() == pytest.approx(norm)
    dx, dw = wrap(ab.optim.clip_by_global_norm)(tensors(), 1.0)
    assert (dx.device, dw.device) == (NEAR, FAR)
    np.testing.assert_allclose([dx.tolist(), dw.tolist()], [X / norm, W / norm], rtol=1e-5)


@pytest.mark.parametrize("f", [branch, scanned, ab.jit(layer)], ids=lambda f: f.__name__)
def test_a_call_does_not_keep_its_tensors(f):
    x, w = (y + 0 for y in tensors())
    array = weakref.ref(w.handle.native)
    gc.disable()
    try:
        f(x, w)
        del w
        assert array() is None
    finally:
        gc.enable()


def test_custom_gradients_run_on_their_own_devices():
    @ab.custom_vjp
    def f(x, w):
        return x * w.to_device(NEAR)

    f.defvjp(lambda x, w: (f(x, w), w), lambda w, g: (g * 5, g.to_device(FAR) * w))
    for g in (ab.jit(f), lambda x, w: ab.vmap(f)(x, w)):
        dx, dw = ab.grad(lambda x, w: ab.sum(g(x, w)), argnums=(0, 1))(*tensors())  # noqa: B023
        assert (dx.tolist(), dw.tolist(), dw.device) == ([5, 5, 5], W.tolist(), FAR)


def test_tensors_of_two_devices_do_not_mix():
    x, w = tensors()
    for call in (lambda: ab.jit(ab.add)(x, w), lambda: ab.jit(lambda x: x + w)(x)):
        with pytest.raises(BackendError, match="to_device"):
            call()
    with pytest.raises(BackendError, match="branches must agree in device"):
        ab.cond(x[0] > 0, lambda: x, lambda: w)
    with pytest.raises(BackendError, match="carries must agree in device"):
        ab.scan(lambda carry, _: (carry.to_device(FAR), None), x, length=2)
    with pytest.raises(BackendError, match="carries must agree in device"):
        ab.while_loop(lambda carry: carry[0] > 9, lambda carry: w, x)


def test_what_has_to_stay_on_one_device_refuses_a_move():
    x, w = tensors()
    both = ab.parallel([NEAR, FAR])
    for call in (
        lambda: ab.trace(lambda x: x.to_device(FAR), x),
        lambda: ab.trace(layer, x, w),
        lambda: ab.trace(lambda x: ab.cond(x[0] > 0, lambda: layer(x, w), lambda: x), x),
        lambda: ab.trace(lambda x: ab.remat(lambda: ab.sum(x.to_device(FAR)))(), x),
        lambda: ab.jit(lambda x: x.to_device(both))(x),
        lambda: ab.jit(lambda x: x.to_device(FAR))(x.to_device(both)),
        lambda: ab.jit(layer, executor="python")(x, w),
    ):
        with pytest.raises(UnsupportedError, match="one device"):
            call()
