"""The node tests of the onnx package, by way of benchmarks/onnx_node_tests.py."""

import random

import pytest

import onnx_node_tests as suite


def failures(outcomes):
    return {name: result for name, result in outcomes.items() if result[0] in ("wrong", "error")}


def test_a_case_of_each_op_passes():
    cases = [case for case in suite.all_cases() if suite.counts(case)]
    random.Random(0).shuffle(cases)
    sample = {c.model.graph.node[0].op_type: c for c in cases if len(c.model.graph.node) == 1}
    outcomes = {case.name: suite.outcome(case, "numpy") for case in sample.values()}
    assert failures(outcomes) == {}
    assert sum(result == "pass" for result, _ in outcomes.values()) > 0.95 * len(outcomes)


def test_sequences_and_optionals_go_in_and_come_out():
    def holds_containers(case):
        values = [*case.model.graph.input, *case.model.graph.output]
        return any(not value.type.HasField("tensor_type") for value in values)

    outcomes = {c.name: suite.outcome(c, "numpy") for c in suite.all_cases() if holds_containers(c)}
    assert outcomes
    assert {name: found for name, found in outcomes.items() if found[0] != "pass"} == {}


@pytest.mark.interop
@pytest.mark.parametrize("name", ["numpy", "torch:cpu"])
def test_every_case_passes_or_is_refused(name):
    cases = [case for case in suite.all_cases() if suite.counts(case)]
    outcomes = {case.name: suite.outcome(case, name) for case in cases}
    assert failures(outcomes) == {}
    assert sum(result == "pass" for result, _ in outcomes.values()) > 0.985 * len(cases)


@pytest.mark.interop
def test_cases_of_types_that_we_lack_are_refused():
    cases = [case for case in suite.all_cases() if not suite.counts(case)]
    assert failures({case.name: suite.outcome(case, "numpy") for case in cases}) == {}


@pytest.mark.interop
def test_a_sample_of_cases_passes_under_jit():
    cases = random.Random(0).sample([case for case in suite.all_cases() if suite.counts(case)], 300)
    outcomes = {case.name: suite.outcome(case, "numpy", "jit") for case in cases}
    assert failures(outcomes) == {}
    assert sum(result == "pass" for result, _ in outcomes.values()) > 0.95 * len(cases)
