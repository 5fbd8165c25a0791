"""The collectives over the parts of a parallel context, against the same thing on one array."""

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab
from abstract_api import distributed as dist, errors
from abstract_api.backend import dtypes as dt

X = np.random.default_rng(0).normal(size=(3, 6, 3))
X[1, 0, 0] = X[0, 1, 1] = X[2, 1, 1] = 0  # A product with one zero, and one with two.
X[:2, 2, 2] = 9  # A tie.
WEIGHTS = np.random.default_rng(1).normal(size=(3, 18, 9))
REDUCTIONS = {"sum": "sum", "mean": "mean", "prod": "prod", "min": "amin", "max": "amax"}

# Each is ours on one rank's tensor, and torch's on the stack of them, giving every rank's result.
CASES = {
    "all_gather": (dist.all_gather, lambda x: [torch.cat(list(x))] * 3),
    "all_gather -1": (lambda x: dist.all_gather(x, axis=-1), lambda x: [torch.cat(list(x), 1)] * 3),
    "all_to_all": (dist.all_to_all, lambda x: [torch.cat(list(y)) for y in x.chunk(3, 1)]),
    "all_to_all 0 to -1": (
        lambda x: dist.all_to_all(x, concat_axis=-1),
        lambda x: [torch.cat(list(y), 1) for y in x.chunk(3, 1)],
    ),
    "all_to_all 1 to 0": (
        lambda x: dist.all_to_all(x, split_axis=1),
        lambda x: [torch.cat(list(y)) for y in x.chunk(3, 2)],
    ),
    "broadcast": (dist.broadcast, lambda x: [x[0]] * 3),
    "broadcast 2": (lambda x: dist.broadcast(x, 2), lambda x: [x[2]] * 3),
    "reduce_scatter 1": (lambda x: dist.reduce_scatter(x, axis=1), lambda x: x.sum(0).chunk(3, 1)),
}
for op, reduce in REDUCTIONS.items():
    CASES[f"all_reduce {op}"] = (
        lambda x, op=op: dist.all_reduce(x, op),
        lambda x, reduce=reduce: [getattr(x, reduce)(0)] * 3,
    )
    CASES[f"reduce_scatter {op}"] = (
        lambda x, op=op: dist.reduce_scatter(x, op),
        lambda x, reduce=reduce: getattr(x, reduce)(0).chunk(3),
    )


@pytest.fixture
def devices():
    return ab.parallel(["numpy", "torch:cpu", "numpy"])


def stacked(x):
    return np.stack(x.device.unpack(x))


def joint(name):
    return lambda x: torch.stack(list(CASES[name][1](x)))


