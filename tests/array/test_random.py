import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from scipy import special, stats

import abstract_api as ab
from abstract_api import random
from abstract_api.errors import ArgumentError, BackendError, DTypeError, RangeError, ShapeError
from abstract_api.random._quantiles import inverse_erf
from abstract_api.random._threefry import threefry

SEED, MANY = 2024, 20_000


@pytest.fixture
def key(device):
    return random.key(SEED)


@pytest.mark.parametrize(
    ("words", "counter", "expected"),
    [
        ([0, 0], [0, 0], [0x6B200159, 0x99BA4EFE]),
        ([0xFFFFFFFF] * 2, [0xFFFFFFFF] * 2, [0x1CB996FC, 0xBB002BE7]),
        ([0x13198A2E, 0x03707344], [0x243F6A88, 0x85A308D3], [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_the_known_answers_of_random123(words, counter, expected, device):
    words, counter = (ab.asarray(x, dtype=ab.uint32) for x in (words, counter))
    assert [x.item() for x in threefry(words, *counter)] == expected


# The expected values in the next three tests are from JAX 0.10, with x64 on where 64 bits are used.


@pytest.mark.parametrize(
    ("seed", "expected"),
    [
        (42, [0, 42]),
        (-1, [0, 2**32 - 1]),
        (-(2**31), [0, 2**31]),
        (2**40 + 3, [256, 3]),
        (-(2**40), [2**32 - 256, 0]),
        (2**64 - 1, [2**32 - 1, 2**32 - 1]),
    ],
)
def test_a_seed_gives_jaxs_key(seed, expected, device, mode):
    for given in (seed, np.array(seed)[()], ab.asarray(np.array(seed))):
        found = mode(random.key)(given)
        assert (found.tolist(), found.dtype, found.device) == (expected, ab.uint32, device)


JAX = {
    "split": (random.split, [[1982900149, 1742385569], [3049174127, 2820703232]]),
    "fold_in": (lambda k: random.fold_in(k, 7), [3896399097, 4206781431]),
    "fold_in a tensor": (lambda k: random.fold_in(k, ab.asarray(-1)), [3848415449, 2143230552]),
    "uint8": (lambda k: random.bits(k, (2, 2), ab.uint8), [[20, 111], [241, 6]]),
    "uint16": (lambda k: random.bits(k, 3, ab.uint16), [5652, 12399, 42225]),
    "uint32": (random.bits, 300553748),
    "uint64": (lambda k: random.bits(k, 2, ab.uint64), [8516491292930912673, 13096103158095053824]),
    "uniform": (lambda k: random.uniform(k, 2), [0.06997811794281006, 0.11569499969482422]),
    "bfloat16": (lambda k: random.uniform(k, 3, ab.bfloat16, 2.1, 9.4), [2.65625, 5.21875, 8.875]),
    "float16": (lambda k: random.uniform(k, 2, ab.float16, 2.1, 9.4), [2.7265625, 3.474609375]),
    "float32": (
        lambda k: random.uniform(k, 4, ab.float32, 2.1, 9.4),
        [2.610840082168579, 2.944573402404785, 8.29330825805664, 3.3592395782470703],
    ),
    "float64": (
        lambda k: random.uniform(k, 4, ab.float64, 2.1, 9.4),
        [5.470263402038596, 7.282570575711841, 5.744132522368258, 3.581916876022899],
    ),
    "bernoulli": (lambda k: random.bernoulli(k, 0.3, 8), [1, 1, 0, 1, 0, 0, 1, 1]),
    "int32": (lambda k: random.randint(k, 4, -5, 1000, ab.int32), [466, 884, 140, 869]),
    "int64": (lambda k: random.randint(k, 4, -5, 1000), [128, 201, 263, 572]),
    "permutation": (lambda k: random.permutation(k, 8), [7, 4, 1, 2, 3, 0, 6, 5]),
    "two sorts": (lambda k: random.permutation(k, 2000)[:4], [1732, 19, 820, 1160]),
    "categorical": (
        lambda k: random.categorical(k, [[0, 1], [1, 0], [0.5, 0.5]], 0, (3, 2)),
        [[1, 2], [1, 2], [2, 2]],
    ),
}


@pytest.mark.parametrize("name", JAX)
def test_a_draw_is_jaxs_eager_traced_and_batched(name, key):
    draw, expected = JAX[name]
    assert draw(key).tolist() == expected
    assert ab.jit(draw)(key).tolist() == expected
    other, same = ab.vmap(draw)(ab.stack([key + 1, key])).tolist()
    assert other != same == expected


def test_normal_draws_are_jaxs_but_for_rounding(key, mode):
    def draw(key):
        wide = random.normal(key, 2, ab.float64), random.truncated_normal(key, -1, 2, 2, ab.float64)
        return random.normal(key, 3), ab.concat(wide)

    narrow, wide = (x[0] for x in mode(ab.vmap(draw))(key[None]))
    np.testing.assert_allclose(narrow, [-1.4759539365, -1.1967858076, 1.0295886993], rtol=1e-6)
    expected = [-0.09620238559419282, 0.5532128768746903, 0.09183126472348567, 0.6427575247916647]
    np.testing.assert_allclose(wide, expected, rtol=1e-14)


def nearest(exact, kind):
    """A fraction rounded once."""
    guess = kind(float(exact))
    options = guess, np.nextafter(guess, kind("inf")), np.nextafter(guess, kind("-inf"))
    return min(options, key=lambda x: abs(Fraction(float(x)) - exact))


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize("bounds", [(2.1, 9.4), (-0.07, 0.07), (1e-30, 3), (-1e38, 2e38)])
def test_uniform_scales_with_one_rounding(bounds, kind, key):
    low, high = map(kind, bounds)
    span, start = Fraction(float(high - low)), Fraction(float(low))
    units = random.uniform(key, 300, kind).tolist()
    expected = [nearest(Fraction(u) * span + start, kind) for u in units]
    np.testing.assert_array_equal(random.uniform(key, 300, kind, *bounds), expected)


# Distributions


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda k: random.uniform(k, MANY, minval=-2, maxval=3), stats.uniform(-2, 5)),
        (lambda k: random.normal(k, MANY), stats.norm()),
        (lambda k: random.normal(k, MANY, ab.bfloat16), stats.norm()),
        (lambda k: random.truncated_normal(k, -2, 2, MANY, ab.float16), stats.truncnorm(-2, 2)),
        (lambda k: random.truncated_normal(k, 0, math.inf, MANY), stats.halfnorm()),
        (lambda k: random.truncated_normal(k, -31, -30, MANY), stats.truncnorm(-31, -30)),
    ],
)
def test_floats_have_their_distribution(draw, distribution, key):
    assert stats.kstest(np.asarray(draw(key)).astype(float), distribution.cdf).pvalue > 0.01


def test_related_keys_give_uncorrelated_draws(key):
    keys = ab.concat([random.split(key, 3), ab.vmap(random.key)(ab.arange(3))])
    draws = np.asarray(ab.vmap(lambda k: random.uniform(k, MANY))(keys))
    correlations = np.corrcoef([*draws, np.roll(draws[0], 1)]) - np.eye(7)
    assert np.abs(correlations).max() < 4 / math.sqrt(MANY)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_the_inverse_of_erf_is_accurate_out_to_the_last_float(kind, device):
    eps = np.finfo(kind).eps
    small = np.geomspace(eps / 2, 1, 500)[:-1]
    y = np.concatenate([[0], small, 1 - small, small - 1]).astype(kind)
    expected = special.erfinv(y.astype(float))
    np.testing.assert_allclose(inverse_erf(ab.asarray(y)), expected, rtol=4 * eps)


def test_16_bit_normals_reach_the_tails(key):
    assert ab.max(random.normal(key, MANY, ab.bfloat16)).item() > 3.5


@pytest.mark.parametrize(("dtype", "tolerance"), [(ab.float32, 1e-5), (ab.float64, 1e-13)])
def test_truncation_is_accurate_however_far_out(dtype, tolerance, key):
    lower = ab.asarray([-1, 1.5, 2, 2, 7.75, 10, 50, 1e4, -6], dtype=dtype)
    upper = ab.asarray([1, 3, 2.125, ab.inf, 9, 10.0078125, ab.inf, 2e4, -5], dtype=dtype)
    found = random.truncated_normal(key, lower, upper, (8, 9), dtype)
    units = random.uniform(key, (8, 9), dtype)
    assert ab.all((lower < found) & (found < upper))
    columns = (
        ab.broadcast_to(x, (8, 9)).reshape(-1).tolist() for x in (lower, upper, units, found)
    )
    with mpmath.workdps(40):
        for a, b, u, x in zip(*columns, strict=True):
            above = (1 - u) * mpmath.ncdf(-a) + u * mpmath.ncdf(-b)
            margin = tolerance * max(abs(x), 1)
            assert mpmath.ncdf(-x - margin) < above < mpmath.ncdf(-x + margin)


def test_truncation_with_odd_bounds(key):
    lower, upper = ab.asarray([1e30, 1, 2, -ab.inf]), ab.asarray([ab.inf, 1, 1, -1e30])
    found = random.truncated_normal(key, lower, upper)
    np.testing.assert_allclose(found, [1e30, 1, np.nan, -1e30], rtol=2e-7)
    halves = random.truncated_normal(key, 1, 1.03125, 100, ab.bfloat16)
    assert set(halves.tolist()) == {1.0078125, 1.015625, 1.0234375}


def test_draws_are_differentiable_by_their_bounds(key):
    lower, upper = (ab.asarray(x, dtype=ab.float64) for x in ([-1, 3, -10], [0.5, 4, -9]))
    ab.check_grads(lambda a, b: random.uniform(key, 3, ab.float64, a, b), (lower, upper), order=1)

    def draw(a, b):
        return random.truncated_normal(key, a, b, dtype=ab.float64)

    ab.check_grads(draw, (lower, upper), order=1)
    assert ab.all(ab.grad(lambda a: ab.sum(draw(a, math.inf)))(ab.abs(lower)) > 0)


def test_bernoulli_has_its_probability(key):
    p = ab.asarray([0, 2**-10, 0.25, 1], dtype=ab.bfloat16)
    counts = ab.sum(random.bernoulli(key, p, (MANY, 4)), axis=0).tolist()
    for count, chance in zip(counts, p.tolist(), strict=True):
        assert stats.binomtest(count, MANY, chance).pvalue > 0.01


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (ab.int64, -3, 3),
        (ab.int8, -128, 128),
        (ab.uint32, 0, 2**32),
        (ab.int64, -(2**63), 2**63),
        (ab.uint64, 0, 2**64),
        # Here one word, taken modulo the span, would favour the first third twofold.
        (ab.uint32, 0, 3 * 2**30),
        (ab.uint64, 2**62, 2**64),
        (ab.int64, -5, 2**40),
    ],
)
def test_integers_are_equally_likely(dtype, low, high, key):
    draws = random.randint(key, 4000, low, high, dtype)
    assert draws.dtype is dtype
    offsets = [x - low for x in draws.tolist()]
    assert 0 <= min(offsets) <= max(offsets) < high - low
    for cells in ([x * 2 // (high - low) for x in offsets], [x % 2 for x in offsets]):
        assert stats.chisquare(np.bincount(cells, minlength=2)).pvalue > 0.001


def test_a_wide_span_scales_128_bits_exactly(key):
    span = 2**64 - 12345
    upper, lower = (random.bits(k, 50, ab.uint64).tolist() for k in random.split(key))
    expected = [(a << 64 | b) * span >> 128 for a, b in zip(upper, lower, strict=True)]
    assert random.randint(key, 50, 0, span, ab.uint64).tolist() == expected


def test_tensor_bounds_of_randint_are_clipped_to_the_dtype(key, mode):
    low, high = ab.asarray([-9, 253, 7, 255]), ab.asarray([2, 999, 8, 400])
    draws = mode(random.randint)(key, (100, 4), low, high, ab.uint8)
    assert [set(x) for x in draws.T.tolist()] == [{0, 1}, {253, 254, 255}, {7}, {255}]


@pytest.mark.parametrize(("low", "high"), [(7, 3), (7, 7), (300, 400), (-9, 0)])
def test_tensor_bounds_that_leave_no_integer_raise(low, high, key, mode):
    with pytest.raises(ab.errors.IndexingError):
        mode(random.randint)(key, 2, ab.asarray([0, low]), ab.asarray([5, high]), ab.uint8)


def test_reversed_tensor_bounds_of_uniform_give_nan(key, mode):
    draws = mode(random.uniform)(key, 2, ab.float32, ab.asarray([3.0, 3]), ab.asarray([3.0, 1]))
    np.testing.assert_array_equal(draws, [3, np.nan])


@pytest.mark.parametrize(("dtype", "shift"), [(ab.float32, 0), (ab.bfloat16, 0), (ab.float32, 1e7)])
def test_categories_follow_the_softmax(dtype, shift, key):
    logits = ab.asarray([-ab.inf, 0, 2, 1, -4, -ab.inf], dtype=dtype) + shift
    counts = np.bincount(np.asarray(random.categorical(key, logits, shape=MANY)), minlength=6)
    assert counts[0] == counts[5] == 0
    assert stats.chisquare(counts[1:5], MANY * special.softmax([0, 2, 1, -4])).pvalue > 0.01


def test_infinite_logits_decide(key):
    logits = ab.asarray([[-ab.inf, -1e30], [1e30, ab.inf], [-ab.inf, -ab.inf]])
    assert random.categorical(key, logits).tolist() == [1, 1, 0]


def test_all_orders_are_equally_likely(key):
    draws = ab.vmap(lambda k: random.permutation(k, 4))(random.split(key, 2400)).tolist()
    counts = [draws.count(list(order)) for order in itertools.permutations(range(4))]
    assert sum(counts) == 2400
    assert stats.chisquare(counts).pvalue > 0.01


def test_permutation_moves_whole_slices(key):
    x = np.arange(16).reshape(2, 8)
    np.testing.assert_array_equal(random.permutation(key, x, -1), x[:, JAX["permutation"][1]])


# Shapes, devices and errors

SHAPED = {
    "split": random.split,
    "bits": lambda k, shape: random.bits(k, shape, ab.uint64),
    "uniform": lambda k, shape: random.uniform(k, shape, maxval=[1, 3]),
    "normal": random.normal,
    "truncated_normal": lambda k, shape: random.truncated_normal(k, 3, 4, shape),
    "bernoulli": lambda k, shape: random.bernoulli(k, ab.full(shape, 0.5, device=k.device)),
    "randint": lambda k, shape: random.randint(k, shape, 0, shape[0] + 1),
    "categorical": lambda k, shape: random.categorical(k, ab.zeros(shape, device=k.device)),
    "permutation": lambda k, shape: random.permutation(k, shape[0]),
}


@pytest.mark.parametrize("name", SHAPED)
def test_a_named_size_gives_the_eager_draw(name, monkeypatch):
    if (
        "normal" in name
    ):  # Machine code has its own logarithm. tests/native holds it to these draws.
        monkeypatch.setattr(ab.ImmediateContext, "executor_choosers", lambda self: {})
    key, draw = random.key(SEED), SHAPED[name]
    traced = ab.trace(lambda k, x: draw(k, x.shape), key, ab.TensorSpec(("n", 2)))
    for size in (0, 5, 1626):
        expected = draw(key, (size, 2))
        assert expected.shape[0] == size
        np.testing.assert_array_equal(traced(key, ab.zeros((size, 2))), expected, strict=True)


@pytest.mark.parametrize("name", SHAPED)
def test_a_draw_is_made_on_the_device_of_its_key(name):
    device = ab.context("torch:cpu")
    assert SHAPED[name](random.key(0, device), (3, 2)).device is device


def test_a_named_size_of_a_bound_is_checked_at_the_call(key):
    draw = ab.trace(lambda k, x: random.uniform(k, 2, maxval=x), key, ab.TensorSpec(("n",)))
    assert draw(key, ab.ones(2)).tolist() == JAX["uniform"][1]
    with pytest.raises(ShapeError):
        draw(key, ab.ones(3))


def test_a_key_can_be_carried_through_a_loop(key):
    def body(key, _):
        key, used = random.split(key)
        return key, used

    assert ab.scan(body, key, ab.zeros(2))[1][0].tolist() == JAX["split"][1][1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda k: random.normal(0), ArgumentError, r"normal: .*ab.random.key\(seed\), not 0"),
        (lambda k: random.bits(ab.asarray([0, 1])), DTypeError, r"not int64\[2\]"),
        (lambda k: random.split(random.split(k)), ShapeError, r"uint32\[2, 2\].*ab.vmap"),
        (lambda k: random.key(0.5), ArgumentError, "`seed` must be one integer, not 0.5"),
        (lambda k: random.key(True), ArgumentError, "not True"),
        (lambda k: random.key(ab.ones(())), DTypeError, "not of dtype float32"),
        (lambda k: random.key(k), ShapeError, r"not of shape \(2,\)"),
        (lambda k: random.key(2**64), RangeError, "does not fit in 64 bits"),
        (lambda k: random.fold_in(k, -1), RangeError, "not -1"),
        (lambda k: random.split(k, None), ArgumentError, "must be an int, not None"),
        (lambda k: random.bits(k, (2, -1)), ArgumentError, "`shape` cannot be negative"),
        (lambda k: random.uniform(k, 2, ab.int32), DTypeError, "float64, not int32"),
        (lambda k: random.uniform(k, minval=2), ArgumentError, "not 2 and 1.0"),
        (lambda k: random.uniform(k, 1, maxval=[1, 2]), ShapeError, "cannot broadcast"),
        (lambda k: random.truncated_normal(k, 1, 1), ArgumentError, "lower < upper"),
        (lambda k: random.bernoulli(k, 1.5), ArgumentError, "from 0 to 1, not 1.5"),
        (lambda k: random.bernoulli(k, ab.ones(2), ()), ShapeError, "cannot broadcast `p`"),
        (lambda k: random.bernoulli(k, ab.ones(2, device="torch:cpu")), BackendError, "key is on"),
        (lambda k: random.randint(k, (), 3, 3), ArgumentError, "minval < maxval"),
        (lambda k: random.randint(k, (), 0, 257, ab.uint8), RangeError, "257 is out of range"),
        (lambda k: random.randint(k, (), 0, 2.5), DTypeError, "`maxval` must be integers"),
        (lambda k: random.categorical(k, ab.zeros((2, 0))), ShapeError, "is empty"),
        (lambda k: random.permutation(k, 2.0), ArgumentError, "must be an int"),
        (lambda k: random.permutation(k, [1, 2], axis=1), ShapeError, "permutation: axis 1"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(random.key(0))


def test_uniform_refuses_bounds_that_its_dtype_cannot_hold(device):
    key = ab.random.key(0)
    for low, high in [(7e4, 8e4), (-8e4, -7e4), (6e4, 7e4), (ab.zeros((), dtype=ab.float16), 7e4)]:
        with pytest.raises(ab.errors.ArgumentError, match=r"0000\.0 is not a finite float16"):
            ab.random.uniform(key, 2, ab.float16, low, high)
    assert ab.random.uniform(key, 2, ab.float16, 65504, 65504).tolist() == [65504] * 2
