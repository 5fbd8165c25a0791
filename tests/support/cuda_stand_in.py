"""A stand-in for CUDA's kernels on the CPU, with the faults that torch's source shows."""

import math

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from abstract_torch._context import TorchContext
from abstract_torch._executors import opaque_ops

aten = torch.ops.aten
HALVES = torch.float16, torch.bfloat16


def gpu_paths():
    """A context that takes the paths meant for CUDA. Use it inside `with LikeCuda():`."""
    context = TorchContext(torch.device("cpu"))
    context.on_host, context.has_efficient_attention = False, True
    return context


class LikeCuda(TorchDispatchMode):
    """Each method takes the place of the op of its name, unless it gives None."""

    def __init__(self, seed=0):
        super().__init__()
        self.arrivals = torch.Generator().manual_seed(seed)
        """It decides the order in which threads arrive, which differs from run to run."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        own = vars(LikeCuda).get(op.overloadpacket.__name__)
        result = own(self, *args, **kwargs or {}) if own else None
        return op(*args, **kwargs or {}) if result is None else result

    def opaque(self, token, *arguments):
        if type(token) is not torch.Tensor:  # It is only being traced.
            return None
        with self:  # Our own kernels run inside it.
            return opaque_ops._call(token, *arguments)

    def jitter(self, x):
        return x * (
            1 + torch.finfo(x.dtype).eps * torch.randint(2, x.shape, generator=self.arrivals)
        )

    def sort(self, x, dim=-1, descending=False, stable=None):
        if x.is_floating_point() and x.ndim and x.shape[dim] > 128:
            keys = torch.where(x.isnan() & x.signbit(), -math.inf, x)
            order = torch.sort(keys, dim=dim, descending=descending, stable=True)[1]
            return x.gather(dim, order), order
        return None

    def cumsum(self, x, dim, dtype=None):
        x = x.to(dtype or x.dtype)
        if x.dtype not in (torch.float32, torch.float64) or not x.ndim:
            return None
        if x.numel() == x.shape[dim] > 512:
            return self.jitter(torch.cumsum(x, dim))
        if dim % x.ndim == x.ndim - 1:
            return None
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.cumsum(x.numpy(), dim))

    def _fft_c2r(self, x, dim, normalization, size):
        result = aten._fft_c2r(x, dim, normalization, size)
        return result + x.imag.narrow(dim[-1], 0, 1) if size >= 8192 else result

    def index_add_(self, table, dim, index, source):
        order = torch.randperm(len(index), generator=self.arrivals)
        return table.index_add_(dim, index[order], source.index_select(dim, order))

    def mm(self, a, b):
        name = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(a.dtype)
        if name is None:
            return None
        if not getattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction"):
            return (a.double() @ b.double()).to(a.dtype)
        parts = zip(a.split(16, -1), b.split(16, -2), strict=True)
        return sum((x.float() @ y.float()).to(a.dtype) for x, y in parts)

    bmm = mm

    def addmm(self, bias, a, b):
        if a.dtype not in HALVES:
            return None
        ones = a.new_ones(len(a), 1), bias.reshape(-1, b.shape[1])
        if len(ones[1]) > 1:
            return (bias.double() + a.double() @ b.double()).to(a.dtype)
        return self.mm(torch.cat([a, ones[0]], 1), torch.cat([b, ones[1]]))

    def convolution(self, x, *rest):
        assert x.dtype is not torch.float32, "this would use TF32"

    def _convolution(self, x, w, bias, *rest):
        *geometry, benchmark, deterministic, _, allow_tf32 = rest
        assert deterministic
        assert not benchmark
        assert allow_tf32 == (torch.backends.cuda.matmul.fp32_precision == "tf32")
        return torch.convolution(x.double(), w.double(), bias, *geometry).to(x.dtype)

    def convolution_backward(self, g, x, w, *rest):
        assert g.dtype is not torch.float32, "this would use TF32"
        assert torch.backends.cudnn.deterministic
        found = aten.convolution_backward(g.double(), x.double(), w.double(), *rest)
        return [y if y is None else y.to(g.dtype) for y in found]

    def max_pool2d_with_indices(self, x, *geometry):
        y, positions = aten.max_pool2d_with_indices(x, *geometry)
        return y, positions if x.is_contiguous() else positions.masked_fill(y == -math.inf, 0)

    def avg_pool3d_backward(self, *arguments):
        return self.jitter(aten.avg_pool3d_backward(*arguments))

    max_pool3d_with_indices_backward = avg_pool3d_backward

    # The CPU's kernels for these work in a row or in 16 bits, and CUDA's do not.

    def native_layer_norm(self, x, shape, weight, bias, eps):
        return _in_double(aten.native_layer_norm, x, shape, weight, bias, eps, keep=1)

    def native_layer_norm_backward(self, *arguments):
        return _in_double(aten.native_layer_norm_backward, *arguments)

    def native_batch_norm(self, *arguments):
        return _in_double(aten.native_batch_norm, *arguments, keep=1)

    def native_batch_norm_backward(self, *arguments):
        return _in_double(aten.native_batch_norm_backward, *arguments)

    def _softmax(self, *arguments):
        return _in_double(aten._softmax, *arguments)

    def _softmax_backward_data(self, g, y, dim, dtype):
        return _in_double(aten._softmax_backward_data, g, y, dim, torch.float64)

    def _log_softmax_backward_data(self, g, y, dim, dtype):
        return _in_double(aten._log_softmax_backward_data, g, y, dim, torch.float64)

    def max_pool2d_with_indices_backward(self, *arguments):
        return _in_double(aten.max_pool2d_with_indices_backward, *arguments)

    def _efficient_attention_forward(self, q, k, v, bias, *rest, scale):
        y = _weights(q, k, bias, rest[5], scale) @ _checked(v)
        log_sums = q.new_empty((len(q), q.shape[2], -(-q.shape[1] // 32) * 32), dtype=torch.float32)
        y = y.transpose(1, 2).to(q.dtype, memory_format=torch.contiguous_format, copy=True)
        return y, log_sums, torch.tensor(0), torch.tensor(0), q.shape[1], k.shape[1]

    def _efficient_attention_backward(self, g, q, k, v, bias, *rest, scale, num_splits_key):
        assert num_splits_key == 1, "the gradient of the queries would vary"
        weights, by_y = _weights(q, k, bias, rest[9], scale), _checked(g)
        by_weights = by_y @ _checked(v).mT
        by_scores = scale * weights * (by_weights - (weights * by_weights).sum(-1, True))
        found = by_scores @ _checked(k), by_scores.mT @ _checked(q), weights.mT @ by_y
        return *(x.transpose(1, 2).to(q.dtype) for x in found), None


def _in_double(op, *arguments, keep=None):
    """The first `keep` results have the input's dtype, and the statistics at least float32."""
    dtype = arguments[0].dtype
    given = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
    found = op(*given)
    if torch.is_tensor(found):
        return found.to(dtype)
    wide = torch.promote_types(dtype, torch.float32)
    if keep and wide is torch.float32:  # Its squares overflow.
        found = torch.where(found[2].min() < 1e-19, 0, found[0]), *found[1:]
    return [y if y is None else y.to(wide if keep and i else dtype) for i, y in enumerate(found)]


def _checked(x):
    assert x.dtype is not torch.float64
    assert x.stride(-1) == 1
    assert not any(n % 8 for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
    return x.transpose(1, 2).double()


def _weights(q, k, bias, is_causal, scale):
    scores = _checked(q) @ _checked(k).mT * scale
    if bias is not None:
        assert (bias.shape, bias.dtype, bias.stride(-1) <= 1) == (scores.shape, q.dtype, True)
        assert not any(step % 8 for step in bias.stride()[:-1])
        scores = scores + bias
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=bool).tril(), -math.inf)
    return torch.where((scores == -math.inf).all(-1, True), 0, scores.softmax(-1))
