"""Fourier transforms and complex numbers in exported models, against NumPy in double precision."""

import numpy as np
import pytest

import abstract_api as ab
from onnx_coverage import as_pairs, load

# Of the largest magnitude, as the manual says.
BOUNDS = {"float32": 3e-6, "float64": 1e-14}


def signal(*shape, dtype="float32"):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def assert_close(found, expected):
    expected = as_pairs(expected)
    assert found.shape == expected.shape
    assert abs(found - expected).max() <= BOUNDS[found.dtype.name] * abs(expected).max()


def transforms(xp, x, z):
    fft, n = xp.fft, x.shape[1]
    return fft.fft(z), fft.ifft(z, norm="ortho"), fft.rfft(x, norm="forward"), fft.irfft(z, n=n)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("lengths", [[1], [400], [1024], [1009], [20000], [1, 2, 7, 64, 1000]])
def test_transforms_of_any_length_are_accurate(lengths, dtype):
    shape = "rows", lengths[0] if len(lengths) == 1 else "n"
    specs = ab.TensorSpec(shape, dtype), ab.TensorSpec(shape, np.result_type(dtype, "complex64"))
    run = load(ab.trace(lambda x, z: transforms(ab, x, z), *specs).to_onnx())
    for n in lengths:
        x, y = signal(2, 2, n, dtype=dtype)
        z = x + 1j * y
        expected = transforms(np, x.astype(float), z.astype(complex))
        for pair in zip(run(x, as_pairs(z)), expected, strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("opset", [14, 17, 20])
@pytest.mark.parametrize(
    "code",
    [
        "xp.abs(xp.fft.rfft(x, axis=0)) ** 2",
        "xp.fft.irfft(xp.fft.rfft(x) * xp.conj(xp.fft.rfft(x[0])))",
        "xp.fft.irfftn(xp.fft.rfftn(x) / (2 + 1j), s=(4, 9), axes=(0, 1))",
        "xp.fft.fftshift(xp.fft.fftn(x)).T * xp.exp(1j * x.T)",
        "xp.fft.hfft(x) * xp.imag(xp.fft.ihfft(x, n=58))",
    ],
)
def test_spectra_can_be_computed_with(code, opset):
    x = signal(6, 16)
    model = ab.trace(lambda x: eval(code, {"xp": ab, "x": x}), x).to_onnx(opset=opset)
    assert_close(load(model)(x)[0], eval(code, {"xp": np, "x": x.astype(float)}))


@pytest.mark.parametrize("size", [64, 400])
def test_a_spectrogram_takes_any_number_of_samples(size):
    def f(x):
        return ab.abs(ab.stft(x, size, 16, window=ab.hann_window(size)))

    run = load(ab.trace(f, ab.TensorSpec(("samples",))).to_onnx())
    for x in signal(500), signal(777):
        padded = np.pad(x.astype(float), size // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, size)[::16]
        assert_close(run(x)[0], abs(np.fft.rfft(frames * np.hanning(size + 1)[:-1])).T)


def test_control_flow_carries_complex_numbers():
    def f(z):
        last, powers = ab.scan(lambda power, _: (power * z, power), z, ab.zeros(3))
        return ab.cond(ab.real(z[0]) > 0, lambda: powers / last, lambda: -powers)

    z = np.complex64([1 + 2j, -0.5j])
    (found,) = load(ab.trace(f, z).to_onnx())(as_pairs(z))
    assert_close(found, z.astype(complex) ** np.array([[-3], [-2], [-1]]))
