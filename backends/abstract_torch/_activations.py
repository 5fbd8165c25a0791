"""The torch kernels for activation functions.

Those that take `out` allow it to be one of their inputs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abstract_api.backend import Kernel, Signature, dtypes as dt
from abstract_torch._dtypes import TO_TORCH
from abstract_torch._kernels import INTO, KERNELS

if TYPE_CHECKING:
    from abstract_torch._context import TorchContext

aten = torch.ops.aten
# In 16 bits, a kernel of several steps would round at each.
_above: Callable[..., Tensor] = aten.threshold_backward.default
_above_into: Callable[..., Tensor] = aten.threshold_backward.grad_input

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
@KERNELS.specialize("gelu", "gelu_tanh", "silu", dtypes=dt.WIDE_REAL_FLOATING)
def _gated(signature: Signature, context: TorchContext) -> Kernel:
    # torch's own gelu adds 1 to erf or tanh, which cancels for negative inputs.
    linear, place = math.sqrt(8 / math.pi), context.torch_device
    zero, start = (
        torch.full((), value, dtype=TO_TORCH[signature.dtype], device=place)
        for value in (-0.0, linear)
    )

    def gelu(x: Tensor) -> Tensor:
        return torch.addcmul(zero, torch.mul(x, -math.sqrt(0.5)).erfc_(), x, value=0.5, out=x)

    def gelu_tanh(x: Tensor) -> Tensor:
        return x.mul_(torch.addcmul(start, x, x, value=0.044715 * linear).mul_(x).sigmoid_())

    forms: dict[str, Kernel] = {"gelu": gelu, "gelu_tanh": gelu_tanh, "silu": aten.silu_.default}
    in_place = forms[signature.op.name]
    # Each would give NaN at -inf. From here down they give -0.0.
    return lambda x, out=None: in_place(torch.clamp_min(x, -1000, out=out))


_SLOPES: dict[str, Kernel] = {
    "gelu_backward": aten.gelu_backward.default,
    "gelu_tanh_backward": functools.partial(aten.gelu_backward.default, approximate="tanh"),
    "silu_backward": aten.silu_backward.default,
}


@KERNELS.specialize(*_SLOPES, dtypes=dt.WIDE_REAL_FLOATING)
def _gated_backward(signature: Signature, context: TorchContext) -> Kernel:
    backward, shape = _SLOPES[signature.op.name], signature.outputs[0].shape

    def kernel(g: Tensor, x: Tensor) -> Any:
        # torch gives NaN where an input or its square is infinite. The slope is flat out there.
        return backward(g, x.clamp(-1000, 1000))

    if all(spec.shape == shape for spec in signature.inputs):
        return kernel
    return lambda g, x: kernel(g.expand(shape), x.expand(shape))  # oneDNN does not broadcast.
