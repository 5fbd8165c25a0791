"""The functions and methods beyond the standard, against NumPy."""

import warnings

import numpy as np
import pytest
from optional_packages import torch
from under_transforms import assert_agrees, assert_trees_close

import abstract_api as ab
from abstract_api import errors

RNG = np.random.default_rng(0)
X, V, W = RNG.normal(size=(3, 4, 5)), RNG.normal(size=9), RNG.normal(size=4)
HOLED = np.where(RNG.random(X.shape) < 0.3, np.nan, X)
HOLED[0, 0] = np.nan
EDGES = np.array([0, -0.0, 1, 1 + 1e-6, np.inf, -np.inf, np.nan, 1e308])
IDS = np.array([2, 0, 2, 5, 0, 2, 1, 5, 5])
SMOOTH = [
    *(f"x.{name}(axis=1, keepdims=True)" for name in ["max", "min", "prod", "std", "var"]),
    *("x.std(ddof=1)", "x.clip(-0.5, 0.5)", "x.cumsum()", "x.cumsum(1)", "x.transpose()"),
    *("x.transpose(2, 0, 1)", "x.transpose((1, 0, 2))", "x.swapaxes(0, -1)", "x.flatten()"),
    *("x[:1, :, :1].squeeze()", "x[:1].squeeze(0)", "(x * (1 + 2j)).imag + x.real", "x.copy()"),
    *("m.median(x)", "m.median(x, (0, 2), keepdims=True)", "m.quantile(x, [[0, 0.3, 1]], 1)"),
    *(f"m.quantile(x, 0.4, -1, method={k!r})" for k in ["lower", "higher", "midpoint", "nearest"]),
    *("m.diag(v)", "m.diag(v, -2)", "m.diag(x[0], 1)", "m.kron(x[0], x)", "m.kron(v, w)"),
    *("m.cov(x[0])", "m.cov(v)", "m.cov(x[0], x[1], False, True)", "m.polyval(w, x)"),
    "m.cov(x[0], ddof=2, fweights=[1, 2, 3, 1, 1], aweights=[0.5, 1, 2, 1, 1])",
    *(f"m.convolve({a}, {mode!r})" for a in ("v, w", "w, v") for mode in ("full", "same", "valid")),
    "m.convolve(m.concat([x.flatten()] * 3), m.concat([v] * 8), 'same')",
    *("m.interp(x, m.sort(v), v * v)", "m.interp(x, m.sort(w), w, left=-9, right=9)"),
    *("m.interp(x * 3, v, v * v, period=2)", "m.linspace(v[0], v[1], 5)"),
    "m.linspace(w, 2 * w, 3, endpoint=False)",
]
OTHERS = [
    *("x.argmax(1)", "x.argmin()", "(x > 0).any(0)", "(x > 0).all(axis=(0, 1))"),
    *(
        f"m.nan{name}(h, -1)"
        for name in ["sum", "prod", "mean", "max", "min", "var", "std", "median"]
    ),
    *("m.nanvar(h, (0, 1), ddof=1, keepdims=True)", "m.nanquantile(h, [0.2, 0.9], 2)"),
    *(
        "m.nanargmax(h[1:].reshape(2, -1), 1)",
        "m.nanargmin(h)",
        "m.median(h, 0)",
        "m.nan_to_num(e)",
    ),
    *("m.nan_to_num(e, nan=1, posinf=2, neginf=3)", "m.isclose(e[:, None], e)"),
    *("m.isclose(e[:, None], e, 0, 0, True)", "m.allclose(x, x + 1e-9)", "m.allclose(x, x + 1e-3)"),
    *("m.histogram(x)", "m.histogram(x, 4, (-1, 1), True, x * x)", "m.histogram(v * 0, 3)"),
    *("m.histogram(i, [0, 1, 2, 5])", "m.convolve(i, i[:3])", "m.polyval([1, 2, 3], i)"),
    *("m.convolve(e[2:5], w)", "m.interp(e, [0, 1], [3, 4])", "m.interp(v, [1], [2])"),
]


def evaluated(code, module, *arrays):
    return eval(code, {"m": module, **dict(zip("xvwhei", arrays, strict=False))})


def by_numpy(code, *arrays):
    with warnings.catch_warnings(action="ignore"):
        return evaluated(code, np, *arrays)


@pytest.mark.parametrize("code", SMOOTH + OTHERS)
def test_it_is_as_in_numpy(code, device):
    arrays = (X, V, W) if code in SMOOTH else (X, V, W, HOLED, EDGES, IDS)
    with ab.default_dtype(ab.float64):
        assert_agrees(
            lambda *xs: evaluated(code, ab, *xs),
            by_numpy(code, *arrays),
            *arrays,
            smooth=code in SMOOTH,
        )


