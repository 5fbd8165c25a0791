"""The context that hands each op to several others."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import TO_DEVICE
from abstract_api._array.define.decompose import promote_inputs
from abstract_api._array.define.op import wrap_all
from abstract_api._array.tensor import Tensor
from abstract_api._core.attributes import Attrs
from abstract_api._core.consuming import Consuming
from abstract_api._core.dims import per_part, substitute, symbols
from abstract_api._core.hidden_arrays import refuse_hidden_arrays
from abstract_api._core.host import HostArray, is_array
from abstract_api._core.interfaces import (
    AbstractContext,
    AbstractFunction,
    AbstractTensorHandle,
    Handles,
    foreign_handle,
)
from abstract_api._core.op_record import OpRecord, Signature, has_collectives
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._data.batch_leaves import is_number, is_tree
from abstract_api._dispatch.immediate import ImmediateContext, ImmediateTensorHandle, Kernel
from abstract_api._dispatch.laziness import evaluating
from abstract_api._dispatch.scope import Scope, home
from abstract_api._parallel import handles
from abstract_api._parallel.collective import Collective
from abstract_api._parallel.rendezvous import PartThreads
from abstract_api._plugins.registry import context
from abstract_api._support.call_site import user_line
from abstract_api._support.counters import OPS_RUN
from abstract_api._support.spans import followed, span
from abstract_api.errors import (
    ArgumentError,
    BackendError,
    PackedError,
    ShapeError,
    UnsupportedError,
)
from abstract_api.rtti import isa

_T = TypeVar("_T")


def parallel(devices: Iterable[AbstractContext | str], /) -> ParallelContext:
    """A new context that runs each op on all of `devices`, each on its own part of the operands.

    They are eager contexts or their names: of any backends, repeated, or parallel themselves.
    """
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise ArgumentError(
            f'parallel takes a list of devices, as in ["numpy", "torch"], not {devices!r:.80}'
        )
    members = []
    for device in map(context, devices):
        if not isa(device, ImmediateContext):
            raise BackendError(
                f"parallel takes eager contexts, not {device}. Use ab.jit on the packed tensors."
            )
        members.append(device)
    if not members:
        raise ArgumentError("parallel needs at least one device")
    return ParallelContext(members)


class ParallelContext(ImmediateContext):
    """What `ab.parallel` gives. A tensor here is packed: it has a part on each of `devices`.

    One that is created here, or moved here, has the same value in every part.
    """

    handle_type = handles.PackedHandle
    devices: tuple[ImmediateContext, ...]
    """The contexts that it was made from, in order."""
    members: tuple[ImmediateContext, ...]
    """The context of each part: `devices`, with those that are parallel flattened."""

    def __init__(self, devices: Sequence[ImmediateContext]) -> None:
        super().__init__(f"parallel({', '.join(device.name for device in devices)})")
        self.devices = tuple(devices)
        self.members = sum(map(_members_of, devices), ())
        self._threads = PartThreads(len(self.members))
        self._anchors = [member.constant(np.zeros((), bool)) for member in self.members]
        self.dtypes = frozenset.intersection(*(device.dtypes for device in devices))
        self.capabilities = frozenset.intersection(*(device.capabilities for device in devices))
        self.flushes_subnormals = any(device.flushes_subnormals for device in devices)
        self.known_failures = {k: v for d in devices for k, v in d.known_failures.items()}

    def pack(self, parts: Iterable[Any], /) -> Any:
        """One tensor from a tensor, an array or a number for each device, which is moved there.

        The parts share a dtype and a number of dimensions, and may differ in their sizes. Trees of
        tensors, such as models, give a tree of packed tensors, and keep leaves such as text.
        """
        self._check_eager("pack")
        if not isinstance(parts, Iterable) or isinstance(parts, Tensor | str | dict):
            if isinstance(parts, Tensor) and parts.device is self:
                raise self._packed_already()
            raise ArgumentError(
                f"pack takes a list with a part for each device, not a {type(parts).__name__}"
            )
        parts = list(parts)
        if len(parts) != len(self.devices):
            raise ArgumentError(
                f"pack: {self} takes {len(self.devices)} parts, one for each device, but got "
                f"{len(parts)}"
            )
        if not is_tree(parts[0]):
            return self._pack_leaves(*parts)
        refuse_hidden_arrays("pack", tree.leaves(parts))
        return tree.map(lambda *x: _kept(x) if _is_static(x[0]) else self._pack_leaves(*x), *parts)

    def _pack_leaves(self, *parts: Any) -> Tensor:
        flat: list[Tensor] = []
        for part, device in zip(parts, self.devices, strict=True):
            if isinstance(part, Tensor) and part.device is self:
                raise self._packed_already()
            placed = xp.asarray(part, device=device)
            flat += handles.unpack_parts(placed) if isa(device, ParallelContext) else [placed]
        return handles.pack_parts(self, flat)

    def _packed_already(self) -> BackendError:
        return BackendError(f"pack: this tensor is packed on {self} already. Unpack it first.")

    def unpack(self, x: Any, /) -> tuple[Any, ...]:
        """The part of `x` on each device. A tree of packed tensors gives a tree for each."""
        self._check_eager("unpack")
        leaves, structure = tree.flatten(x)
        refuse_hidden_arrays("unpack", leaves)
        if not any(isinstance(leaf, Tensor) for leaf in leaves):
            raise ArgumentError(f"unpack takes a packed tensor, or a tree of them, not {x!r:.80}")
        count = len(self.devices)
        rows = [self._unpack_leaf(y) if isinstance(y, Tensor) else [y] * count for y in leaves]
        return tuple(map(structure.unflatten, zip(*rows, strict=True)))

    def _unpack_leaf(self, x: Tensor) -> list[Tensor]:
        if x.device is not self:
            whose = f"another {self}" if x.device.name == self.name else x.device
            raise BackendError(
                f"unpack: this {x.spec} is not packed on {self}, but lives on {whose}"
            )
        flat = iter(handles.unpack_parts(x))
        return [
            handles.pack_parts(device, list(itertools.islice(flat, len(device.members))))
            if isa(device, ParallelContext)
            else next(flat)
            for device in self.devices
        ]

    def _check_eager(self, method: str) -> None:
        if home(self) is not self:
            raise UnsupportedError(
                f"{user_line()}: a traced function runs on one part at a time, and cannot "
                f"{method}. Do that outside it, or combine the parts with ab.distributed."
            )

    def map_parts(self, f: Callable[..., _T], *tensors: Any) -> Any:
        if home(self) is not self:
            return f(*tensors)  # It raises its own error about tracing.
        rows = zip(*map(handles.unpack_parts, tensors), strict=True)
        results: list[Any] = [f(*row) for row in rows]
        return handles.pack_parts(self, results)

    def receive_tensor(self, tensor: Any, transfer: Callable[..., _T]) -> Any:
        return handles.pack_parts(self, [tensor.to_device(member) for member in self.members])

    @property
    def _anchor(self) -> ImmediateTensorHandle:
        return self._packed(self._anchors)

    def constant(self, array: HostArray) -> ImmediateTensorHandle:
        return self._packed([member.constant(array) for member in self.members])

    def _packed(self, parts: Sequence[Any]) -> ImmediateTensorHandle:
        return self.wrap(tuple(parts), handles.joined([part.spec for part in parts]))

    def to_numpy(self, native: handles.Parts) -> HostArray:
        raise PackedError(
            f"{user_line()}: this tensor has a part on each device of {self}, and no single "
            "value. Take the parts with x.device.unpack(x)."
        )

    def to_native(self, native: handles.Parts) -> Any:
        return self.to_numpy(native)

    def uploading(self) -> AbstractContextManager[Callable[[HostArray], AbstractTensorHandle]]:
        managers = [member.uploading() for member in self.members]

        @contextmanager
        def to_all() -> Iterator[Callable[[HostArray], AbstractTensorHandle]]:
            with ExitStack() as stack:
                uploads = list(map(stack.enter_context, managers))
                yield lambda array: self._packed([upload(array) for upload in uploads])

        return to_all()

    def synchronize(self) -> None:
        for member in self.members:
            member.synchronize()

    def kernel(self, signature: Signature) -> Kernel:
        def run(*natives: handles.Parts) -> Any:
            inputs = tuple(map(self.wrap, natives, signature.inputs))
            outputs: Any = self.execute(signature.op, inputs, signature.attrs)
            return [y.native for y in outputs] if signature.op.multiple else outputs[0].native

        return run

    def execute(self, op: OpRecord, inputs: Any, attrs: Attrs) -> Handles:
        if op is handles.PACK:
            return (self._from_parts(inputs[1:]),)
        for handle in inputs:
            if handle.context is not self:
                raise foreign_handle(op.name, self, handle)
        natives = [handle.native for handle in inputs]
        if op is handles.UNPACK:
            return natives[0]  # type: ignore[no-any-return]
        if op is TO_DEVICE:
            return (attrs["device"].constant(np.asarray(inputs[0])),)
        if isinstance(op, Collective):
            signature = op.resolve(tuple(handle.spec for handle in inputs), attrs)
            promoted: Any = promote_inputs(self, signature, inputs)[0]
            if attrs["group"] is None:  # Otherwise each member runs it, and counts it.
                for member in self.members:
                    OPS_RUN.add(1, member.name, op.name)
            with span(op.name, "op", self):
                return (
                    self._packed(self._run_collective(signature, [(x,) for x in promoted.native])),
                )
        rows = list(zip(*natives, strict=True)) or [()] * len(self.members)
        each = self._attrs_of_parts(op, attrs)
        results = self._on_each(
            lambda rank: self.members[rank].execute(op, rows[rank], each[rank]),
            any(has_collectives(f) for f in attrs.values() if isa(f, AbstractFunction)),
        )
        return tuple(map(self._packed, zip(*results, strict=True)))

    def _from_parts(self, parts: Handles) -> ImmediateTensorHandle:
        for part, member in zip(parts, self.members, strict=True):
            if part.context is not member:
                raise foreign_handle("pack", member, part)
        return self._packed([part.value("pack") for part in parts])

    def _attrs_of_parts(self, op: OpRecord, attrs: Attrs) -> list[Attrs]:
        """The attributes with each part's own sizes."""
        count = len(self.members)
        sizes = {symbol: per_part(symbol) for symbol in symbols(tuple(attrs.values()))}
        if not sizes or any(len(parts) != count for parts in sizes.values()):
            return [attrs] * count  # A member refuses a size that is not ours.
        chosen = ({symbol: parts[i] for symbol, parts in sizes.items()} for i in range(count))
        return [op.bind({k: substitute(v, own) for k, v in attrs.items()}) for own in chosen]

    def _on_each(self, task: Callable[[int], _T], concurrently: bool) -> list[_T]:
        """`task(rank)` for each part: in turn, or `concurrently` if it has collectives."""

        def attempt(rank: int) -> _T:
            try:
                return task(rank)
            except Exception as error:
                error.add_note(f"in part {rank} of {self}")
                raise

        if concurrently:
            return self._threads.run(attempt, self._run_collective)
        return list(map(attempt, range(len(self.members))))

    def _run_collective(self, signature: Signature, rows: Sequence[handles.Parts]) -> Sequence[Any]:
        """The result of a collective in each part."""
        op: Any = signature.op
        if signature.attrs["group"] is not None:
            # Part i of each process communicates with part i of the others, in the same order.
            pairs = zip(self.members, rows, strict=True)
            return [member.execute(op, row, signature.attrs)[0] for member, row in pairs]
        parts = [part for (part,) in rows]
        if len({part.spec for part in parts}) > 1:
            listed = ", ".join(str(part.spec) for part in parts)
            raise ShapeError(f"{op.name}: the parts must be alike, but are {listed}")
        with Scope(None, self.members[0]):
            return [y.handle for y in op.among_parts(wrap_all(parts), **signature.params)]

    def compile_function(
        self,
        function: AbstractFunction,
        specs: tuple[TensorSpec, ...],
        executor: str | None,
        donated: tuple[int, ...] | None,
    ) -> Consuming:
        members, concurrently = self.members, has_collectives(function)
        shapes = [handles.shapes_of_parts(spec, len(members)) for spec in specs]

        def compile_part(rank: int) -> tuple[Kernel, tuple[TensorSpec, ...]]:
            own = tuple(spec_of(s[rank], x.dtype) for s, x in zip(shapes, specs, strict=True))
            compiled = function.compile(members[rank], own, executor)
            run = evaluating(members[rank].evaluate, compiled.consume)
            return followed(members[rank].guard(run)), function.infer(own)

        programs = self._on_each(compile_part, False)

        def consume(packed: list[handles.Parts]) -> tuple[handles.Parts, ...]:
            # The handles keep their arrays, so one part's failure cannot cost another's inputs.
            arrays = [[parts[rank].native for parts in packed] for rank in range(len(members))]

            def run(rank: int) -> handles.Parts:
                program, outputs = programs[rank]
                return tuple(map(members[rank].wrap, program(arrays[rank]), outputs))

            return tuple(zip(*self._on_each(run, concurrently), strict=True))

        return Consuming(consume)

    def __reduce__(self) -> tuple[Any, ...]:
        return parallel, (self.devices,)


def _is_static(leaf: object) -> bool:
    return not (is_array(leaf) or is_number(leaf))


def _kept(leaves: Sequence[object]) -> object:
    if any(not _is_static(leaf) or leaf != leaves[0] for leaf in leaves):
        raise ArgumentError(
            f"pack: a leaf that is no array or number must be the same in all parts: {leaves!r:.80}"
        )
    return leaves[0]


def _members_of(device: ImmediateContext) -> tuple[ImmediateContext, ...]:
    return device.members if isa(device, ParallelContext) else (device,)
