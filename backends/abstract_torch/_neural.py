"""torch's fused kernels for softmax, normalisation, attention and convolution."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from abstract_api.backend import Kernel, Signature, dtypes as dt
from abstract_torch import _activations, _cross_entropy, _pooling  # noqa: F401 - they add kernels
from abstract_torch._kernels import KERNELS

if TYPE_CHECKING:
    from abstract_torch._context import TorchContext

aten = torch.ops.aten
FUSED: set[str] = set()
"""The names of the ops that have a kernel here."""


def _fused(name: str, kernel: Callable[..., Any], *, halves: bool = True) -> None:
    """Add a kernel. It leaves to the core the empty tensors, which torch often refuses.

    On the CPU, 16-bit floats go there too: torch would round them along the way.
    """

    @KERNELS.specialize(name, dtypes=dt.REAL_FLOATING)
    def specialize(signature: Signature, context: TorchContext) -> Kernel | None:
        if any(0 in spec.shape for spec in signature.inputs + signature.outputs):
            return None
        if signature.dtype in dt.HALF and (context.on_host or not halves):
            return None
        bound = functools.partial(kernel, **signature.params)
        return (
            _in_full_precision(bound)
            if "groups" in signature.params and not context.on_host
            else bound
        )

    FUSED.add(name)


def _in_full_precision(kernel: Kernel) -> Kernel:
    """cuDNN uses TF32 by default. Here it does only if matrix products were told to."""
    convolutions: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]

    def run(*arrays: Tensor) -> Any:
        before = convolutions.fp32_precision
        allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
        convolutions.fp32_precision = "tf32" if allowed else "ieee"
        try:
            return kernel(*arrays)
        finally:
            convolutions.fp32_precision = before

    return run


def recorded(
    forward: Kernel, count: int, arrays: Sequence[Tensor], params: dict[str, Any]
) -> tuple[Tensor, list[Tensor]]:
    """The result of `forward` under autograd, and its first `count` inputs as the leaves."""
    with torch.inference_mode(False), torch.enable_grad():
        given = [x.clone() if x.is_inference() else x.detach() for x in arrays]
        leaves = [x.requires_grad_() for x in given[:count]]
        return forward(*given, **params), leaves


def pulled(y: Tensor, leaves: Sequence[Tensor], g: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the leaves that `recorded` gave."""
    with torch.inference_mode(False):
        g = g.clone() if g.is_inference() else g
        return torch.autograd.grad(y, leaves, g, retain_graph=True)


def _by_autograd(forward: Kernel, count: int) -> Kernel:
    """The gradients for the first `count` inputs, by whichever fused kernel torch picks."""
    return lambda g, *arrays, **params: pulled(*recorded(forward, count, arrays, params), g)


_fused("sigmoid", torch.sigmoid)
_fused("softmax", lambda x, axis: torch.softmax(x, axis))
_fused("log_softmax", lambda x, axis: torch.log_softmax(x, axis))
_fused("softmax_backward", lambda g, y, axis: aten._softmax_backward_data(g, y, axis, y.dtype))
_fused(
    "log_softmax_backward", lambda g, y, axis: aten._log_softmax_backward_data(g, y, axis, y.dtype)
)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    """The result, and then the statistics."""
    return torch.native_layer_norm(x, weight.shape, weight, bias, eps)


def layer_norm_backward(
    g: Tensor, x: Tensor, weight: Tensor, *, eps: float, statistics: Sequence[Tensor] = ()
) -> Any:
    """The gradients of `x` and `weight`."""
    statistics = statistics or layer_norm(x, weight, None, eps)[1:]
    backward, wanted = aten.native_layer_norm_backward.default, (True, True, False)
    return backward(g, x, weight.shape, *statistics, weight, None, wanted)[:2]


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    """The result, and then the statistics."""
    return torch.native_batch_norm(x, weight, bias, None, None, True, 0.0, eps)


def batch_norm_backward(
    g: Tensor, x: Tensor, weight: Tensor, *, eps: float, statistics: Sequence[Tensor] = ()
) -> Any:
    """The gradients of `x` and `weight`."""
    statistics = statistics or batch_norm(x, weight, None, eps)[1:]
    # torch ignores the weight's stride, and with an axis of size 1 mistakes one layout for another.
    if 1 in x.shape:
        g, x = (a.contiguous().view(-1).view(a.shape) for a in (g, x))
    backward, wanted = aten.native_batch_norm_backward.default, (True, True, False)
    return backward(g, x, weight.contiguous(), None, None, *statistics, True, eps, wanted)[:2]


