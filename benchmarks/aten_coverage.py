"""Runs the samples of torch's OpInfo database through the torch importer, and prints the coverage.

There are two ways. `direct` runs a sample in torch, and gives each ATen call that it makes, after
torch's decompositions, to our function too. `imported` puts samples in a module, and compares what
`from_torch_module` makes of that, with its gradients. The first is some twenty times as fast.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import logging
import random
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import abstract_api as ab
from abstract_api.interop._aten.interpreter import Interpreter
from abstract_api.interop._aten.ops import OPS
from abstract_torch._interop.exporting import nodes, tracing

DTYPES = ("float32", "int64", "uint8", "bool")
AGREES, REFUSED, UNEXPORTED, WRONG = OUTCOMES = "agrees", "refused", "torch cannot export", "wrong"
# Their values are random or unset, so only shapes and dtypes are compared.
UNSET = re.compile(
    r"empty|rand|bernoulli|dropout|multinomial|normal\b|normal_|uniform|exponential|resize|rrelu"
    r"|cauchy|geometric|fractional"
)
# Which of several equal elements these name is unspecified, so only their values are compared.
TIED = re.compile(r"\b(sort|topk|kthvalue|median|nanmedian|mode)\b")
# These depend on the layout in memory, which only an import knows.
ABOUT_MEMORY = re.compile(r"as_strided|resize|sym_stride|sym_storage|sym_is_|\.out$|_grouped_mm")
# torch's gradient of the first is wrong, and gives each of several writes to one place a gradient
# in the second. In the third we keep more digits.
OTHER_GRADIENT = re.compile(r"as_strided_scatter|max_unpool|^bfloat16")


class Finding(NamedTuple):
    outcome: str
    subject: str
    detail: str = ""


@functools.cache
def op_infos() -> dict[str, Any]:
    """The database, by name."""
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db

    return {f"{info.name}.{info.variant_test_name}".rstrip("."): info for info in op_db}


def core_ops() -> list[str]:
    """The Core ATen set."""
    every = torch._C._dispatch_get_all_op_names()  # noqa: SLF001
    names = [name.removeprefix("aten::") for name in every if name.startswith("aten::")]
    parts = (name.partition(".") for name in names)
    ops = [getattr(getattr(torch.ops.aten, op), overload or "default") for op, _, overload in parts]
    return sorted(str(op) for op in ops if torch.Tag.core in op.tags)


def samples_of(name: str, dtype: str, most: int | None, awkward: bool = False) -> list[Any]:
    """A seeded choice of an op's dense samples. The `awkward` ones have NaN and infinities."""
    info, runnable = op_infos()[name], []
    if getattr(torch, dtype) not in info.supported_dtypes("cpu"):
        return []
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        # The methods of OpInfo would inspect the whole stack for each sample.
        generate = (awkward and info.reference_inputs_func) or info.sample_inputs_func
        samples = list(generate(info, "cpu", getattr(torch, dtype), False))
        random.Random(0).shuffle(samples)
        for sample in samples:
            leaves = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
            if all(x.layout is torch.strided for x in leaves if torch.is_tensor(x)):
                runnable.append(sample)
    return runnable[:most]


def ours(x: Any) -> Any:
    """A copy of a torch tensor on the current context."""
    return ab.asarray(nodes.host_array("x", x), copy=True) if torch.is_tensor(x) else x


def difference(found: Any, expected: Any, name: str, tolerance: float = 2e-4) -> str | None:
    """How a result differs from torch's, if it does."""
    if isinstance(expected, list | tuple):
        if len(found) != len(expected):
            return f"{len(found)} results, not {len(expected)}"
        pairs = list(zip(found, expected, strict=True))
        pairs = pairs[:1] if TIED.search(name) or "_embedding_bag" in name else pairs
        return next(filter(None, (difference(a, b, name, tolerance) for a, b in pairs)), None)
    if not torch.is_tensor(expected):
        is_same = expected is None or np.allclose(found, expected, equal_nan=True)
        return None if is_same else f"{found}, not {expected}"
    actual, wanted = np.asarray(found), nodes.host_array("x", expected)
    if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
        return f"{found.spec}, not {wanted.dtype}{list(wanted.shape)}"
    if UNSET.search(name):
        return None
    if wanted.dtype.kind in "biu":
        is_close = actual == wanted
    else:
        if wanted.dtype.itemsize == 2:
            actual, wanted, tolerance = actual.astype("f4"), wanted.astype("f4"), 2e-2
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        is_close = np.isclose(actual, wanted, tolerance, scale * tolerance / 10, equal_nan=True)
    return None if is_close.all() else f"{actual[~is_close][:3]}, not {wanted[~is_close][:3]}"


