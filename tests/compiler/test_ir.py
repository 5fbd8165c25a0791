"""`abstract_api.backend.ir`, as the author of an executor or an exporter sees it."""

import textwrap

import numpy as np
import pytest
from model_steps import STEPS

import abstract_api as ab
from abstract_api.backend import OPS, ir

VECTOR = ab.TensorSpec((3,), ab.float32)


class KeepsEverything(ir.Target):
    def keeps(self, signature):
        return not signature.functions or signature.op.regions is not None


def ops_of(region):
    return [step.op.name for step in region.walk()]


def check_well_formed(region):
    defined = set(region.parameters)
    assert all(x.producer is None for x in defined)
    for step in region.steps:
        assert defined.issuperset(step.inputs)
        assert defined.isdisjoint(step.outputs)
        assert tuple(x.spec for x in step.inputs) == step.signature.inputs
        assert tuple(x.spec for x in step.outputs) == step.signature.outputs
        assert all(x.producer is step for x in step.outputs)
        defined.update(step.outputs)
        for inner in step.regions.values():
            check_well_formed(inner)
    assert defined.issuperset(region.outputs)


def test_a_loop_prints_with_its_body_and_what_that_owns():
    def total(start, xs):
        return ab.scan(lambda carry, x: (carry + x * 2, None), start, xs)[0]

    region = ir.lower(ab.trace(total, ab.TensorSpec(()), VECTOR), owned=[1])
    assert str(region) == textwrap.dedent("""\
        total(%0: float32[], %1: float32[3] owned):
            %2: float32[] = scan(%0, %1, carries=1, sequences=1, length=3, reverse=False)
                body(%3: float32[] owned, %4: float32[]):
                    %5: float32[] = constant(value=2.0)
                    %6: float32[] = multiply(%4, %5)
                    %7: float32[] = add(%3, %6)
                    return %7
            return %2""")


def test_a_name_cannot_forge_a_line():
    def f(x):
        return x

    f.__name__ = "f\n    return \x1b[2J"
    assert len(str(ir.lower(ab.trace(f, VECTOR))).splitlines()) == 2


def test_the_target_says_which_composites_stay():
    function = ab.trace(lambda x: ab.jit(ab.nn.softmax)(x), VECTOR)
    assert ops_of(ir.lower(function, target=KeepsEverything())) == ["softmax"]
    region = ir.lower(function)
    assert "exp" in ops_of(region)
    assert {step.op.name for step in region.steps if step.op.decomposition} <= {"constant"}
    assert {step.part_of for step in region.steps} == {OPS["softmax"]}


def test_the_passes_reach_into_branches_and_loops():
    def f(x):
        def grow(x):
            return ab.cond(
                x[0] > 0, lambda: ab.exp(x * 1) + ab.exp(x), lambda: ab.abs(ab.negative(-x))
            )

        return ab.while_loop(lambda x: x[0] < 9, grow, x)

    (loop,) = ir.lower(ab.trace(f, VECTOR), target=KeepsEverything()).steps
    assert (loop.op.loops, loop.op.branches) == (True, True)
    assert [region.owned for region in loop.regions.values()] == [set(), {0}]
    branches = loop.regions["body"].steps[-1].regions
    assert ops_of(branches["if_true"]) == ["exp", "add"]
    assert ops_of(branches["if_false"]) == ["abs"]


def test_a_branch_that_does_not_fit_holds_its_error():
    def f(x):
        return ab.cond(ab.sum(x) > 0, lambda: x[2], lambda: ab.sum(x))

    function = ab.trace(f, ab.TensorSpec((None,)))
    region = ir.lower(function, [ab.TensorSpec((1,))])
    if_true, if_false = region.steps[-1].regions.values()
    assert isinstance(if_true.error, IndexError)
    assert (if_true.steps, if_false.error) == ([], None)
    assert "raise IndexingError(" in str(region)


def test_without_the_passes_sizes_may_be_symbolic():
    class Plain(ir.Target):
        optimizes = False

    function = ab.trace(lambda x, y: x * 1 + y, *[ab.TensorSpec((None,))] * 2)
    region = ir.lower(function, target=Plain())
    assert ops_of(region) == ["constant", "multiply", "add"]
    assert len(region.equalities) == 1
    with pytest.raises(ab.errors.ArgumentError, match="need exact sizes"):
        ir.lower(function)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda f: ir.lower(ab.exp), "a function from ab.trace"),
        (lambda f: ir.lower(f, VECTOR), "are lists"),
        (lambda f: ir.lower(f, owned=0), "are lists"),
        (lambda f: ab.Tensor(ir.lower(f).outputs[0]) * 3, "closed"),
        (lambda f: ir.lower(f, []), "needs 1 TensorSpecs"),
        (lambda f: ir.lower(f, [ab.ones(3)]), "needs 1 TensorSpecs"),
        (lambda f: ir.lower(f, owned=[1]), r"no parameters \[1\]"),
        (lambda f: ir.lower(f, target=ab.context("numpy")), "a Target"),
        (lambda f: ir.lower(f, [ab.TensorSpec((4,))]), r"float32\[3\]"),
        (lambda f: ir.lower(f, [ab.TensorSpec((3,), ab.int8)]), "int8"),
    ],
)
def test_bad_arguments_are_refused(call, phrase):
    with pytest.raises(ab.errors.Error, match=phrase):
        call(ab.trace(ab.exp, VECTOR))


@pytest.mark.parametrize("model", STEPS, ids=lambda model: model.__name__)
@pytest.mark.parametrize("target", [ir.Target(), KeepsEverything()], ids=["primitives", "all"])
def test_the_steps_of_real_models_are_well_formed(model, target):
    step, state, batch = model()
    check_well_formed(ir.lower(ab.trace(step, state, *batch), target=target))


def test_rewritten_steps_are_well_formed():
    def f(a, b):
        return (a @ b).T, ab.grad(lambda x: ab.sum(ab.nn.gelu(x)))(a)

    matrix = ab.TensorSpec((2, 2), ab.bfloat16)
    region = ir.lower(ab.trace(f, matrix, matrix), target=KeepsEverything())
    check_well_formed(region)
    assert [y.producer.op.name for y in region.outputs[:1]] == ["matmul"]


def test_an_interpreter_of_the_ir_needs_only_numpy():
    def run(region, *arrays):
        values = dict(zip(region.parameters, arrays, strict=True))
        for step in region.steps:
            inputs = [values[x] for x in step.inputs]
            if step.op.loops:
                results, count = inputs, len(step.outputs)
                while run(step.regions["condition"], *results)[0]:
                    results = run(step.regions["body"], *results) + inputs[count:]
                results = results[:count]
            else:
                results = [getattr(np, step.op.name)(*inputs) if inputs else step.params["value"]]
            values.update(zip(step.outputs, results, strict=True))
        return [values[y] for y in region.outputs]

    def power_above(x, limit):
        return ab.while_loop(lambda y: y <= limit, lambda y: y * x, x)

    scalar = ab.TensorSpec(())
    assert run(ir.lower(ab.trace(power_above, scalar, scalar)), 3.0, 100.0) == [243.0]
