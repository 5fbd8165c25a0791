"""The conformance suite. Run `abstract-api conformance BACKEND`, or subclass `BackendSuite`."""

from abstract_conformance._pytest_suite import BackendSuite

__all__ = ["BackendSuite"]
