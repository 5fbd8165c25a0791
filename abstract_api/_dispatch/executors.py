"""Executors: how a backend takes over the running of a whole graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from abstract_api._core.op_record import Signature
from abstract_api._core.specs import TensorSpec

if TYPE_CHECKING:
    from abstract_api._compiler.ir import Region, Step


@dataclass(frozen=True)
class Program:
    """An optimised graph for exact shapes, as a Python function over a backend's kernels."""

    name: str
    run: Callable[..., tuple[Any, ...]]
    """From native arrays to a tuple of them. It can be traced. It writes to no input."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    signatures: frozenset[Signature]
    """The uses of ops that it is made of."""
    donated: Mapping[int, int] = field(default_factory=dict)
    """For each input that is the executor's to write to, the result that it may hold.

    An executor that raises leaves them as they were.
    """
    region: Region = None  # type: ignore[assignment]
    """The same program in the IR, for an executor that generates code itself."""
    run_in_place: Callable[..., tuple[Any, ...]] = None  # type: ignore[assignment]
    """Like `run`, but it makes its updates of `donated` inputs in them, and so is called once."""


Executor = Callable[[Program], Callable[..., tuple[Any, ...]] | None]
"""Gives the function to call in place of `program.run`, or None to have it run as usual.

The functions of control flow are offered to it too, each when `run` first reaches it.
"""


class PartialExecutor:
    """An executor that `lacks` some steps. A graph that has one is split around it.

    Each run of other steps is then a program of its own, unless it is a single step. The rest runs
    as usual, and offers it the functions of its control flow.
    """

    def __init__(self, executor: Executor, lacks: Callable[[Step], bool]) -> None:
        self._executor = executor
        self.lacks = lacks

    def __call__(self, program: Program) -> Callable[..., tuple[Any, ...]] | None:
        return self._executor(program)
