"""A copy of a backend on NumPy's kernels, to find which kernels a check needs and which fail it."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np

import abstract_api as ab
from abstract_api.backend import (
    OPS,
    EagerContext,
    HostArray,
    Kernel,
    KernelTable,
    OpRecord,
    Signature,
    TensorSpec,
    Tier,
    dtypes as dt,
)
from abstract_api.rtti import cast
from abstract_conformance._checks.compare import require, require_equal
from abstract_conformance._checks.locations import defined_at
from abstract_conformance._checks.watch import CONVERSIONS, WATCH, Suspect

REQUIRED_DTYPES = frozenset([dt.bool, dt.int64])


class Need(NamedTuple):
    """A kernel that a backend must have and lacks, or without `op`, such a dtype."""

    op: str | None
    dtype: str


def is_required(op: OpRecord) -> bool:
    """Whether a backend must have a kernel for `op`, if it declares its dtype and capability."""
    return op.tier is not Tier.COMPOSITE and op.plugin is None


class Probe(EagerContext):
    """Takes each op as `backend` would, but has every primitive, and computes with NumPy.

    Only the op `on_trial` runs the backend's own kernel, which is held to a kernel's contract. If
    `CONVERSIONS` are on trial, every array makes a round trip to the backend.
    """

    def __init__(self, backend: ab.ImmediateContext, on_trial: str | None = None) -> None:
        table = KernelTable()
        table.specialize(*OPS)(self._find)
        dtypes = backend.dtypes | REQUIRED_DTYPES
        super().__init__(f"a likeness of {backend.name}", table, dtypes, backend.capabilities)
        self.needs: set[Need] = set()
        self.kernels: set[str] = set()
        """The ops for which the backend has a kernel."""
        self.usable: dict[str, Kernel] = {}
        """Those of its kernels that could have run, as it holds their dtypes too."""
        self.suspects: dict[Suspect, None] = {}
        """Those kernels and the conversions, with each dtype that they would have run on."""
        self.bad_conversion: tuple[Suspect, Exception] | None = None
        self.conversions_at = defined_at(getattr(backend, "from_numpy", backend.constant))
        self._backend, self._on_trial = backend, on_trial
        self._numpy = cast(ab.context("numpy"), ab.ImmediateContext)

    def from_numpy(self, array: HostArray) -> HostArray:
        return self._converted(array)

    def to_numpy(self, native: Any) -> HostArray:
        # If it seemed to borrow, the library would make copies itself, and not by kernels.
        return self._converted(native).copy()

    def _converted(self, native: Any) -> HostArray:
        array = np.asarray(native)
        dtype = dt.as_dtype(array.dtype)
        if self._holds(dtype):
            self.suspects[suspect := Suspect(CONVERSIONS, dtype.name)] = None
            if self._on_trial == CONVERSIONS and self.bad_conversion is None:
                WATCH.entering(suspect, self.conversions_at)
                try:
                    _require_round_trip(self._backend, array)
                except Exception as error:
                    self.bad_conversion = suspect, error
                WATCH.entering(None)
        return array

    def _holds(self, *dtypes: dt.DType) -> bool:
        lacking = set(dtypes) - self._backend.dtypes
        self.needs.update(Need(None, dtype.name) for dtype in lacking)
        return not lacking

    def _find(self, signature: Signature, context: object) -> Kernel | None:
        op, backend = signature.op, self._backend
        if op.driver:
            return None
        holds = self._holds(*(spec.dtype for spec in signature.inputs + signature.outputs))
        if not holds:
            backend = copy.copy(backend)
            backend.dtypes = self.dtypes
        suspect = Suspect(op.name, signature.dtype.name)
        own: Kernel | None = _raising(AssertionError("it has ended the process before"))
        WATCH.entering(suspect, "while it was specialised")
        try:
            own = own if WATCH.is_deadly(suspect) else backend.kernel(signature)
        except Exception as error:
            own = _raising(error)
        WATCH.entering(None)
        if own is None:
            if not is_required(op) or _is_rewritten(signature):
                return None
            self.needs.add(Need(op.name, signature.dtype.name))
        else:
            self.kernels.add(op.name)
            if holds:
                self.usable[op.name] = own
                self.suspects[suspect] = None
                if op.name == self._on_trial:
                    return self._audited(signature, backend.guard(own), defined_at(own))
        kernel = self._numpy.guard(
            self._numpy.kernel(signature) or _on_numpy(self._numpy, signature)
        )
        if self._on_trial != CONVERSIONS:
            return kernel
        # A kernel on trial gets its arrays by conversion too, and must not be blamed for that.

        def converting(*arrays: Any) -> Any:
            result = kernel(*map(self._converted, arrays))
            return list(map(self._converted, result)) if op.multiple else self._converted(result)

        return converting

    def _audited(self, signature: Signature, kernel: Kernel, where: str) -> Kernel:
        op, backend = signature.op, self._backend

        def run(*arrays: Any) -> Any:
            natives = [_native(backend, np.asarray(array)) for array in arrays]
            before = [backend.to_numpy(native).tobytes() for native in natives]
            WATCH.entering(Suspect(op.name, signature.dtype.name), where)
            try:
                result = kernel(*natives)
                pairs = zip(result if op.multiple else [result], signature.outputs, strict=True)
                outputs = [_read(backend, native, spec) for native, spec in pairs]
            finally:
                WATCH.entering(None)
            inputs = [backend.to_numpy(native) for native in natives]
            require([x.tobytes() for x in inputs] == before, "the kernel wrote to an input")
            if backend.buffers is not None and not op.may_alias:
                require(
                    not any(np.shares_memory(x, y) for x in inputs for y in outputs),
                    "the kernel's result shares memory with an input",
                )
            return outputs if op.multiple else outputs[0]

        return run


def _native(context: ab.ImmediateContext, array: HostArray) -> Any:
    return cast(context.constant(array), ab.ImmediateTensorHandle).native


def _require_round_trip(backend: ab.ImmediateContext, array: HostArray) -> None:
    back = backend.to_numpy(_native(backend, array))
    require(isinstance(back, np.ndarray), f"to_numpy returned {type(back).__name__}")
    for what in "dtype", "shape":
        require_equal(getattr(back, what), getattr(array, what), f"after a round trip, the {what}")
    if back.tobytes() != array.tobytes():  # Only a NaN's bits may change.
        for found, given in zip(back.ravel().tolist(), array.ravel().tolist(), strict=True):
            require_equal(str(found), str(given), "after a round trip, an element")


def _read(backend: ab.ImmediateContext, native: Any, spec: TensorSpec) -> HostArray:
    returned = f"the kernel returned {type(native).__name__}"
    try:
        array = backend.to_numpy(native)
    except Exception as error:
        raise AssertionError(f"{returned}, which to_numpy cannot read: {error}") from None
    require(
        (array.dtype, array.shape) == (spec.dtype.numpy, spec.shape),
        f"{returned} of {array.dtype}{list(array.shape)}, not {spec.dtype}{list(spec.shape)}",
    )
    return array


def _is_rewritten(signature: Signature) -> bool:
    """Whether the library computes this use of a primitive in float32, or from real parts."""
    op = signature.op
    widened = op.widens and any(spec.dtype in dt.HALF for spec in signature.inputs)
    return widened or (op.by_parts is not None and signature.dtype in dt.COMPLEX)


def _on_numpy(numpy: ab.ImmediateContext, signature: Signature) -> Kernel:
    """A kernel for what NumPy itself has to decompose."""

    def run(*arrays: Any) -> Any:
        inputs = tuple(map(numpy.wrap, arrays, signature.inputs))
        outputs = [np.array(y) for y in numpy.execute(signature.op, inputs, signature.attrs)]
        return outputs if signature.op.multiple else outputs[0]

    return run


def _raising(error: Exception) -> Kernel:
    def kernel(*arrays: Any) -> None:
        raise error

    return kernel
