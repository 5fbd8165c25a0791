"""Choosing checks: by words in their names, or at random."""

from __future__ import annotations

import ast
import random
import re
from collections import Counter
from collections.abc import Callable, Sequence

from abstract_api.errors import ArgumentError
from abstract_conformance._checks.collection import Check


def matcher(expression: str) -> Callable[[str], bool]:
    """Whether a name matches. Words match parts of it, and are joined by `and`, `or` and `not`."""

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


def sampled(checks: Sequence[Check], size: int | None, seed: int) -> list[Check]:
    """`size` of the checks, in their order. Every subject is chosen once before any twice."""
    if size is None:
        return list(checks)
    if type(size) is not int or size < 1:
        raise ArgumentError(f"a sample needs a whole number of checks, at least 1; got {size!r}")
    shuffled = random.Random(seed).sample(checks, len(checks))
    met: Counter[str] = Counter()
    rounds = {}
    for check in shuffled:
        rounds[check.name] = met[check.subject]
        met[check.subject] += 1
    chosen = set(sorted(rounds, key=rounds.__getitem__)[:size])
    return [check for check in checks if check.name in chosen]
