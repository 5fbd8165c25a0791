"""State that a model keeps in plain attributes, which torch.export would freeze at its first value.

A model may also assign to attributes harmlessly, as when it caches a table. So one that assigns is
called a few times, to see whether an earlier call changes a later one.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from abstract_api.errors import UnsupportedError
from abstract_torch._interop.exporting.trees import example_leaf, mapped

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_Attributes = dict[str, dict[str, Any]]


def _attributes(module: torch.nn.Module) -> _Attributes:
    """Those of each submodule. Lists and dicts are copied, since a call may add to them."""
    return {
        path: {
            name: copy.copy(value) if type(value) in (list, dict) else value
            for name, value in vars(each).items()
            if name not in _OF_EVERY_MODULE
        }
        for path, each in module.named_modules()
    }


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is dict and type(new) is dict:
        return _is_same(list(old.values()), list(new.values()))
    if type(old) in (list, tuple) and type(new) is type(old):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return old is new or (type(old) is type(new) and type(old) in (int, float, str) and old == new)


@contextlib.contextmanager
def assignments(module: torch.nn.Module) -> Iterator[list[str]]:
    """Lists the attributes that a call inside the block changes, and then restores them."""
    before, changed = _attributes(module), list[str]()

    def compare(*_: Any) -> None:
        changed[:] = (
            f"{path}.{name}".lstrip(".")
            for path, now in _attributes(module).items()
            for name, value in now.items()
            if not _is_same(before.get(path, {}).get(name, ...), value)
        )

    try:
        with module.register_forward_hook(compare):
            yield changed
    finally:
        for path, each in module.named_modules():
            own, old = vars(each), before.get(path, {})
            for name in own.keys() - old.keys() - _OF_EVERY_MODULE if path in before else ():
                del own[name]
            own.update({k: x for k, x in old.items() if not _is_same(x, own.get(k, ...))})


def refuse_carried_state(module: torch.nn.Module, example: Any, changed: list[str]) -> None:
    """Raise if the result for `example`, its args and kwargs, depends on an earlier call."""

    def result(leaf: Callable[[Any], Any] = example_leaf) -> list[torch.Tensor]:
        # Each call starts from the same buffers and random numbers, which an import does follow.
        state = itertools.chain(module.named_parameters(), module.named_buffers())
        copies = {name: x.detach().clone() for name, x in state}
        gpus = {x.device for x in copies.values() if x.is_cuda}
        with torch.random.fork_rng(gpus):
            found = torch.func.functional_call(module, copies, *mapped(leaf, example))
        return [x for x in pytree.tree_leaves(found) if isinstance(x, torch.Tensor)]

    def shifted(x: Any) -> Any:
        """An example of zeros might leave the state as it was."""
        return (
            x + 0.25 if isinstance(x, torch.Tensor) and x.is_floating_point() else example_leaf(x)
        )

    with assignments(module):
        fresh = result()
    with assignments(module):
        result(shifted)
        later = result()
    try:
        torch.testing.assert_close(later, fresh, equal_nan=True)
    except AssertionError:
        raise UnsupportedError(
            "from_torch_module: the model carries state from one call to the next in "
            f"{', '.join(changed):.200}, which torch.export would freeze. Keep it in a tensor from "
            "register_buffer, or pass it in and out."
        ) from None