@pytest.mark.parametrize("code", SMOOTH)
def test_float32_stays_float32_whatever_the_default(code):
    arrays = [ab.asarray(x, dtype=ab.float32) for x in (X, V, W)]
    with ab.default_dtype(ab.float64):
        assert evaluated(code, ab, *arrays).dtype is ab.float32


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "max", "min", "var", "std", "median"])
def test_a_nan_that_is_left_out_leaves_the_gradient_finite(name):
    reduce = getattr(ab, f"nan{name}")
    slopes = ab.grad(reduce)(ab.asarray([1.0, np.nan, 4.0, 2.0]))
    expected = ab.grad(getattr(ab, name))(ab.asarray([1.0, 4.0, 2.0]))
    np.testing.assert_allclose(slopes, np.insert(expected, 1, 0), rtol=1e-6)


def test_numpy_s_functions_reach_the_methods():
    x = ab.asarray(X)
    for f in (np.max, np.argmin, np.std, np.cumsum, np.transpose, np.squeeze, np.real, np.any):
        np.testing.assert_allclose(f(x), f(X))
    assert (x.nbytes, ab.zeros(3, dtype=ab.bool).nbytes) == (X.nbytes, 3)


def test_quantiles_of_infinities_and_large_integers_apart():
    assert ab.median([1, np.inf, np.inf]).item() == np.inf
    assert ab.quantile([1, 2, np.inf], [0.5, 0.75]).tolist() == [2, np.inf]
    assert np.isnan(ab.median(ab.zeros(0)))
    assert not ab.isclose(2**60, 2**60 + 1, 0, 0)


@pytest.mark.parametrize("how", ["min", "multiply"])
@pytest.mark.parametrize("key", [(IDS % 3, IDS % 4 - 4), (slice(1, None),), (X > 0,), (1, IDS % 2)])
def test_updates_by_minimum_and_product(how, key, device):
    expected, values = X.copy(), RNG.normal(size=X[key].shape)
    {"min": np.minimum, "multiply": np.multiply}[how].at(expected, key, values)
    assert_agrees(lambda x, v: getattr(x.at[key], how)(v), expected, X, values)


def test_the_minimum_reaches_the_least_integer():
    assert ab.zeros(2, dtype=ab.int8).at[[0, 0]].min([-128, 3]).tolist() == [-128, 0]


def test_counts_and_segments(device):
    assert_trees_close(ab.bincount(IDS, V, 8), np.bincount(IDS, V, 8))
    assert_agrees(lambda i: ab.bincount(i, length=3), [np.bincount(IDS)[:3]], IDS, smooth=False)
    ids = np.where(IDS == 1, -1, IDS)
    for name, empty in {"sum": 0, "prod": 1, "mean": 0, "max": -np.inf, "min": np.inf}.items():
        f = getattr(ab, f"segment_{name}")
        expected = np.array([getattr(V[ids == i], name)() if i in ids else empty for i in range(4)])
        assert_agrees(lambda v, i: f(v, i, 4), expected, V, ids, smooth=np.isfinite(empty))  # noqa: B023
    assert ab.segment_sum(ab.ones((9, 2)), IDS).shape == (6, 2)


def test_nonzero_and_unique_of_a_fixed_size(device):
    mask = np.array([[0, 1, 0], [1, 0, 1]])
    assert_agrees(
        lambda x: ab.nonzero(x, size=4, fill_value=-1),
        list(np.array([[0, 1, 1, -1], [1, 0, 2, -1]])),
        mask,
        smooth=False,
    )
    assert_agrees(lambda x: ab.nonzero(x, size=1), list(np.array([[0], [1]])), mask, smooth=False)
    expected = list(np.array([[0, 1, 2, 5, 0], [2, 1, 3, 3, 0]]))
    assert_agrees(lambda i: ab.unique_counts(i, size=5), expected, IDS, smooth=False)
    assert ab.unique(ab.zeros(0), size=2, fill_value=7).tolist() == [7, 7]
    for x, axis in [(EDGES[[6, 2, 6, 4, 2]], None), (IDS.reshape(3, 3) % 2, 0), (IDS[None], 1)]:
        assert_trees_close(
            ab.unique(x, True, True, True, axis), np.unique(x, True, True, True, axis)
        )


def test_a_product_of_int8_is_added_up_in_int32(device, mode):
    a = ab.full((2, 300), -128, dtype=ab.int8)
    found = mode(lambda a: ab.matmul(a, a.T, dtype=ab.int32))(a)
    assert (found.dtype, found.tolist()) == (ab.int32, [[300 * 128**2] * 2] * 2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"center": False, "hop_length": 3},
        {"normalized": True, "onesided": False},
        {"win_length": 6, "pad_mode": "constant"},
    ],
)
def test_stft_and_its_inverse_are_torch_s(options, device):
    signal, window = RNG.normal(size=(2, 29)), np.hamming(options.get("win_length", 8))
    spectra = torch.stft(
        torch.tensor(signal), 8, window=torch.tensor(window), return_complex=True, **options
    )
    assert_agrees(lambda x, w: ab.stft(x, 8, window=w, **options), spectra.numpy(), signal, window)
    options = {name: value for name, value in options.items() if name != "pad_mode"}
    for length in (None, 20):
        expected = torch.istft(spectra, 8, window=torch.tensor(window), length=length, **options)
        found = ab.jit(ab.istft)(spectra.numpy(), 8, window=window, length=length, **options)
        assert_trees_close(found, expected.numpy())


