"""An exported program as the document that `abstract_api.interop._aten.program` describes."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from abstract_api.errors import ArgumentError, UnsupportedError
from abstract_torch._interop.exporting import sizes, tracing
from abstract_torch._interop.exporting.custom_functions import tracing_backwards, unmarked_finder
from abstract_torch._interop.exporting.nodes import GraphWriter, dtypes_of, host_array
from abstract_torch._interop.exporting.trees import Leaf, mapped, plain_tree

_LITERAL = bool | int | float | str | None


class Exported(NamedTuple):
    """A model with nothing of torch's in it. Tied parameters are one array."""

    document: dict[str, Any]
    constants: list[Any]
    parameters: dict[str, Any]
    frozen: list[str]


def export_module(
    module: Any,
    args: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    *,
    known: Collection[str],
    supplied: Collection[str],
) -> Exported:
    """Export a module, or take a program, and decompose the ops that have no function."""
    if isinstance(module, torch.export.ExportedProgram):
        if not isinstance(args, Sequence) or args or kwargs or dynamic_shapes is not None:
            raise ArgumentError(
                "from_torch_module: an ExportedProgram has its example and its dynamic shapes "
                "already. Pass it alone."
            )
        _refuse_merged_inputs(module)
        reader = _Reader(module, tracing.decomposed(module, known, supplied), ())
        return reader.exported("ExportedProgram", _names_in(module), {}, None, False)
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(
            "from_torch_module: takes a torch.nn.Module or an ExportedProgram, not a "
            f"{type(module).__name__}"
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError(
            "from_torch_module: torch.export cannot trace TorchScript. Pass the module that it was "
            "made from, or export it to ONNX and use from_onnx."
        )
    if type(args) not in (tuple, list) or not isinstance(kwargs, Mapping | None):
        raise ArgumentError(
            "from_torch_module: args is a tuple and kwargs a mapping, as in (x,) and "
            f"{{'mask': mask}}, not a {type(args).__name__} and a {type(kwargs).__name__}"
        )
    with sizes.recording_branches() as branches, tracing_backwards() as marked:
        program = tracing.export(module, args, kwargs or {}, dynamic_shapes)
    declared = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    defaults = {p.name: p.default for p in declared if isinstance(p.default, _LITERAL)}
    tested = [
        sizes.expression(c) if was else ["sym_not", sizes.expression(c)] for c, was in branches
    ]
    reader = _Reader(program, tracing.decomposed(program, known, supplied), marked)
    return reader.exported(
        type(module).__name__, names, defaults, tested, _has_only_named_dims(dynamic_shapes)
    )


def _has_only_named_dims(dynamic_shapes: Any) -> bool:
    """Whether all ranges are the user's own, as those of `Dim.AUTO` and `Dim.DYNAMIC` are not."""
    found: list[Any] = []
    mapped(found.append, dynamic_shapes)
    return all(isinstance(dim, torch.export.Dim | int | None) for dim in found)


def _names_in(program: Any) -> list[str]:
    """The names of the positional arguments. A program does not know the order of the others."""
    spec = program.call_spec.in_spec
    args, _ = spec.unflatten([None] * spec.num_leaves)
    return list(program.module_call_graph[0].signature.forward_arg_names or [])[: len(args)]


def _refuse_merged_inputs(program: Any) -> None:
    found: list[Any] = []
    mapped(found.append, program.example_inputs)
    tensors = [id(x) for x in found if isinstance(x, torch.Tensor)]
    inputs = [n for n in program.graph.nodes if n.name in program.graph_signature.user_inputs]
    if len(set(tensors)) < len(tensors) and not all(node.users for node in inputs):
        raise UnsupportedError(
            "from_torch_module: the program was exported with one tensor for several arguments, "
            "and its graph reads only one of them. Pass the module, or export it with copies."
        )


class _Reader:
    def __init__(self, original: Any, program: Any, marked: Collection[type]) -> None:
        self._original, self._program = original, program
        self._writer = GraphWriter(unmarked_finder(marked))
        self._outputs = program.graph_signature.output_specs
        self._updated = {s.target for s in self._outputs if s.kind is not OutputKind.USER_OUTPUT}
        placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        self._inputs = list(zip(program.graph_signature.input_specs, placeholders, strict=True))
        self._user = [pair for pair in self._inputs if pair[0].kind is InputKind.USER_INPUT]
        self._leaves = [n for spec, n in self._user if not isinstance(spec.arg, ConstantArgument)]

    def exported(
        self,
        name: str,
        names: list[str],
        defaults: dict[str, Any],
        branches: list[Any] | None,
        exact_ranges: bool,
    ) -> Exported:
        state = dict(self._state())
        arrays = {_identity(x): host_array(name, x) for name, x in state.items()}
        inputs = [self._source(spec, node, state) for spec, node in self._inputs]
        sources = {
            spec.target or node.name: x
            for (spec, node), x in zip(self._inputs, inputs, strict=True)
        }
        results = [spec for spec in self._outputs if spec.kind is OutputKind.USER_OUTPUT]
        updates = self._outputs[: len(self._outputs) - len(results)]
        nodes = self._program.graph.output_node().args[0][len(updates) :]
        tree = self._program.call_spec.out_spec.unflatten(list(map(Leaf, range(len(results)))))
        graph = self._writer.graph(self._program.graph_module)
        tokens = sum(spec.kind is OutputKind.TOKEN for spec in updates)
        del graph["outputs"][:tokens]
        document = {
            "name": name,
            "graph": graph,
            "inputs": inputs,
            "updates": [self._updated_source(spec, sources) for spec in updates[tokens:]],
            "dtypes": {name: dtypes_of(x) for name, x in state.items()},
            "signature": {
                "positional": names,
                "defaults": defaults,
                **self._signature(names, branches, exact_ranges),
            },
            "results": plain_tree(tree),
            "result_dtypes": [dtypes_of(getattr(n, "meta", {}).get("val")) for n in nodes],
        }
        trained = set(self._program.graph_signature.parameters)
        return Exported(
            document,
            self._writer.constants,
            {name: arrays[_identity(x)] for name, x in state.items()},
            [name for name, x in state.items() if name not in trained or not x.requires_grad],
        )

    def _state(self) -> Iterator[tuple[str, torch.Tensor]]:
        """What becomes a parameter: the state dict, and whatever else a call updates."""
        held = {**self._program.constants, **self._original.state_dict}
        for spec, _ in self._inputs:
            is_saved = spec.kind is InputKind.PARAMETER or spec.persistent
            if spec.target and (is_saved or spec.target in self._updated):
                yield spec.target, held[spec.target]

    def _source(self, spec: Any, node: Any, state: Mapping[str, Any]) -> Any:
        if spec.kind is InputKind.USER_INPUT:
            if node in self._leaves:
                return {"leaf": self._leaves.index(node)}
            return spec.arg.value if isinstance(spec.arg.value, _LITERAL) else None
        if spec.kind is InputKind.TOKEN:
            return None
        if spec.target in state:
            return {"parameter": spec.target}
        if spec.kind not in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            raise UnsupportedError(
                f"from_torch_module: the graph has an input of the kind {spec.kind.name}, which "
                "only torch can run. Replace its script objects with modules."
            )
        return (
            self._writer.constant(spec.target, self._program.constants[spec.target])
            if node.users
            else None
        )

    @staticmethod
    def _updated_source(spec: Any, sources: Mapping[str, Any]) -> Any:
        if "MUTATION" not in spec.kind.name:
            raise UnsupportedError(
                f"from_torch_module: the graph has an output of the kind {spec.kind.name}. Export "
                "the forward pass alone."
            )
        return sources[spec.target]

    def _arguments(self, names: list[str], leaf: Any) -> dict[str, Any]:
        """The example by name, with `leaf(node)` for each leaf that is not fixed."""
        leaves = [leaf(n) if n in self._leaves else spec.arg.value for spec, n in self._user]
        args, kwargs = self._program.call_spec.in_spec.unflatten(leaves)
        extra = (f"args[{i}]" for i in range(len(names), len(args)))
        return {**dict(zip([*names, *extra], args, strict=False)), **kwargs}

    def _signature(self, names: list[str], branches: list[Any] | None, exact: bool) -> Any:
        values = [node.meta["val"] for node in self._leaves]
        shapes = [list(x.shape) if isinstance(x, torch.Tensor) else [x] for x in values]
        every = [size for shape in shapes for size in shape]
        free = set().union(*(sizes.symbols(sizes.expression(size)) for size in every))
        if branches is None:
            arguments = self._arguments(names, lambda node: node.meta["val"])
            branches = list(sizes.written_guards(self._original, arguments)) if free else []
        guards = [*sizes.guards(self._original, every, exact_ranges=exact), *branches]
        guards += _squeezes(self._program)
        example = self._arguments(names, lambda node: Leaf(self._leaves.index(node)))
        return {
            "example": {name: plain_tree(value) for name, value in example.items()},
            "leaves": [
                {"dtype": dtypes_of(x), "shape": list(map(sizes.expression, shape))}
                for x, shape in zip(values, shapes, strict=True)
            ],
            # The graph itself checks the sizes that depend on data.
            "guards": list(
                {str(g): g for g in guards if set() < sizes.symbols(g) <= free}.values()
            ),
        }


def _squeezes(program: Any) -> Iterator[Any]:
    """The graph keeps a dynamic axis that the model squeezes, so that axis must not be 1."""
    for node in program.graph.nodes:
        if str(node.target) in ("aten.squeeze.dim", "aten.squeeze.dims"):
            shape, dims = node.args[0].meta["val"].shape, node.args[1]
            for dim in ([dims] if isinstance(dims, int) else dims) if shape else []:
                yield ["ne", sizes.expression(shape[dim]), 1]


def _identity(x: torch.Tensor) -> Any:
    """The same for tied tensors, which a program from a file has as two views of one memory."""
    return (x.data_ptr(), x.shape, x.stride(), x.dtype) if x.numel() and not x.is_meta else id(x)
