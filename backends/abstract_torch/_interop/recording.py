"""Recording a callback as a list of ATen ops, with the tensors that it closes over as inputs.

A derivative replays the recording. Calling the callback again would not do: by the backward pass a
loop's variable has moved on, and `torch.func.functional_call` has put the old parameters back.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from abstract_api.backend import Converted, TensorSpec
from abstract_api.backend.tracing import Procedure
from abstract_api.errors import TracingError, UnsupportedError
from abstract_torch._dtypes import FROM_TORCH, TO_TORCH
from abstract_torch._interop.autograd import call, has_tangent

aten = torch.ops.aten
RECORDER: ContextVar[Recorder | None] = ContextVar("abstract_torch.recorder", default=None)
# A replay may get tensors with other strides, of which these cannot make a view.
_REPLAYED_AS = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,  # noqa: SLF001
}
_READS = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
_NEEDS_VALUES = (
    "a callback needs the values of its tensors, and under torch.vmap or ab.vmap they have one for "
    "each lane. Choose with torch.where."
)
_EXPORTS = frozenset(["tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__"])


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor in a step. Its number is its place among all that a replay holds."""

    number: int


class _Step(NamedTuple):
    op: Callable[..., Any]
    arguments: Any
    results: Sequence[int | None]
    """A slot for each leaf that is a tensor. Some ops give a workspace only under autograd."""
    is_grad_enabled: bool


class _Refusal(BaseException):
    """It carries an error through the callback, whatever that catches."""


def _refuse(what: str) -> _Refusal:
    return _Refusal(UnsupportedError(f"a callback that is differentiated or batched cannot {what}"))