@pytest.mark.parametrize("name", CASES)
def test_each_rank_gets_its_result_also_from_strided_parts(devices, mode, name):
    x = devices.pack(X.transpose(0, 2, 1).copy()[:, ::-1]).T[:, ::-1]
    found = mode(CASES[name][0])(x)
    np.testing.assert_allclose(stacked(found), joint(name)(torch.tensor(X)), rtol=1e-14)
    np.testing.assert_array_equal(stacked(x), X)


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_that_of_the_sum_of_all_ranks_losses(devices, mode, name):
    x = torch.tensor(X, requires_grad=True)
    y = joint(name)(x)
    weights = WEIGHTS[:, : y.shape[1], : y.shape[2]]
    (first,) = torch.autograd.grad(torch.sum(torch.sin(y) * torch.tensor(weights)), x)
    slope = ab.grad(lambda x, w: ab.sum(ab.sin(CASES[name][0](x)) * w))
    found = mode(slope)(devices.pack(X), devices.pack(weights))
    np.testing.assert_allclose(stacked(found), first, atol=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_tangents_lanes_and_second_derivatives(devices, mode, name):
    f, x, t = CASES[name][0], X + 0.5, WEIGHTS[:, :6, :3]
    packed, tangent = devices.pack(x), devices.pack(t)
    x, t = torch.tensor(x), torch.tensor(t)

    found = mode(lambda x, t: ab.jvp(f, (x,), (t,))[1])(packed, tangent)
    expected = torch.autograd.functional.jvp(joint(name), x, t)[1]
    np.testing.assert_allclose(stacked(found), expected, atol=1e-12)

    found = mode(ab.vmap(f))(ab.stack([packed, tangent]))
    expected = torch.stack([joint(name)(x), joint(name)(t)], 1)
    np.testing.assert_allclose(stacked(found), expected, atol=1e-12)

    slope = ab.grad(lambda x: ab.sum(ab.sin(f(x))))
    found = mode(ab.grad(lambda x, t: ab.sum(slope(x) * t)))(packed, tangent)
    expected = torch.autograd.functional.vhp(lambda x: joint(name)(x).sin().sum(), x, t)[1]
    np.testing.assert_allclose(stacked(found), expected, atol=1e-10)


def test_a_complex_product_has_torchs_gradient(devices):
    z = X + 1j * WEIGHTS[:, :6, :3]
    x = torch.tensor(z, requires_grad=True)
    (expected,) = torch.autograd.grad(3 * torch.prod(x, 0).abs().sum(), x)
    found = ab.grad(lambda x: ab.sum(abs(dist.all_reduce(x, "prod"))))(devices.pack(z))
    np.testing.assert_allclose(stacked(found), expected, atol=1e-12)


@pytest.mark.parametrize("dtype", dt.in_order(dt.NUMERIC), ids=str)
def test_a_reduction_keeps_the_dtype(devices, dtype):
    x = devices.pack([ab.asarray([n], dtype=dtype) for n in (1, 2, 6)])
    for op, expected in [("sum", 9), ("prod", 12), ("mean", 3)]:
        y = dist.all_reduce(x, op)
        assert y.dtype is (ab.float32 if op == "mean" and dtype in dt.INTEGRAL else dtype)
        assert stacked(y).tolist() == [[expected]] * 3


def test_halves_are_rounded_once_and_nan_wins(devices):
    large = devices.pack([np.float16(60_000)] * 3)
    assert stacked(dist.all_reduce(large, "mean")).tolist() == [60_000] * 3
    for op in ("min", "max"):
        assert np.isnan(stacked(dist.all_reduce(devices.pack([1.0, np.nan, 2.0]), op))).all()


def test_parts_of_any_length_are_gathered(devices, mode):
    x = devices.pack([np.ones((2, 1)), np.ones((2, 0)), np.full((2, 2), 2.0)])
    assert stacked(mode(lambda x: dist.all_gather(x, axis=1))(x)).tolist() == [[[1, 2, 2]] * 2] * 3
    g = mode(ab.grad(lambda x: ab.sum(dist.all_gather(x, axis=1) ** 2)))(x)
    assert [part[0].tolist() for part in devices.unpack(g)] == [[6], [], [12, 12]]


def test_each_part_has_a_rank(devices, mode):
    assert dist.world_size(devices) == 3
    assert stacked(dist.all_gather(dist.rank(devices))).tolist() == [[0, 1, 2]] * 3
    f = mode(lambda x: x * dist.world_size(x.device) + dist.rank(x.device))
    assert stacked(f(ab.ones((), device=devices))).tolist() == [3, 4, 5]
    assert f(ab.ones(())).item() == 1


def test_with_no_group_the_processes_are_counted_wherever_the_call_is(devices, mode):
    f = mode(lambda x: x * dist.world_size() + dist.rank())
    assert stacked(f(ab.ones((), device=devices))).tolist() == [1, 1, 1]
    with devices:
        assert stacked(f(ab.ones(()))).tolist() == [1, 1, 1]


def test_a_tree_gives_a_tree(devices, mode):
    def f(x):
        tree = {"pair": (x, -x), "count": 2, "none": None}
        return [
            dist.all_reduce(tree),
            dist.all_gather(tree),
            dist.broadcast([x, -x], 1),
            dist.reduce_scatter({"x": ab.repeat(x, 3)}),
        ]

    x = devices.pack([[1.0], [2.0], [4.0]])
    found = devices.unpack(mode(f)(x))[2]
    assert ab.tree.map(ab.Tensor.tolist, found) == [
        {"pair": ([7], [-7]), "count": 6, "none": None},
        {"pair": ([1, 2, 4], [-1, -2, -4]), "count": [2, 2, 2], "none": None},
        [[2], [-2]],
        {"x": [7]},
    ]


def test_a_list_of_numbers_is_one_tensor():
    assert dist.all_reduce([[1, 2]]).tolist() == [[1, 2]]
    assert dist.all_gather([]).shape == (0,)
    assert dist.all_reduce([{"n": 1}])[0]["n"].item() == 1


def test_the_tools_see_a_collective_among_parts(devices, mode):
    f, x = mode(lambda x: dist.all_reduce(x)), devices.pack([1.0, 2.0, 3.0])
    before = ab.monitoring.read("ops", op="all_reduce")
    with ab.profile() as profile:
        f(x)
    assert ab.monitoring.read("ops", op="all_reduce") - before == 3
    assert "all_reduce" in str(profile)
    with pytest.raises(errors.ArgumentError, match="counted as its parts"):
        ab.monitoring.read("ops", backend=devices)


def test_a_process_alone_is_a_world_of_one(device, mode):
    assert (dist.rank(), dist.world_size()) == (0, 1)
    for f in (
        dist.all_reduce,
        dist.all_gather,
        dist.reduce_scatter,
        dist.all_to_all,
        dist.broadcast,
    ):
        assert mode(f)(ab.asarray(X[0])).tolist() == X[0].tolist()


def test_a_result_is_each_parts_own_memory(mode):
    devices = ab.parallel(["numpy"] * 2)
    x = devices.pack([np.ones(300_000), np.ones(300_000)])
    found = mode(lambda x: dist.broadcast(x + 1) * (dist.rank(devices) + 2) + 1)(x)
    assert [set(part.tolist()) for part in devices.unpack(found)] == [{5}, {7}]


def test_collectives_run_inside_control_flow(devices, mode):
    def f(x):
        def going(x):
            return dist.all_reduce(x, "min") < 10

        x = ab.while_loop(going, lambda x: x + dist.all_reduce(x, "mean"), x)
        return ab.scan(lambda c, _: (dist.broadcast(c, 1) + c, None), x, None, length=2)[0]

    assert stacked(mode(f)(devices.pack([1.0, 2.0, 3.0]))).tolist() == [63, 64, 65]


def test_the_optimiser_neither_drops_merges_nor_reorders_them(devices, monkeypatch):
    seen = []
    record = ab.backend.OPS["all_reduce"]
    among_parts = record.among_parts

    def spy(parts, **params):
        seen.append(params["op"])
        return among_parts(parts, **params)

    def f(x):
        dist.all_reduce(x, "max")
        dist.all_reduce(ab.ones(2), "min")
        late = dist.all_reduce(x * 2, "prod")
        ab.cond(ab.sum(x) > 0, lambda: dist.all_reduce(x, "mean"), lambda: x)
        return dist.all_reduce(x) + dist.all_reduce(x) + late

    monkeypatch.setattr(record, "among_parts", spy)
    x, compiled = ab.ones(300_000, device=devices), ab.jit(f)
    for _ in range(2):
        assert stacked(compiled(x)[0]).tolist() == [14] * 3
    assert seen == ["max", "min", "prod", "mean", "sum", "sum"] * 2


@pytest.mark.parametrize("mix", [["torch:cpu", "numpy", "numpy"], ["numpy", "numpy", "torch:cpu"]])
@pytest.mark.parametrize("name", CASES)
def test_compiled_code_may_write_over_a_result_from_another_backend(mix, name):
    x = ab.parallel(mix).pack(list(X))
    found = ab.jit(lambda x: CASES[name][0](x) * 2)(x)
    np.testing.assert_allclose(stacked(found), joint(name)(torch.tensor(X)) * 2, atol=1e-12)
    np.testing.assert_array_equal(stacked(x), X)


def test_a_saved_graph_runs_on_parts(devices, tmp_path):
    ab.trace(lambda x: dist.all_reduce(x) - x, ab.TensorSpec(())).save(tmp_path / "f.abf")
    others = ab.load_function(tmp_path / "f.abf")
    assert stacked(others(devices.pack([1.0, 2.0, 4.0]))).tolist() == [6, 5, 3]


def test_all_to_all_takes_trees_in_a_loop_of_a_saved_graph(devices, tmp_path):
    def thrice(x):
        return ab.fori_loop(0, 3, lambda _, tree: dist.all_to_all(tree), {"x": x})["x"]

    x = np.arange(9.0).reshape(3, 3)
    ab.trace(thrice, devices.pack(x)).save(tmp_path / "f.abf")
    np.testing.assert_array_equal(
        stacked(ab.load_function(tmp_path / "f.abf")(devices.pack(x))), x.T
    )


def test_parts_that_go_different_ways_are_told_so(devices):
    x = devices.pack([1.0, 1.0, -1.0])
    with pytest.raises(errors.BackendError, match="reached all_reduce, and part 2 finished"):
        ab.cond(x > 0, dist.all_reduce, lambda x: x, x)
    with pytest.raises(errors.BackendError, match=r"all_reduce.*part 2 reached broadcast"):
        ab.cond(x > 0, dist.all_reduce, dist.broadcast, x)
    assert stacked(ab.jit(dist.all_reduce)(x)).tolist() == [1] * 3


def summed_if_positive(x):
    return ab.cond(x > 0, dist.all_reduce, lambda x: x, x)


def summed_until_large(x):
    return ab.while_loop(lambda x: x < 10, dist.all_reduce, x)


def test_lanes_may_go_different_ways_if_all_ranks_go_along(devices, mode):
    x = devices.pack([[1.0, -1, 4], [2.0, -2, 5], [3.0, -3, 6]])
    f = ab.vmap(summed_if_positive)
    assert stacked(mode(f)(x)).tolist() == [[6, -1, 15], [6, -2, 15], [6, -3, 15]]
    assert stacked(mode(ab.grad(lambda x: ab.sum(f(x))))(x)).tolist() == [[3, 1, 3]] * 3
    assert stacked(mode(ab.vmap(summed_until_large))(abs(x))).tolist() == [[18, 18, 15]] * 3


@pytest.mark.parametrize(
    "f",
    [
        summed_if_positive,
        summed_until_large,
        ab.grad(summed_if_positive),
        lambda x: ab.vmap(summed_if_positive)(x[None]),
        lambda x: ab.cond(x > 0, lambda: dist.all_reduce(ab.ones(())), lambda: x),
        lambda x: ab.cond(x > 0, ab.remat(ab.jit(dist.broadcast)), lambda x: x, x),
    ],
)
def test_a_lane_that_goes_different_ways_on_two_ranks_is_refused(devices, mode, f):
    x = devices.pack([[1.0, 20], [1.0, 20], [1.0, -1]])
    with pytest.raises(errors.BackendError, match=r"in lane 1(, 0)?, ranks 0 and 2 go different"):
        mode(ab.vmap(f))(x)
    assert stacked(dist.all_reduce(x)).tolist() == [[3, 39]] * 3


def test_lanes_need_not_agree_to_ask_for_their_rank(devices, mode):
    def f(x):
        return ab.cond(x > 0, lambda: dist.rank(x.device), lambda: x)

    x = devices.pack([[1, -1], [-1, 1], [1, -1]])
    assert stacked(mode(ab.vmap(f))(x)).tolist() == [[0, -1], [-1, 1], [2, -1]]


def test_bad_arguments_are_refused(devices, mode):
    x, ragged = ab.ones(4, device=devices), devices.pack([[1.0], [1.0], [1.0, 2.0]])
    gather_one = ab.trace(dist.all_gather, ab.TensorSpec((4,)))
    cases = [
        (lambda x: dist.all_reduce(x, "avg"), x, errors.ArgumentError, "'mean'"),
        (dist.all_reduce, x > 0, errors.DTypeError, "numeric"),
        (dist.all_reduce, ragged, errors.ShapeError, r"float32\[1\], float32\[2\]"),
        (dist.reduce_scatter, x, errors.ShapeError, "evenly among 3"),
        (dist.all_to_all, x, errors.ShapeError, "evenly among 3"),
        (lambda x: dist.all_to_all(x[:3], concat_axis=1), x, errors.AxisError, "axis 1"),
        (lambda x: dist.all_gather(x, axis=1), x, errors.AxisError, "axis 1"),
        (lambda x: dist.broadcast(x, 3), x, errors.ArgumentError, "from 0 to 2"),
        (lambda x: dist.all_reduce(x, group=devices), ab.ones(1), errors.BackendError, "packed"),
        (lambda x: dist.all_reduce(x, group="all"), x, errors.ArgumentError, "group"),
        (gather_one, x, errors.ShapeError, "traced for 1 rank, but runs on 3"),
    ]
    for f, argument, error, phrase in cases:
        with pytest.raises(error, match=phrase):
            mode(f)(argument)
