"""State that outlives its client: a session that only holds parcels, named as a Dask dataset."""

from __future__ import annotations

import io
import pickle
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle

import abstract_api as ab
from abstract_api.backend import TensorSpec, tracing
from abstract_api.errors import ArgumentError, BackendError, UnsupportedError
from abstract_dask._commands import Import
from abstract_dask._link import Link, carry, within
from abstract_dask._stream import RemoteValue, Stream, numbers

_PREFIX = "abstract_dask/"


class _Contents(NamedTuple):
    address: str
    parcels: list[int]
    specs: list[TensorSpec]
    outline: bytes
    """The tree, pickled with the position of each tensor in its place."""


def publish(
    context: ab.ImmediateContext, stream: Stream, name: str, tree: Any, replace: bool
) -> None:
    link, dataset = stream.link, _dataset(name)
    if not replace and dataset in _datasets(link):
        raise _taken(name)
    outline, tensors = _outline(tree)
    handles: list[Any] = [
        x.to_device(context).handle.value("publish", export=True) for x in tensors
    ]
    shelf = Link(link.client, link.scheduler, link.address, link.timeout)
    link.run(shelf.started, shelf)
    moves = [stream.export(x.native, shelf, next(numbers)) for x in handles]
    for move in moves:
        if error := link.wait(move.arrived, shelf):
            raise error
    stream.raise_errors(pickle.loads(link.run(lambda: shelf.actor.first_failure(), shelf)))
    contents = _Contents(
        link.address, [x.parcel for x in moves], [x.spec for x in handles], outline
    )

    async def name_it() -> None:
        record = [shelf.anchor, pickle.dumps(contents)]
        await link.client.publish_dataset(record, name=dataset, override=replace)

    try:
        within(link.timeout, link.client, "the scheduler", name_it)
    except KeyError:  # Another client was quicker.
        raise _taken(name) from None


def lookup(context: ab.ImmediateContext, stream: Stream, name: str) -> Any:
    link, dataset = stream.link, _dataset(name)

    async def find() -> Any:
        return await link.client.get_dataset(dataset, default=None)

    if (record := within(link.timeout, link.client, "the scheduler", find)) is None:
        raise _unknown(link, name)
    anchor, pickled = record
    contents: _Contents = pickle.loads(pickled)
    for dtype in {spec.dtype for spec in contents.specs} - context.dtypes:
        message = f"cannot look up {name!r}: {context} does not support {dtype}"
        raise UnsupportedError(message, dtype=dtype.name)
    shelf = Link(link.client, link.scheduler, contents.address, link.timeout, anchor)
    values = [RemoteValue(stream) for _ in contents.parcels]
    wanted = [value.number for value in values]
    try:
        link.run(lambda: carry(shelf, link, wanted, contents.parcels), shelf)
    except BackendError as error:
        raise BackendError(f"cannot look up {name!r}: {error}") from None
    for number in wanted:
        stream.put(Import(number, str(tracing.user_line())))
    tensors = [ab.Tensor(x) for x in map(context.wrap, values, contents.specs)]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> ab.Tensor:
            return tensors[position]

    try:
        return Unpickler(io.BytesIO(contents.outline)).load()
    except (ImportError, AttributeError) as error:
        raise BackendError(
            f"cannot look up {name!r}: it holds a class that this program lacks ({error})"
        ) from error


def unpublish(link: Link, name: str) -> None:
    async def remove() -> None:
        await link.client.unpublish_dataset(_dataset(name))

    if _dataset(name) not in _datasets(link):
        raise _unknown(link, name)
    within(link.timeout, link.client, "the scheduler", remove)


def _outline(tree: Any) -> tuple[bytes, list[ab.Tensor]]:
    """The tree without its tensors, and those. One that it holds twice is listed once."""
    tensors: list[ab.Tensor] = []
    positions: dict[int, int] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, x: object) -> int | None:
            if not isinstance(x, ab.Tensor):
                return None
            if id(x) not in positions:
                positions[id(x)] = len(tensors)
                tensors.append(x)
            return positions[id(x)]

        def reducer_override(self, x: Any) -> Any:
            # Whatever has a name goes by it, since a copy of a class is not registered as a tree.
            if isinstance(x, type | FunctionType) and "<" not in x.__qualname__:
                is_scripts_function = type(x) is FunctionType and x.__module__ == "__main__"
                if x.__module__ != "builtins" and not is_scripts_function:
                    return NotImplemented
            return super().reducer_override(x)

    file = io.BytesIO()
    try:
        Pickler(file).dump(tree)
    except (pickle.PicklingError, TypeError) as error:
        raise ArgumentError(f"publish: all but the tensors must be picklable: {error}") from error
    return file.getvalue(), tensors


def _dataset(name: str) -> str:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"the name of published state is a non-empty str, not {name!r:.80}")
    return _PREFIX + name


def _datasets(link: Link) -> list[str]:
    async def listed() -> Any:
        return await link.client.list_datasets()

    names = within(link.timeout, link.client, "the scheduler", listed)
    return [name for name in names if isinstance(name, str) and name.startswith(_PREFIX)]


def _taken(name: str) -> ArgumentError:
    return ArgumentError(f"{name!r} is published already. Unpublish it, or pass replace=True.")


def _unknown(link: Link, name: str) -> ArgumentError:
    known = [dataset.removeprefix(_PREFIX) for dataset in _datasets(link)]
    return ArgumentError(f"nothing is published as {name!r}. {tracing.suggest(name, known)}")
