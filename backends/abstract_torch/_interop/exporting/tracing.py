"""Runs torch.export on a module, and decomposes the ops that the importer lacks."""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from abstract_api.errors import Error, UnsupportedError
from abstract_torch._interop.exporting.attributes import assignments, refuse_carried_state
from abstract_torch._interop.exporting.no_grad import (
    detaching_no_grad,
    inference_as_no_grad,
    refuse_writes_through_detach,
)
from abstract_torch._interop.exporting.nodes import op_name
from abstract_torch._interop.exporting.trees import (
    cache_with,
    example_leaf,
    is_cache,
    mapped,
    plain_result,
)


@contextlib.contextmanager
def _exporting(step: str, remedy: str) -> Iterator[None]:
    """Gradients are on, or the graph would not say where the model turns them off."""
    try:
        with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
            # These are about torch's own code, and no caller can act on them.
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.filterwarnings(
                "ignore", r"(?s)The tensor attributes? .* assigned during export"
            )
            warnings.filterwarnings(
                "ignore", r"The \.grad attribute of a Tensor that is not a leaf"
            )
            yield
    except Error:
        raise
    except Exception as error:
        cause = "\n".join(str(error).strip().splitlines()[:12])
        raise UnsupportedError(
            f"from_torch_module: torch.export could not {step}. {remedy} torch says:\n"
            f"{type(error).__name__}: {cause:.2000}"
        ) from error


@contextlib.contextmanager
def _data_as_detach() -> Iterator[None]:
    """The export fails on `x.data`. It misses `x.data = y`, and would go on with the old `x`."""
    cls: Any = torch.Tensor
    inherited, thread = cls.data, threading.get_ident()

    def is_the_models() -> bool:
        package = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
        return package != "torch" and threading.get_ident() == thread

    def read(x: torch.Tensor) -> Any:
        return x.detach() if is_the_models() else inherited.__get__(x)

    def assign(x: torch.Tensor, value: torch.Tensor) -> None:
        if is_the_models():
            raise UnsupportedError(
                "from_torch_module: the model assigns to a tensor's .data, which torch.export "
                "does not record. Use copy_ under torch.no_grad()."
            )
        inherited.__set__(x, value)

    cls.data = property(read, assign)
    try:
        yield
    finally:
        del cls.data


def export(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> Any:
    """The `ExportedProgram` of a call, in which a cache is a tree of tensors."""

    def restore(example: Any, value: Any) -> Any:
        return cache_with(example, value) if is_cache(example) else value

    def with_caches(_: Any, traced: Any, named: Any) -> Any:
        positional = tuple(map(restore, args, traced))
        return positional, {name: restore(kwargs[name], x) for name, x in named.items()}

    remedy = (
        "The example must be a call that works, and the model may not branch on a tensor's values "
        "but by torch.cond, nor fix a size that dynamic_shapes frees."
    )
    with (
        module.register_forward_pre_hook(with_caches, with_kwargs=True, prepend=True),
        module.register_forward_hook(lambda _, __, result: plain_result(result)),
        _exporting(f"trace the {type(module).__name__}", remedy),
    ):
        example = mapped(example_leaf, (tuple(args), dict(kwargs)))
        with assignments(module) as changed, inference_as_no_grad(), _data_as_detach():
            program = torch.export.export(
                module, *example, dynamic_shapes=dynamic_shapes, strict=False
            )
        if changed:
            refuse_carried_state(module, example, changed)
    return program


def ops_in(program: Any) -> set[Any]:
    """The targets of its nodes, in subgraphs too."""
    graphs = [m.graph for m in program.graph_module.modules() if isinstance(m, fx.GraphModule)]
    return {node.target for graph in graphs for node in graph.nodes if node.op == "call_function"}


def decompositions(known: Collection[str], supplied: Collection[str] = ()) -> dict[Any, Any]:
    """torch's decompositions of the ops that there is no function for."""
    table = torch.export.default_decompositions().materialize()
    return {op: f for op, f in table.items() if str(op) not in known and not _is_in(op, supplied)}


def _is_in(op: Any, supplied: Collection[str]) -> bool:
    return op_name(op) in supplied or op_name(op).rpartition(".")[0] in supplied


def decomposed(program: Any, known: Collection[str], supplied: Collection[str]) -> Any:
    """A program that writes to nothing, and has only these ops if torch can manage that."""
    refuse_writes_through_detach(program)
    remedy = "Change what it names in the model."
    with _exporting("decompose the graph", remedy), detaching_no_grad(program.graph_module):
        result = program.run_decompositions(decompositions(known, supplied))
    if lost := [op_name(op) for op in ops_in(program) - ops_in(result) if _is_in(op, supplied)]:
        raise UnsupportedError(
            f"from_torch_module: torch always rewrites {', '.join(sorted(lost))}, so the function "
            "in ops would not be called. Supply the ops that it becomes."
        )
    return result
