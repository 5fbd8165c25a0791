"""The remote context. Its arrays are `RemoteValue`s, and its kernels only queue commands."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from abstract_api.backend import (
    AbstractFunction,
    EagerContext,
    Executor,
    HostArray,
    ImmediateTensorHandle,
    Kernel,
    KernelTable,
    PartialExecutor,
    Program,
    Signature,
    TensorSpec,
    new_lock,
    tracing,
)
from abstract_api.errors import UnsupportedError
from abstract_api.rtti import isa
from abstract_dask import _published
from abstract_dask._commands import Call, Define, Execute, Read, Traits, Upload
from abstract_dask._functions import are_portable, function_of_op, function_of_region, is_portable
from abstract_dask._stream import RemoteValue, Stream

tracing.hide_frames("abstract_dask")


class Connection:
    """The stream of a context, which `connect` makes when it is first needed."""

    def __init__(self, connect: Callable[[], Stream]) -> None:
        self._connect, self._lock = connect, new_lock()
        self.stream: Stream | None = None

    def __call__(self) -> Stream:
        if self.stream is None:
            with self._lock:
                self.stream = self.stream or self._connect()
        return self.stream


class _Kernels(KernelTable):
    """Composites go whole too, so that the worker's backend can use its own kernels for them."""

    def find(self, signature: Signature, context: RemoteContext) -> Kernel | None:
        op, connection = signature.op, context._connection  # noqa: SLF001
        if op.name in ("constant", "to_device") or not is_portable(signature):
            return None
        if signature.functions:
            function = function_of_op(signature)
            return _calling(connection(), function, signature.executor, ())
        pickled, count = pickle.dumps((op.name, dict(signature.attrs))), len(signature.outputs)

        def kernel(*arrays: RemoteValue) -> Any:
            stream = connection()
            results = [RemoteValue(stream) for _ in range(count)]
            stream.put(Execute(pickled, _numbers(arrays), _numbers(results), _line()))
            return results if op.multiple else results[0]

        return kernel


def _calling(
    stream: Stream,
    function: AbstractFunction,
    executor: str | None,
    donated: tuple[int, ...] | None,
) -> Callable[..., tuple[RemoteValue, ...]]:
    """`function` on remote arrays. It is sent once, whatever shapes it is compiled for."""
    sent = function.derived.get(stream)
    if sent is None:
        sent, data = RemoteValue(stream), function.to_bytes(flat=True)
        stream.put(Define(sent.number, data, _line()), len(data))
        function.derived.put(stream, sent)
    count = len(function.output_specs)

    def call(*arrays: RemoteValue) -> tuple[RemoteValue, ...]:
        results = tuple([RemoteValue(stream) for _ in range(count)])
        stream.put(
            Call(sent.number, executor, donated, _numbers(arrays), _numbers(results), _line())
        )
        return results

    return call


def _numbers(values: Any) -> tuple[int, ...]:
    return tuple([value.number for value in values])


def _line() -> str:
    return str(tracing.user_line())


class RemoteContext(EagerContext):
    """What `abstract_dask.remote` gives. Its ops return at once, and a read waits for them."""

    folds_constants = False
    may_borrow = False

    def __init__(self, name: str, traits: Traits, connection: Connection) -> None:
        self._connection = connection  # First, as `ab.synchronize` finds the context at once.
        super().__init__(name, _Kernels(), traits.dtypes, traits.capabilities)
        self.flushes_subnormals = traits.flushes_subnormals
        self.known_failures = traits.known_failures
        self._executor_names = traits.executors

    def publish(self, name: str, tree: Any, /, *, replace: bool = False) -> None:
        """Keep a tree's present values on this worker, for any client, until `unpublish`.

        A name that is taken raises, unless `replace` is set.
        """
        _published.publish(self, self._connection(), name, tree, replace)

    def lookup(self, name: str, /) -> Any:
        """The tree that was published under `name`, with its tensors copied to this context."""
        return _published.lookup(self, self._connection(), name)

    def unpublish(self, name: str, /) -> None:
        """Free what was published under `name`. The copies that `lookup` has made stay."""
        _published.unpublish(self._connection().link, name)

    def from_numpy(self, array: HostArray) -> RemoteValue:
        stream = self._connection()
        value = RemoteValue(stream)
        # A copy, since the owner may change the array before it is sent.
        stream.put(Upload(value.number, np.array(array), _line()), array.nbytes)
        return value

    def to_numpy(self, native: RemoteValue) -> HostArray:
        return native.stream.ask(Read(native.number, _line()))  # type: ignore[no-any-return]

    def to_native(self, native: RemoteValue) -> HostArray:
        return self.to_numpy(native)

    def receive_native(self, source: ImmediateTensorHandle) -> RemoteValue | None:
        if not isa(source.context, RemoteContext):
            return None
        stream, value = self._connection(), source.native
        is_near = value.stream.link.scheduler == stream.link.scheduler
        return stream.move_here(value) if is_near else None

    def synchronize(self) -> None:
        if self._connection.stream is not None:
            self._connection.stream.synchronize()

    def executor_names(self) -> list[str]:
        return list(self._executor_names)

    def executor(self, name: str | None) -> Executor:
        """Every graph is the worker's to compile, with its executor of this name."""
        if name not in (None, "python", *self._executor_names):
            known = ", ".join(map(repr, ["python", *self._executor_names]))
            raise UnsupportedError(f"{self.name} has no executor {name!r}. It has {known}.")

        def send(program: Program) -> Kernel:
            return _calling(self._connection(), function_of_region(program.region), name, ())

        return PartialExecutor(send, lacks=lambda step: not is_portable(step.signature))

    def compile_function(
        self,
        function: AbstractFunction,
        specs: tuple[TensorSpec, ...],
        executor: str | None,
        donated: tuple[int, ...] | None,
    ) -> tracing.Consuming:
        if not are_portable(function.op_types):
            # The compiler splits it around what has to run here, and comes back with the parts.
            return super().compile_function(function, specs, executor, donated)
        self.executor(executor)
        call = _calling(self._connection(), function, executor, donated)
        return tracing.Consuming(lambda arrays: call(*arrays))
