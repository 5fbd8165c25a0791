"""debug_print and disable_jit."""

import numpy as np
import pytest

import abstract_api as ab

pytestmark = pytest.mark.usefixtures("device")


def test_a_print_shows_the_values_of_each_call(mode, capsys):
    @mode
    def f(x):
        ab.debug_print("first {{}} {0} {1!r} {name}", x, "{0}", name={"half": x / 2})
        ab.debug_print("second {:.2f} {:>3}", x, ab.argmax(x))
        ab.debug_print("third")

    f(ab.asarray([1.0, 3.0]))
    f(ab.asarray([5.0, 0.0]))
    assert capsys.readouterr().out.splitlines() == [
        "first {} [1. 3.] '{0}' {'half': [0.5 1.5]}",
        "second [1.00 3.00]   1",
        "third",
        "first {} [5. 0.] '{0}' {'half': [2.5 0. ]}",
        "second [5.00 0.00]   0",
        "third",
    ]


def noisy(x):
    ab.debug_print("{}", x)
    return x * x


@pytest.mark.parametrize(
    "f",
    [
        ab.jit(noisy),
        ab.remat(ab.remat(noisy)),
        lambda x: ab.cond(x > 0, noisy, lambda x: noisy(-x), x),
        lambda x: ab.scan(lambda c, _: (ab.cond(c > 0, noisy, noisy, c), None), x, length=1)[0],
        lambda x: ab.jit(lambda x: (noisy(x), x + 1))(x)[0],
    ],
)
def test_derivatives_print_once_although_they_compute_again(f, mode, capsys):
    x = ab.asarray(3.0)
    assert mode(ab.grad(ab.grad(f)))(x).item() == 2
    assert mode(lambda x: ab.jvp(f, (x,), (x,))[1])(x).item() == 18
    assert capsys.readouterr().out.split() == ["3.0", "3.0"]


def test_a_print_in_a_custom_backward_pass_shows(mode, capsys):
    spy = ab.custom_vjp(lambda x: x)
    spy.defvjp(lambda x: (x, None), lambda _, g: (ab.debug_print("back {}", g) or g,))
    mode(ab.grad(ab.remat(lambda x: noisy(spy(x)))))(ab.asarray(3.0))
    assert capsys.readouterr().out == "3.0\nback 6.0\n"


def test_under_vmap_only_the_lanes_that_are_there_print(mode, capsys):
    def down(n):
        def step(i):
            ab.cond(i % 2 == 1, lambda: ab.debug_print("{}:{}", n, i), lambda: None)
            return i - 1

        return ab.while_loop(lambda i: i > 0, step, n)

    mode(ab.vmap(ab.vmap(down)))(ab.asarray([[0, 3], [2, 0]]))
    assert capsys.readouterr().out.split() == ["3:3", "2:1", "3:1"]


def test_a_symbolic_size_is_printed_as_a_number(capsys):
    ab.trace(lambda x: ab.debug_print("{}", x.shape), ab.TensorSpec(("n", 2)))(ab.ones((3, 2)))
    assert capsys.readouterr().out == "(3, 2)\n"


@pytest.mark.parametrize("fmt", ["{} {}", "{", "{x}", "{:d}", "{0.missing}", None])
def test_a_bad_format_is_refused_at_once(fmt):
    with pytest.raises(ab.errors.ArgumentError, match="format"):
        ab.trace(lambda x: ab.debug_print(fmt, x), ab.ones(2))


def test_with_jit_disabled_every_tensor_has_a_value():
    seen = []

    def look(x):
        seen.append(x.item())
        return x + 1

    @ab.jit
    def f(x):
        x = ab.cond(x > 0, ab.remat(look), lambda x: 1 / 0, x)
        x = ab.while_loop(lambda x: x < 4, look, x)
        return ab.scan(lambda c, _: (look(c), None), x, length=2)[0]

    with ab.disable_jit():
        assert [y.item() for y in ab.value_and_grad(f)(1.0)] == [6, 1]
        assert seen == [1, 2, 3, 4, 5]
        traced = ab.trace(lambda x: ab.scan(lambda c, a: (c + a, c), 0.0, x), ab.TensorSpec(("n",)))
        assert traced(ab.ones(2))[0].item() == 2
        with ab.disable_jit(False), pytest.raises(ab.errors.TracingError):
            f(ab.ones(()))
    with pytest.raises(ab.errors.TracingError):
        f(ab.ones(()))


def test_with_jit_disabled_a_step_prints_once(capsys):
    with ab.disable_jit():
        ab.scan(lambda c, x: (c + noisy(x), None), 0, ab.asarray([1.0, 2.0]))
    assert capsys.readouterr().out.split() == ["1.0", "2.0"]


def test_debug_nans_looks_into_loops_and_lanes():
    def step(c, x):
        return ab.cond(x > 0, ab.log, ab.sqrt, x), None

    f = ab.jit(ab.vmap(lambda xs: ab.scan(step, 0.0, xs)[0]))
    with ab.debug_nans():
        assert f(np.array([[1, 0], [0, 1]], "f4")).tolist() == [0, 0]
        with pytest.raises(ab.errors.NaNError, match=r"^sqrt.*test_debugging\.py"):
            f(np.array([[1, 0], [-1, 1]], "f4"))


def test_compare_refuses_a_tolerance_that_nothing_could_exceed():
    with pytest.raises(ab.errors.ArgumentError, match="rtol"):
        ab.compare(ab.exp, ab.ones(2), on=["numpy", "numpy"], rtol=float("nan"))
