import inspect
import pickle
import sys

import numpy as np
import pytest
from inspection import arrays_of_size, block, eventually, tasks_known, tasks_run

import abstract_api as ab
import abstract_dask
from abstract_api import errors
from abstract_api.backend import Op
from abstract_dask import _stream
from abstract_dask._commands import Call, Define, Read, Upload


@pytest.fixture
def commands(monkeypatch):
    """Every command that is queued."""
    seen, append = [], _stream.Stream._append

    def watch(stream, entry, linger):
        seen.append(entry.command)
        append(stream, entry, linger)

    monkeypatch.setattr(_stream.Stream, "_append", watch)
    return seen


def count(commands, *kinds):
    return sum(isinstance(command, kinds) for command in commands)


def this_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def test_a_worker_is_chosen_by_name_or_address(client, first, second):
    address = first.name.partition("@")[2]
    for worker in "0", address, address.removeprefix("tcp://"):
        assert abstract_dask.remote(client, worker) is first
    assert ab.context(second.name) is second is not first
    with pytest.raises(errors.BackendError, match=r"no worker .* 'gpu'.* 1 at tcp://"):
        abstract_dask.remote(client, "gpu")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"device": "nowhere"}, errors.BackendError, "on worker 0: there is no backend named"),
        ({"device": "graph"}, errors.BackendError, "local eager one"),
        ({"device": "dask"}, errors.BackendError, "local eager one"),
        ({"device": None}, errors.ArgumentError, "`device` is a name"),
        ({"timeout": 0}, errors.ArgumentError, "positive number"),
        ({"client": "a name"}, errors.ArgumentError, "distributed.Client"),
    ],
)
def test_bad_arguments_are_refused(client, arguments, error, message):
    with pytest.raises(error, match=message):
        abstract_dask.remote(**{"client": client, **arguments})


@pytest.mark.parametrize("package", ["abstract_api", "abstract_dask"])
def test_another_version_is_refused(client, first, package):
    def set_version(version):
        sys.modules[package].__version__ = version

    address = first.name.partition("@")[2]
    client.run(set_version, "0.0.1", workers=[address])
    try:
        with pytest.raises(errors.BackendError, match=f"{address} has {package} 0.0.1, but"):
            abstract_dask.remote(client, 0)
        assert ab.ones((), device=abstract_dask.remote(client, 1)).item() == 1
    finally:
        client.run(set_version, sys.modules[package].__version__)


def test_ops_return_while_the_worker_is_busy(client, first, second):
    data = np.array([1.0, 2.0])
    release = block(client, first)
    try:
        x = ab.asarray(data, device=first)
        data[:] = 0
        y = ab.jit(ab.square)(ab.asarray(x + 1, copy=True)).to_device(second) * 2
        assert y.shape == (2,)
    finally:
        release()
    assert y.tolist() == [8, 18]


def test_shapes_are_checked_at_once(first):
    with pytest.raises(errors.ShapeError):
        ab.ones(2, device=first) + ab.ones(3, device=first)


def test_a_jit_function_is_sent_once_and_is_one_task_a_call(client, first, commands):
    f = ab.jit(lambda x: ab.sum(ab.tanh(x) * x), specs=[ab.TensorSpec([None])])
    inputs = [ab.asarray(np.ones(n, np.float32), device=first) for n in (1, 2, 3, 3, 3)]
    first.synchronize()
    before = tasks_run(client)
    assert [f(x).item() for x in inputs] == pytest.approx(np.tanh(1) * np.array([1, 2, 3, 3, 3]))
    assert (count(commands, Define), tasks_run(client) - before) == (1, 5)


def test_a_jit_function_may_hold_models_closures_and_custom_rules(first):
    @ab.custom_vjp
    def halved_gradient(x):
        return x

    halved_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))

    def gradient(device):
        layer = ab.to_device(ab.nn.Linear(2, 3, key=ab.random.key(0)), device)
        x = ab.asarray([1.0, 2.0], device=device)
        loss = ab.jit(lambda layer, f: ab.sum(ab.remat(f)(halved_gradient(layer(x)))))
        return ab.grad(loss)(layer, ab.tanh).weight

    np.testing.assert_allclose(gradient(first), gradient("numpy"), rtol=1e-6)


