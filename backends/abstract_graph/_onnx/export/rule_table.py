"""The table of rules, each of which writes one op as ONNX nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from abstract_api.backend import DType, Signature, dtypes as dt, ir
from abstract_graph._onnx.export.builder import Builder, Expr

_F = TypeVar("_F", bound=Callable[..., Any])


class Use(NamedTuple):
    """One use of an op, as its rule sees it. Dtypes are the graph's, and not their carriers."""

    builder: Builder
    signature: Signature
    regions: Mapping[str, ir.Region]

    @property
    def dtype(self) -> DType:
        """The dtype that the op works in."""
        return self.signature.dtype

    @property
    def shapes(self) -> list[Any]:
        """The shapes of the inputs."""
        return [spec.shape for spec in self.signature.inputs]

    @property
    def result_shape(self) -> Any:
        return self.signature.outputs[0].shape


@dataclass(frozen=True)
class Rule:
    emit: Callable[..., Any]
    """`emit(use, *inputs, **params)` gives the result, or a list if the op has several."""
    exact: bool
    """Whether the result is a value of its dtype already, and so needs no rounding or wrapping."""
    only: Mapping[str, Any]
    """The params that it is for. With others, the op is decomposed."""


_RULES: dict[tuple[str, DType | None], Rule] = {}


def is_complex(signature: Signature) -> bool:
    return any(spec.dtype in dt.COMPLEX for spec in (*signature.inputs, *signature.outputs))


def find_rule(signature: Signature) -> Rule | None:
    """The rule for this use of an op. Complex numbers have none."""
    if is_complex(signature):
        return None
    name = signature.op.name
    rule = _RULES.get((name, None))
    if rule is None and signature.outputs:
        rule = _RULES.get((name, signature.dtype))
    return rule if rule and all(signature.params[k] == v for k, v in rule.only.items()) else None


def lowers(
    *names: str, dtypes: frozenset[DType] | None = None, exact: bool = False, **only: Any
) -> Callable[[_F], _F]:
    """A decorator that adds the rule of these ops, for some dtypes or else for all."""

    def register(emit: _F) -> _F:
        for name in names:
            for dtype in dtypes or [None]:
                _RULES[name, dtype] = Rule(emit, exact, only)
        return emit

    return register


def elementwise(
    table: Mapping[str, Callable[..., Expr]],
    dtypes: frozenset[DType] | None = None,
    *,
    exact: bool = False,
) -> None:
    """Add rules that need nothing but the inputs."""
    for name, f in table.items():
        lowers(name, dtypes=dtypes, exact=exact)(lambda use, *inputs, f=f: f(*inputs))


def native(kind: str) -> Callable[..., Expr]:
    """The function that is this one ONNX op."""
    return lambda x, *others: x.op(kind, *others)


def floating(name: str, double: Callable[..., Expr], single: str | None = None) -> None:
    """Add a function given for float64. Narrower floats use it too, or else the op `single`."""
    elementwise({name: lambda *xs: double(*(x.cast(dt.float64) for x in xs))}, dt.REAL_FLOATING)
    if single:
        elementwise({name: native(single)}, dt.REAL_FLOATING - {dt.float64})
