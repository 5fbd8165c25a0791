from collections import Counter

import numpy as np
import pytest

import abstract_api as ab
from abstract_api.backend import EagerContext, KernelTable
from abstract_api.errors import (
    ArgumentError,
    BackendError,
    DTypeError,
    IndexingError,
    ShapeError,
    TracingError,
)

SCALAR = ab.TensorSpec((), ab.float32)
N, M = (ab.TensorSpec((name,), ab.float32) for name in "nm")


def two_sums():
    return ab.trace(lambda a, b: (a + 2) + b, SCALAR, SCALAR)


def test_a_subfunction_is_cut_by_names_values_or_operations(device):
    fn = two_sums()
    _, first, second = fn.operations
    assert fn.subfunction("a", "add_0")(1).item() == 3
    for feeds, fetches in [
        (["b", "add_0"], "output"),
        ([fn.inputs[1], first], [second]),
        (("b", *first.outputs), fn.outputs),
    ]:
        tail = fn.subfunction(feeds, fetches)
        assert [operation.name for operation in tail.operations] == ["add_1"]
        assert (tail.input_names, tail.output_names) == (("b", "add_0"), ("add_1",))
        assert tail(4, 10).item() == 14
    assert [x.item() for x in fn.subfunction("a", ["a", "add_0", "add_0"])(1)] == [1, 3, 3]


def test_a_subfunction_is_cut_by_the_handles_of_the_builder():
    g = ab.context("graph")
    a = g.add_parameter(SCALAR)
    square = ab.Tensor(a) ** 2
    fn = g.finalize([(-square).handle])
    assert fn.subfunction(a, square.handle)(3).item() == 9
    assert fn.partial_run()({a: 3}, square.handle).item() == 9


def test_a_subfunction_differentiates():
    fn = ab.trace(lambda x: ab.sin(x) ** 3, SCALAR)
    assert ab.jit(ab.grad(fn.subfunction("sin_0", "output")))(ab.asarray(2.0)).item() == 12


def test_one_output_of_an_operation_is_fed_and_the_other_computed():
    pair = ab.trace(lambda x: (x + 1, x + 2), SCALAR)
    fn = ab.trace(lambda x: ab.multiply(*pair(x)), SCALAR)
    assert fn.subfunction(["x", "call_0.0"], "output")(1, 10).item() == 30
    assert fn.subfunction("call_0", "output")(2, 5).item() == 10
    run = fn.partial_run()
    with pytest.raises(ArgumentError, match="'call_0' has 2 outputs"):
        run({"call_0": 1}, [])
    assert run({"x": 1, "call_0.0": 10}, "output").item() == 30
    assert [x.item() for x in run({}, "call_0")] == [10, 3]


@pytest.mark.parametrize(
    ("feeds", "fetches", "message"),
    [
        ([], "output", "fetching 'add_1' needs a feed for 'a', 'b'"),
        ("add_0", "output", "needs a feed for 'b'$"),
        (["a", "a"], "add_0", "'a' more than once"),
        ("a", "ad_0", "named 'ad_0'. Did you mean 'add_0'"),
        ("a", 0, "expected a value, an operation or a name, not 0"),
        (two_sums().inputs[0], "add_0", "belongs to another function"),
        ("a", two_sums().operations[1], "belongs to another function"),
    ],
)
def test_a_bad_cut_is_refused(feeds, fetches, message):
    with pytest.raises(ArgumentError, match=message):
        two_sums().subfunction(feeds, fetches)


def test_named_dimensions_and_their_equalities_survive_a_cut():
    fn = ab.trace(lambda x, y: (-x + y) / x.shape[0], N, M)
    cut = fn.subfunction(["negative_0", "y"], "output")
    assert cut.input_specs == (N, M)
    assert cut([1, 2], [3, 4]).tolist() == [2, 3]
    assert cut([1], [3]).tolist() == [4]
    with pytest.raises(ShapeError, match="sizes n and m to be equal"):
        cut([1], [3, 4])


