"""`Procedure`: a function of tensors that another framework can treat as one op of its own.

Its derivatives and its batched form are procedures too, made by our transforms. So a framework that
has rules for calling one can differentiate and batch it to any order.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import move
from abstract_api._array.define.op import fresh, wrap
from abstract_api._array.define.rules import or_zeros
from abstract_api._array.tensor import Tensor, stored_handle
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DTypes
from abstract_api._core.interfaces import AbstractContext, AbstractFunction
from abstract_api._core.op_record import OPS, Effect
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._dispatch.immediate import ImmediateTensorHandle, Kernel
from abstract_api._dispatch.scope import Scope, active, restoring_scope
from abstract_api._foreign.narrowing import NARROW
from abstract_api._transforms.autodiff.forward import flat_jvp
from abstract_api._transforms.autodiff.maybe_zero import plain
from abstract_api._transforms.autodiff.tape import Linearized
from abstract_api._transforms.base.dependencies import dependencies_of, reached_by
from abstract_api._transforms.base.higher_order import Derivatives, Tensors
from abstract_api._transforms.base.staging import StagingContext
from abstract_api._transforms.batch.context import run_batched
from abstract_api._transforms.control.define import inline
from abstract_api._transforms.control.subgraph_rules import without_effects
from abstract_api.errors import TracingError, UnsupportedError
from abstract_api.rtti import cast

Flags = Sequence[bool]
Specs = Sequence[TensorSpec]


def scattered(values: Iterable[Any], flags: Flags) -> list[Any]:
    """A list with the next of `values` for each true flag, and None for each other."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


@restoring_scope
def staged(
    name: str, f: Callable[..., Tensors], specs: Specs, device: AbstractContext
) -> tuple[AbstractFunction, list[Tensor]]:
    """The graph of `f`, and the outer tensors that it takes after the inputs."""
    with Scope(None, device), StagingContext(device).running() as staging:
        results = f(*[wrap(staging.graph.add_parameter(spec)) for spec in specs])
        if staging.assigned:
            raise TracingError(f"{name} assigns to an outer tensor. Return the new value instead.")
        graph = staging.graph.finalize([y.handle for y in results], name)
    return graph, [wrap(stored_handle(x)) for x in staging.captured]


