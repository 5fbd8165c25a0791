"""Importing the library and running one op. The clock starts once the interpreter has."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from functools import partial

from harness.processes import probing
from harness.rows import Pair, Results, Row

PROGRAM = """
import time
start = time.perf_counter()
{timed}
seconds = time.perf_counter() - start
print([seconds, ({result}).tolist()])
"""
OURS = PROGRAM.format(timed="import abstract_api as ab; y = ab.ones(3) + 1", result="y")
NUMPY = PROGRAM.format(timed="import numpy as np", result="np.ones(3) + 1")


def probe(program: str) -> tuple[float, Results]:
    # An installed package has its bytecode, which a checkout gets from the first, untimed run.
    environment = os.environ | {"ABSTRACT_API_BACKEND": "numpy", "PYTHONDONTWRITEBYTECODE": ""}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment)
    seconds, result = json.loads(output)
    return seconds, {"result": result}


def row() -> Row:
    return Row(
        "import",
        "`import abstract_api` and one op",
        {"numpy": partial(probing, partial(probe, OURS))},
        {"import numpy": partial(probing, partial(probe, NUMPY))},
        [Pair("numpy", "import numpy", 2.3)],
        turn_seconds=None,
    )