def padded_and_folded(x):
    flat = ab.concat([x, x, ab.ones(3)])
    return ab.reshape(flat[3:], (x.shape[0], 2))


def test_a_dimension_is_recovered_from_a_multiple_of_it():
    fn = ab.trace(padded_and_folded, N)
    cut = fn.subfunction("concat_0", "output")
    assert cut([0, 0, 0, 1, 2, 3, 4]).tolist() == [[1, 2], [3, 4]]
    assert fn.partial_run()({"concat_0": [0, 0, 0, 1, 2]}, "output").tolist() == [[1, 2]]
    for size in (1, 6):
        with pytest.raises(ShapeError):
            cut(ab.ones(size))
        with pytest.raises(ShapeError, match=r"'concat_0' must be float32\[2\*n \+ 3\]"):
            fn.partial_run()({"concat_0": ab.ones(size)}, [])


def test_a_symbolic_size_that_broadcasts_still_does_after_a_cut():
    fn = ab.trace(lambda x, y: x[:1] + y, N, M)
    assert fn.subfunction(["slice_0", "y"], "output")([10], [1, 2]).tolist() == [11, 12]
    assert fn.partial_run()({"slice_0": [10], "y": [1, 2]}, "output").tolist() == [11, 12]


def test_a_size_that_hides_its_dimensions_serves_only_as_a_whole():
    def f(x, y):
        both = ab.concat([x, y])
        return both / both.shape[0], both[: x.shape[0]]

    fn = ab.trace(f, N, M)
    assert fn.subfunction("concat_0", "output.0")([2, 4]).tolist() == [1, 2]
    message = "needs the dimension n, which no feed shows. Feed a value that has it, such as 'x'"
    with pytest.raises(ArgumentError, match=message):
        fn.subfunction("concat_0", "output.1")
    assert fn.subfunction(["concat_0", "y"], "output.1")([2, 4, 6], [0]).tolist() == [2, 4]

    run = fn.partial_run()
    assert run({"concat_0": [2, 4]}, "output.0").tolist() == [1, 2]
    with pytest.raises(ArgumentError, match=message):
        run({}, "output.1")
    assert run({"x": [0]}, "output.1").tolist() == [2]


def test_a_partial_run_takes_its_feeds_in_steps(device):
    run = two_sums().partial_run()
    assert run({"a": 1}, "add_0").item() == 3
    total = run({"b": 4}, "output")
    assert (total.item(), total.device) == (7, device)
    assert [x.item() for x in run({}, ["a", "add_0"])] == [1, 3]


def test_a_partial_run_computes_nothing_twice_and_nothing_unasked():
    calls = Counter()

    def add(x, y):
        calls[float(x), float(y)] += 1
        return x + y

    class Counting(EagerContext):
        from_numpy = to_numpy = staticmethod(np.asarray)

    kernels = KernelTable()
    kernels.add({"add": add})
    run = two_sums().partial_run()
    with Counting("counting", kernels):
        run({"a": 1}, "add_0")
    assert calls == {(1, 2): 1}
    run({"b": 4}, [])
    assert calls == {(1, 2): 1}
    assert run({}, "output").item() == run({}, ["output", "add_0"])[0].item() == 7
    assert calls == {(1, 2): 1, (3, 4): 1}


