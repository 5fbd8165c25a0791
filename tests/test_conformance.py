import abstract_api as ab
from abstract_conformance import BackendSuite


class TestNumpy(BackendSuite):
    backend = "numpy"


class TestTorch(BackendSuite):
    backend = "torch"


class TestGraph(BackendSuite):
    backend = "graph"


class TestParallel(BackendSuite):
    backend = ab.parallel([ab.parallel(["numpy"]), "torch:cpu"])
    sample = 600
