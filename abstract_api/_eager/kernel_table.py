"""`KernelTable`: a backend's kernels, by op and dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from abstract_api._core.dtypes import ALL_DTYPES, FLOATING, DTypes, as_dtype
from abstract_api._core.op_record import DEFERRED_COMPOSITES, Signature, find_op
from abstract_api._dispatch.immediate import Kernel
from abstract_api.errors import ArgumentError

Specializer = Callable[[Signature, Any], Kernel | None]
"""Gets one use of an op, and the context. Gives a function of the arrays alone, or declines."""

LONGEST_PLAIN_SUM = 256
"""The most floats that a kernel should add in a row. More are added pairwise, or in blocks."""

_F = TypeVar("_F", bound=Callable[..., Any])


def product_piece(signature: Signature) -> int | None:
    """For a long `matmul` of floats, how many terms to add at once. Add the pieces pairwise.

    None if it can be done whole. A BLAS may add all the terms of a thin product in a row.
    """
    a, b = (spec.shape for spec in signature.inputs)
    thickness = min(a[-2], b[-1]) if len(a) > 1 and len(b) > 1 else 1
    # The results of the pieces then take an eighth of the memory of an operand, at most.
    piece = max(1024, 8 * thickness)
    is_long = signature.dtype in FLOATING and a[-1] > 8 * piece and 0 not in a + b
    return piece if is_long else None


class KernelTable:
    """The kernels of a backend. Of several for one op and dtype, the last one added is tried first.

    A kernel gets native arrays whose dtypes already match, and the op's normalised attributes as
    keywords. It must not write to its inputs, nor return a view of one unless the op `may_alias`.
    """

    def __init__(self) -> None:
        self._specializers: dict[str, list[tuple[DTypes, Specializer]]] = {}
        self.capabilities: set[str | None] = set()

    def add(self, kernels: Mapping[str, Kernel], dtypes: DTypes = ALL_DTYPES) -> None:
        """Add kernels by the names of their ops."""
        for name, kernel in kernels.items():
            self.specialize(name, dtypes=dtypes)(functools.partial(_with_params, kernel))

    def add_from(self, module: object, names: str, dtypes: DTypes = ALL_DTYPES) -> None:
        """Add the functions of `module` that are named as their ops. `names` has spaces between."""
        if missing := [name for name in names.split() if not hasattr(module, name)]:
            raise ArgumentError(
                f"{getattr(module, '__name__', module)} has no function named "
                f"{', '.join(missing)}. Give a kernel that has another name to `add`."
            )
        self.add({name: getattr(module, name) for name in names.split()}, dtypes)

    def register(self, *names: str, dtypes: DTypes = ALL_DTYPES) -> Callable[[_F], _F]:
        """A decorator that adds a kernel for these ops."""

        def decorate(kernel: _F) -> _F:
            self.add(dict.fromkeys(names, kernel), dtypes)
            return kernel

        return decorate

    def specialize(self, *names: str, dtypes: DTypes = ALL_DTYPES) -> Callable[[_F], _F]:
        """A decorator that adds a `Specializer`. It runs once for each distinct use of an op."""
        # A set of NumPy's dtypes, taken as it is, would match nothing and say nothing.
        is_several = isinstance(dtypes, Iterable) and not isinstance(dtypes, str)
        dtypes = frozenset(map(as_dtype, dtypes if is_several else [dtypes]))

        def decorate(specializer: _F) -> _F:
            for name in names:
                if name not in DEFERRED_COMPOSITES:
                    self.capabilities.add(find_op(name).capability)
                self._specializers.setdefault(name, []).insert(0, (dtypes, specializer))
            return specializer

        return decorate

    def find(self, signature: Signature, context: Any) -> Kernel | None:
        """The function of native arrays for this use of an op, or None."""
        for dtypes, specializer in self._specializers.get(signature.op.name, ()):
            if (
                signature.dtype in dtypes
                and (kernel := specializer(signature, context)) is not None
            ):
                return kernel
        return None


def _with_params(kernel: Kernel, signature: Signature, context: object) -> Kernel:
    return functools.partial(kernel, **signature.params) if signature.params else kernel
