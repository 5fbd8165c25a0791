from abstract_conformance import BackendSuite


class TestJax(BackendSuite):
    backend = "jax:cpu"
    # XLA compiles every sample, so the whole suite takes about an hour.
    sample, seed = 600, 0
