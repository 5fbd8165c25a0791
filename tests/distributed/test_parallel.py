import copy
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import abstract_api as ab
from abstract_api import errors
from abstract_api.distributed import all_reduce
from abstract_api.rtti import isa

RNG = np.random.default_rng(0)
SHORT, LONG = (RNG.normal(size=(n, 3)).astype(np.float32) for n in (2, 5))
W = RNG.normal(size=(3, 3)).astype(np.float32)


@pytest.fixture
def devices():
    return ab.parallel(["numpy", "torch:cpu"])


def values(x):
    return [part.tolist() for part in x.device.unpack(x)]


def test_each_op_runs_on_each_part_where_it_lives(devices, mode):
    x = devices.pack([ab.asarray([1, 2], device="torch:cpu"), np.array([3, 4])])
    y = mode(lambda x: x * x + [0, 1])(x)
    assert isa(devices, ab.ImmediateContext)
    assert (y.device, y.shape, y.dtype) == (devices, (2,), ab.int64)
    assert [part.device.name for part in devices.unpack(y)] == ["numpy", "torch:cpu"]
    assert values(y) == [[1, 5], [9, 17]]


def test_a_device_may_be_listed_twice_and_writes_stay_in_their_part():
    devices = ab.parallel(["numpy", "numpy"])
    shared = ab.zeros(100_000) + 1
    x = shared.to_device(devices)
    x[devices.pack([0, 1])] = devices.pack([5.0, 7.0])
    assert values(x[:2]) == [[5, 1], [1, 7]]
    assert shared[:2].tolist() == [1, 1]


def test_parallel_contexts_nest(devices, mode):
    outer = ab.parallel([devices, "numpy", devices])
    x = outer.pack([devices.pack([[1.0], [2.0, 3.0]]), [4.0], ab.asarray([5.0])])
    first, second, third = outer.unpack(mode(ab.grad(lambda x: ab.sum(x * x)))(x))
    assert (first.device, third.device) == (devices, devices)
    assert (values(first), second.tolist(), values(third)) == ([[2], [4, 6]], [8], [[10], [10]])
    assert values(outer.unpack(all_reduce(ab.sum(x)))[0]) == [20, 20]


def test_what_is_made_or_moved_there_is_in_every_part(devices):
    with devices:
        assert values(ab.arange(2)) == [[0, 1], [0, 1]]
    assert values(ab.to_device({"w": np.ones(1)}, devices)["w"]) == [[1], [1]]


def test_trees_are_packed_leaf_by_leaf(devices):
    models = [ab.nn.Linear(3, 2, key=ab.random.key(seed)) for seed in (0, 1)]
    packed = devices.pack(models)
    for y, model in zip(
        devices.unpack(packed(ab.asarray(LONG, device=devices))), models, strict=True
    ):
        np.testing.assert_allclose(y, model(ab.asarray(LONG)), rtol=1e-5)
    assert devices.unpack(packed)[1].weight.tolist() == models[1].weight.tolist()


def test_a_length_that_differs_is_a_dim_with_or_without_jit(devices):
    x = devices.pack([SHORT, LONG])
    assert (type(x.shape[0]), x.shape[1], x.ndim, type(x.size)) == (ab.Dim, 3, 2, ab.Dim)

    def count(x):
        return ab.sum(ab.ones(x.shape, device=x.device)) + x.size * ab.ones_like(x)[0, 0]

    for f in (count, ab.jit(count)):
        assert [part.item() for part in devices.unpack(f(x))] == [12, 30]
    assert ab.sum(x, axis=0).shape == (3,)
    assert x[:2].shape == (2, 3)
    with pytest.raises(errors.TracingError, match=r"\(2, 5\) in the parts"):
        len(x)


def test_the_repr_shows_each_part_with_its_device(devices):
    assert repr(devices.pack([[1], [2, 3]])) == (
        "Tensor(parts=[\n"
        "    Tensor([1], dtype=int64, device='numpy'),\n"
        "    Tensor([2, 3], dtype=int64, device='torch:cpu'),\n"
        "])"
    )


