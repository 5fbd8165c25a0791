"""An `AbstractFunction` of someone else's, which implements `inline` and nothing more."""

import pickle

import pytest

import abstract_api as ab
from abstract_api.backend import ir


class Scaled(ab.AbstractFunction):
    def __init__(self):
        spec = ab.TensorSpec(("n",), ab.float32)
        super().__init__("scaled", (spec,), (spec,))

    def inline(self, inputs):
        return ((ab.Tensor(inputs[0]) * 3).handle,)


def test_inline_is_all_that_it_must_have():
    assert ab.AbstractFunction.__abstractmethods__ == {"inline"}


def test_it_runs_under_every_transform(device, mode):
    f, x = Scaled(), ab.asarray([1.0, 2.0])
    assert mode(f)(x).tolist() == [3, 6]
    assert mode(ab.grad(lambda x: ab.sum(f(x))))(x).tolist() == [3, 3]
    assert mode(ab.vmap(f))(x[None]).tolist() == [[3, 6]]


def test_a_context_calls_it_by_name(device):
    device.register_function(Scaled())
    try:
        operation = device.create_operation("scaled")
        operation.add_input(ab.ones(1).handle)
        assert ab.Tensor(*operation.execute()).tolist() == [3]
    finally:
        device.remove_function("scaled")


def test_it_is_inspected_lowered_and_saved(tmp_path):
    f = Scaled()
    assert [operation.type for operation in f.operations] == ["constant", "multiply"]
    assert f.infer((ab.TensorSpec((5,)),)) == (ab.TensorSpec((5,)),)
    assert len(ir.lower(f, [ab.TensorSpec((5,))]).steps) == 2
    f.save(tmp_path / "f.graph")
    assert ab.load_function(tmp_path / "f.graph")(ab.ones(2)).tolist() == [3, 3]


def test_a_graph_that_calls_it_is_saved_too(tmp_path):
    graph = ab.context("graph")
    graph.register_function(Scaled())
    operation = graph.create_operation("scaled")
    operation.add_input(graph.add_parameter(ab.TensorSpec((2,))))
    graph.finalize(operation.execute()).save(tmp_path / "f.graph")
    assert ab.load_function(tmp_path / "f.graph")(ab.ones(2)).tolist() == [3, 3]


def test_outputs_other_than_the_declared_ones_are_refused():
    class Wrong(Scaled):
        def inline(self, inputs):
            return (ab.sum(ab.Tensor(inputs[0])).handle,)

    with pytest.raises(ab.errors.ArgumentError, match=r"gives float32\[\], but .* float32\[n\]"):
        Wrong()(ab.ones(2))


@pytest.mark.parametrize("shape", [(None,), None])
def test_an_output_may_be_declared_with_unknown_sizes(shape):
    f = Scaled()
    f.output_specs = (ab.TensorSpec(shape),)
    assert f(ab.ones(1)).tolist() == [3]


def test_it_is_lowered_only_for_inputs_that_it_takes():
    with pytest.raises(ab.errors.DTypeError, match="int8"):
        ir.lower(Scaled(), [ab.TensorSpec((5,), ab.int8)])


def test_it_can_be_pickled_after_a_call():
    (f := Scaled())(ab.ones(1))
    assert pickle.loads(pickle.dumps(f))(ab.ones(1)).tolist() == [3]
