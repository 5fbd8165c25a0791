from abstract_conformance import BackendSuite


class TestAcme(BackendSuite):
    backend = "acme"
