"""The tables that `abstract-api bench` prints."""

from __future__ import annotations

import faulthandler
import sys
from collections.abc import Callable
from functools import partial

from rich.console import Console
from rich.table import Column, Table

import abstract_api as ab
from abstract_api.backend import OPS, EagerContext, Tier
from abstract_api.rtti import cast, isa
from abstract_conformance._bench.advice import gains
from abstract_conformance._bench.timing import LARGE, SMALL, model_seconds, primitive_seconds
from abstract_conformance._runner.report import as_text
from abstract_conformance._samples.models import MODELS

_HOOKS_SHOWN, _SLOW_SHOWN = 5, 5
_Timer = Callable[[ab.ImmediateContext], float]


def run(backend: str) -> int:
    """Time the backend and print the tables. What it cannot run is shown with the reason."""
    context, numpy = ab.context(backend), cast(ab.context("numpy"), ab.ImmediateContext)
    if not isa(context, EagerContext):
        raise ab.errors.ArgumentError(f"bench times a backend that has kernels, not {backend}")
    faulthandler.enable(sys.__stderr__ or 2)  # A kernel that crashes is then named by its line.
    width = None if sys.stdout.isatty() else 120
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    problems: dict[str, str] = {}

    def compared(name: str, timer: _Timer) -> tuple[float, list[str]]:
        try:
            ours = timer(context)
        except Exception as error:
            problems[name] = f"{type(error).__name__}: {error}"
            return 0, ["n/a", "", ""]
        theirs = timer(numpy)
        return ours / theirs, [_duration(ours), _duration(theirs), f"{ours / theirs:.2f}"]

    def table(title: str, *groups: str) -> Table:
        headings = [heading for group in groups for heading in (group, "numpy", "ratio")]
        return Table(title, *(Column(heading, justify="right") for heading in headings), box=None)

    primitives, ratios = table("primitive", *(f"{n} x {n}" for n in (LARGE, SMALL))), {}
    for name, op in sorted(OPS.items()):
        if op.tier is Tier.PRIMITIVE and name not in ("complex", "real", "imag"):
            ratios[name], large = compared(name, partial(primitive_seconds, op, LARGE))
            primitives.add_row(
                name, *large, *compared(name, partial(primitive_seconds, op, SMALL))[1]
            )
    console.print(primitives, "")
    models = table("step under jit", context.name)
    for name in MODELS:
        models.add_row(name, *compared(name, partial(model_seconds, name))[1])
    console.print(models, "")

    for name, problem in problems.items():
        console.print(as_text(f"{name} was not timed: {problem}"), soft_wrap=True)
    slowest = [n for n in sorted(ratios, key=ratios.__getitem__)[::-1] if ratios[n] > 2]
    if slowest:
        console.print(f"Furthest behind numpy: {', '.join(slowest[:_SLOW_SHOWN])}")
    if problems.keys() & MODELS:
        console.print("The gain from each hook is estimated only once all the models run.")
    elif found := gains(context)[:_HOOKS_SHOWN]:
        console.print(f"The hook that would gain most is {found[0][0]}.")
        console.print("Estimated savings, as a share of the models' time. They overlap.")
        for hook, share in found:
            console.print(f"{share:6.0%}  {hook}")
    else:
        console.print(
            "No optional hook would gain much: jit already makes machine code of these models."
        )
    return 0


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
