"""How each op is written as ONNX nodes. Importing this package registers every rule."""

import importlib
import pkgutil

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
