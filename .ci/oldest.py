"""Print pip constraints that hold each requirement of the project to its floor."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]

floor = project["requires-python"].removeprefix(">=")
if floor != "{}.{}".format(*sys.version_info):
    sys.exit(f"error: the oldest Python is {floor}. Name one with OLDEST_PYTHON=...")

extras = project["optional-dependencies"]
for requirement in project["dependencies"] + extras["conformance"] + extras["onnx"]:
    if ">=" not in requirement:
        sys.exit(f"error: give {requirement} a floor in pyproject.toml")
    print(requirement.replace(">=", "=="))
