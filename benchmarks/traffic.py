"""Counts the launches and the bytes of bfloat16 training on a GPU, with no GPU.

Our kernels for a GPU and torch's eager code both run on the CPU, and every op of torch's that is
not a view counts as one launch that reads its operands and writes its results once.
"""

from __future__ import annotations

import argparse
import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import abstract_api as ab
from abstract_torch._context import TorchContext
from workloads.training import transformer

SIZE = transformer.Size(batch=2, length=128, width=96, heads=3, layers=12, vocabulary=4096)
"""The proportions of the large model of the GPU benchmarks, with an eighth of its width."""
_NO_LAUNCH = ("empty", "new_empty", "_unsafe_view", "_record_function", "_local_scalar", "detach")
_WRITE_ONLY = ("copy_", "_foreach_copy_", "zero_", "fill_")
_WRITE_A_PART = ("scatter_", "index_put_", "_index_put_impl_")
_READ_A_PART = ("gather", "index", "index_select", "embedding", "nll_loss_forward")
_SHAPE_ONLY = {"max_pool2d_with_indices_backward": 1, "nll_loss_backward": 1, "new_zeros": 0}


class Traffic(NamedTuple):
    launches: int
    bytes: int


def _size(values: Any) -> int:
    """The bytes of the tensors among `values`. A broadcast axis is read once."""
    tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
    return sum(
        x.itemsize * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step)
        for x in tensors
    )


class Counting(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Counts launches and bytes, by op."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches, self.bytes = Counter[str](), Counter[str]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        if op.is_view or torch.Tag.inplace_view in op.tags or name.startswith(_NO_LAUNCH):
            return result
        changed = [x for x, a in zip(args, op._schema.arguments, strict=False) if a.is_write]
        if name.startswith("_fused_adam"):
            del changed[1]  # It writes to the gradients only to unscale them.
        read, written = _size((args, kwargs)), _size(changed or result)
        if name in _WRITE_ONLY or name in _SHAPE_ONLY:
            read -= _size(args[_SHAPE_ONLY.get(name, 0)])
        elif name in _WRITE_A_PART:
            read, written = 2 * _size(args[1:]), _size(args[1:])
        elif name in _READ_A_PART:
            read = _size(args[1:]) + written
        label = f"{name} {args[0]}" if name == "pointwise" else name
        self.launches[label] += 1
        self.bytes[label] += read + written
        return result


def gpu_paths() -> TorchContext:
    """A context on the CPU that takes the paths meant for a GPU."""
    context = TorchContext(torch.device("cpu"))
    context.on_host = False
    return context


def counted(step: Callable[[], object], verbose: bool = False) -> Traffic:
    """The counts of a call after the first."""
    step()
    with Counting() as counting:
        step()
    for name, size in counting.bytes.most_common() if verbose else ():
        print(f"    {name:50} {counting.launches[name]:5} {size / 1e6:10.2f} MB")
    return Traffic(counting.launches.total(), counting.bytes.total())


class AsOnCuda(torch.overrides.TorchFunctionMode):
    """Autocast runs these in float32 on CUDA, though not all of them on the CPU."""

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if f in (functional.layer_norm, functional.cross_entropy):
            args = args[0].float(), *args[1:]
        return f(*args, **kwargs or {})


def training_steps(size: transformer.Size = SIZE) -> tuple[Callable[[], object], ...]:
    """Ours and torch's: float32 parameters, a model that runs in bfloat16, and AdamW."""
    ours = transformer.ours(size, gpu_paths(), mixed=True)
    model = transformer.TorchTransformer(size)
    # On CUDA, `foreach` is the default.
    adamw = torch.optim.AdamW(model.parameters(), foreach=True)
    tokens, labels = map(torch.from_numpy, transformer.data(size))

    def theirs() -> None:
        adamw.zero_grad()
        with torch.autocast("cpu", torch.bfloat16), AsOnCuda():
            loss = functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
        loss.backward()  # type: ignore[no-untyped-call]
        adamw.step()

    return functools.partial(ours.measure, 1), theirs


def model_gradients() -> tuple[Callable[[], object], ...]:
    """The same model, stored in bfloat16 on both sides, with no optimiser."""
    with gpu_paths():
        specs = ab.infer_shapes(lambda: transformer.Transformer(SIZE, ab.random.key(0)))
        ours = ab.tree.map(lambda spec: ab.ones(spec.shape, dtype=ab.bfloat16), specs)
        batch = ab.tree.map(ab.asarray, transformer.data(SIZE))
    gradient = ab.jit(ab.value_and_grad(lambda m, x, y: ab.nn.cross_entropy(m(x), y)))
    model = transformer.TorchTransformer(SIZE).bfloat16()
    tokens, labels = map(torch.from_numpy, transformer.data(SIZE))

    def theirs() -> object:
        loss = functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
        return torch.autograd.grad(loss, list(model.parameters()))

    return lambda: gradient(ours, *batch), theirs


def gradients(
    ours: Callable[..., Any], theirs: Callable[..., Any], *arrays: torch.Tensor
) -> tuple[Callable[[], object], ...]:
    """A function and its gradient by the floats among `arrays`, both ways."""
    floats = [x.bfloat16().requires_grad_() for x in arrays if x.is_floating_point()]
    others, device = list(arrays[len(floats) :]), gpu_paths()
    g = torch.ones_like(theirs(*floats, *others))

    @ab.jit
    def both(floats: Any, others: Any, g: Any) -> Any:
        y, pullback = ab.vjp(lambda *xs: ours(*xs, *others), *floats)
        return y, pullback(g)

    given = ab.tree.map(lambda x: ab.asarray(x.detach(), device=device), (floats, others, g))
    return lambda: both(*given), lambda: torch.autograd.grad(theirs(*floats, *others), floats, g)


def workloads() -> dict[str, tuple[Callable[[], object], ...]]:
    x, tokens, nn = torch.randn(8, 4, 128, 64), torch.randint(1024, (4096,)), ab.nn
    weight, fused = torch.ones(64), functional.scaled_dot_product_attention
    return {
        f"Transformer step, {SIZE}": training_steps(),
        "Its model alone, stored in bfloat16 on both sides": model_gradients(),
        "gelu": gradients(nn.gelu, functional.gelu, x),
        "max_pool": gradients(
            lambda x: nn.max_pool(x, 2), lambda x: functional.max_pool2d(x, 2), x
        ),
        "embedding": gradients(
            lambda w, i: w[i], lambda w, i: functional.embedding(i, w), x.view(-1, 64), tokens
        ),
        "cross_entropy, in float32 as under autocast": gradients(
            nn.cross_entropy,
            lambda x, i: functional.cross_entropy(x.float(), i),
            torch.randn(4096, 1024),
            tokens,
        ),
        "layer_norm": gradients(
            nn.layer_norm, lambda x, *w: functional.layer_norm(x, [64], *w), x, weight, weight
        ),
        "causal attention": gradients(
            functools.partial(nn.attention, causal=True),
            functools.partial(fused, is_causal=True),
            *(x, x + 1, x + 2),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verbose", action="store_true", help="list the ops")
    verbose = parser.parse_args().verbose
    print("| Forward and backward | Launches | torch's | Bytes over torch's |\n|---|--:|--:|--:|")
    for name, steps in workloads().items():
        ours, theirs = (counted(step, verbose) for step in steps)
        print(f"| {name} | {ours.launches} | {theirs.launches} | {ours.bytes / theirs.bytes:.2f} |")


if __name__ == "__main__":
    main()
