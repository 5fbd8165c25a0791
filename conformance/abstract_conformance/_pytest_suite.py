"""The suite as a pytest class."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from abstract_conformance._checks import Check, Status, collect

if TYPE_CHECKING:
    import pytest


class BackendSuite:
    """Subclass this under a name that starts with `Test`, and set `backend`."""

    backend: ClassVar[str]
    """What `ab.context` takes."""

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "check" in metafunc.fixturenames:
            checks = collect(self.backend)
            metafunc.parametrize("check", checks, ids=[check.name for check in checks])

    def test_conforms(self, check: Check) -> None:
        import pytest

        result = check.run()
        if result.status is Status.UNSUPPORTED:
            pytest.skip(result.detail)
        if result.status is Status.FAILED:
            pytest.fail(result.detail, pytrace=False)