class Procedure:
    """A function from tensors of the specs `inputs` to a list of tensors, on `device`.

    A backend gets one in `Framework.call`, and never makes one. Cotangents are those of `ab.vjp`,
    which for complex numbers are conjugated as in torch.
    """

    is_traced = False
    """Whether it is a graph, and not Python that may read values."""
    has_effects = False
    """Whether it prints or calls Python, and so must run even if its results are unused."""
    may_raise = True
    """Whether values can make it raise, as an index out of range does."""

    def __init__(
        self,
        name: str,
        f: Callable[..., Tensors],
        inputs: Specs,
        device: AbstractContext,
        outputs: Callable[[], Iterable[TensorSpec]] | None = None,
    ) -> None:
        self.name, self.inputs, self.device = name, list(inputs), device
        self._f, self._infer = f, outputs
        self._outputs: list[TensorSpec] | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def outputs(self) -> list[TensorSpec]:
        """The specs of the results."""
        if self._outputs is None:
            found = self._infer() if self._infer else self._staged[0].output_specs
            self._outputs = list(found)
        return self._outputs

    @property
    def floating(self) -> list[bool]:
        """Which results can have a derivative."""
        return [spec.dtype in dt.FLOATING for spec in self.outputs]

    @restoring_scope
    def __call__(self, *inputs: Tensor) -> Tensors:
        with Scope(active(), self.device):
            results = self._f(*[move(x, self.device) for x in inputs])
        self._outputs = [y.spec for y in results]
        return results

    @functools.cached_property
    def _staged(self) -> tuple[AbstractFunction, list[Tensor]]:
        return staged(self.name, self, self.inputs, self.device)

    def compile(self, context: AbstractContext) -> Kernel:
        """The procedure as a function of the device's own arrays, made of `context`'s kernels."""
        graph, captured = self._staged
        run = graph.compile(context, graph.input_specs)
        constants = [cast(stored_handle(x), ImmediateTensorHandle).native for x in captured]
        return lambda *arrays: run(*arrays, *constants)

    @restoring_scope
    def record(
        self, inputs: Tensors, wanted: Flags
    ) -> tuple[Tensors, Callable[[Derivatives], Derivatives]]:
        """The results, and a pullback that does not run the procedure again."""
        run = Linearized(self, inputs, wanted, self.device)
        # A tape and its values refer to each other, and would wait for the garbage collector.
        weakref.finalize(run, run.tape.discard)
        return run.outputs, restoring_scope(functools.partial(run.vjp, keep=True))

    def under_derivative(self, wanted: Flags, residual_dtypes: DTypes = frozenset()) -> Procedure:
        """What gives the results while the `wanted` inputs are being differentiated.

        After them it may give residuals of these dtypes, which save a gradient some work.
        """
        return self

    def _varying(self, batched: Flags) -> list[bool] | None:
        """Which results may differ from lane to lane, if these inputs do. None means all."""
        return None

    def pushforward(self, given: Flags, forward: Procedure | None = None) -> Procedure:
        """From the inputs and the tangents of the `given`, to those of the floating results.

        Between those it takes the residuals of `forward`, which is from `under_derivative`.
        """
        return _Pushforward(self, given, forward if isinstance(forward, _Forward) else None)

    def pullback(self, wanted: Flags, given: Flags) -> Procedure:
        """From the inputs and the cotangents of the `given` results, to those of the `wanted`."""
        count = len(self.inputs)

        def run(*tensors: Tensor) -> Tensors:
            return self._vjp(tensors[:count], wanted, scattered(tensors[count:], given))

        inputs = *self.inputs, *compress(self.outputs, given)
        return self._derived("vjp", run, inputs, lambda: compress(self.inputs, wanted))

    def transposed(self, linear: Flags, given: Flags) -> Procedure:
        """The transpose in the `linear` inputs, with no conjugation.

        It goes from the other inputs and the cotangents of the `given` results to their cotangents.
        """
        known = [not flag for flag in linear]
        count = sum(known)

        def run(*tensors: Tensor) -> Tensors:
            cotangents = scattered(map(xp.conj, tensors[count:]), given)
            return list(map(xp.conj, self._adjoint(scattered(tensors, known), cotangents)))

        inputs = *compress(self.inputs, known), *compress(self.outputs, given)
        return self._derived("transpose", run, inputs, lambda: compress(self.inputs, linear))

    def batched(self, flags: Flags, size: int) -> tuple[Procedure, list[bool]]:
        """For `size` lanes, along a new first axis of the flagged inputs.

        It comes with flags for the results that have that axis. All lanes share the others.
        """
        batched = _Batched(self, flags, size)
        return batched, batched.batched_results

    def _derived(
        self,
        kind: str,
        f: Callable[..., Tensors],
        inputs: Specs,
        outputs: Callable[[], Iterable[TensorSpec]],
    ) -> Procedure:
        derived = Procedure(f"{kind}({self.name})", f, inputs, self.device, outputs)
        derived.may_raise = self.may_raise
        return derived

    def _again(self, *inputs: Tensor) -> Tensors:
        """A run for the sake of a derivative, after the one that gave the results."""
        return self(*inputs)

    def _vjp(self, inputs: Tensors, wanted: Flags, cotangents: Derivatives) -> Tensors:
        """The cotangents of the `wanted` inputs."""
        found = Linearized(self._again, inputs, wanted, self.device).vjp(cotangents)
        return list(compress(map(or_zeros, found, inputs), wanted))

    def _adjoint(self, inputs: Derivatives, cotangents: Derivatives) -> Tensors:
        """The cotangents of the inputs that are None, in which it is linear."""
        pairs = zip(inputs, self.inputs, strict=True)
        at_zero = [xp.zeros(spec.shape, dtype=spec.dtype) if x is None else x for x, spec in pairs]
        return self._vjp(at_zero, [x is None for x in inputs], cotangents)