@pytest.mark.parametrize(
    ("feeds", "error", "message"),
    [
        ({}, ArgumentError, "needs a feed for 'y', 'z'"),
        ({"y": [5, 5]}, ArgumentError, "needs a feed for 'z'$"),
        ({"x": [1, 2]}, ArgumentError, "'x' is fed twice"),
        ({"add_0": [1, 2], "output": [1, 2], "add_1": [1, 2]}, ArgumentError, "fed twice"),
        ({"negative_0": [1, 2]}, ArgumentError, "this run has computed it"),
        ({"y": [[1, 2]]}, ShapeError, r"'y' must be float32\[n\], but is float32\[1, 2\]"),
        ({"y": np.ones(2)}, DTypeError, r"'y' must be float32\[n\], but is float64\[2\]"),
        ({"y": [1j, 2]}, DTypeError, "the feed 'y': expected a float32"),
        (
            {"y": [1, 2, 3]},
            ShapeError,
            r"contradict each other: 'x' is float32\[2\] for float32\[n",
        ),
        ({"z": [1]}, ShapeError, r"test_graph_cutting.py:\d+ needs n to equal m"),
        ([1, 2], ArgumentError, "the feeds are a dict"),
    ],
)
def test_a_refused_step_leaves_the_run_usable(feeds, error, message):
    run = ab.trace(lambda x, y, z: -x + y + z, N, N, M).partial_run()
    run({"x": [1, 2]}, "negative_0")
    with pytest.raises(error, match=message):
        run(feeds, "output")
    assert run({"y": [10, 20], "z": [100, 200]}, "output").tolist() == [109, 218]


def test_a_feed_that_makes_a_kernel_raise_can_be_replaced():
    run = ab.trace(ab.take, N, ab.TensorSpec((1,), ab.int64)).partial_run()
    with pytest.raises(IndexingError):
        run({"x": [5, 6], "indices": [2]}, "output")
    assert run({"x": [5, 6], "indices": [1]}, "output").tolist() == [6]


def test_a_run_stays_on_the_device_of_its_first_feed():
    run = two_sums().partial_run()
    run({"a": ab.asarray(1.0, device="torch:cpu")}, [])
    with pytest.raises(BackendError, match=r"the feed 'b'.* cannot be used on torch:cpu"):
        run({"b": ab.asarray(4.0)}, "output")
    assert run({"b": 4}, "output").device is ab.context("torch:cpu")


def test_later_writes_to_feeds_and_fetches_do_not_reach_the_run():
    run = two_sums().partial_run()
    a, b = np.array(1, np.float32), ab.asarray(4.0)
    run({"a": a, "b": b}, [])
    a += 100
    b += 100
    fetched = run({}, "add_0")
    fetched += 100
    assert run({}, "output").item() == 7


def test_a_partial_run_works_under_transforms(mode):
    fn = ab.trace(lambda a, b: a * a * b, SCALAR, SCALAR)

    def f(x):
        run = fn.partial_run()
        return run({"b": run({"a": x}, "multiply_0")}, "output")

    assert mode(ab.grad(f))(ab.asarray(2.0)).item() == 32


def test_a_partial_run_refuses_symbolic_feeds():
    fn = ab.trace(ab.negative, N)
    with pytest.raises(TracingError, match="needs exact sizes"):
        ab.trace(lambda x: fn.partial_run()({"x": x}, "output"), M)


def test_control_flow_is_cut_and_run_as_one_operation(device):
    def f(x, y):
        total, sums = ab.scan(lambda c, v: (c + v, c / x.shape[0]), ab.sum(y), ab.concat([x, x]))
        return ab.cond(total > 0, lambda: sums, lambda: -sums)

    fn = ab.trace(f, N, M)
    assert fn.subfunction(["sum_0", "concat_0"], "output")(2, [2, 4, 6, 8]).tolist() == [1, 2, 4, 7]
    run = fn.partial_run()
    assert run({"sum_0": -30, "concat_0": [2, 4, 6, 8]}, "scan_0.0").item() == -10
    assert run({}, "output").tolist() == [15, 14, 12, 9]


def test_a_print_runs_only_if_it_is_fetched_and_then_once(capsys):
    def f(x):
        ab.debug_print("x is {}", x)
        return -x

    fn = ab.trace(f, SCALAR)
    assert fn.subfunction("x", "output")(1).item() == -1
    assert fn.subfunction("x", ["debug_print_0", "output"])(2).item() == -2
    run = fn.partial_run()
    run({"x": 3}, "output")
    assert capsys.readouterr().out == "x is 2.0\n"
    assert run({}, "debug_print_0") == run({}, "debug_print_0") == ()
    assert capsys.readouterr().out == "x is 3.0\n"
