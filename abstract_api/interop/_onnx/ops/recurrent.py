"""RNN, GRU and LSTM, each as a scan."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from abstract_api import nn
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._transforms.control.scan import scan
from abstract_api.interop._onnx.ops import activations as act
from abstract_api.interop._onnx.ops.table import Tensors, chosen, op

_Activation = Callable[[Tensor], Tensor]
_Cell = Callable[[int, Sequence[_Activation], Tensors, Tensor], Tensors]
"""The next state, from the direction's number, its activations, the state and `x @ W.T`."""

_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "relu": (nn.relu, ()),
    "tanh": (xp.tanh, ()),
    "sigmoid": (nn.sigmoid, ()),
    "affine": (lambda x, alpha=1.0, beta=0.0: alpha * x + beta, ("alpha", "beta")),
    "leakyrelu": (act.LeakyRelu, ("alpha",)),
    "thresholdedrelu": (act.ThresholdedRelu, ("alpha",)),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: alpha * xp.tanh(beta * x), ("alpha", "beta")),
    "hardsigmoid": (act.HardSigmoid, ("alpha", "beta")),
    "elu": (act.Elu, ("alpha",)),
    "softsign": (act.Softsign, ()),
    "softplus": (nn.softplus, ()),
}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[_Activation]:
    """Each that has an alpha or a beta takes the next that is left."""
    left = {"alpha": list(alphas), "beta": list(betas)}
    found: list[_Activation] = []
    for name in names:
        function, keys = chosen("activations", name.lower(), _ACTIVATIONS)
        found.append(functools.partial(function, **{k: left[k].pop(0) for k in keys if left[k]}))
    return found


def _run(
    cell: _Cell,
    defaults: Sequence[str],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> Tensors:
    """Every output, and then each part of the last state."""
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    reversals = chosen("direction", direction, ways)
    functions = _activations(activations or [*defaults] * 2, activation_alpha, activation_beta)
    if layout:
        x, *initial = (v if v is None else xp.swapaxes(v, 0, 1) for v in (x, *initial))  # type: ignore[assignment]
    zeros = xp.zeros((x.shape[1], r.shape[2]), dtype=x.dtype)
    is_live = None if lengths is None else (xp.arange(x.shape[0])[:, None] < lengths)[..., None]

    def one_way(way: int, reverse: bool) -> Tensors:
        own = functions[way * len(defaults) :][: len(defaults)]

        def step(state: Tensors, inputs: tuple[Tensor, Tensor | None]) -> tuple[Tensors, Tensor]:
            projected, live = inputs
            new = cell(way, own, state, projected)
            if live is None:
                return new, new[0]
            kept = tuple(xp.where(live, *pair) for pair in zip(new, state, strict=True))
            return kept, xp.where(live, new[0], 0)

        projected = x @ w[way].T if bias is None else x @ w[way].T + bias[way, : w.shape[1]]
        start = tuple(zeros if v is None else v[way] for v in initial)
        last, outputs = scan(step, start, (projected, is_live), reverse=reverse)
        if lengths is not None:
            last = tuple(xp.where(lengths[:, None] > 0, part, 0) for part in last)
        return outputs, *last

    outputs, *states = zip(*itertools.starmap(one_way, enumerate(reversals)), strict=True)
    y = xp.stack(outputs, axis=1)
    return xp.moveaxis(y, 2, 0) if layout else y, *(xp.stack(s, axis=layout) for s in states)


def _recurrent(
    h: Tensor, r: Tensor, bias: Tensor | None, way: int, gates: slice = slice(None)
) -> Tensor:
    """What the hidden state adds to these gates."""
    y = h @ r[way, gates].T
    return y if bias is None else y + bias[way, r.shape[1] :][gates]


def _clipped(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else xp.clip(x, -clip, clip)


@op
def RNN(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    clip: float | None = None,
    **options: Any,
) -> Tensors:
    def cell(way: int, functions: Sequence[_Activation], state: Tensors, given: Tensor) -> Tensors:
        return (functions[0](_clipped(given + _recurrent(state[0], r, bias, way), clip)),)

    return _run(cell, ["tanh"], x, w, r, bias, lengths, [initial_h], **options)


@op
def GRU(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    clip: float | None = None,
    linear_before_reset: int = 0,
    **options: Any,
) -> Tensors:
    gates, rest = slice(2 * r.shape[2]), slice(2 * r.shape[2], None)

    def cell(way: int, functions: Sequence[_Activation], state: Tensors, given: Tensor) -> Tensors:
        (f, g), (h,) = functions, state
        both = f(_clipped(given[:, gates] + _recurrent(h, r, bias, way, gates), clip))
        update, reset = xp.split(both, 2, axis=1)
        if linear_before_reset:
            remembered = reset * _recurrent(h, r, bias, way, rest)
        else:
            remembered = _recurrent(reset * h, r, bias, way, rest)
        return ((1 - update) * g(_clipped(given[:, rest] + remembered, clip)) + update * h,)

    return _run(cell, ["sigmoid", "tanh"], x, w, r, bias, lengths, [initial_h], **options)


@op
def LSTM(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    clip: float | None = None,
    input_forget: int = 0,
    **options: Any,
) -> Tensors:
    def cell(way: int, functions: Sequence[_Activation], state: Tensors, given: Tensor) -> Tensors:
        (f, g, squash), (h, c) = functions, state
        sums = xp.split(given + _recurrent(h, r, bias, way), 4, axis=1)

        def gate(number: int, c: Tensor) -> Tensor:
            """The input, output and forget gates, in that order."""
            total = sums[number]
            if peepholes is not None:
                total = total + xp.split(peepholes[way], 3)[number] * c
            return f(_clipped(total, clip))

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(_clipped(sums[3], clip))
        return gate(1, c) * squash(c), c

    defaults = ["sigmoid", "tanh", "tanh"]
    return _run(cell, defaults, x, w, r, bias, lengths, [initial_h, initial_c], **options)