class Traced(Procedure):
    """A procedure whose Python ran once, so nothing that changes later can change a derivative."""

    is_traced = True

    def __init__(self, graph: AbstractFunction, captured: Tensors, device: AbstractContext) -> None:
        constants = [move(x, device) for x in captured]
        self._graph, self._constants = graph, constants
        super().__init__(
            graph.name,
            lambda *inputs: inline(*inputs, *constants, function=graph),
            graph.input_specs[: len(graph.input_specs) - len(captured)],
            device,
        )
        self._outputs = list(graph.output_specs)
        effects = {OPS[name].effect for name in graph.op_types if name in OPS}
        self.has_effects = Effect.ORDERED in effects
        self.may_raise = bool(effects - {Effect.PURE}) or NARROW.name in graph.op_types

    def _again(self, *inputs: Tensor) -> Tensors:
        return inline(*inputs, *self._constants, function=without_effects(self._graph))

    def _varying(self, batched: Flags) -> list[bool] | None:
        return reached_by(dependencies_of(False, function=self._graph), batched)

    def under_derivative(self, wanted: Flags, residual_dtypes: DTypes = frozenset()) -> Procedure:
        # A compiler merges straight code with its repetition in the gradient, but not a loop.
        if "scan" in self._graph.op_types and residual_dtypes and any(self.floating):
            with contextlib.suppress(UnsupportedError):  # It may have only a forward derivative.
                forward = _Forward(self, wanted)
                if residual_dtypes.issuperset(spec.dtype for spec in forward.outputs):
                    return forward
        if "custom_vjp" not in self._graph.op_types:
            return self

        # A tape puts each `fwd` in the place of its function. Forward mode can then go over it.
        def run(*inputs: Tensor) -> Tensors:
            return self.record(list(map(fresh, inputs)), wanted)[0]

        recorded = self._derived("fwd", run, self.inputs, lambda: self.outputs)
        recorded.has_effects = self.has_effects
        return recorded


class _Forward(Traced):
    """The results of `base`, and then the residuals that `backward` needs besides the inputs."""

    def __init__(self, base: Procedure, wanted: Flags) -> None:
        def run(*inputs: Tensor) -> Tensors:
            outputs, pullback = base.record(inputs, wanted)
            # The values that the inner graph captures are the residuals.
            with StagingContext(base.device).running() as inner:
                for x in inputs:
                    inner.read(x)
                specs = compress(base.outputs, base.floating)
                cotangents = [wrap(inner.graph.add_parameter(spec)) for spec in specs]
                found = map(or_zeros, pullback(scattered(cotangents, base.floating)), inputs)
                handles = [g.handle for g in compress(found, wanted)]
                self._backward = inner.graph.finalize(handles, base.name)
            return [*outputs, *inner.captured[len(inputs) :]]

        super().__init__(*staged(base.name, run, base.inputs, base.device), base.device)
        self.residuals, self.may_raise = self.outputs[len(base.outputs) :], base.may_raise

    def backward(self, inputs: Tensors, residuals: Tensors, cotangents: Tensors) -> Tensors:
        """The cotangents of the wanted inputs, from those of all the floating results."""
        return inline(*inputs, *cotangents, *residuals, function=self._backward)


