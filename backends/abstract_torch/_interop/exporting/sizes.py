"""torch's symbolic sizes, and the conditions under which an export holds, as plain expressions.

An expression is a number, a symbol's name, or a list such as `["add", "s0", 1]`.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from abstract_api.errors import UnsupportedError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# By the names of sympy's classes and of Python's syntax. Those that take two fold over more.
_BINARY = {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Mult": "mul",
    "And": "and_",
    "Or": "or_",
    **dict.fromkeys(["FloorDiv", "CleanDiv"], "floordiv"),
    **dict.fromkeys(["Mod", "PythonMod"], "mod"),
    **dict.fromkeys(["Div", "IntTrueDiv", "FloatTrueDiv"], "truediv"),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], "pow"),
    "Max": "sym_max",
    "max": "sym_max",
    "Min": "sym_min",
    "min": "sym_min",
    "Equality": "eq",
    "Unequality": "ne",
    "GreaterThan": "ge",
    "StrictGreaterThan": "gt",
    "LessThan": "le",
    "StrictLessThan": "lt",
    "Eq": "eq",
    "NotEq": "ne",
    "GtE": "ge",
    "Gt": "gt",
    "LtE": "le",
    "Lt": "lt",
}
_UNARY = {
    "Not": "sym_not",
    "USub": "neg",
    "Abs": "abs",
    "abs": "abs",
    "Identity": "pos",
    "ToFloat": "sym_float",
    "float": "sym_float",
    "sym_float": "sym_float",
    "FloorToInt": "floor",
    "floor": "floor",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
    "ceil": "ceil",
    "TruncToInt": "trunc",
    "trunc": "trunc",
    "RoundToInt": "round",
    "round": "round",
    "OpaqueUnaryFn_sqrt": "sym_sqrt",
    "_sym_sqrt": "sym_sqrt",
    "sqrt": "sym_sqrt",
    "OpaqueUnaryFn_log2": "sym_log2",
    "log2": "sym_log2",
}


def _applied(name: str, operands: list[Any], whole: object) -> Any:
    if name in _UNARY and len(operands) == 1:
        return [_UNARY[name], *operands]
    if name in _BINARY:
        return functools.reduce(lambda a, b: [_BINARY[name], a, b], operands)
    raise UnsupportedError(
        f"from_torch_module: cannot compute {whole} from the dynamic sizes. Leave those out of "
        "dynamic_shapes."
    )


def expression(size: Any) -> Any:
    """A number, a symbolic one, or a sympy expression."""
    size = size.node.expr if isinstance(size, SYMBOLIC) else size
    if isinstance(size, int | float):
        return size
    if size.is_Symbol:
        return str(size)
    if size.is_Number:
        return int(size) if size.is_Integer else float(size)
    if not size.args:
        return bool(size)
    return _applied(type(size).__name__, list(map(expression, size.args)), size)


def symbols(plain: Any) -> set[str]:
    """The symbols in an expression."""
    if isinstance(plain, list):
        return set().union(*map(symbols, plain[1:]))
    return {plain} if isinstance(plain, str) else set()


@contextlib.contextmanager
def recording_branches() -> Iterator[list[tuple[torch.SymBool, bool]]]:
    """Collect the conditions on sizes that the model's own code tests, each with its outcome.

    torch takes a dynamic size to be at least 2, so it keeps no guard for `if batch == 1`.
    """
    branches: list[tuple[torch.SymBool, bool]] = []
    decide: Any = torch.SymBool.__bool__

    def recorded(condition: torch.SymBool) -> bool:
        outcome, frame = bool(decide(condition)), sys._getframe(1)
        if frame.f_code is torch.SymInt.__bool__.__code__ and frame.f_back:
            frame = frame.f_back
        if frame.f_globals.get("__name__", "").partition(".")[0] != "torch":
            branches.append((condition, outcome))
        return outcome

    torch.SymBool.__bool__ = recorded  # type: ignore[method-assign]
    try:
        yield branches
    finally:
        torch.SymBool.__bool__ = decide  # type: ignore[method-assign]


def guards(program: Any, sizes: list[Any], *, exact_ranges: bool) -> list[Any]:
    """What must hold of these sizes of the inputs, by the ranges and guards that torch has kept."""
    found = []
    for size, limits in program.range_constraints.items():
        # A lower limit of 2 is torch's own assumption, which it does not hold calls to either.
        if limits.lower.is_Integer and limits.lower > (0 if exact_ranges else 2):
            found.append(["ge", expression(size), int(limits.lower)])
        if limits.upper.is_Integer and limits.upper < sys.maxsize - 1:
            found.append(["le", expression(size), int(limits.upper)])
    for environment in {size.node.shape_env for size in sizes if isinstance(size, SYMBOLIC)}:
        free = set().union(*(symbols(expression(size)) for size in sizes))
        for guard in environment.guards:
            condition = environment.replace(guard.expr)
            if set(map(str, condition.free_symbols)) <= free:  # The others are about strides.
                found.append(expression(condition))
    return found


def written_guards(program: Any, arguments: Mapping[str, Any]) -> Iterator[Any]:
    """The guards of a program that was loaded from a file, which has them only as Python's text."""

    def value(node: Any) -> Any:
        match node:
            case ast.Name(id="L"):
                return arguments
            case ast.Subscript(value=whole, slice=ast.Constant(value=key)):
                return value(whole)[key]
            case ast.Call(func=ast.Attribute(value=whole, attr="size"), args=[]):
                return value(whole).shape
            case ast.Attribute(value=whole, attr=name):
                whole = value(whole)
                return whole[name] if isinstance(whole, Mapping) else getattr(whole, name)
        raise KeyError(ast.unparse(node))

    def plain(node: Any) -> Any:
        operands: list[Any]
        match node:
            case ast.Constant(value=number):
                return number
            case (
                ast.BinOp(left=left, op=op, right=right)
                | ast.Compare(left=left, ops=[op], comparators=[right])
            ):
                name, operands = type(op).__name__, [left, right]
            case ast.Compare(left=low, ops=[first, second], comparators=[middle, high]):
                pairs = ast.Compare(low, [first], [middle]), ast.Compare(middle, [second], [high])
                name, operands = "And", list(pairs)
            case ast.BoolOp(op=op, values=operands):
                name = type(op).__name__
            case ast.UnaryOp(op=op, operand=only):
                name, operands = type(op).__name__, [only]
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=operands):
                pass
            case _:
                return expression(value(node))
        return _applied(name, list(map(plain, operands)), ast.unparse(node))

    for text in getattr(program, "_guards_code", ()):
        if ".stride()" in text or ".storage_offset()" in text:
            continue
        try:
            yield plain(ast.parse(text, mode="eval").body)
        except (AttributeError, LookupError, SyntaxError, TypeError):
            raise UnsupportedError(
                f"from_torch_module: cannot check the program's guard {text}. Pass the module."
            ) from None
