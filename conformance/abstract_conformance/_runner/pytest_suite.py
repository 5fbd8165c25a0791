"""The suite as a pytest class."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from abstract_api import AbstractContext
from abstract_conformance._checks.collection import Check, collect
from abstract_conformance._checks.verdicts import Status
from abstract_conformance._runner.report import Outcome, Report, culprit_of
from abstract_conformance._runner.selection import sampled

if TYPE_CHECKING:
    import pytest

_FAILURES_OF_ONE_OP = 2


class BackendSuite:
    """Subclass this under a name that starts with `Test`, and set `backend`."""

    backend: ClassVar[str | AbstractContext]
    """What `ab.context` takes, or several names with commas for a parallel context."""
    known_failures: ClassVar[Mapping[str, str]] = {}
    """Patterns such as "erf-float16-*", each with its reason, besides those of the context."""
    sample: ClassVar[int | None] = None
    """How many checks to run, spread over all ops and interface checks. None is all of them."""
    seed: ClassVar[int] = 0
    """What decides the sample."""
    executors: ClassVar[bool] = False
    """Whether to check the backend's executors instead. Each check may have to compile."""
    _blocked: ClassVar[list[Outcome]]
    _failed: ClassVar[Counter[str]]

    def __init_subclass__(cls) -> None:
        cls._blocked, cls._failed = [], Counter()

    @classmethod
    def teardown_class(cls) -> None:
        """Blocked checks are skipped one by one, and fail here together."""
        import pytest

        blocked, cls._blocked, cls._failed = cls._blocked, [], Counter()
        if blocked:
            pytest.fail(Report(str(cls.backend), blocked).describe_gaps(), pytrace=False)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Make a test of each check."""
        if "check" in metafunc.fixturenames:
            checks = collect(
                self.backend, known_failures=self.known_failures, executors=self.executors
            )
            checks = sampled(checks, self.sample, self.seed)
            metafunc.parametrize("check", checks, ids=[check.name for check in checks])

    def test_conforms(self, check: Check) -> None:
        """Run one check. Only the first failures that one kernel causes are reported."""
        import pytest

        result = check.run()
        if result.status is Status.UNSUPPORTED:
            pytest.skip(result.detail)
        if result.status is Status.KNOWN:
            pytest.xfail(result.detail)
        if result.status is Status.BLOCKED:
            self._blocked.append((check, result))
            pytest.skip("blocked by what the backend lacks")
        if result.status is Status.FAILED:
            culprit = culprit_of(check, result)
            self._failed[culprit] += 1
            if self._failed[culprit] > _FAILURES_OF_ONE_OP:
                pytest.skip(f"fails too, through {culprit}")
            pytest.fail(result.detail, pytrace=False)
