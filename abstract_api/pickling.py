"""The permanent address of what pickles name and programs do not, such as a module's layout.

There is nothing to call here. A pickle names this module and other public ones only, so later
releases can open it wherever the code has moved to.
"""

import importlib

from abstract_api._support.public_paths import PICKLED

__all__: list[str] = []


def __getattr__(name: str) -> object:
    # An entry appears when the module that defines it is imported.
    for module in ("nn", "optim", "interop", "linalg"):
        if name not in PICKLED and not name.startswith("_"):
            importlib.import_module(f"abstract_api.{module}")
    if name not in PICKLED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return PICKLED[name]
