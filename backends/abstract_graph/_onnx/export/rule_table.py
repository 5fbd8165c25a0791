"""The table of rules, each of which writes one op, or a few in a row, as ONNX nodes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from abstract_api.backend import DType, Signature, dtypes as dt, ir
from abstract_graph._onnx.export.builder import Builder
from abstract_graph._onnx.export.expr import Expr

_F = TypeVar("_F", bound=Callable[..., Any])

NARROW_FLOATS = dt.REAL_FLOATING - {dt.float64}
"""The dtypes of networks. For float64, onnxruntime lacks most of their kernels."""


class Use(NamedTuple):
    """One use of an op, as its rule sees it. Dtypes are the graph's, and not their carriers."""

    builder: Builder
    step: ir.Step
    wanted: Sequence[bool]
    """Which of the outputs are read. A rule may give None for the others."""

    @property
    def signature(self) -> Signature:
        return self.step.signature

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
    exact: bool = False
    """Whether the result is a value of its dtype already, and so needs no rounding or wrapping."""
    half: bool = False
    """Whether it takes float16 as it is. Otherwise it gets float32."""
    when: Callable[[Signature], bool] = lambda signature: True
    """Whether the rule applies to a signature. If not, the op is decomposed."""


class Match(NamedTuple):
    """Steps that one rule writes together. It gets these inputs, and no params."""

    inputs: Sequence[ir.Value]
    rule: Rule


Pattern: TypeAlias = Callable[[ir.Step, Counter[ir.Value]], Match | None]
"""Looks back from the last of the steps, given how often each value is used."""

_RULES: dict[tuple[str, DType | None], Rule] = {}
_COMPLEX_RULES: dict[str, Rule] = {}
_PATTERNS: dict[str, list[Pattern]] = defaultdict(list)


def is_complex(signature: Signature) -> bool:
    return any(spec.dtype in dt.COMPLEX for spec in (*signature.inputs, *signature.outputs))


def find_rule(signature: Signature) -> Rule | None:
    """The rule for this use of an op."""
    name = signature.op.name
    if is_complex(signature) and not signature.op.regions:
        return _COMPLEX_RULES.get(name)
    rule = _RULES.get((name, None))
    if rule is None and signature.outputs:
        rule = _RULES.get((name, signature.dtype))
    return rule if rule and rule.when(signature) else None


def find_match(step: ir.Step, uses: Counter[ir.Value]) -> Match | None:
    """The first pattern that ends in this step."""
    patterns = [] if is_complex(step.signature) else _PATTERNS.get(step.op.name, [])
    return next(filter(None, (pattern(step, uses) for pattern in patterns)), None)


def lowers(
    *names: str, dtypes: frozenset[DType] | None = None, **traits: Any
) -> Callable[[_F], _F]:
    """A decorator that adds the `Rule` of these ops, for some real dtypes or else for all."""

    def register(emit: _F) -> _F:
        for name in names:
            for dtype in dtypes or [None]:
                _RULES[name, dtype] = Rule(emit, **traits)
        return emit

    return register


def lowers_complex(*names: str) -> Callable[[_F], _F]:
    """A decorator that adds the rule of these ops where an input or an output is complex."""

    def register(emit: _F) -> _F:
        _COMPLEX_RULES.update(dict.fromkeys(names, Rule(emit)))
        return emit

    return register


def matches(*names: str) -> Callable[[Pattern], Pattern]:
    """A decorator that adds a pattern which ends in one of these ops."""

    def register(pattern: Pattern) -> Pattern:
        for name in names:
            _PATTERNS[name].append(pattern)
        return pattern

    return register


def made_by(x: ir.Value, *names: str) -> ir.Step | None:
    """The producer of `x`, if that is one of these ops."""
    return x.producer if x.producer and x.producer.op.name in names else None


def elementwise(
    table: Mapping[str, Callable[..., Expr]],
    dtypes: frozenset[DType] | None = None,
    **traits: Any,
) -> None:
    """Add rules that need nothing but the inputs."""
    for name, f in table.items():
        lowers(name, dtypes=dtypes, **traits)(lambda use, *inputs, f=f: f(*inputs))


def native(kind: str) -> Callable[..., Expr]:
    """The function that is this one ONNX op."""
    return lambda x, *others: x.op(kind, *others)


def floating(name: str, formula: Callable[..., Expr], single: str | None = None) -> None:
    """Add an elementwise op on floats. With `single`, only float64 uses `formula`, and the
    narrower floats use the ONNX op of that name.
    """
    elementwise({name: formula}, dt.REAL_FLOATING)
    if single:
        elementwise({name: native(single)}, NARROW_FLOATS)
