from abstract_conformance import BackendSuite


class TestMlx(BackendSuite):
    backend = "mlx"
