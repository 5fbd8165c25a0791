"""`EagerContext`: all of an eager backend except its kernels and its conversions."""

from __future__ import annotations

import copy
import functools
from abc import abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from abstract_api._array.conversion import ASTYPE, COPY, TO_DEVICE
from abstract_api._array.define.decompose import decompose_for, promote_inputs
from abstract_api._core.attributes import Attrs
from abstract_api._core.dims import symbols
from abstract_api._core.dtypes import ALL_DTYPES, DType, DTypes, as_dtype
from abstract_api._core.host import HostArray
from abstract_api._core.interfaces import Handles, foreign_handle
from abstract_api._core.op_record import OpRecord, Signature
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._dispatch.immediate import (
    CAPABILITIES,
    ImmediateContext,
    ImmediateTensorHandle,
    Kernel,
    live_contexts,
)
from abstract_api._dispatch.laziness import evaluated_once, evaluating
from abstract_api._eager.blockwise_reductions import reduce_in_blocks
from abstract_api._eager.in_place import Overwrite, unpinning
from abstract_api._eager.kernel_table import KernelTable
from abstract_api._eager.repeated_elements import keeping_repeats
from abstract_api._plugins.additions import AddedKernels
from abstract_api._plugins.registry import kernels_for
from abstract_api._support.cache import BoundedCache
from abstract_api._support.counters import BYTES_MOVED, HOST, IN_TRANSIT, OPS_RUN, Ticker
from abstract_api._support.spans import RECORDERS, followed, span
from abstract_api.errors import TracingError, UnsupportedError

_MAX_PLANS = 16384


class _Plan(NamedTuple):
    signature: Signature
    kernel: Kernel | None
    """Takes the inputs as given, and casts them if it must. None if the op is to be decomposed."""
    runs: Ticker | None = None
    """None if other ops are counted in its place: those of a call, or of a decomposition."""
    overwrite: Overwrite | None = None


