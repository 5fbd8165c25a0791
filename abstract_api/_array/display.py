"""A tensor as text, and as HTML for a notebook."""

from __future__ import annotations

import textwrap

import numpy as np

from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.host import HostArray
from abstract_api._core.interfaces import AbstractTensorHandle
from abstract_api._dispatch.immediate import ImmediateTensorHandle
from abstract_api.errors import DonatedError, TracingError
from abstract_api.rtti import cast


def _parts(x: Tensor) -> tuple[AbstractTensorHandle, ...]:
    """The handles that hold its values. A traced or donated tensor has none."""
    try:
        return cast(x.handle.value("repr"), ImmediateTensorHandle).part_handles()
    except (TracingError, DonatedError):
        return ()


def _values(handle: AbstractTensorHandle) -> HostArray:
    array = np.asarray(handle)
    return array.astype(np.float32) if handle.dtype is dt.bfloat16 else array


def _shown(handle: AbstractTensorHandle) -> str:
    array = _values(handle)
    text = np.array2string(array, separator=", ", prefix="Tensor(")
    shape = f", shape={handle.shape}" if "..." in text or not array.size else ""
    return f"Tensor({text}{shape}, dtype={handle.dtype}, device={handle.device.name!r})"


def as_text(x: Tensor) -> str:
    """Its repr."""
    parts = _parts(x)
    if not parts:
        return f"Tensor(<{x.handle.describe()}>)"
    if parts[0].device is x.device:
        return _shown(parts[0])
    lines = "".join(f"{_shown(part)},\n" for part in parts)
    return f"Tensor(parts=[\n{textwrap.indent(lines, '    ')}])"


def as_html(x: Tensor) -> str:
    """A line with its spec, its device and the range of its values, above some of those."""
    from html import escape

    parts = _parts(x)
    if not parts or parts[0].device is not x.device:
        return f"<pre>{escape(as_text(x))}</pre>"
    array, facts = _values(parts[0]), [f"on {x.device.name}"]
    if array.size > 1 and x.dtype in dt.REAL:
        finite = array[np.isfinite(array)]
        facts += [f"from {finite.min():.4g} to {finite.max():.4g}"] if finite.size else []
        facts += [f"{array.size - finite.size:,} not finite"] * (finite.size < array.size)
    values = np.array2string(array, separator=", ", threshold=200, max_line_width=100)
    heading = f"<b>{escape(str(x.spec))}</b> {escape(', '.join(facts))}"
    return f"<details open><summary>{heading}</summary><pre>{escape(values)}</pre></details>"
