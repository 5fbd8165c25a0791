"""The constants of a model. Each is stored once, and copied only as the model is written."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, helper

from abstract_api.backend import DType, HostArray
from abstract_graph._onnx.export.expr import Expr, element_type

_LARGEST_KEY = 64
_SMALLEST_SPLIT = 16 << 20


class Constants:
    """Makes the tensors whose elements are known, and writes those that are read."""

    def __init__(self, make: Callable[[DType, HostArray], Expr]) -> None:
        self._make = make
        self._tensors: dict[object, Expr] = {}
        self._transposes: dict[Expr, tuple[Expr, tuple[int, ...]]] = {}
        """For a transpose, the constant that it is a view of, and the order of the axes."""

    def get(self, data: Any, dtype: DType) -> Expr:
        array = np.asarray(data, dtype.numpy)
        if array.nbytes <= _LARGEST_KEY:
            content = array.tobytes()
        else:
            content = hashlib.sha256(array.ravel().view(np.uint8).data).digest()
        key = dtype, array.shape, array.nbytes, content
        if key not in self._tensors:
            self._tensors[key] = self._make(dtype, array)
        return self._tensors[key]

    def transposed(self, x: Expr, axes: Sequence[int]) -> Expr:
        """A constant with its axes in another order."""
        base, earlier = self._transposes.get(x, (x, range(len(axes))))
        order = tuple(earlier[i] for i in axes)
        if list(order) == sorted(order):
            return base
        if (base, order) not in self._tensors:
            assert base.known is not None
            view = self._tensors[base, order] = self._make(x.dtype, base.known.transpose(order))
            self._transposes[view] = base, order
        return self._tensors[base, order]

    def write(self, graph: GraphProto, read: Collection[str]) -> None:
        """Add the constants of these names to a graph that has no nodes yet."""
        used = [x for x in self._tensors.values() if x.name in read]
        origins = {x: self._transposes.get(x, (x, ())) for x in used}
        layouts = Counter(base for base, _ in origins.values())
        # A weight that is read in two layouts, as a tied embedding is, is still stored once.
        stored = dict.fromkeys(
            x if layouts[base] == 1 else base for x, (base, _) in origins.items()
        )
        arrays = {x: x.known for x in stored if x.known is not None}
        total = sum(array.nbytes for array in arrays.values())
        # Protobuf holds a tensor twice while it takes it in. So the largest go first, and one that
        # is most of the model goes in halves, which a runtime joins as it loads them.
        for x, array in sorted(arrays.items(), key=lambda item: -item[1].nbytes):
            if array.nbytes > max(_SMALLEST_SPLIT, 0.8 * total):
                axis = int(np.argmax(array.shape))
                names = [self._make(x.dtype, array).name for _ in range(2)]
                for name, half in zip(names, np.array_split(array, 2, axis), strict=True):
                    _store(graph, name, x.dtype, half)
                graph.node.append(helper.make_node("Concat", names, [x.name], axis=axis))
            else:
                _store(graph, x.name, x.dtype, array)
        for x, (base, order) in origins.items():
            if x not in stored:
                graph.node.append(helper.make_node("Transpose", [base.name], [x.name], perm=order))


def _store(graph: GraphProto, name: str, dtype: DType, array: HostArray) -> None:
    tensor = graph.initializer.add(name=name, data_type=element_type(dtype), dims=array.shape)
    tensor.raw_data = (array if np.little_endian else array.byteswap()).tobytes()
