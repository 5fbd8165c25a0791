"""The `abstract-api` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from abstract_api._dispatch.plugins import backends
from abstract_api.errors import Error, UnsupportedError


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 0 on success, 1 if a check failed, and 2 if none could run."""
    parser = argparse.ArgumentParser(prog="abstract-api", description="Tools for abstract_api.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    listing = commands.add_parser("backends", help="list the installed backends")
    listing.set_defaults(run=_backends)

    suite = commands.add_parser("conformance", help="run the conformance suite on a backend")
    suite.add_argument("backend", metavar="BACKEND", help="such as numpy, torch:cuda or graph")
    suite.add_argument(
        "-k",
        metavar="EXPR",
        help='run the checks whose names match, as in "matmul and not float16"',
    )
    suite.add_argument("--json", metavar="FILE", type=Path, help="also write each result to FILE")
    suite.set_defaults(run=_conformance)

    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (Error, OSError) as error:
        print(f"abstract-api: {error}", file=sys.stderr)
        return 2


def _backends(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.table import Column, Table

    headers = "backend", "available", "provider", "reason"
    table = Table(*(Column(header, overflow="fold") for header in headers), box=None)
    for info in backends():
        table.add_row(info.name, "yes" if info.available else "no", info.provider, info.reason)
    Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 400).print(table)
    return 0


def _conformance(arguments: argparse.Namespace) -> int:
    try:
        from abstract_conformance._command import run
    except ModuleNotFoundError as error:
        if error.name != "mpmath":
            raise
        raise UnsupportedError(
            f"the conformance suite needs {error.name}: `pip install {error.name}`, or install "
            "this package with its [conformance] extra"
        ) from None
    return run(arguments.backend, arguments.k, arguments.json)
