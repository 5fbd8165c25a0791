"""Opening the pickles of the first release, which name private modules that have since moved.

pickle imports a module by its stored name. For the names in `_MOVED`, this importer gives a module
that looks each attribute up at its public path. Importing this file installs it.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "abstract_api._": "prefetch",
    "abstract_api._array.": (
        "activations arithmetic attention bitwise comparisons complex_numbers convolution "
        "cumulative einstein exchange float_bits indexing joining linear_algebra manipulation "
        "normalization pooling rearranging reductions sets softmax sorting statistics "
        "transcendental"
    ),
    "abstract_api._dispatch.": "plugins",
    "abstract_api._transforms.": (
        "cond custom_vjp disable grad loading printing remat scan shapes trace vmap while_loop"
    ),
    "abstract_api.distributed._": "shares",
    "abstract_api.nn._": (
        "attention cache dropout freezing layout linear module norms recurrent sequential spatial "
        "summary"
    ),
    "abstract_torch._": "wrapped_model",
}
_OLD_MODULES = {prefix + name for prefix, names in _MOVED.items() for name in names.split()}
_PUBLIC_MODULES = (
    "abstract_api",
    "abstract_api.nn",
    "abstract_api.pickling",
    "abstract_api.distributed",
    "abstract_torch",
)


def _look_up(name: str) -> object:
    for module in () if name.startswith("__") else _PUBLIC_MODULES:
        if found := getattr(importlib.import_module(module), name.lstrip("_"), None):
            return found
    raise AttributeError(f"{name!r} is not among the names that the first release pickled")


class _Importer:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _OLD_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _look_up


sys.meta_path.append(_Importer())
