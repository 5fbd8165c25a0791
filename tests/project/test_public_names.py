"""What programs may rely on. A line of public_names.txt may gain optional arguments, no more."""

import argparse
import inspect
from pathlib import Path

from public_surface import entries

import abstract_api as ab
from abstract_api._cli import make_parser
from abstract_api._plugins.hooks import _Hooks
from abstract_api.backend import OPS, Tier

PINNED = Path(__file__).with_name("public_names.txt")


def surface():
    for entry in entries():
        yield f"{entry.owner}.{entry.name}{entry.signature}"
    for name in ab.errors.__all__:
        bases = getattr(ab.errors, name).__bases__
        yield f"error {name}: {' '.join(base.__name__ for base in bases)}"
    for name, hook in vars(_Hooks).items():
        if not name.startswith("_"):
            yield f"hook {name}({', '.join(list(inspect.signature(hook).parameters)[1:])})"
    for name, op in sorted(OPS.items()):
        if op.plugin is None:
            kind = "primitive" if op.tier is Tier.PRIMITIVE else "op"
            yield f"{kind} {name}({', '.join(op.inputs)}; {', '.join(op.attrs)})"
    for name in ab.monitoring.names():
        yield f"counter {name}({', '.join(ab.monitoring.labels(name))})"
    (commands,) = [a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    for name, command in commands.choices.items():
        flags = [flag for a in command._actions for flag in a.option_strings or [a.metavar]]
        yield f"command {name} {' '.join(flags)}"


def test_the_public_names_and_signatures_are_the_pinned_ones():
    pinned, found = set(PINNED.read_text(encoding="utf-8").splitlines()), set(surface())
    assert not pinned - found, "these were promised, and have gone or changed"
    assert not found - pinned, f"make these private, or promise them in {PINNED.name}"


def test_every_public_function_class_and_method_has_a_docstring():
    assert [f"{entry.owner}.{entry.name}" for entry in entries() if entry.lacks_docstring] == []
