import pytest

import abstract_api as ab


@pytest.fixture(autouse=True)
def _in_python(monkeypatch):
    """These are the tests of the Python that is emitted. tests/native has those of machine code."""
    monkeypatch.setattr(ab.ImmediateContext, "executor_choosers", lambda self: {})