def test_a_long_chain_leaves_no_tasks_and_one_array(client, first):
    x, before = ab.zeros(1001, dtype=ab.int64, device=first), tasks_run(client)
    for _ in range(10_000):
        x = x + 1
    assert x[0].item() == 10_000
    assert tasks_run(client) - before < 1000
    eventually(lambda: arrays_of_size(client, 1001) == 1 and tasks_known(client) == 0)
    del x
    eventually(lambda: arrays_of_size(client, 1001) == 0)


def test_a_donated_array_is_written_in_place(client, first):
    def addresses(dask_worker):
        held = [x for s in dask_worker.state.actors.values() for x in s._values.values()]
        return [x.native.ctypes.data for x in held if getattr(x, "shape", None) == (50_001,)]

    step = ab.jit(lambda x: x.at[0].add(1), donate_argnums=0)
    x = step(step(ab.zeros(50_001, device=first)))
    first.synchronize()
    before = client.run(addresses)
    release = block(client, first)  # So that the call and the drop of its input leave together.
    waiting = ab.ones((), device=first) + 1
    eventually(lambda: not waiting.handle.native.stream._queue)
    x = step(x)
    release()
    assert x[0].item() == 3
    assert client.run(addresses) == before

    kept = ab.Tensor(x.handle)
    assert (step(x)[0].item(), kept[0].item()) == (4, 3)


@pytest.mark.parametrize("dtype", [ab.bool, ab.bfloat16, ab.uint64, ab.complex64], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (400, 1000)], ids=str)
def test_a_move_does_not_touch_the_client(first, second, commands, dtype, shape):
    data = (np.arange(np.prod(shape)).reshape(shape) % 3).astype(dtype.numpy)
    x = ab.asarray(data, device=first)
    moved = (x if dtype is ab.bool else x + ab.zeros_like(x)).to_device(second)
    second.synchronize()
    assert count(commands, Read) == 0
    assert np.asarray(moved).tobytes() == data.tobytes()


def test_transforms_cross_workers(first, second):
    def f(x):
        y = ab.sin(x).to_device(second)
        total = ab.scan(lambda c, y: (c + y * y, None), ab.zeros((), device=second), y)[0]
        total = total.to_device(first)
        return ab.cond(total > 0, lambda t: 3 * t, lambda t: t, total)

    data = np.random.default_rng(0).random((2, 3), np.float32)
    x = ab.asarray(data, device=first)
    gradient = ab.vmap(ab.grad(f))(x)
    assert gradient.device is first
    np.testing.assert_allclose(gradient, 3 * np.sin(2 * data), rtol=1e-5)
    assert ab.while_loop(lambda i: i < 100, lambda i: 2 * i, ab.asarray(1, device=first)) == 128


@pytest.mark.parametrize("compiled", [lambda f: f, ab.jit], ids=["eager", "jit"])
def test_control_flow_moves_tensors_between_workers(first, second, compiled):
    def gradients(here, there):
        def layer(x, w):
            return ab.tanh(x.to_device(there) @ w).to_device(here)

        def loss(w, x):
            x = ab.scan(lambda x, _: (layer(x, w), None), x, length=2)[0]
            x = ab.cond(x[0] > 0, layer, lambda x, w: -x, x, w)
            count = ab.asarray(0, device=here)
            x = ab.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, layer(c[1], w)), (count, x))
            return ab.sum(x[1])

        w = ab.asarray([[0.5, -1.0], [0.25, 2.0]], device=there)
        xs = ab.asarray([[1.0, 2.0], [-1.0, -2.0]], device=here)
        return compiled(ab.vmap(ab.grad(loss), in_axes=(None, 0)))(w, xs)

    before = ab.monitoring.read("bytes_moved", target="host")
    found = gradients(first, second)
    ab.synchronize()
    assert ab.monitoring.read("bytes_moved", target="host") - before < 30  # Only the predicates.
    assert found.device is second
    np.testing.assert_allclose(found, gradients("numpy", "numpy"), rtol=1e-5)


