from abstract_conformance import BackendSuite


def pytest_addoption(parser):
    parser.addoption("--conformance-sample", type=int, default=300, help="how many checks to run")


def pytest_configure(config):
    BackendSuite.sample = config.getoption("--conformance-sample")
