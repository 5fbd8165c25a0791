"""The `abstract-api` command."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from abstract_api._checkpoints.describe import describe_checkpoint, looks_like_checkpoint
from abstract_api._plugins.registry import additions, backends, read_function
from abstract_api._scaffold import write_backend
from abstract_api._support.atomic import replacing
from abstract_api._support.printable import printable
from abstract_api._tools.describe_graph import describe_function
from abstract_api.errors import ArgumentError, Error, UnsupportedError


def make_parser() -> argparse.ArgumentParser:
    """The commands and their flags."""
    parser = argparse.ArgumentParser(prog="abstract-api", description="Tools for abstract_api.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    listing = commands.add_parser("backends", help="list the installed backends")
    listing.set_defaults(run=_backends)

    suite = commands.add_parser("conformance", help="run the conformance suite on a backend")
    suite.add_argument(
        "backend",
        metavar="BACKEND",
        help="such as numpy, torch:cuda or graph; numpy,torch is the two in parallel",
    )
    suite.add_argument(
        "-k",
        metavar="EXPR",
        help='run the checks whose names match, as in "matmul and not float16"',
    )
    suite.add_argument(
        "--sample", metavar="N", type=int, help="run N of the checks, spread over all ops"
    )
    suite.add_argument("--seed", metavar="S", type=int, default=0, help="what decides the sample")
    suite.add_argument(
        "--executors",
        action="store_true",
        help="check every op under each executor instead; it is slow",
    )
    suite.add_argument(
        "--brief", action="store_true", help="list each failure on one line, with no table"
    )
    suite.add_argument("--json", metavar="FILE", type=Path, help="also write each result to FILE")
    suite.add_argument("--html", metavar="FILE", type=Path, help="also write a page to FILE")
    suite.add_argument("--junit", metavar="FILE", type=Path, help="also write JUnit XML to FILE")
    suite.add_argument(
        "--last-failed", action="store_true", help="run only what failed when it was last run"
    )
    suite.add_argument(
        "--timeout", metavar="S", type=float, default=60, help="the seconds until a check has hung"
    )
    suite.set_defaults(run=_conformance)

    bench = commands.add_parser("bench", help="time a backend's primitives and models beside numpy")
    bench.add_argument("backend", metavar="BACKEND", help="such as torch:cpu")
    bench.set_defaults(run=_bench)

    new = commands.add_parser("new-backend", help="write a working backend to start from")
    new.add_argument("name", metavar="NAME", help="such as acme, for a folder abstract-acme")
    new.set_defaults(run=_new_backend)

    inspection = commands.add_parser(
        "inspect", help="describe a graph file, an ONNX model or a checkpoint"
    )
    inspection.add_argument(
        "file",
        metavar="FILE",
        help="a graph file, an ONNX file, or a checkpoint's file, folder or URL",
    )
    inspection.add_argument(
        "--graph", action="store_true", help="also print every operation of a graph"
    )
    inspection.set_defaults(run=_inspect)

    conversion = commands.add_parser("convert", help="turn an ONNX file into a graph file, or back")
    conversion.add_argument("input", metavar="IN", help="an ONNX file or a graph file")
    conversion.add_argument("output", metavar="OUT", help="where to write the other kind")
    conversion.add_argument("--opset", metavar="N", type=int, help="that of the ONNX file to write")
    conversion.add_argument(
        "--size",
        metavar="NAME=N",
        type=_named_size,
        action="append",
        default=[],
        help="fix a symbolic size of the ONNX file that is read",
    )
    conversion.set_defaults(run=_convert)
    return parser


def _named_size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"write it as in batch=1, not {text!r}")
    return name, int(size)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 0 on success, 1 if a check failed, and 2 if none could run."""
    arguments = make_parser().parse_args(argv)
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
    for plugin, what in additions():
        print(printable(f"{plugin} adds {what}"))
    return 0


def _new_backend(arguments: argparse.Namespace) -> int:
    folder = write_backend(arguments.name)
    print(f"Wrote {folder}. Its README.md says what to change. To install and check it:\n")
    print(f'    pip install --editable "./{folder}[test]"')
    print(f"    abstract-api conformance {arguments.name}")
    return 0


def _inspect(arguments: argparse.Namespace) -> int:
    path = os.path.expanduser(arguments.file)
    if _looks_like_onnx(path):
        from abstract_api.interop._onnx.commands import describe_onnx

        lines = list(describe_onnx(path, arguments.graph))
    else:
        try:
            lines = _graph_lines(path, arguments.graph)
        except (Error, OSError):
            if not looks_like_checkpoint(path):
                raise
            lines = list(describe_checkpoint(path))
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _looks_like_onnx(path: str) -> bool:
    """By its content if it is a graph file, else by its suffix, else by its first field's tag."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        start = file.read(2)
    if start == b"PK":
        return False
    return path.endswith(".onnx") or (start[:1] == b"\x08" and not looks_like_checkpoint(path))


def _convert(arguments: argparse.Namespace) -> int:
    source, target = map(os.path.expanduser, (arguments.input, arguments.output))
    if os.path.exists(target) and os.path.samefile(source, target):
        raise ArgumentError(f"convert: {target!r} is both IN and OUT")
    if _looks_like_onnx(source):
        from abstract_api.interop._onnx.commands import traced_onnx

        if arguments.opset is not None or target.endswith(".onnx"):
            raise ArgumentError(
                "convert: an ONNX file becomes a graph file, which has no opset and is not .onnx"
            )
        traced_onnx(source, dict(arguments.size)).save(target)
    else:
        if arguments.size:
            raise ArgumentError("convert: --size is only for an ONNX file that is read")
        options = {} if arguments.opset is None else {"opset": arguments.opset}
        model = read_function(source)[0].to_onnx(**options)
        try:
            data = model.SerializeToString()
        except Exception as error:  # Its class differs between protobuf's implementations.
            raise UnsupportedError(
                f"convert: cannot write the model as one ONNX file, which holds 2 GiB: {error}"
            ) from error
        with replacing(target) as file:
            file.write(data)
    return 0


def _graph_lines(path: str, operations: bool) -> list[str]:
    function, version = read_function(path)
    lines = [f"{path}: a graph file of version {version}, {Path(path).stat().st_size:,} bytes"]
    lines += describe_function(function)
    if operations:
        lines += ["", *str(function).split("\n")]
    return lines


def _of_the_suite(name: str) -> Any:
    try:
        return importlib.import_module(f"abstract_conformance.{name}")
    except ModuleNotFoundError as error:
        if error.name != "mpmath":
            raise
        raise UnsupportedError(
            f"the conformance suite needs {error.name}: `pip install {error.name}`, or install "
            "this package with its [conformance] extra"
        ) from None


def _conformance(arguments: argparse.Namespace) -> Any:
    command, given = _of_the_suite("_runner.command"), vars(arguments)
    options = {name: given[name] for name in ("sample", "seed", "executors", "timeout")}
    request = command.Request(arguments.backend, arguments.k or "", **options)
    files = {kind: given[kind].expanduser() for kind in ("json", "html", "junit") if given[kind]}
    return command.run(request, files, arguments.brief, arguments.last_failed)


def _bench(arguments: argparse.Namespace) -> Any:
    return _of_the_suite("_bench.command").run(arguments.backend)