RAGGED = {
    "mean": lambda x: ab.mean(ab.tanh(x @ W), axis=0),
    "variance": lambda x: ab.var(x, correction=1),
    "flattened": lambda x: ab.cumulative_sum(ab.reshape(x, -1)),
    "joined": lambda x: ab.concat([x, x[1:], x[::-1]]) ** 2,
    "attention": lambda x: ab.nn.softmax(x @ x.T) @ x,
    "sorted": lambda x: ab.sort(x, axis=0)[-1] * ab.max(x),
    "triangle": lambda x: ab.tril(x @ x.T),
    "rolled": lambda x: ab.roll(x, 1, axis=0) * ab.ones_like(x) * x,
    "padded": lambda x: ab.pad(x, 1) ** 2,
    "assigned": lambda x: x.at[0].set(x[-1] ** 2),
    "einsum": lambda x: ab.einsum("ij,ik->jk", x, x),
    "cond": lambda x: ab.cond(ab.sum(ab.ones_like(x)) > 10, ab.sin, ab.cos, x),
    "scan": lambda x: ab.scan(lambda c, row: (c * row, c), x[0], x)[1],
    "remat": lambda x: ab.remat(lambda y: ab.sin(ab.concat([y, y])))(x),
    "vmap": lambda x: ab.vmap(lambda row: ab.linalg.outer(row, row))(x),
}


def slope(f):
    return ab.grad(lambda x: ab.sum(ab.sin(f(x))))


