"""An fx graph of ATen ops as plain data. `abstract_api.interop._aten.interpreter` has the form."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

import abstract_api as ab
from abstract_api.errors import UnsupportedError
from abstract_torch._interop.exporting.gradients import custom_function_of
from abstract_torch._interop.exporting.sizes import SYMBOLIC, expression

_OF_MEMORY = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}
_IDLE = {"aten._assert_tensor_metadata.default"}
_LAYOUT_QUERIES = ("aten.sym_stride.", "aten.sym_storage_offset.", "aten.sym_is_contiguous.")
_STRIDED = {"aten.as_strided.default", "aten.as_strided_scatter.default"}
_RESIZING = {"aten.resize.default", "aten.resize_.default"}


def dtype_name(dtype: torch.dtype) -> str:
    """The name of our dtype for it."""
    name = str(dtype).removeprefix("torch.")
    if not isinstance(getattr(ab, name, None), ab.DType):
        raise UnsupportedError(
            f"from_torch_module: the model uses {dtype}, which ab has no dtype for"
        )
    return name


def host_array(name: str, x: torch.Tensor) -> Any:
    """A NumPy array of the values of `x`, which may share its memory."""
    if x.is_meta or x.layout is not torch.strided or type(x.data) is not torch.Tensor:
        raise UnsupportedError(
            f"from_torch_module: {name} is not a plain dense tensor with values. Load the weights "
            "of a model that is on the meta device, and convert sparse or quantised ones."
        )
    dtype = getattr(ab, dtype_name(x.dtype))
    x = x.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return (x.view(torch.int16) if x.dtype is torch.bfloat16 else x).numpy().view(dtype.numpy)


def op_name(target: Any) -> str:
    """Such as "aten.add.Tensor", "higher_order.cond", or "scalar.add" for one on numbers."""
    if hasattr(target, "_schema"):
        return str(target)
    if hasattr(target, "namespace"):
        return f"{target.namespace}.{target.name()}"
    return f"scalar.{getattr(target, '__name__', target)}".replace("._sym_", ".sym_")


def dtypes_of(result: Any) -> Any:
    """The dtype of a tensor, a list for several results, and None for anything else."""
    if isinstance(result, list | tuple):
        return list(map(dtypes_of, result))
    return dtype_name(result.dtype) if isinstance(result, torch.Tensor) else None


def full_call(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments as our functions take them: all the positional ones, and none about memory."""
    args, kwargs = list(args), dict(kwargs)
    declared = op._schema.arguments if hasattr(op, "_schema") else []
    for argument in declared[len(args) :]:
        if not argument.kwarg_only:
            args.append(kwargs.pop(argument.name, argument.default_value))
    if op_name(op).startswith("aten."):
        kwargs = {name: x for name, x in kwargs.items() if name not in _OF_MEMORY}
        if kwargs.get("generator", ...) is None:
            del kwargs["generator"]
        if any(a.name == "layout" and a.kwarg_only for a in declared):  # A factory.
            kwargs["dtype"] = result.dtype
    return args, kwargs


def memory_order(x: torch.Tensor) -> list[int] | None:
    """The axes of `x` from the outermost in memory, or None if it has gaps or overlaps."""
    strides = [s.node.hint if isinstance(s, SYMBOLIC) else s for s in x.stride()]
    if x.is_contiguous() or None in strides:
        return list(range(x.ndim)) if x.is_contiguous() else None
    order = sorted(range(x.ndim), key=lambda axis: -strides[axis])
    return order if x.permute(order).is_contiguous() else None


def _storage_of(node: Any) -> Any:
    """The node whose memory a view reads."""
    source = node.args[0] if node.target is operator.getitem else node
    is_view = getattr(source.target, "is_view", False) and "detach" not in str(source.target)
    if is_view and source.args[0].meta["val"].dtype is node.meta["val"].dtype:
        return _storage_of(source.args[0])
    return node


def _with_layout(name: str, args: list[Any], kwargs: dict[str, Any]) -> str:
    """Add what an op that reads memory must know of it. Gives the op, or a missing one."""
    offset = args[0].meta["val"].storage_offset()
    if name == "aten.as_strided.default":
        args[0] = _storage_of(args[0])
    stored = args[0].meta["val"]
    kwargs["order"] = memory_order(stored)
    if name in _STRIDED and args[-1] is None:
        args[-1] = offset - stored.storage_offset()
    elif expression(stored.storage_offset()) != 0:
        kwargs["order"] = None
    return name if kwargs["order"] is not None else f"{name.rpartition('.')[0]}_of_a_partial_view"


def plain_argument(x: Any, tensor: Callable[[Any], Any]) -> Any:
    """An argument as data, where `tensor` gives that of a node or a tensor."""
    if isinstance(x, fx.Node | torch.Tensor):
        return tensor(x)
    if isinstance(x, list | tuple):
        return [plain_argument(item, tensor) for item in x]
    if isinstance(x, torch.dtype):
        return {"dtype": dtype_name(x)}
    if isinstance(x, SYMBOLIC):
        return {"size": expression(x)}
    if isinstance(x, complex):
        return {"complex": [x.real, x.imag]}
    return x if isinstance(x, bool | int | float | str | None) else str(x)


def plain_graph(module: fx.GraphModule, constant: Callable[[str, torch.Tensor], Any]) -> Any:
    """The graph of `module`. `constant` stores a tensor, and gives the argument for it."""
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    known: dict[fx.Node, Any] = {node: {"value": i} for i, node in enumerate(inputs)}
    nodes: list[Any] = []

    def plain(x: Any) -> Any:
        return plain_argument(x, lambda y: known[y] if y in known else constant("a constant", y))

    def add(node: fx.Node, *parts: Any) -> None:
        known[node] = {"value": len(inputs) + len(nodes)}
        nodes.append(list(parts))

    for node in module.graph.nodes:
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(module)
            is_graph = isinstance(held, fx.GraphModule)
            known[node] = {"graph": plain_graph(held, constant)} if is_graph else plain(held)
        elif node.op == "call_function" and (name := op_name(node.target)) not in _IDLE:
            result = node.meta.get("val")
            args, kwargs = full_call(node.target, node.args, node.kwargs, result)
            if name.startswith(_LAYOUT_QUERIES):
                kwargs["in_torch"] = result
            elif name in _STRIDED | _RESIZING:
                name = _with_layout(name, args, kwargs)
            dtypes = None if node.target is operator.getitem else dtypes_of(result)
            add(node, name, plain(args), {key: plain(x) for key, x in kwargs.items()}, dtypes)
            is_float = isinstance(result, torch.Tensor) and result.dtype.is_floating_point
            if is_float and (function := custom_function_of(node)):
                leaves = any(custom_function_of(user) != function for user in node.users)
                if leaves:
                    add(node, "autograd.without_backward", [known[node], function], {}, None)
    outputs = module.graph.output_node().args[0]
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    return {"inputs": len(inputs), "nodes": nodes, "outputs": plain(outputs)}
