from importlib.util import find_spec

import abstract_api as ab
from abstract_conformance import BackendSuite

HAS_TORCH = find_spec("torch") is not None


class TestNumpy(BackendSuite):
    backend = "numpy"


class TestTorch(BackendSuite):
    backend = "torch"


class TestGraph(BackendSuite):
    backend = "graph"


class TestParallel(BackendSuite):
    backend = ab.parallel([ab.parallel(["numpy"]), "torch:cpu" if HAS_TORCH else "numpy"])
    sample = min(BackendSuite.sample or 600, 600)
