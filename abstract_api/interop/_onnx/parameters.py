"""Which initializers are trained, which are only stored, and which are constants of the graph."""

from __future__ import annotations

from collections.abc import Collection

from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import as_dtype
from abstract_api.interop._onnx.folding import FOLDED
from abstract_api.interop._onnx.graph import Model, all_nodes
from abstract_api.interop._onnx.ops import OPS
from abstract_api.interop._onnx.values import MAX_FOLDED

_ALL = slice(None)
_QUANTIZED = {
    "ConvInteger": _ALL,
    "DequantizeLinear": _ALL,
    "MatMulInteger": _ALL,
    "QLinearConv": _ALL,
    "QLinearMatMul": _ALL,
    "QuantizeLinear": slice(1, None),
    "com.microsoft.DequantizeLinear": _ALL,
    "com.microsoft.QGemm": _ALL,
    "com.microsoft.QuantizeLinear": slice(1, None),
    **{name: _ALL for name in OPS if name.startswith("com.microsoft.QLinear")},
    "com.microsoft.DynamicQuantizeMatMul": slice(1, 4),
    "com.microsoft.MatMulIntegerToFloat": slice(0, 6),
    "com.microsoft.MatMulNBits": slice(1, 5),
}
_NOT_LEARNED = {
    **_QUANTIZED,
    "BatchNormalization": slice(3, 5),
    "Clip": slice(1, None),
    "Pow": slice(1, None),
    "RotaryEmbedding": slice(1, 3),
}
"""For each op, the inputs that training must leave alone."""


def sort_initializers(model: Model, narrow: Collection[str]) -> tuple[list[str], set[str]]:
    """The initializers that become leaves of the module, and those among them that are frozen."""
    fixed, quantized, scaled = set(narrow), set(narrow), set[str]()
    for node in all_nodes(model.graph):
        fixed.update(node.inputs[_NOT_LEARNED.get(node.op, slice(0))])
        quantized.update(node.inputs[_QUANTIZED.get(node.op, slice(0))])
        # Dynamic quantisation multiplies the input's scale by the weight's, in a plain Mul.
        if node.op == "DynamicQuantizeLinear":
            scaled.update(node.outputs[1:2])
        elif node.op == "Mul" and scaled.intersection(node.inputs):
            fixed.update(node.inputs)
    for node in reversed(list(all_nodes(model.graph))):
        if node.op in ("Identity", "Cast") and fixed.intersection(node.outputs):
            fixed.update(node.inputs)

    # A power is much quicker if its exponent is known.
    exponents = {x for n in all_nodes(model.graph) if n.op == "Pow" for x in n.inputs[1:]}
    scalars = {name for name, array in model.initializers.items() if not array.ndim}
    constants = _deciding_shapes(model) | (exponents & scalars)
    leaves, frozen = [], set()
    for name, array in model.initializers.items():
        dtype = as_dtype(array.dtype)
        is_float = dtype in dt.FLOATING
        is_data = name in quantized or dtype in (dt.int8, dt.uint8) or array.size > MAX_FOLDED
        if (is_float or is_data) and name not in constants:
            leaves.append(name)
            # Exporters store the literals of a program, such as a mask's -1e9, as scalars.
            if name in fixed or not is_float or name in scalars:
                frozen.add(name)
    return leaves, frozen


def _deciding_shapes(model: Model) -> set[str]:
    """The values that an op needs on the host, and that follow from constants and shapes alone."""
    arrays = model.initializers | model.constants
    static = {"", *(name for name, array in arrays.items() if array.size <= MAX_FOLDED)}
    nodes = list(all_nodes(model.graph))
    for node in nodes:
        reads = node.inputs[:1] if node.op == "CastLike" else node.inputs
        folds = node.op in FOLDED or node.op == "Identity"
        if node.op in ("Shape", "Size") or (folds and static.issuperset(reads)):
            static.update(node.outputs)
    needed: set[str] = set()
    for node in reversed(nodes):
        if node.op in OPS:
            wanted = OPS[node.op].static.keys() | (range(3) if node.op == "Range" else ())
            needed.update(x for i, x in enumerate(node.inputs) if i in wanted and x in static)
        if node.op not in ("Shape", "Size") and needed.intersection(node.outputs) - {""}:
            needed.update(node.inputs[:1] if node.op == "CastLike" else node.inputs)
    return needed
