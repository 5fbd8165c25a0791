"""Samples: an expression, its inputs, and what it must give."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import abstract_api as ab
from abstract_api.backend import OPS, DType, HostArray, Tier, dtypes as dt
from abstract_conformance._samples.exact import exact, typed

PRELUDE = """from math import inf, nan
import numpy as np
import abstract_api as ab
from abstract_conformance.shorthand import *"""


def returning(value: Any) -> Callable[..., Any]:
    """The reference that gives `value`, whatever the inputs."""
    return lambda *inputs: value


def literal(value: Any) -> str:
    """Source code for a number or a list of them. The repr of a complex number loses its zeros."""
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    return f"complex({value.real}, {value.imag})" if isinstance(value, complex) else repr(value)


@dataclass(frozen=True, eq=False)
class Sample:
    """One case. `code` is an expression in the names of the inputs and of the prelude."""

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
    traceable: bool = True
    """If not, tracing it must raise `TracingError`."""
    fresh: bool = False
    """Whether the result must not share memory with an input, if that may ever be written."""
    refuses: str | None = None
    """The derivative that must raise `UnsupportedError`: "jvp" or "gradient"."""
    needs: str | None = None
    """The capability that it takes."""
    imports: str = ""
    """Statements that bind any further names in `code`."""
    large: bool = False
    """Whether `code` makes large operands from small inputs. It then runs in few modes."""

    @property
    def raises(self) -> type[Exception] | None:
        """The error that the expression must raise."""
        return self.reference if isinstance(self.reference, type) else None

    @functools.cached_property
    def function(self) -> Callable[..., ab.Tensor]:
        """The expression, as a function of the inputs."""
        scope: dict[str, Any] = {}
        exec(f"{PRELUDE}\n{self.imports}", scope)
        return eval(f"lambda {', '.join(self.inputs)}: {self.code}", scope)  # type: ignore[no-any-return]

    @functools.cached_property
    def expected(self) -> HostArray:
        """The exact result, rounded to its dtype."""
        assert self.dtype is not None
        result = exact(self.reference(*map(exact, self.inputs.values())))
        return exact(typed(result, self.dtype))

    def snippet(self, backend: str) -> str:
        """A program that evaluates the expression."""
        lines = [PRELUDE, *self.imports.splitlines(), f"with ab.context({backend!r}):"]
        for name, array in self.inputs.items():
            data = literal(exact(array).tolist()) if array.size else f"np.zeros({array.shape})"
            lines.append(f"    {name} = ab.asarray({data}, dtype=ab.{array.dtype.name})")
        return "\n".join([*lines, f"    print({self.code})"])


Generator = Callable[[DType], Iterable[Sample]]
GENERATORS: dict[str, list[tuple[frozenset[DType], Generator]]] = {}


def samples(
    subject: str, dtypes: frozenset[DType] = dt.ALL_DTYPES
) -> Callable[[Generator], Generator]:
    """A decorator that registers a source of samples for an op or a function, by dtype."""

    def register(generator: Generator) -> Generator:
        GENERATORS.setdefault(subject, []).append((dtypes, generator))
        return generator

    return register


def load_plugin_samples() -> None:
    """Import the modules in which plugins register the samples of their ops."""
    for op in list(OPS.values()):
        if op.samples is not None:
            try:
                importlib.import_module(op.samples)
            except Exception as error:
                message = f"cannot import {op.samples}, the samples of {op.name}: {error}"
                raise ab.errors.BackendError(message) from error


def dtypes_of(op: str) -> list[DType]:
    """The dtypes for which an op has samples."""
    return dt.in_order(frozenset().union(*(dtypes for dtypes, _ in GENERATORS[op])))


@functools.lru_cache(maxsize=8192)
def samples_of(op: str, dtype: DType) -> list[Sample]:
    """The samples of an op for one dtype. Backends share them, and so their expected values."""
    found = [s for dtypes, generate in GENERATORS[op] if dtype in dtypes for s in generate(dtype)]
    fresh = op in OPS and OPS[op].tier is not Tier.COMPOSITE and not OPS[op].may_alias
    return [replace(sample, fresh=True) for sample in found] if fresh else found


def traceable_samples(op: str, dtype: DType) -> list[Sample]:
    """The small samples that give a result under `jit`. An op may have none."""
    found = samples_of(op, dtype) if op in GENERATORS else []
    return [s for s in found if s.traceable and not s.raises and not s.large]


def floating_inputs(sample: Sample) -> list[str]:
    """The names of the inputs that can have a gradient."""
    return [name for name, x in sample.inputs.items() if dt.as_dtype(x.dtype) in dt.FLOATING]


def evaluate(sample: Sample) -> ab.Tensor:
    """Its expression on copies of its inputs, in the current context."""
    return sample.function(*(ab.asarray(x, copy=True) for x in sample.inputs.values()))
