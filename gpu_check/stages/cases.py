"""From a function and lists of its arguments to named checks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import abstract_api as ab
from gpu_check.worker import Checks


def cases(device: str, check: Callable[..., Any], *axes: Iterable[Any]) -> Checks:
    """`check(device, *arguments)` with the device current, for every choice of one from each."""

    def run(*arguments: Any) -> Any:
        with ab.context(f"torch:{device}"):
            return check(device, *arguments)

    def name(arguments: tuple[Any, ...]) -> str:
        return f"{check.__name__}({', '.join(str(getattr(x, '__name__', x)) for x in arguments)})"

    return {name(arguments): partial(run, *arguments) for arguments in itertools.product(*axes)}
