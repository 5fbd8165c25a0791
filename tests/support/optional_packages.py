"""Packages that may be absent, for test files in which only some tests use them.

After `from optional_packages import torch`, a test that uses `torch` where it is absent raises
ModuleNotFoundError, which conftest.py turns into a skip. Keep such uses inside the tests: one at
the top of a file, or in `parametrize`, skips the whole file, as `import torch` does.
"""

import importlib.util
import re

NAMES = {
    *("aiohttp", "array_api_extra", "autograd", "einops", "hatchling", "huggingface_hub"),
    *("matplotlib", "onnx", "onnxruntime", "PIL", "safetensors", "sklearn", "tokenizers"),
    *("jinja2", "ruff", "torch", "transformers"),
}


def missed_by(error):
    """The optional package for want of which `error` was raised, here or in a child process."""
    for match in re.finditer(r"No module named '(\w+)'|(\w+) is not installed", str(error)):
        name = match[1] or match[2]
        if name in NAMES and importlib.util.find_spec(name) is None:
            return name
    return None


class _Absent:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest looks at every global of a test file.
            raise AttributeError(attribute)
        raise ModuleNotFoundError(f"No module named {self._name!r}", name=self._name)


def _imported(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in NAMES:
            raise
        return _Absent(error.name)


def __getattr__(name):
    if name not in NAMES:
        raise AttributeError(name)
    package = _imported(name)
    if name == "safetensors":
        package.numpy, package.torch = map(_imported, ["safetensors.numpy", "safetensors.torch"])
    return package
