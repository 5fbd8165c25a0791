"""The errors that the library raises. Bad input gets the same one on every backend."""

from __future__ import annotations

__all__ = [
    "ArgumentError",
    "AxisError",
    "BackendError",
    "DTypeError",
    "DonatedError",
    "Error",
    "FormatError",
    "IndexingError",
    "NaNError",
    "PackedError",
    "RangeError",
    "RetraceWarning",
    "ShapeError",
    "TracingError",
    "UnsupportedError",
    "WaitError",
]


class Error(Exception):
    """The base of every error of the library."""


class ArgumentError(Error, TypeError, ValueError):
    """An argument, attribute or name is missing, unknown, repeated or of the wrong type."""


class ShapeError(Error, ValueError):
    """Shapes or axes do not fit the operation."""


class DTypeError(Error, TypeError):
    """A dtype does not fit the operation, or two dtypes have no common one."""


class IndexingError(Error, IndexError):
    """An index is malformed or out of range."""


class AxisError(ShapeError, IndexingError):
    """An axis is out of range."""


class RangeError(Error, OverflowError):
    """A Python number does not fit the dtype that it must take."""


class TracingError(Error, TypeError):
    """A traced value was read or used after its trace, or an eager context was asked to trace."""


class BackendError(Error):
    """A backend or device is unknown or unavailable, or two of them met in one operation."""


class PackedError(BackendError, TracingError):
    """A tensor of a parallel context was read as one value, which like a traced one it lacks."""


class DonatedError(Error, RuntimeError):
    """A tensor was used after it had been donated to a jitted function."""


class UnsupportedError(Error):
    """An op is unknown, or this backend or mode cannot do what was asked.

    Where a backend lacks a kernel, `op` and `dtype` name it. Where it lacks a dtype, `dtype` does.
    """

    def __init__(self, *args: object, op: str | None = None, dtype: str | None = None) -> None:
        super().__init__(*args)
        self.op, self.dtype = op, dtype


class NaNError(Error, FloatingPointError):
    """An op gave NaN under `ab.debug_nans()`."""


class FormatError(Error):
    """A file is not what it should be."""


class WaitError(Error, TimeoutError):
    """What was being waited for did not come in time."""


class RetraceWarning(UserWarning):
    """A jitted function keeps being traced again, which costs far more than running it."""
