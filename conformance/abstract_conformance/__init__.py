"""The conformance suite. Run `abstract-api conformance BACKEND`, or subclass `BackendSuite`.

The other names are for writing the samples of a plugin's op.
"""

from abstract_conformance._runner.pytest_suite import BackendSuite
from abstract_conformance._samples.exact import each, typed
from abstract_conformance._samples.inputs import awkward, ordinary
from abstract_conformance._samples.sample import Sample, samples

__all__ = ["BackendSuite", "Sample", "awkward", "each", "ordinary", "samples", "typed"]
