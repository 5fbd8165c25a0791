"""Discrete Fourier transforms: the standard's `fft` extension.

`n`, or `s` for several axes, is the number of points: the input is cut or padded with zeros to fit.
`norm` says which direction is divided by it, and "ortho" divides both by its root.
"""

from abstract_api._support.public_paths import publish as _publish
from abstract_api.fft._functions import (
    fft,
    fftfreq,
    fftn,
    fftshift,
    hfft,
    ifft,
    ifftn,
    ifftshift,
    ihfft,
    irfft,
    irfftn,
    rfft,
    rfftfreq,
    rfftn,
)

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]
_publish(__name__, globals())