class EagerContext(ImmediateContext):
    """The base of eager backends. A subclass gives a `KernelTable`, `from_numpy` and `to_numpy`.

    Unless `capabilities` are given, they are those for which the table has any kernel.
    """

    may_borrow: bool = True
    """False if `from_numpy` never shares memory, which spares the round trip that finds out."""

    def __init__(
        self,
        name: str,
        kernels: KernelTable,
        dtypes: DTypes = ALL_DTYPES,
        capabilities: Iterable[str] | None = None,
    ) -> None:
        super().__init__(name)
        self.dtypes = frozenset(dtypes)
        self.capabilities = frozenset(
            CAPABILITIES & kernels.capabilities if capabilities is None else capabilities
        )
        live_contexts.add(self)
        self._kernels = kernels
        self._added: AddedKernels | None = None
        self._plugin_name = name
        self._composite_kernels = True
        self._plans: BoundedCache[Hashable, _Plan] = BoundedCache(_MAX_PLANS)
        self._shortcuts: BoundedCache[Hashable, tuple[Kernel, TensorSpec, Ticker]] = BoundedCache(
            _MAX_PLANS
        )

    @abstractmethod
    def from_numpy(self, array: HostArray) -> Any:
        """A native array on this device. It may share memory with `array`."""

    def constant(self, array: HostArray) -> ImmediateTensorHandle:
        spec = spec_of(array.shape, self._check_dtype(as_dtype(array.dtype)))
        convert = self.from_numpy
        if self.evaluate:
            convert = evaluating(self.evaluate, convert, multiple=False)
        if RECORDERS and array.shape:  # Python numbers among operands would only be noise.
            with span("from_host", "transfer", self):
                native = convert(array)
        else:
            native = convert(array)
        if not IN_TRANSIT.get():
            BYTES_MOVED.add(array.nbytes, HOST, self.name)
        return self.wrap(native, spec)

    def kernel(self, signature: Signature) -> Kernel | None:
        for spec in signature.inputs + signature.outputs:
            self._check_dtype(spec.dtype)
        if signature.op.capability in CAPABILITIES - self.capabilities:
            name, needed = signature.op.name, signature.op.capability
            raise UnsupportedError(f"{name}: {self.name} does not support {needed}")
        op = signature.op
        switched_off = op.decomposition is not None and not self._composite_kernels
        added = self._added_kernel(signature)
        kernel = None if switched_off else added or self._kernels.find(signature, self)
        return op.driver(signature, self) if kernel is None and op.driver else kernel

    def is_overridden(self, signature: Signature) -> bool:
        return self._added_kernel(signature) is not None

    def _added_kernel(self, signature: Signature) -> Kernel | None:
        if self._added is None:
            self._added = kernels_for(self._plugin_name)
        return None if self._added is None else self._added.find(signature, self)

    def _check_dtype(self, dtype: DType) -> DType:
        if dtype not in self.dtypes:
            raise UnsupportedError(f"{self.name} does not support {dtype}", dtype=dtype.name)
        return dtype

    def decomposition(self, signature: Signature) -> Kernel:
        """The op's decomposition on native arrays, for a kernel to give its hard cases to."""

        def kernel(*natives: Any) -> Any:
            inputs = tuple(map(self.wrap, natives, signature.inputs))
            results: Any = decompose_for(self, self, signature, inputs)
            return [x.native for x in results] if signature.op.multiple else results[0].native

        return kernel

    def decomposing(self) -> Self:
        """A separate context like this one, which decomposes every composite. It is for tests."""
        twin = copy.copy(self)
        EagerContext.__init__(
            twin, f"{self.name} (decomposing)", self._kernels, self.dtypes, self.capabilities
        )
        twin._composite_kernels, twin._plugin_name = False, self._plugin_name  # noqa: SLF001
        return twin

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def execute(self, op: OpRecord, inputs: Any, attrs: Attrs) -> Handles:
        # Ops of one or two inputs that have run before are spelled out: this is the hot path.
        count = len(inputs)
        if count == 2:
            a, b = inputs
            shortcut = self._shortcuts.get((op, attrs.key, a.spec, b.spec))
            if shortcut is None or a.context is not self or b.context is not self or RECORDERS:
                return self._execute(op, inputs, attrs)
            kernel, spec, runs = shortcut
            next(runs)
            native = kernel(a.native, b.native)
        elif count == 1:
            (a,) = inputs
            shortcut = self._shortcuts.get((op, attrs.key, a.spec))
            if shortcut is None or a.context is not self or RECORDERS:
                return self._execute(op, inputs, attrs)
            kernel, spec, runs = shortcut
            next(runs)
            native = kernel(a.native)
        else:
            return self._execute(op, inputs, attrs)
        handle = self.handle_type()
        handle.context = self
        handle.spec = spec
        handle.native = native
        return (handle,)

    def _execute(self, op: OpRecord, inputs: Any, attrs: Attrs, timed: bool = False) -> Handles:
        if RECORDERS and not timed and not op.calls:
            with span(op.name, "op", self):
                return self._execute(op, inputs, attrs, timed=True)
        drive = op.multiple and getattr(op, "across_devices", None)  # A trait of `HigherOrderOp`.
        if drive and (outputs := drive(op, inputs, attrs)) is not None:
            return outputs  # type: ignore[no-any-return]
        for handle in inputs:
            if handle.context is not self:
                raise foreign_handle(op.name, self, handle)
        specs = tuple([handle.spec for handle in inputs])
        signature, kernel, runs, overwrite = self._plan(op, specs, attrs)
        if overwrite is not None and specs != signature.inputs:
            return self._execute(op, promote_inputs(self, signature, inputs), attrs, timed)
        if runs is not None:
            next(runs)
        if overwrite is not None:
            result = overwrite.attempt(inputs[0], *[handle.native for handle in inputs[1:]])
            if result is not None:
                return (result,)
        if kernel is None:
            inputs = promote_inputs(self, signature, inputs)
            # An op that holds functions may loop for long.
            if self.evaluate and not (RECORDERS or signature.functions or op is TO_DEVICE):
                decompose = functools.partial(decompose_for, self, self, signature, inputs)
                return evaluated_once(self.evaluate, decompose)  # type: ignore[no-any-return]
            return decompose_for(self, self, signature, inputs)
        result = kernel(*[handle.native for handle in inputs])
        if op.multiple:
            return tuple(map(self.wrap, result, signature.outputs))
        return (self.wrap(result, signature.outputs[0]),)

    def _plan(self, op: OpRecord, specs: tuple[TensorSpec, ...], attrs: Attrs) -> _Plan:
        if op.calls:
            function = attrs["function"]
            plan: _Plan | None = function.derived.get((self, specs))
            if plan is None:
                signature = op.resolve(specs, attrs)
                plan = _Plan(
                    signature, followed(self._outermost(function.compile(self, specs), op))
                )
                function.derived.put((self, specs), plan)
            return plan

        key = (op, attrs.key, *specs)
        plan = self._plans.get(key)
        if plan is None:
            if leaked := symbols(tuple(attrs.values())):
                raise TracingError(
                    f"{op.name}: the dimension {leaked.pop()} has a size only in its trace"
                )
            signature = op.resolve(specs, attrs)
            kernel = self._copy_on_host(signature) or self.kernel(signature)
            runs = OPS_RUN.ticker(self.name, op.name)
            if specs and (blockwise := reduce_in_blocks(self, signature, specs[0])):
                plan = _Plan(signature, self._outermost(blockwise, op), runs)
            elif kernel is None:
                plan = _Plan(signature, None, runs if op is TO_DEVICE else None)
            else:
                kernel = self._casting(unpinning(self, signature, kernel), signature, specs)
                kernel = keeping_repeats(self, signature, specs, kernel)
                plan = _Plan(
                    signature, self._outermost(kernel, op), runs, Overwrite.plan(self, signature)
                )
            if self._added is None:  # A plugin is being imported, and may yet add a kernel.
                return plan
            if attrs.key is not None:
                self._plans.put(key, plan)
        simple = not op.multiple and plan.overwrite is None and len(specs) in (1, 2)
        if plan.kernel and plan.runs and simple and attrs.key is not None:
            self._shortcuts.put(key, (plan.kernel, plan.signature.outputs[0], plan.runs))
        return plan

    def _copy_on_host(self, signature: Signature) -> Kernel | None:
        """Without `buffers` a kernel may give a view, which an array's owner could change."""
        if signature.op is not COPY or self.buffers is not None or not self.may_borrow:
            return None
        owner = np.zeros(1, self._check_dtype(signature.dtype).numpy)
        if not np.may_share_memory(owner, self.to_numpy(self.from_numpy(owner))):
            return None
        return lambda x: self.from_numpy(self.to_numpy(x).copy())

    def _outermost(self, kernel: Kernel, op: OpRecord) -> Kernel:
        """`kernel`, for results that become tensors."""
        return self.guard(evaluating(self.evaluate, kernel, op.multiple))

    def _casting(
        self, kernel: Kernel, signature: Signature, specs: tuple[TensorSpec, ...]
    ) -> Kernel:
        """`kernel`, for inputs that have yet to be promoted."""
        if specs == signature.inputs:
            return kernel
        casts = [
            None if given is wanted else self._cast_kernel(given, wanted.dtype)
            for given, wanted in zip(specs, signature.inputs, strict=True)
        ]
        return lambda *xs: kernel(*[f(x) if f else x for f, x in zip(casts, xs, strict=True)])

    def _cast_kernel(self, spec: TensorSpec, dtype: DType) -> Kernel:
        kernel = self.kernel(ASTYPE.resolve((spec,), ASTYPE.bind({"dtype": dtype})))
        if kernel is None:
            message = f"astype on {spec.dtype}: {self.name} has no kernel for it"
            raise UnsupportedError(message, op="astype", dtype=spec.dtype.name)
        return kernel
