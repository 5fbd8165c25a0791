from abstract_conformance import BackendSuite


class TestDask(BackendSuite):
    backend = "dask"
