from abstract_conformance import BackendSuite


class TestNumpy(BackendSuite):
    backend = "numpy"


class TestTorch(BackendSuite):
    backend = "torch"


class TestGraph(BackendSuite):
    backend = "graph"
