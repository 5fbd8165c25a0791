"""The tracing context, and the functions that it makes, with all their tools."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from abstract_api.backend import AbstractTensorHandle
from abstract_api.errors import ArgumentError, UnsupportedError
from abstract_graph._cutting import cut
from abstract_graph._display import notebook
from abstract_graph._display.dot import to_dot
from abstract_graph._display.text import text_lines
from abstract_graph._function import RecordedFunction
from abstract_graph._partial_run import PartialRun
from abstract_graph._recorder import Recorder


class GraphContext(Recorder):
    """What `ab.context("graph")` gives, and what `jit` traces into."""

    def finalize(
        self, outputs: Sequence[AbstractTensorHandle], name: str = "function"
    ) -> GraphFunction:
        self.check_open()
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"the name of a function is a non-empty str, not {name!r}")
        return GraphFunction(name, self.finish(outputs))


class GraphFunction(RecordedFunction):
    """A function that can be shown, cut, saved and exported."""

    def subfunction(self, feeds: Any, fetches: Any) -> GraphFunction:
        graph, names = cut(self.view, feeds, fetches)
        function = GraphFunction(f"{self.name}.part", graph)
        function.set_names(names)
        return function

    def partial_run(self) -> PartialRun:
        return PartialRun(self.view)

    def save(self, path: str | os.PathLike[str], /) -> None:
        from abstract_graph._files.saving import save  # zipfile and json are slow to import.

        save(self, path, GraphFunction)

    def to_bytes(self, *, flat: bool = False) -> bytes:
        from abstract_graph._files.saving import to_bytes

        return to_bytes(self, GraphFunction, flat)

    def to_onnx(
        self,
        *,
        opset: int = 18,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
    ) -> Any:
        try:
            import onnx  # noqa: F401
        except ImportError as error:
            raise UnsupportedError(
                "to_onnx needs the package onnx: `pip install onnx`, or install this package "
                "with its [onnx] extra"
            ) from error
        from abstract_graph._onnx.export.model import export

        return export(self, self.graph.equalities, opset, input_names, output_names)

    def to_dot(self) -> str:
        return to_dot(self)

    def __str__(self) -> str:
        return "\n".join(text_lines(self))

    def _repr_svg_(self) -> str | None:
        return notebook.picture(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(notebook.excerpt(self))
