"""The suite as a pytest class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from abstract_conformance._checks import Check, Status, collect
from abstract_conformance._selection import sampled

if TYPE_CHECKING:
    import pytest


class BackendSuite:
    """Subclass this under a name that starts with `Test`, and set `backend`."""

    backend: ClassVar[str]
    """What `ab.context` takes."""
    known_failures: ClassVar[Mapping[str, str]] = {}
    """Patterns such as "erf-float16-*", each with its reason, besides those of the context."""
    sample: ClassVar[int | None] = None
    """How many checks to run, spread over all ops and interface checks. None is all of them."""
    seed: ClassVar[int] = 0
    """What decides the sample."""

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "check" in metafunc.fixturenames:
            checks = collect(self.backend, known_failures=self.known_failures)
            checks = sampled(checks, self.sample, self.seed)
            metafunc.parametrize("check", checks, ids=[check.name for check in checks])

    def test_conforms(self, check: Check) -> None:
        import pytest

        result = check.run()
        if result.status is Status.UNSUPPORTED:
            pytest.skip(result.detail)
        if result.status is Status.KNOWN:
            pytest.xfail(result.detail)
        if result.status is Status.FAILED:
            pytest.fail(result.detail, pytrace=False)