class Recorder(TorchDispatchMode):
    """Notes each op, and each tensor that comes from outside."""

    def __init__(self, has_values: bool, device: torch.device, is_nested: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_values, self.reads_values = has_values, False
        self.device, self.unwrapper = device, _Unwrapper(self)
        self._is_nested = is_nested
        self.steps: list[_Step] = []
        self.tensors: list[torch.Tensor] = []
        self.slots: dict[int, _Slot] = {}
        self.captured: dict[int, torch.Tensor] = {}
        self.constants: dict[int, tuple[torch.Tensor, int]] = {}
        self.own_nodes: set[Any] = set()
        self._outer_memory: set[int] = set()

    def add(self, x: torch.Tensor) -> int:
        """Give `x` a new slot. An op that writes to a tensor gives it one too."""
        self.slots[id(x)] = slot = _Slot(len(self.tensors))
        self.tensors.append(x)
        return slot.number

    def slot_of(self, x: torch.Tensor) -> _Slot:
        if id(x) not in self.slots:
            self._outer_memory.add(x.untyped_storage().data_ptr())
            # Inside another recording, any tensor may have other values at a replay.
            if x.requires_grad or self._is_nested:
                self.captured[self.add(x)] = x
            else:
                self.constants[self.add(x)] = x, _version(x)
        return self.slots[id(x)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:  # From `torch.tensor`, and the callback's to write to.
            self.constants[self.add(args[0])] = args[0], _version(args[0])
            op = aten.clone.default
        arguments = tree_map_only(torch.Tensor, self.slot_of, (args, kwargs))
        self._check(op, args, kwargs)
        # A made-up matrix may well be singular.
        is_skipped = op is aten._linalg_check_errors.default and not self.has_values  # noqa: SLF001
        result = None if is_skipped else op(*args, **kwargs)
        self._note(_REPLAYED_AS.get(op, op), arguments, result)
        return result

    def _note(self, op: Callable[..., Any], arguments: Any, result: Any) -> None:
        results = [self.add(y) if isinstance(y, torch.Tensor) else None for y in _leaves(result)]
        self.steps.append(_Step(op, arguments, results, torch.is_grad_enabled()))

    def _check(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
        if torch.Tag.nondeterministic_seeded in op.tags and given.get(
            "dropout_p", "attention" not in str(op)
        ):
            raise _refuse(f"draw random numbers, as {op} does. Call eval(), or draw them outside.")
        written = [
            given.get(x.name)
            for x in op._schema.arguments
            if (x.alias_info and x.alias_info.is_write)
            # The schema of a batch norm does not tell.
            or (x.name == "running_mean" and given.get("training") and "backward" not in str(op))
        ]
        for x in _tensors_in(written):
            if x.numel() and x.untyped_storage().data_ptr() in self._outer_memory:
                raise _refuse(f"write to a tensor that it closes over, as {op} does. Call eval().")
        is_masked = any(x.dtype is torch.bool for x in _tensors_in(given.get("indices")))
        if any(tag in op.tags for tag in _READS) and (op is not aten.index.Tensor or is_masked):
            self.note_read()

    def note_read(self) -> None:
        """The callback is about to look at values, which must then be the true ones."""
        if not self.has_values:
            raise _Refusal(TracingError(_NEEDS_VALUES))
        self.reads_values = True

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Record nothing for a while, as the callback has called a native function."""
        token = RECORDER.set(None)
        try:
            with _disable_current_modes():
                yield
        finally:
            RECORDER.reset(token)

    def call_whole(self, procedure: Procedure, given: Sequence[torch.Tensor]) -> Sequence[Any]:
        """That function's procedure as one step, since it has derivatives of its own."""
        arrays = list(map(self.unwrapper.plain, given))
        if not procedure.is_traced:
            self.note_read()
        if self.has_values:
            results = call(procedure, arrays)
            self.own_nodes.update(y.grad_fn for y in results)
        else:  # On made-up values a loop may never end.
            results = [_differentiable(_made_up(spec, self.device)) for spec in procedure.outputs]
            results = [y.clone() for y in results]
        arguments: Any = ([*map(self.slot_of, arrays)],), {}
        self._note(functools.partial(call, procedure), arguments, results)
        return results


class _Unwrapper(TorchFunctionMode):
    """Puts a plain tensor in the place of each outer one that carries a tangent or has lanes."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._stand_ins: dict[int, torch.Tensor] = {}

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if RECORDER.get() is not self._recorder:
            return f(*args, **(kwargs or {}))
        if getattr(f, "__name__", None) in _EXPORTS:
            self._recorder.note_read()
        args, kwargs = tree_map_only(torch.Tensor, self.plain, (args, kwargs or {}))
        return f(*args, **kwargs)

    def plain(self, x: torch.Tensor) -> torch.Tensor:
        recorder, inner = self._recorder, torch.func.debug_unwrap(x)
        if id(x) in self._stand_ins:
            return self._stand_ins[id(x)]
        if id(inner) in recorder.slots and inner is x:
            return x
        with _disable_current_modes():
            # A transform inside the callback wraps only what has been seen.
            if not (has_tangent(x) if inner is x else id(inner) not in recorder.slots):
                return x
            with temporarily_clear_interpreter_stack():
                if inner.shape == x.shape:
                    value = inner.detach().clone()
                else:
                    spec = TensorSpec(tuple(x.shape), FROM_TORCH[x.dtype])
                    value, recorder.has_values = _made_up(spec, x.device), False
                self._stand_ins[id(x)] = _differentiable(value)
        recorder.captured[recorder.add(value)] = x
        return value


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Inside, autograd works whatever the caller's mode, and keeps its tensors to itself."""
    engine, hooks = torch._C._autograd, []  # noqa: SLF001
    try:
        # torch.func refuses to run under such hooks, as those of torch.utils.checkpoint.
        while (pair := engine._top_saved_tensors_default_hooks(True)) is not None:  # noqa: SLF001
            engine._pop_saved_tensors_default_hooks()  # noqa: SLF001
            hooks.append(pair)
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        for pair in reversed(hooks):
            engine._push_saved_tensors_default_hooks(*pair)  # noqa: SLF001


def record(
    function: Callable[..., Sequence[Any]],
    specs: Sequence[TensorSpec],
    values: Sequence[torch.Tensor] | None,
    device: torch.device,
    is_nested: bool,
) -> Converted:
    """`function`, run once: on `values`, or else on made-up ones, which it must not read."""
    recorder = Recorder(values is not None, device, is_nested)
    unwrapper = recorder.unwrapper
    token = RECORDER.set(recorder)
    try:
        with temporarily_clear_interpreter_stack(), apart():
            made_up = (_made_up(spec, device) for spec in specs)
            inputs = [_differentiable(x.detach().clone()) for x in values or made_up]
            for x in inputs:
                recorder.add(x)
            with forward_ad._set_fwd_grad_enabled(False):  # noqa: SLF001
                with recorder, unwrapper:
                    found = function(*[x.clone() for x in inputs])
                    outputs = [unwrapper.plain(torch.as_tensor(y, device=device)) for y in found]
                slots = list(map(recorder.slot_of, outputs))
            _refuse_custom_functions(outputs, recorder)
    except _Refusal as refusal:
        raise refusal.args[0] from None
    except (RuntimeError, ValueError, AssertionError) as error:
        if recorder.has_values:
            raise
        raise TracingError(f"a callback failed while it was traced: {error}") from error
    finally:
        RECORDER.reset(token)
    # One that returns no tensor is called for its effect, such as logging.
    is_general = bool(outputs) and not recorder.reads_values
    if not is_general and not recorder.has_values:
        raise TracingError(_NEEDS_VALUES)
    replay = _Replay(recorder, len(inputs), slots)
    found_specs = [TensorSpec(tuple(y.shape), FROM_TORCH[y.dtype]) for y in outputs]
    return Converted(replay, found_specs, list(recorder.captured.values()), is_general)


class _Replay:
    """The recorded function, of the callback's inputs and then the tensors that it captured."""

    def __init__(self, recorder: Recorder, count: int, outputs: Sequence[_Slot]) -> None:
        self._inputs, self._outputs = [*range(count), *recorder.captured], outputs
        self._steps, self._constants = recorder.steps, recorder.constants

    def __call__(self, *arrays: torch.Tensor) -> list[torch.Tensor]:
        held: dict[int | None, Any] = dict(zip(self._inputs, arrays, strict=True))
        for number, (x, version) in self._constants.items():
            if _version(x) != version:
                raise UnsupportedError(
                    "a tensor that a callback closes over was written to after the call, and the "
                    "gradient needs its old value. Give the callback a clone of it."
                )
            held[number] = x
        for op, arguments, results, is_grad_enabled in self._steps:
            args, kwargs = _filled(arguments, held)
            with torch.set_grad_enabled(is_grad_enabled and torch.is_grad_enabled()):
                held.update(zip(results, _leaves(op(*args, **kwargs)), strict=True))
        return [held[slot.number] for slot in self._outputs]


def _filled(value: Any, held: dict[int | None, Any]) -> Any:
    """This is several times quicker than torch's `tree_map`."""
    if type(value) is _Slot:
        return held[value.number]
    if type(value) in (tuple, list):
        return [_filled(item, held) for item in value]
    if type(value) is dict:
        return {key: _filled(item, held) for key, item in value.items()}
    return value


def _leaves(value: Any) -> list[Any]:
    return [value] if isinstance(value, torch.Tensor) else tree_leaves(value)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [x for x in _leaves(value) if isinstance(x, torch.Tensor)]


def _made_up(spec: TensorSpec, device: torch.device) -> torch.Tensor:
    """Values that suit most functions: a valid index, a probability, a number with a logarithm."""
    dtype = TO_TORCH[spec.dtype]
    return torch.full(spec.shape, 0.5 * dtype.is_floating_point, device=device).to(dtype)


def _differentiable(x: torch.Tensor) -> torch.Tensor:
    """With this torch picks kernels that have derivatives."""
    return x.requires_grad_(x.is_floating_point() or x.is_complex())


def _version(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version  # noqa: SLF001


def _refuse_custom_functions(outputs: Sequence[torch.Tensor], recorder: Recorder) -> None:
    """The ops of such a function's `forward` have been recorded, and its `backward` has not."""
    seen = {None, *(x.grad_fn for x in recorder.captured.values())}
    pending: list[Any] = [y.grad_fn for y in outputs]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if isinstance(node, BackwardCFunction) and node not in recorder.own_nodes:
                raise _refuse(
                    f"use a torch.autograd.Function, here {type(node).__name__}. Write that "
                    "part with ab.custom_vjp and ab.interop.native."
                )
            pending += [each for each, _ in node.next_functions]