WAYS = {
    "eager": lambda f: f,
    "jit": ab.jit,
    "jit with specs": lambda f: ab.jit(f, [ab.TensorSpec((None, 3))]),
    "grad": slope,
    "jit of grad": lambda f: ab.jit(slope(f)),
    "grad of jit": lambda f: slope(ab.jit(f)),
    "grad of grad": lambda f: slope(slope(f)),
    "jvp of jit": lambda f: lambda x: ab.jvp(ab.jit(f), (x,), (x,))[1],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", RAGGED)
def test_parts_of_two_lengths_give_what_each_would_alone(devices, name, way):
    f = WAYS[way](RAGGED[name])
    found = devices.unpack(f(devices.pack([SHORT, LONG])))
    for part, x in zip(found, (SHORT, LONG), strict=True):
        np.testing.assert_allclose(part, f(ab.asarray(x)), rtol=1e-4, atol=1e-5)


def test_lengths_that_do_not_match_in_one_part_are_refused(devices, mode):
    x, y = devices.pack([SHORT, LONG]), devices.pack([SHORT, LONG[:3]])
    for f in (lambda x: x + y, slope(lambda x: x + y)):
        with pytest.raises(errors.ShapeError):
            mode(f)(x)


def test_a_function_traced_on_parts_takes_any_length(devices):
    f = ab.trace(lambda x: ab.sum(x) / x.shape[0], devices.pack([[1.0], [1.0, 2.0]]))
    assert f(ab.asarray([1.0, 2.0, 6.0])).item() == 3
    assert values(f(devices.pack([[2.0] * 7, [4.0]]))) == [2, 4]


def test_shapes_may_depend_on_each_parts_data(devices):
    x = devices.pack([[3.0, -1.0, 3.0], [-2.0, -1.0, 5.0]])
    assert values(x[x > 0]) == [[3, 3], [5]]
    assert values(ab.unique_values(x)) == [[-1, 3], [-2, -1, 5]]
    assert values(ab.repeat(x, devices.pack([[1, 0, 2], [0, 0, 1]]))) == [[3, 3, 3], [5]]
    assert values(ab.grad(lambda x: ab.mean(x[x > 0]))(x)) == [[0.5, 0, 0.5], [0, 0, 1]]


def test_each_part_loops_as_long_as_it_must(devices):
    def f(x):
        return ab.while_loop(lambda y: y < 10, lambda y: y * 2, x)

    x = devices.pack([1.0, 6.0])
    assert values(f(x)) == values(ab.jit(f)(x)) == [16, 12]
    assert values(ab.grad(f)(x)) == [16, 2]
    with ab.disable_jit():
        assert values(f(x)) == [16, 12]


def test_gradients_flow_through_packing_and_moving(devices):
    def total(a, b, w):
        first, second = devices.unpack(devices.pack([a, b]) ** 2 * w.to_device(devices))
        return ab.sum(first) + 10 * ab.sum(second).to_device("numpy")

    args = ab.asarray([1.0]), ab.asarray([2.0, 3.0]), ab.asarray(5.0)
    assert [g.tolist() for g in ab.grad(total, (0, 1, 2))(*args)] == [[10], [200, 300], 131]
    assert ab.jvp(total, args, tuple(map(ab.ones_like, args)))[1].item() == 10 + 500 + 131
    assert ab.vmap(total, (None, None, 0))(*args[:2], ab.asarray([1.0, 2.0])).tolist() == [131, 262]


def test_a_donated_tensor_is_given_up(devices):
    x = devices.pack([1.0, 2.0])
    assert values(ab.jit(lambda x: x + 1, donate_argnums=0)(x)) == [2, 3]
    for use in (devices.unpack, ab.exp):
        with pytest.raises(errors.DonatedError):
            use(x)


def test_debug_nans_looks_at_every_part(devices):
    x = devices.pack([[1.0], [1.0, -1.0]])
    with ab.debug_nans(), pytest.raises(errors.NaNError, match="log"):
        ab.log(ab.sin(x))


@pytest.mark.parametrize(
    ("argument", "error", "phrase"),
    [
        ([], errors.ArgumentError, "at least one"),
        ("numpy", errors.ArgumentError, "a list of devices"),
        (["numpy", "graph"], errors.BackendError, "eager"),
        (["numpy", "nowhere"], errors.BackendError, "nowhere"),
    ],
)
def test_bad_devices_are_refused(argument, error, phrase):
    with pytest.raises(error, match=phrase):
        ab.parallel(argument)


def test_misuse_is_refused(devices):
    x, other = devices.pack([1.0, 2.0]), ab.parallel(devices.devices)
    key, tokens = ab.random.key(0, devices), devices.pack([[1], [1, 2]])
    cases = [
        (lambda: devices.pack([1.0]), errors.ArgumentError, "2 parts.*got 1"),
        (lambda: devices.pack([x, x]), errors.BackendError, "packed .* already"),
        (lambda: devices.pack(x), errors.BackendError, "packed .* already"),
        (lambda: devices.pack(ab.ones(2)), errors.ArgumentError, "a list"),
        (lambda: devices.pack([1.0, 2]), errors.DTypeError, "one dtype"),
        (lambda: devices.pack([1.0, [2.0]]), errors.ShapeError, "number of dimensions"),
        (lambda: devices.pack([[2.0], 1.0]), errors.ShapeError, "number of dimensions"),
        (lambda: devices.unpack(ab.ones(2)), errors.BackendError, "not packed.*numpy"),
        (lambda: devices.unpack([1, 2]), errors.ArgumentError, "a packed tensor"),
        (lambda: ab.compare(ab.sin, 1.0, on=["numpy", devices]), errors.ArgumentError, "one by"),
        (lambda: ab.nn.Embedding(2, 1, key=key)(tokens), errors.IndexingError, "token is out of"),
        (lambda: other.unpack(x), errors.BackendError, "another parallel"),
        (lambda: x + ab.ones(()), errors.BackendError, "to_device"),
        (lambda: ab.jit(devices.unpack)(x), errors.UnsupportedError, "cannot unpack"),
    ]
    for use, error, phrase in cases:
        with pytest.raises(error, match=phrase):
            use()


def test_a_packed_tensor_has_no_single_value(devices, tmp_path):
    x = devices.pack([1.0, 1.0])
    reads = [float, bool, np.asarray, np.from_dlpack, ab.to_native, pickle.dumps]
    reads += [ab.Tensor.item, ab.Tensor.tolist, lambda x: x.to_device("numpy")]
    for read in (*reads, lambda x: ab.save(tmp_path / "x.safetensors", {"x": x})):
        with pytest.raises(errors.PackedError, match="unpack"):
            read(x)
    assert values(copy.deepcopy(x)) == [1, 1]


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("meets", [False, True])
def test_the_error_of_one_part_is_raised_and_the_context_goes_on(devices, mode, failing, meets):
    f = mode(lambda x, i: all_reduce(x[i]) if meets else x[i])
    x = devices.pack([[1.0, 2.0], [3.0, 4.0]])
    with pytest.raises(errors.IndexingError, match="7") as caught:
        f(x, devices.pack([7 * (failing == 0), 7 * (failing == 1)]))
    assert f"in part {failing} of parallel(numpy, torch:cpu)" in caught.value.__notes__
    assert values(f(x, devices.pack([1, 0]))) == ([5, 5] if meets else [2, 3])


def test_threads_may_share_a_context():
    devices = ab.parallel(["numpy"] * 3)
    f = ab.jit(lambda x: all_reduce(all_reduce(x) * x))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: values(f(devices.pack([n, n, n]))), range(40)))
    assert found == [[9 * n * n] * 3 for n in range(40)]


def test_its_threads_end_with_it():
    before = set(threading.enumerate())
    devices = ab.parallel(["numpy"] * 3)
    ab.jit(all_reduce)(devices.pack([1, 2, 3]))
    started = set(threading.enumerate()) - before
    assert len(started) == 2
    del devices
    gc.collect()
    for thread in started:
        thread.join(30)
    assert not any(thread.is_alive() for thread in started)