def judged(subject: str, check: Callable[[], str | None]) -> Finding:
    """Any error but `UnsupportedError` counts as a wrong answer."""
    try:
        fault = check()
    except ab.errors.UnsupportedError as error:
        is_torchs = "torch.export could not" in str(error)
        return Finding(UNEXPORTED if is_torchs else REFUSED, subject, str(error))
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    return Finding(WRONG, subject, fault) if fault else Finding(AGREES, subject)


def call_ours(op: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """One ATen call, made as the interpreter makes it."""
    values: list[Any] = []

    def numbered(x: torch.Tensor) -> dict[str, int]:
        values.append(ours(x))
        return {"value": len(values) - 1}

    plain = functools.partial(nodes.plain_argument, tensor=numbered)
    args, kwargs = nodes.full_call(op, args, kwargs, result)
    node = str(op), plain(args), {k: plain(x) for k, x in kwargs.items()}, nodes.dtypes_of(result)
    return Interpreter(key=ab.random.key(0)).apply(node, values)


@functools.cache
def _decompositions() -> dict[Any, Any]:
    return tracing.decompositions(OPS.keys())


class Comparing(TorchDispatchMode):
    """Compares each call that we have a function for, and decomposes the others."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.findings: list[Finding] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, str(op)
        if name not in OPS and not op._schema.is_mutable:
            with self:
                result = _decompositions().get(op, op.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        before: tuple[Any, Any] = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        result = op(*args, **kwargs)
        is_lazy = any(torch.is_tensor(x) and x.is_conj() for x in args)  # A clone here drops that.
        if name in OPS and not ABOUT_MEMORY.search(name) and not is_lazy:
            subject = "dropout" if "attention" in name and args[4:5] > (0,) else name
            check = lambda: difference(call_ours(op, *before, result), result, subject)  # noqa: E731
            self.findings.append(judged(name, check))
        return result


def direct(name: str, samples: Sequence[Any]) -> Iterator[Finding]:
    """A finding for each ATen call."""
    for sample in samples:
        mode = Comparing()
        # In inference mode, an op such as `linear` reaches the mode whole.
        with (
            contextlib.suppress(Exception),  # A decomposition may refuse what the kernel takes.
            warnings.catch_warnings(action="ignore"),
            torch.inference_mode(),
            mode,
        ):
            op_infos()[name].op(sample.input, *sample.args, **sample.kwargs)
        for finding in mode.findings:
            yield (
                finding._replace(detail=f"{finding.detail} in {name}")
                if finding.detail
                else finding
            )


class Calls(torch.nn.Module):
    """Applies an op to several samples. Their tensors are its arguments."""

    def __init__(self, name: str, samples: Sequence[Any]) -> None:
        super().__init__()
        self.name = name
        leaves, self.structure = pytree.tree_flatten([(s.input, s.args, s.kwargs) for s in samples])
        self.fixed: Callable[[], list[Any]] = lambda: (
            leaves
        )  # The export would take a list for state.

    def example(self) -> list[torch.Tensor]:
        return [x.detach().contiguous().clone() for x in self.fixed() if torch.is_tensor(x)]

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(x) else x for x in self.fixed()]
        op = op_infos()[self.name].op
        return [op(x, *args, **kwargs) for x, args, kwargs in self.structure.unflatten(leaves)]


def _loss(results: Any, total: Callable[[Any, Any], Any]) -> Any:
    """A weighted sum of the real floating results."""
    floats = [y for y in pytree.tree_leaves(results) if "float" in str(getattr(y, "dtype", ""))]
    rng = np.random.default_rng(0)
    return sum(total(y, rng.uniform(0.5, 1.5, tuple(y.shape)).astype("f4")) for y in floats)


def _gradient_difference(module: Calls, model: Any) -> str | None:
    example = module.example()
    varied = {i: x.requires_grad_() for i, x in enumerate(example) if x.is_floating_point()}
    try:
        loss = _loss(module(*example), lambda y, w: (y * torch.as_tensor(w)).sum())
        expected = torch.autograd.grad(loss, list(varied.values()), materialize_grads=True)
    except (RuntimeError, TypeError, ValueError):  # Some argument has no derivative.
        return None

    def our_loss(changed: dict[int, ab.Tensor]) -> Any:
        results = model(*(changed.get(i, ours(x)) for i, x in enumerate(example)))
        return _loss(results, lambda y, w: ab.sum(y * w))

    found = ab.grad(our_loss)({i: ours(x) for i, x in varied.items()})
    for actual, wanted in zip(found.values(), expected, strict=True):
        wanted = wanted.to_dense()
        if wanted.isfinite().all() and (fault := difference(actual, wanted, "", 2e-3)):
            return f"the gradient is {fault}"
    return None


def _runs_in_torch(module: Calls) -> bool:
    """Whether torch's own export of a module passes the assertions that torch puts in it."""
    try:
        torch.export.export(module, tuple(module.example())).module()(*module.example())
    except RuntimeError:
        return False
    return True


def imported(name: str, samples: Sequence[Any], gradients: bool = False) -> Iterator[Finding]:
    """A finding for each sample. They share one import, unless that fails."""
    module = Calls(name, samples)
    has_dropout = any(sample.kwargs.get("dropout_p") for sample in samples)
    subject = "dropout" if has_dropout or "multi_head" in name else name

    def check() -> str | None:
        model = ab.interop.from_torch_module(module, tuple(module.example()))
        found = model(*map(ours, module.example()), key=ab.random.key(0))
        faults = (difference(a, b, subject) for a, b in zip(found, expected, strict=True))
        fault = next(filter(None, faults), None)
        if gradients and not fault and not (UNSET.search(subject) or OTHER_GRADIENT.search(name)):
            return _gradient_difference(module, model)
        return fault

    with warnings.catch_warnings(action="ignore"):
        try:
            expected = module(*module.example())
        except Exception:  # Some samples work only in the layout that they came in.
            finding = Finding(UNEXPORTED, name)
        else:
            finding = judged(name, check)
        if "Runtime assertion" in finding.detail and not _runs_in_torch(module):
            finding = finding._replace(outcome=UNEXPORTED)
    if len(samples) > 1 and finding.outcome != AGREES and "importer lacks" not in finding.detail:
        for sample in samples:
            yield from imported(name, [sample], gradients)
    else:
        yield from [finding] * len(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=["direct", "imported"])
    parser.add_argument("-k", default="", help="a pattern that the names of the ops must match")
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, help="the most for each op and dtype")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--awkward", action="store_true", help="use OpInfo's reference inputs")
    options = parser.parse_args()
    logging.disable(logging.CRITICAL)
    run = (
        direct
        if options.way == "direct"
        else functools.partial(imported, gradients=options.gradients)
    )
    counts, shown = Counter[str](), set()
    with ab.context(options.backend):
        for name in filter(re.compile(options.k).search, op_infos()):
            for dtype in options.dtypes:
                samples = samples_of(name, dtype, options.samples, options.awkward)
                for outcome, subject, detail in run(name, samples) if samples else ():
                    counts[outcome] += 1
                    if outcome in (REFUSED, WRONG) and (outcome, subject) not in shown:
                        shown.add((outcome, subject))
                        print(f"{outcome}: {subject} {dtype}: {' '.join(detail.split()):.240}")
    print(", ".join(f"{counts[outcome]:,} {outcome}" for outcome in OUTCOMES))
    sys.exit(bool(counts[WRONG]))


if __name__ == "__main__":
    main()
