"""Discrete Fourier transforms: the standard's `fft` extension.

`n`, or `s` for several axes, is the number of points: the input is cut or padded with zeros to fit.
`norm` says which direction is divided by it, and "ortho" divides both by its root.
"""

from abstract_api._support.public_paths import export_all as _export_all
from abstract_api.fft._functions import (
    fft as fft,
    fftfreq as fftfreq,
    fftn as fftn,
    fftshift as fftshift,
    hfft as hfft,
    ifft as ifft,
    ifftn as ifftn,
    ifftshift as ifftshift,
    ihfft as ihfft,
    irfft as irfft,
    irfftn as irfftn,
    rfft as rfft,
    rfftfreq as rfftfreq,
    rfftn as rfftn,
)

_export_all(globals())