@pytest.mark.parametrize("name", ["hann_window", "hamming_window", "blackman_window"])
def test_windows_are_torch_s(name):
    for length, periodic in [(0, True), (1, True), (8, True), (7, False)]:
        expected = getattr(torch, name)(length, periodic, dtype=torch.float64).numpy()
        assert_trees_close(getattr(ab, name)(length, periodic, dtype=ab.float64), expected)


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("ab.quantile(x, 50)", errors.ArgumentError, "from 0 to 1"),
        ("ab.interp(x, [1, 0], [0, 1])", errors.IndexingError, "must rise"),
        ("ab.bincount([1, -1])", errors.IndexingError, "negative"),
        ("ab.histogram([1, ab.nan])", errors.IndexingError, "finite"),
        ("ab.nanargmax([ab.nan])", errors.IndexingError, "all NaN"),
        ("ab.jit(ab.bincount)(ab.arange(3))", errors.TracingError, "`length`"),
        ("ab.jit(ab.unique)(x)", errors.TracingError, "size="),
        ("ab.segment_sum(x, [0])", errors.ShapeError, "first axes"),
        ("ab.istft(ab.stft(x.flatten(), 4, 5), 4, 5)", errors.IndexingError, "uncovered"),
        ("x.transpose(1, 2)", errors.ShapeError, r"swapaxes\(1, 2\)"),
        ("x.unsqueeze(0)", AttributeError, "ab.expand_dims"),
        ("x.detach()", AttributeError, "ab.stop_gradient"),
        ("ab.cat", AttributeError, "ab.concat"),
        ("ab.nn.BatchNorm2d", AttributeError, "nn.BatchNorm"),
        ("ab.optim.AdamW", AttributeError, "optim.adamw"),
        ("x.sum(dim=1, keepdim=True)", errors.ArgumentError, "`axis` and `keepdim` is `keepdims`"),
        ("ab.nn.softmax(x, dim=1)", errors.ArgumentError, "`axis`"),
        ("ab.median(x, dim=1)", errors.ArgumentError, "`axis`"),
    ],
)
def test_bad_input_is_named(code, error, words):
    with pytest.raises(error, match=words):
        eval(code, {"ab": ab, "x": ab.asarray(X)})


TIMES = 1_700_000_000 + np.arange(0, 600, 60)


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, t: xp.histogram(t, 5)[0],
        lambda xp, t: xp.histogram(t, t[::3])[0],
        lambda xp, t: xp.histogram(t, TIMES[::3].tolist())[0],
        lambda xp, t: xp.interp(t + 20, t, t % 7),
        lambda xp, t: xp.std(t),
        lambda xp, t: t.var(ddof=1),
        lambda xp, t: xp.nanstd(t),
        lambda xp, t: xp.cov(t, t % 7),
    ],
)
def test_large_integers_keep_their_digits(f, device, mode):
    np.testing.assert_allclose(mode(lambda t: f(ab, t))(ab.asarray(TIMES)), f(np, TIMES), 1e-6)


def test_corners_are_numpy_s():
    assert ab.cov(ab.full(3, 1.7e9)) == 0
    at, values = np.arange(0, 4.5, 0.5), np.array([np.inf, 1, -np.inf, -np.inf, np.inf])
    np.testing.assert_array_equal(ab.interp(at, at[::2], values), np.interp(at, at[::2], values))
    for start in -3, ab.asarray(-3):
        assert (
            ab.linspace(start, 7, 5, dtype=ab.int64).tolist()
            == np.linspace(-3, 7, 5, dtype=int).tolist()
        )
    with pytest.raises(ab.errors.DTypeError, match="float32 as int32"):
        ab.matmul(ab.ones((1, 1)), ab.ones((1, 1)), dtype=ab.int32)


@pytest.mark.parametrize("executor", ["python", "native"])
@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: ab.bincount(x, length=3), "an element is negative"),
        (lambda x: ab.interp(x, x, x), "must rise"),
        (lambda x: ab.quantile(x, x), "from 0 to 1"),
        (lambda x: x[(i := x[1]) : i + 2], "differ in sign"),
    ],
)
def test_a_compiled_check_names_its_fault(f, message, executor, device):
    with pytest.raises(ab.errors.IndexingError, match=message):
        ab.jit(f, executor=executor)(ab.asarray([2, -1]))
