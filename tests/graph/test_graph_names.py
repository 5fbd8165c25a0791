import functools
from typing import NamedTuple

import abstract_api as ab

SCALAR = ab.TensorSpec((), ab.float32)


class Layer(NamedTuple):
    w: object
    b: object


def test_inputs_are_named_after_parameters_and_paths():
    def model(params, scale, x, *xs):
        return {"loss": x, "count": 3, "parts": (x, None, x)}

    params = {"layers": [Layer(SCALAR, None)], "bias": SCALAR}
    fn = ab.trace(model, params, 2.0, SCALAR, SCALAR, SCALAR)
    assert fn.input_names == ("params.layers.0.w", "params.bias", "x", "xs.0", "xs.1")
    assert fn.output_names == ("output.loss", "output.parts.0", "output.parts.2")


def test_names_are_found_through_partials_and_transforms():
    def loss(rate, w, x):
        return w * x * rate

    assert ab.trace(functools.partial(loss, 2), SCALAR, SCALAR).input_names == ("w", "x")
    assert ab.trace(ab.jit(loss), 2, SCALAR, SCALAR).input_names == ("w", "x")


def test_a_builtin_without_a_signature_gets_default_names():
    assert ab.trace(max, [SCALAR]).input_names == ("input.0.0",)


def test_an_assigned_argument_is_a_named_output():
    def step(count, x):
        count += 1
        return x

    assert ab.trace(step, SCALAR, SCALAR).output_names == ("output", "count.assigned")


def test_names_that_collide_are_told_apart():
    fn = ab.trace(lambda p, output: output, {1: SCALAR, "1": SCALAR, "1_1": SCALAR}, SCALAR)
    assert fn.input_names == ("p.1", "p.1_2", "p.1_1", "output")
    assert fn.output_names == ("output_1",)


def test_a_graph_built_by_hand_has_default_names():
    g = ab.context("graph")
    a, b = g.add_parameter(SCALAR), g.add_parameter(SCALAR)
    fn = g.finalize([b, a])
    assert (fn.input_names, fn.output_names) == (("input.0", "input.1"), ("output.0", "output.1"))