def test_the_stages_of_a_jit_function_are_sent_once(first, second, commands):
    x, w = ab.asarray(1, device=first), ab.asarray(3, device=second)
    f = ab.jit(lambda x: ((x + 1).to_device(second) * w - 1).to_device(first) * 2)
    commands.clear()
    y = f(f(f(x)))
    assert [count(commands, kind) for kind in (Define, Call, Upload, Read)] == [3, 9, 0, 0]
    assert y.item() == 388


def test_moves_back_and_forth_do_not_deadlock(first, second):
    a, b = ab.asarray(1, device=first), ab.asarray(1, device=second)
    for _ in range(5):
        a, b = a + b.to_device(first), b + a.to_device(second)
    assert (a.item(), b.item()) == (32, 32)


def test_a_series_in_a_derivative_reads_only_its_length(first, commands):
    slope = ab.grad(lambda a: ab.special.gammainc(a, 1.0))(ab.asarray(1.0, device=first))
    assert count(commands, Read) == 1
    assert slope.item() == pytest.approx(-0.4317297, rel=1e-5)  # -E1(1) - euler_gamma / e


def test_prints_and_callbacks_happen_in_the_client(first, capsys):
    seen = []

    @ab.jit
    def f(x):
        ab.debug_print("{}", y := 2 * x + 1)
        ab.io_callback(lambda y: seen.append(y.item()), None, y)
        return y * y - x

    assert f(ab.asarray(2, device=first)).item() == 23
    assert (seen, capsys.readouterr().out) == ([5], "5\n")


def test_an_op_that_the_worker_cannot_name_is_decomposed(first):
    cube = Op(
        "cube",
        ("x",),
        dtype=lambda x: ((x,), x),
        shape=lambda x: x.shape,
        decomposition=lambda x: x * x * x,
    )
    x = ab.asarray(2, device=first)
    assert (cube(x).item(), ab.jit(lambda x: cube(x) + 1)(x).item()) == (8, 9)


@pytest.mark.parametrize("transform", [lambda f: f, ab.jit], ids=["eager", "jit"])
def test_parallel_trains_as_one_device_does(first, second, commands, transform):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(8, 3)), random.normal(size=8)
    both = ab.parallel([first, second])

    @transform
    def step(w, x, y):
        gradient = ab.grad(lambda w: ab.mean((x @ w - y) ** 2))(w)
        return w - 0.1 * ab.distributed.all_reduce(gradient, "mean")

    w, expected = ab.asarray(np.zeros(3), device=both), np.zeros(3)
    parts = both.pack(np.split(x, 2)), both.pack(np.split(y, 2))
    commands.clear()
    for _ in range(3):
        w = step(w, *parts)
        expected -= 0.1 * 2 * x.T @ (x @ expected - y) / 8
    assert count(commands, Read) == 0
    assert all(c.array.size == 1 for c in commands if isinstance(c, Upload))
    for part in both.unpack(w):
        np.testing.assert_allclose(part, expected)


@pytest.mark.parametrize("take", [ab.take, ab.jit(ab.take)], ids=["eager", "jit"])
def test_an_error_has_its_class_and_the_users_line(first, second, take):
    x, index = ab.asarray([1, 2], device=first), ab.asarray([5], device=first)
    bad, line = take(x, index), this_line()
    for spoilt in (bad + 1).to_device(second), bad:
        with pytest.raises(errors.IndexingError, match="index 5 is out of range") as raised:
            spoilt.tolist()
        assert str(raised.value).startswith(f"{line}: on worker 0")
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize("wait", [ab.Tensor.tolist, lambda x: ab.synchronize()])
def test_the_error_of_a_dropped_result_is_raised_once(first, wait):
    x = ab.asarray([1, 2], device=first)
    for index in 5, 6:
        x[ab.asarray([index], device=first)]
    with pytest.raises(errors.IndexingError, match="index 5") as raised:
        wait(x)
    assert "index 6" in raised.value.__notes__[-1]
    assert x.tolist() == [1, 2]


def test_a_pickled_tensor_needs_its_context(first):
    pickled = pickle.dumps(ab.asarray([1, 2], device=first))
    assert pickle.loads(pickled).device is first
    with pytest.raises(errors.BackendError, match="move tensors to a local device"):
        ab.context(first.name + "0")