class _Pushforward(Procedure):
    def __init__(self, base: Procedure, given: Flags, forward: _Forward | None) -> None:
        known = *base.inputs, *(forward.residuals if forward else ())

        def run(*tensors: Tensor) -> Tensors:
            primals = tensors[: len(base.inputs)]
            tangents = scattered(tensors[len(known) :], given)
            outputs, found = flat_jvp(base._again, primals, tangents, base.device)
            return list(compress(map(or_zeros, plain(found), outputs), base.floating))

        inputs = *known, *compress(base.inputs, given)
        outputs = functools.partial(compress, base.outputs, base.floating)
        super().__init__(f"jvp({base.name})", run, inputs, base.device, outputs)
        self._base, self._given, self._forward, self._known = base, given, forward, len(known)
        self.may_raise = base.may_raise

    def _adjoint(self, inputs: Derivatives, cotangents: Derivatives) -> Tensors:
        """This is how JAX asks for a gradient. It comes from our vjp rules, and not the jvp."""
        base, count = self._base, len(self._base.inputs)
        known = [x for x in inputs[: self._known] if x is not None]
        if len(known) < self._known:
            return super()._adjoint(inputs, cotangents)
        linear = [t is None for t in inputs[self._known :]]
        present = [g for g in cotangents if g is not None]
        # Zeros for the unused results would turn an infinite slope of theirs into NaN.
        if self._forward and len(present) == len(cotangents):
            found = self._forward.backward(known[:count], known[count:], present)
            return list(compress(found, linear))
        wanted = list(map(bool, scattered(linear, self._given)))
        return base._vjp(known[:count], wanted, scattered(cotangents, base.floating))


class _Batched(Procedure):
    def __init__(self, base: Procedure, flags: Flags, size: int) -> None:
        self._base, self._flags, self._size = base, flags, size
        self._varying_results = base._varying(flags)

        def run(*inputs: Tensor) -> Tensors:
            results, found = run_batched(base, inputs, flags, size, base.device)
            rows = zip(results, found, self.batched_results, strict=True)
            return [xp.broadcast_to(y, (size, *y.shape)) if b and not f else y for y, f, b in rows]

        def outputs() -> Specs:
            return self._with_lanes(base.outputs, self.batched_results)

        inputs = self._with_lanes(base.inputs, flags)
        super().__init__(f"vmap({base.name})", run, inputs, base.device, outputs)
        self.has_effects, self.may_raise = base.has_effects, base.may_raise

    @property
    def batched_results(self) -> list[bool]:
        return self._varying_results or [True] * len(self._base.outputs)

    def _with_lanes(self, specs: Specs, flags: Flags) -> Specs:
        pairs = zip(specs, flags, strict=True)
        return [spec_of((self._size, *s.shape), s.dtype) if flag else s for s, flag in pairs]

    def _again(self, *inputs: Tensor) -> Tensors:
        base = self._base
        results, found = run_batched(base._again, inputs, self._flags, self._size, base.device)
        rows = zip(results, found, self.outputs, strict=True)
        return [y if f else xp.broadcast_to(y, spec.shape) for y, f, spec in rows]

    def _adjoint(self, inputs: Derivatives, cotangents: Derivatives) -> Tensors:
        if not all(self.batched_results):
            return super()._adjoint(inputs, cotangents)
        both = [*inputs, *cotangents]
        present = [x is not None for x in both]

        def one_lane(*tensors: Tensor) -> Tensors:
            given = scattered(tensors, present)
            return self._base._adjoint(given[: len(inputs)], given[len(inputs) :])

        flags = list(compress([*self._flags, *self.batched_results], present))
        tensors = [x for x in both if x is not None]
        results, found = run_batched(one_lane, tensors, flags, self._size, self.device)
        own = [flag for flag, x in zip(self._flags, inputs, strict=True) if x is None]
        pairs = zip(results, found, strict=True)
        lanes = [g if f else xp.broadcast_to(g, (self._size, *g.shape)) for g, f in pairs]
        # An input that all lanes share gets the sum of what they give it.
        return [
            g if flag else xp.astype(xp.sum(g, axis=0), g.dtype)
            for g, flag in zip(lanes, own, strict=True)
        ]
