"""Samples: an expression, its inputs, and what it must give."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import abstract_api as ab
from abstract_api.backend import OPS, DType, HostArray, dtypes as dt
from abstract_conformance._exact import exact


def run(name: str, *inputs: ab.Tensor, **attrs: Any) -> ab.Tensor:
    """Run an op by its name. Samples use this for ops that have no function of their own."""
    operation = (inputs[0].device if inputs else ab.zeros(()).device).create_operation(name)
    operation.add_input_list([x.handle for x in inputs])
    for key, value in attrs.items():
        operation.set_attr(key, value)
    return ab.Tensor(operation.execute()[0])


@dataclass(frozen=True, eq=False)
class Sample:
    """One case. `code` is an expression in `ab`, `run`, `inf`, `nan` and the inputs' names."""

    code: str
    inputs: Mapping[str, HostArray]
    reference: Any
    """An exception class, or a function of the inputs as arrays of Python numbers."""
    dtype: DType | None = None
    """The dtype of the result."""
    _: KW_ONLY
    ulps: float = 0
    """The tolerance, in units in the last place of the expected value."""
    scale: float = 0
    """Where terms cancel: the tolerance is taken at this magnitude, if it is the greater."""
    signed_zeros: bool = True
    smooth: bool = False
    """Whether the expression is differentiable around these inputs."""
    symbolic: bool = True
    """Whether it can be traced without knowing the sizes."""

    @property
    def raises(self) -> type[Exception] | None:
        """The error that the expression must raise."""
        return self.reference if isinstance(self.reference, type) else None

    @functools.cached_property
    def function(self) -> Callable[..., ab.Tensor]:
        """The expression, as a function of the inputs."""
        scope = {"ab": ab, "run": run, "inf": ab.inf, "nan": ab.nan}
        return eval(f"lambda {', '.join(self.inputs)}: {self.code}", scope)  # type: ignore[no-any-return]

    @functools.cached_property
    def expected(self) -> HostArray:
        """The exact result."""
        return exact(self.reference(*map(exact, self.inputs.values())))

    def snippet(self, backend: str) -> str:
        """A program that evaluates the expression."""
        lines = ["from math import inf, nan", "import abstract_api as ab"]
        if "run(" in self.code:
            lines.append("from abstract_conformance._samples import run")
        lines.append(f"with ab.context({backend!r}):")
        for name, array in self.inputs.items():
            data = f"ab.asarray({exact(array).ravel().tolist()}, dtype=ab.{array.dtype.name})"
            lines.append(f"    {name} = {data}.reshape({array.shape})")
        return "\n".join([*lines, f"    print({self.code})"])


Generator = Callable[[DType], Iterable[Sample]]
GENERATORS: dict[str, list[tuple[frozenset[DType], Generator]]] = {}


def samples(op: str, dtypes: frozenset[DType] = dt.ALL_DTYPES) -> Callable[[Generator], Generator]:
    """A decorator that registers a source of samples for an op. It is called for each dtype."""

    def register(generator: Generator) -> Generator:
        GENERATORS.setdefault(OPS[op].name, []).append((dtypes, generator))
        return generator

    return register


def dtypes_of(op: str) -> list[DType]:
    """The dtypes for which an op has samples."""
    return dt.in_order(frozenset().union(*(dtypes for dtypes, _ in GENERATORS[op])))


@functools.lru_cache(maxsize=64)
def samples_of(op: str, dtype: DType) -> list[Sample]:
    """The samples of an op for one dtype."""
    return [s for dtypes, generate in GENERATORS[op] if dtype in dtypes for s in generate(dtype)]