def rms_norm(x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    return functional.rms_norm(x, list(weight.shape), weight, eps)


_fused(
    "layer_norm", lambda x, weight, bias, eps: torch.layer_norm(x, weight.shape, weight, bias, eps)
)
_fused("layer_norm_backward", layer_norm_backward)
_fused("batch_norm", lambda x, w, b, eps: batch_norm(x, w, b, eps)[0], halves=False)
_fused("batch_norm_backward", batch_norm_backward, halves=False)
_fused("rms_norm", rms_norm)
_fused("rms_norm_backward", _by_autograd(rms_norm, 2))


def attention(
    q: Tensor, k: Tensor, v: Tensor, *mask: Tensor, causal: bool, scale: float | None
) -> Tensor:
    def in_four(x: Tensor) -> Tensor:
        # The fused kernels take only (batch, heads, length, size).
        if x.ndim == q.ndim == 4:
            return x
        x = x[(None,) * (max(q.ndim, 4) - x.ndim)]
        return x.expand(*q.shape[:-3], *x.shape[-3:]).flatten(0, -4) if q.ndim > 4 else x

    # They also mask by scaling -inf, which a scale that is not positive would spoil.
    if scale is not None and scale <= 0:
        q, scale = q * scale, 1.0
    bias = in_four(mask[0]).expand(-1, -1, q.shape[-2], k.shape[-2]) if mask else None
    result = functional.scaled_dot_product_attention(
        in_four(q), in_four(k), in_four(v), bias, is_causal=causal, scale=scale
    )
    return result if q.ndim == 4 else result.reshape(*q.shape[:-1], v.shape[-1])


def restore_nans(result: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """torch may take a row of scores that are all NaN for a masked one. This mends its `result`."""
    nan_or_zero = torch.maximum(q.amax(-1, True), k[..., :1, :].amax(-1, True)).clamp_(0, 0)
    return result.add_(nan_or_zero)


_FEWEST_KEYS_TO_CUT = 128


def _up_to_the_last_seen(k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A glance at a small mask on the CPU saves reading the empty part of a cache."""
    keys = k.shape[-2]
    if not (
        keys >= _FEWEST_KEYS_TO_CUT
        and mask.shape[-1:] == (keys,)
        and 8 * mask.numel() <= k.numel()
        and mask.is_cpu
        and type(k) is type(mask) is Tensor  # Those of a trace have no values.
    ):
        return k, v, mask
    seen = (mask.numpy() != -math.inf).reshape(-1, keys).any(0)
    end = keys - int(seen[::-1].argmax())
    return k.narrow(-2, 0, end), v.narrow(-2, 0, end), mask.narrow(-1, 0, end)


def _attention_with_nans(q: Tensor, k: Tensor, v: Tensor, *mask: Tensor, **params: Any) -> Tensor:
    others = _up_to_the_last_seen(k, v, *mask) if mask else (k, v)
    return restore_nans(attention(q, *others, **params), q, k)


_fused("attention", _attention_with_nans)
_fused("attention_backward", _by_autograd(attention, 3))


def _conv_backward(which: int, g: Tensor, x: Tensor, w: Tensor, **geometry: Any) -> Any:
    stride, padding, dilation = (geometry[name] for name in ("stride", "padding", "dilation"))
    wanted = which == 0, which == 1, False
    return aten.convolution_backward(
        g,
        x,
        w,
        None,
        stride,
        padding,
        dilation,
        False,
        [0] * len(stride),
        geometry["groups"],
        wanted,
    )[which]


def _stand_in(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """An operand of which torch needs only the shape."""
    return like.new_empty(()).expand(shape)


_fused(
    "conv",
    lambda x, w, stride, padding, dilation, groups: torch.convolution(
        x, w, None, stride, padding, dilation, False, [0] * len(stride), groups
    ),
)
_fused(
    "conv_backward_input",
    lambda g, w, shape, **geometry: _conv_backward(0, g, _stand_in(g, shape), w, **geometry),
)
_fused(
    "conv_backward_weight",
    lambda x, g, shape, **geometry: _conv_backward(1, g, x, _stand_in(g, shape), **geometry),
)
