"""Opening the pickles of the first release, which name private modules that have since moved.

pickle imports a module by its stored name. For the names in `_MOVED`, this importer gives a module
that looks each attribute up where it is now. Importing this file installs it.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Old modules, and the modules that have their names now. All lie below `abstract_api`.
_MOVED = {
    "_array.": (
        "activations arithmetic attention bitwise comparisons complex_numbers convolution "
        "cumulative einstein float_bits indexing joining linear_algebra manipulation normalization "
        "pooling rearranging reductions sets softmax sorting statistics transcendental",
        ["", ".nn", "._array.reduce.sets", "._array.reduce.sorting"],
    ),
    "_dispatch.": ("plugins", [""]),
    "_transforms.": ("cond custom_vjp grad printing remat scan vmap while_loop", [""]),
    "nn._": (
        "attention cache dropout freezing layout linear module norms recurrent sequential spatial",
        [".nn", ".nn._modules.layout"],
    ),
}
_HOMES = {
    f"abstract_api.{prefix}{name}": homes
    for prefix, (names, homes) in _MOVED.items()
    for name in names.split()
}


class _Importer:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def look_up(name: str) -> object:
            for home in () if name.startswith("__") else _HOMES[module.__name__]:
                if found := getattr(importlib.import_module(f"abstract_api{home}"), name, None):
                    return found
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = look_up


sys.meta_path.append(_Importer())
