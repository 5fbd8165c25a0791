"""The torch kernels for activation functions.

Those that take `out` allow it to be one of their inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from abstract_api.backend import Kernel, Signature, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.basic import INTO, KERNELS
from abstract_torch._kernels.nn import gpu_activations
from abstract_torch._kernels.nn.registration import Maker

aten = torch.ops.aten
_above: Callable[..., Tensor] = aten.threshold_backward.default
_above_into: Callable[..., Tensor] = aten.threshold_backward.grad_input
_by_sigmoid: Callable[..., Tensor] = aten.sigmoid_backward.default

KERNELS.add({"relu": torch.relu}, dt.REAL_FLOATING)
KERNELS.add({"add_product": torch.addcmul}, dt.WIDE_REAL_FLOATING)
INTO.add(
    {"relu": lambda x, out: x.relu_() if out is x else torch.clamp_min(x, 0, out=out)},
    dt.REAL_FLOATING,
)
INTO.add({"add_product": torch.addcmul, "sigmoid": torch.sigmoid}, dt.WIDE_REAL_FLOATING)


@INTO.register("relu_backward", dtypes=dt.REAL_FLOATING)
@KERNELS.register("relu_backward", dtypes=dt.REAL_FLOATING)
def _relu_backward(g: Tensor, y: Tensor, out: Tensor | None = None) -> Tensor:
    return _above(g, y, 0) if out is None else _above_into(g, y, 0, grad_input=out)


@INTO.specialize("gelu", "gelu_tanh", "silu", dtypes=dt.WIDE_REAL_FLOATING)
def _gated(signature: Signature, context: TorchDevice) -> Kernel | None:
    if not context.on_host:
        return None
    # torch's own gelu adds 1 to erf or tanh, which cancels for negative inputs.
    linear = math.sqrt(8 / math.pi)
    start = context.scalar(linear, signature.dtype)

    def gelu(x: Tensor) -> Tensor:
        return x.mul_(torch.mul(x, -math.sqrt(0.5)).erfc_().mul_(0.5))

    def gelu_tanh(x: Tensor) -> Tensor:
        return x.mul_(torch.addcmul(start, x, x, value=0.044715 * linear).mul_(x).sigmoid_())

    forms: dict[str, Kernel] = {"gelu": gelu, "gelu_tanh": gelu_tanh, "silu": aten.silu_.default}
    in_place = forms[signature.op.name]
    # All three give NaN at -inf, and -0.0 from -1000 down, so clamp there.
    return lambda x, out=None: in_place(torch.clamp_min(x, -1000, out=out))


def _gated_backward(signature: Signature, context: TorchDevice) -> Kernel | None:
    if signature.inputs[0] is not signature.inputs[1]:
        return None
    # torch's own slopes of gelu cancel for negative inputs, as its gelu does.
    linear = math.sqrt(8 / math.pi)
    zero, start = (context.scalar(value, signature.dtype) for value in (-0.0, linear))

    def gelu(g: Tensor, x: Tensor) -> Tensor:
        u = torch.mul(x, -math.sqrt(0.5))
        density = torch.addcmul(zero, x, x, value=-0.5).exp_()
        twice = u.erfc_().addcmul_(x, density, value=linear / 2)
        return twice.mul_(0.5).mul_(g)

    def gelu_tanh(g: Tensor, x: Tensor) -> Tensor:
        gate = torch.addcmul(start, x, x, value=0.044715 * linear).mul_(x).sigmoid_()
        rate = torch.addcmul(start, x, x, value=3 * 0.044715 * linear).mul_(x)
        return gate.add_(_by_sigmoid(rate, gate)).mul_(g)

    forms: dict[str, Kernel] = {
        "gelu_backward": gelu,
        "gelu_tanh_backward": gelu_tanh,
        "silu_backward": aten.silu_backward.default,
    }
    backward = forms[signature.op.name]
    # These give NaN where x or its square is infinite. Beyond 1000 the derivative is constant.
    return lambda g, x: backward(g, x.clamp(-1000, 1000))


def _sigmoid_backward(g: Tensor, x: Tensor) -> Tensor:
    # The derivative is even, and sigmoid is accurate for negative inputs, so use -|x|.
    return _by_sigmoid(g, x.abs().neg_().sigmoid_())


def _tanh_backward(g: Tensor, x: Tensor) -> Tensor:
    return _by_sigmoid(g, x.abs().mul_(-2).sigmoid_()).mul_(4)


_ON_HOST: dict[str, Maker] = {
    **dict.fromkeys(["gelu", "gelu_tanh", "silu"], _gated),
    **dict.fromkeys(["gelu_backward", "gelu_tanh_backward", "silu_backward"], _gated_backward),
    "sigmoid_backward": lambda signature, context: _sigmoid_backward,
    "tanh_backward": lambda signature, context: _tanh_backward,
}


@KERNELS.specialize(*_ON_HOST, dtypes=dt.REAL_FLOATING)
def _activation(signature: Signature, context: TorchDevice) -> Kernel | None:
    if not context.on_host:
        return getattr(gpu_activations, signature.op.name)  # type: ignore[no-any-return]
    return None if signature.dtype in dt.HALF else _ON_HOST[signature.op.name](signature, context)
