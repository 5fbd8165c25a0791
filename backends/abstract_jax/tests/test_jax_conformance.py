from abstract_conformance import BackendSuite


class TestJax(BackendSuite):
    backend = "jax:cpu"
