"""The tensors of a model as NumPy arrays. Sizes are checked before anything is allocated."""

from __future__ import annotations

import os
import stat
from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from abstract_api._core.host import HostArray
from abstract_api.errors import FormatError, UnsupportedError
from abstract_api.interop._onnx.element_types import NAMES, NARROW, OURS
from abstract_api.interop._onnx.limits import MAX_SPARSE_ELEMENTS, declared_count

_FIELDS = {
    "float32": ("float_data", np.float32),
    "complex64": ("float_data", np.float32),
    "float64": ("double_data", np.float64),
    "complex128": ("double_data", np.float64),
    "int64": ("int64_data", np.int64),
    "uint32": ("uint64_data", np.uint32),
    "uint64": ("uint64_data", np.uint64),
}
"""Where a tensor without raw data keeps its values. Any other type has its bits in int32_data."""


def type_name(what: str, code: int) -> str:
    if code not in NAMES:
        raise FormatError(f"{what} has the unknown element type {code}")
    return NAMES[code]


class TensorReader:
    """Reads the tensors of the model at `path`, which is None if it is only in memory."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._spans: dict[tuple[Path, int, int], HostArray] = {}
        self._bytes_read: Counter[Path] = Counter()
        self._sparse_elements = 0

    def dense(self, tensor: onnx.TensorProto) -> HostArray:
        what = f"the tensor {tensor.name!r:.120}"
        name, shape = type_name(what, tensor.data_type), tuple(tensor.dims)
        count = declared_count(what, shape)
        if name == "string":
            _check_length(what, len(tensor.string_data), count, "strings")
            return np.array(list(tensor.string_data), object).reshape(shape)

        bits = NARROW[name].bits if name in NARROW else OURS[name].numpy.itemsize * 8
        size = -(-count * bits // 8)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = self._external(what, tensor, size)
        elif tensor.HasField("raw_data"):
            data = np.frombuffer(tensor.raw_data, np.uint8)
        else:
            field, kind = _FIELDS.get(name, ("int32_data", np.dtype(f"u{max(bits // 8, 1)}")))
            data = np.array(getattr(tensor, field)).astype(kind).view(np.uint8)
            if bits == 6:  # Unlike the other narrow types, these are not packed in that field.
                bits, size = 8, count
        _check_length(what, data.size, size, "bytes")

        if name in NARROW:
            if not hasattr(ml_dtypes, name):
                raise UnsupportedError(f"{what} is of {name}, which needs a newer ml_dtypes")
            data = _unpacked(data, bits)[:count].view(getattr(ml_dtypes, name))
        else:
            data = data != 0 if name == "bool" else data.view(OURS[name].numpy)
        return data.reshape(shape)

    def sparse(self, tensor: onnx.SparseTensorProto) -> HostArray:
        what, shape = f"the sparse tensor {tensor.values.name!r:.120}", tuple(tensor.dims)
        count = declared_count(what, shape)
        self._sparse_elements += count
        if self._sparse_elements > MAX_SPARSE_ELEMENTS:
            raise FormatError(
                f"{what} takes the sparse tensors past {MAX_SPARSE_ELEMENTS:,} elements, the limit"
            )
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        if (
            values.ndim != 1
            or indices.dtype != np.int64
            or indices.shape not in (values.shape, (len(values), len(shape)))
            or np.any((indices < 0) | (indices >= (count if indices.ndim == 1 else shape)))
        ):
            raise FormatError(f"the indices of {what} do not fit its values and its shape")
        result = np.zeros(count if indices.ndim == 1 else shape, values.dtype)
        result[indices if indices.ndim == 1 else tuple(indices.T)] = values
        return result.reshape(shape)

    def _external(self, what: str, tensor: onnx.TensorProto, size: int) -> HostArray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        path = self._located(what, location)
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
        except ValueError:
            raise FormatError(f"the offset or the length of {what} is not a number") from None
        _check_length(what, length, size, "bytes")
        if (path, offset, size) in self._spans:
            return self._spans[path, offset, size]
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise FormatError(f"the data of {what}, {location!r:.120}, is not a regular file")
            if not 0 <= offset <= status.st_size - size:
                raise FormatError(
                    f"{what} needs {size:,} bytes from offset {offset} of {location!r:.120}, "
                    f"which has {status.st_size:,}"
                )
            self._bytes_read[path] += size
            if self._bytes_read[path] > 2 * status.st_size:
                raise FormatError(f"tensors overlap to read {location!r:.120} more than twice over")
            data = np.fromfile(path, np.uint8, size, offset=offset)
        except OSError as error:
            raise FormatError(
                f"cannot read the data of {what}, {location!r:.120}: {error.strerror}"
            ) from None
        self._spans[path, offset, size] = data
        return data

    def _located(self, what: str, location: Any) -> Path:
        """The real path of a file of external data, which must be beside the model or below."""
        if self._path is None:
            raise FormatError(
                f"the data of {what} is in the file {location!r:.120}, and a model in memory has "
                "no folder. Pass the model's path, or load it with its external data."
            )
        if isinstance(location, str) and location and "\0" not in location:
            # Windows's rules know both kinds of slash, and drives.
            written = PureWindowsPath(location)
            folder = Path(os.path.realpath(os.path.dirname(self._path)))
            path = Path(os.path.realpath(folder / location))
            # In Hugging Face's cache, the model and its data are both links into one other folder.
            is_inside = path.is_relative_to(folder) or (
                path.parent == Path(os.path.realpath(self._path)).parent
            )
            if is_inside and not written.anchor and ".." not in written.parts:
                return path
        raise FormatError(f"the data of {what}, {location!r:.120}, is outside the model's folder")


def _check_length(what: str, found: int, needed: int, unit: str) -> None:
    if found != needed:
        raise FormatError(f"{what} has {found:,} {unit}, but its shape and type need {needed:,}")


def _unpacked(data: HostArray, bits: int) -> HostArray:
    """A byte for each run of `bits` bits. The first is in the lowest bits."""
    if 8 % bits == 0:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        return ((data[:, None] >> shifts) & np.uint8(2**bits - 1)).reshape(-1)
    runs = np.unpackbits(data, count=data.size * 8 // bits * bits, bitorder="little")
    return np.packbits(runs.reshape(-1, bits), axis=1, bitorder="little").reshape(-1)
