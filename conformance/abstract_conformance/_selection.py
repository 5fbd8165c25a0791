"""`-k`: choosing checks by words in their names, joined by `and`, `or`, `not` and parentheses."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable

from abstract_api.errors import ArgumentError


def matcher(expression: str) -> Callable[[str], bool]:
    """Whether a name matches. A word does if it is part of the name."""

    def quote(word: re.Match[str]) -> str:
        return word[0] if word[0] in ("and", "or", "not") else f"[{word[0].lower()!r}]"

    def evaluate(node: ast.expr, name: str) -> bool:
        match node:
            case ast.List([ast.Constant(str(word))]):
                return word in name
            case ast.UnaryOp(ast.Not(), operand):
                return not evaluate(operand, name)
            case ast.BoolOp(op, values):
                return (all if isinstance(op, ast.And) else any)(
                    [evaluate(v, name) for v in values]
                )
        raise SyntaxError

    try:
        root = ast.parse(re.sub(r"[^\s()]+", quote, expression.strip()) or "['']", mode="eval").body
        evaluate(root, "")
    except SyntaxError:
        raise ArgumentError(
            f"-k: cannot read {expression!r}; join words with and, or, not"
        ) from None
    return lambda name: evaluate(root, name)
