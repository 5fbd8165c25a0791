"""An fx graph of ATen ops as plain data. `abstract_api.interop._aten.interpreter` has the form."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

import abstract_api as ab
from abstract_api.errors import UnsupportedError
from abstract_torch._interop.exporting.custom_functions import WITH_BACKWARD, backward_nodes
from abstract_torch._interop.exporting.sizes import SYMBOLIC, expression

_OF_MEMORY = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}
_IDLE = {"aten._assert_tensor_metadata.default"}
_LAYOUT_QUERIES = ("aten.sym_stride.", "aten.sym_storage_offset.", "aten.sym_is_contiguous.")
_STRIDED = {f"aten.as_strided{kind}.default" for kind in ("", "_copy", "_scatter")}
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
    return (
        (x.view(torch.int16) if x.dtype is torch.bfloat16 else x)
        .numpy(force=True)
        .view(dtype.numpy)
    )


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
    if name in _STRIDED and "scatter" not in name:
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


class GraphWriter:
    """Turns graphs into data, and collects their constants."""

    def __init__(self, function_of: Callable[[fx.Node], str | None]) -> None:
        """`function_of` names the `autograd.Function` without a backward that a node is from."""
        self.constants: list[Any] = []
        self._function_of = function_of

    def constant(self, name: str, x: torch.Tensor) -> Any:
        """Store a tensor, and give the argument that stands for it."""
        self.constants.append(host_array(name, x))
        return {"constant": len(self.constants) - 1}

    def graph(self, module: fx.GraphModule) -> Any:
        """The graph of `module`."""
        backward = backward_nodes(module.graph)
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        outputs: Any = module.graph.output_node().args[0]
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        body = [node for node in module.graph.nodes if node not in backward]
        return self._part(module, inputs, body, outputs)

    def _part(self, module: fx.GraphModule, inputs: Any, body: Any, outputs: Any) -> Any:
        known: dict[Any, Any] = {node: {"value": i} for i, node in enumerate(inputs)}
        nodes: list[Any] = []

        def known_or_held(x: Any) -> Any:
            if x in known:
                return known[x]
            held = operator.attrgetter(str(x.target))(module) if isinstance(x, fx.Node) else x
            if isinstance(held, fx.GraphModule):
                return {"graph": self.graph(held)}
            return self.constant("a constant", held)

        def plain(x: Any) -> Any:
            return x if isinstance(x, dict) else plain_argument(x, known_or_held)

        for node in body:
            for name, args, kwargs, dtypes in self._calls(module, node):
                named = {key: plain(x) for key, x in kwargs.items()}
                nodes.append([name, list(map(plain, args)), named, dtypes])
                known[node] = {"value": len(inputs) + len(nodes) - 1}
        return {"inputs": len(inputs), "nodes": nodes, "outputs": plain(outputs)}

    def _calls(self, module: fx.GraphModule, node: Any) -> Iterator[tuple[Any, ...]]:
        """The calls that compute a node. In a later one, the node is the result of the last."""
        name, result = op_name(node.target), node.meta.get("val")
        if node.op != "call_function" or name in _IDLE:
            return
        if name == WITH_BACKWARD:
            yield "autograd.with_backward", self._with_rule(module, *node.args), {}, None
            return
        if name == "higher_order.with_effects":
            # Nodes run in order, so the token that orders effects is not needed.
            op, results = node.args[1], list(result[1:])
            dtypes = dtypes_of(results if len(results) > 1 else next(iter(results), None))
            yield op_name(op), *full_call(op, node.args[2:], node.kwargs, None), dtypes
            yield "scalar.after_token", [node, len(results)], {}, None
            return
        args, kwargs = full_call(node.target, node.args, node.kwargs, result)
        if name.startswith(_LAYOUT_QUERIES):
            # Where data decides an offset, torch asserts that it is not negative.
            only_checked = all(u.target is operator.ge and u.args[1] == 0 for u in node.users)
            kwargs["in_torch"] = 0 if only_checked else result
        elif name in _STRIDED | _RESIZING:
            name = _with_layout(name, args, kwargs)
        yield name, args, kwargs, None if node.target is operator.getitem else dtypes_of(result)
        if (function := self._function_of(node)) and dtypes_of(result):
            outer = [x for x in node.all_input_nodes if self._function_of(x) != function]
            if inputs := [x for x in outer if torch.is_tensor(x.meta.get("val"))]:
                yield "autograd.without_backward", [function, node, *inputs], {}, None

    def _with_rule(self, module: fx.GraphModule, *marker: Any) -> list[Any]:
        """The marker's arguments, with a graph from residuals and cotangents to the gradients."""
        name, results, inputs, cotangents, gradients = marker
        if len(gradients) < len(inputs):
            return [name, results, inputs, [], None]
        backward, needed = backward_nodes(module.graph) - set(cotangents), set(gradients)
        for node in reversed(module.graph.nodes):
            if node in needed and node in backward:
                needed.update(node.all_input_nodes)
        ordered = [n for n in module.graph.nodes if n in needed and n.op != "get_attr"]
        residuals = [node for node in ordered if node not in backward and node not in cotangents]
        body = [node for node in ordered if node in backward]
        rule = self._part(module, [*residuals, *cotangents], body, gradients)
        return [name, results, inputs, residuals, {"graph": rule}]
