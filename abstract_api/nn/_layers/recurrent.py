"""`LSTM` and `GRU`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from abstract_api import random
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.define.op import tensor_of
from abstract_api._array.nn.activations import sigmoid
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core.dtypes import DType
from abstract_api._transforms.control.scan import scan
from abstract_api.errors import ArgumentError, ShapeError
from abstract_api.nn._arguments import (
    checked_fraction,
    checked_size,
    look_up,
    parameter_dtype,
    with_features,
)
from abstract_api.nn._layers.dropout import dropout
from abstract_api.nn._layers.linear import affine, default_weights
from abstract_api.nn._modules.module import Module

_State = tuple[Tensor, ...]


def lstm_step(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    """An LSTM's next hidden state and cell, with the gates in torch's order."""
    enter, forget, candidate, leave = xp.split(from_input + from_hidden, 4, axis=-1)
    cell = sigmoid(forget) * state[1] + sigmoid(enter) * xp.tanh(candidate)
    return sigmoid(leave) * xp.tanh(cell), cell


def gru_step(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    """A GRU's next hidden state, with the gates in torch's order."""
    x_reset, x_update, x_candidate = xp.split(from_input, 3, axis=-1)
    h_reset, h_update, h_candidate = xp.split(from_hidden, 3, axis=-1)
    candidate = xp.tanh(x_candidate + sigmoid(x_reset + h_reset) * h_candidate)
    return (candidate + sigmoid(x_update + h_update) * (state[0] - candidate),)


class _Recurrent(Module, ABC):
    layers: int
    bidirectional: bool
    dropout: float
    _gates: ClassVar[int]
    _state_parts: ClassVar[int]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        dtype: DType | None = None,
        key: Tensor,
    ) -> None:
        name = type(self).__name__
        inputs = checked_size(name, "input_size", input_size)
        hidden = checked_size(name, "hidden_size", hidden_size)
        self.layers = checked_size(name, "layers", layers)
        self.bidirectional = bool(bidirectional)
        self.dropout = checked_fraction(name, "dropout", dropout)
        rows, shapes = self._gates * hidden, dict[str, tuple[int, ...]]()
        for layer in range(layers):
            for suffix in self._suffixes(layer):
                shapes[f"weight_ih{suffix}"] = rows, inputs
                shapes[f"weight_hh{suffix}"] = rows, hidden
                if bias:
                    shapes[f"bias_ih{suffix}"] = shapes[f"bias_hh{suffix}"] = (rows,)
            inputs = hidden * (1 + self.bidirectional)
        for (field, shape), part in zip(
            shapes.items(), random.split(key, len(shapes)), strict=True
        ):
            setattr(self, field, default_weights(part, shape, hidden, parameter_dtype(name, dtype)))

    @staticmethod
    @abstractmethod
    def _step(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
        """The next state, whose first part is the output, from the input and hidden terms."""

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _parameters(self, name: str) -> tuple[Tensor, Tensor | None]:
        """A weight and its bias, in at least float32."""
        weight, bias = getattr(self, f"weight_{name}"), getattr(self, f"bias_{name}", None)
        return widened(tensor_of(weight)), None if bias is None else widened(tensor_of(bias))

    def _run(
        self, x: Operand, state: Any, lengths: Operand | None, key: Tensor | None
    ) -> tuple[Tensor, _State]:
        x = with_features(type(self).__name__, x, vars(self)["weight_ih_l0"], ndim=2)
        initial, running = self._initial(x, state), self._running(x, lengths)
        # 16-bit floats go through all the steps as float32, and are rounded once.
        dtype, initial = initial[0].dtype, tuple(map(widened, initial))
        x, final = widened(xp.moveaxis(x, -2, 0)), list[_State]()
        if running is not None:
            x = xp.where(running, x, 0)  # A NaN in the padding would reach the gradients.
        for layer in range(self.layers):
            if layer and key is not None and self.dropout:
                x = dropout(x, self.dropout, random.fold_in(key, layer))
            outputs = []
            for suffix in self._suffixes(layer):
                last, y = self._scan(x, tuple(h[len(final)] for h in initial), running, suffix)
                outputs.append(y)
                final.append(last)
            x = xp.concat(outputs, axis=-1)
        results = xp.moveaxis(x, 0, -2), *map(xp.stack, zip(*final, strict=True))
        y, *parts = (xp.astype(result, dtype, copy=False) for result in results)
        return y, tuple(parts)

    def _scan(
        self, x: Tensor, state: _State, running: Tensor | None, suffix: str
    ) -> tuple[_State, Tensor]:
        """One layer in one direction. A sequence that is not `running` keeps its state."""
        recurrent = self._parameters(f"hh{suffix}")

        def step(state: _State, now: tuple[Tensor, Tensor | None]) -> tuple[_State, Tensor]:
            from_input, active = now
            after = self._step(from_input, affine(state[0], *recurrent), state)
            if active is None:
                return after, after[0]
            kept = tuple(xp.where(active, *pair) for pair in zip(after, state, strict=True))
            return kept, xp.where(active, after[0], 0)

        # The gates' input term needs no state, so one product serves all steps.
        steps = affine(x, *self._parameters(f"ih{suffix}")), running
        return scan(step, state, steps, reverse=suffix.endswith("reverse"))

    def _initial(self, x: Tensor, state: Any) -> _State:
        weight = vars(self)["weight_hh_l0"]
        shape = self.layers * (1 + self.bidirectional), *x.shape[:-2], weight.shape[1]
        if state is None:
            return (xp.zeros(shape, dtype=xp.result_type(x, weight)),) * self._state_parts
        parts = tuple(tensor_of(part, x, weight) for part in state)
        for part in parts:
            if not sizes_agree(x, part.shape, shape):
                raise ShapeError(
                    f"{type(self).__name__}: for a {x.spec}, a state is (layers * "
                    f"directions, ..., hidden_size), which is {shape}, not {part.shape}"
                )
        dtype = xp.result_type(x, weight, *parts)
        return tuple(xp.astype(part, dtype, copy=False) for part in parts)

    def _running(self, x: Tensor, lengths: Operand | None) -> Tensor | None:
        """Whether each sequence has an element at each step, as (length, ..., 1)."""
        if lengths is None:
            return None
        name, lengths = type(self).__name__, tensor_of(lengths)
        if not sizes_agree(x, lengths.shape, x.shape[:-2]):
            raise ShapeError(
                f"{name}: a {x.spec} needs lengths of shape {x.shape[:-2]}, not {lengths.shape}"
            )
        steps = xp.arange(x.shape[-2] + 1)
        lengths = look_up(name, "length", lengths, steps.shape[0], steps.__getitem__)
        return xp.moveaxis(steps[:-1] < lengths[..., None], -1, 0)[..., None]


class LSTM(_Recurrent, init=False):
    """Long short-term memory over (..., length, input_size), with torch's gates and parameters.

    `dropout` is the rate between layers.
    """

    _gates = 4
    _state_parts = 2
    _step = staticmethod(lstm_step)

    def __call__(
        self,
        x: Operand,
        state: tuple[Tensor, Tensor] | None = None,
        *,
        lengths: Operand | None = None,
        key: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The last layer's output at each step, and the final state `(h, c)`.

        Each part of a state is (layers * directions, ..., hidden_size), and zeros by default.
        Steps beyond `lengths` are padding: they give zeros, and leave the state alone.
        """
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise ArgumentError(f"LSTM: the state is a pair (h, c), not {state!r:.80}")
        y, (h, c) = self._run(x, state, lengths, key)
        return y, (h, c)


class GRU(_Recurrent, init=False):
    """Gated recurrent units over (..., length, input_size), with torch's gates and parameters.

    `dropout` is the rate between layers.
    """

    _gates = 3
    _state_parts = 1
    _step = staticmethod(gru_step)

    def __call__(
        self,
        x: Operand,
        state: Tensor | None = None,
        *,
        lengths: Operand | None = None,
        key: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The last layer's output at each step, and the final state. See `LSTM`."""
        y, (h,) = self._run(x, None if state is None else [state], lengths, key)
        return y, h
