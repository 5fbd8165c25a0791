"""Eager writes reuse a buffer that nothing else can see, and nothing ever sees them do it."""

import copy
import pickle
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from addresses import address
from optional_packages import torch

import abstract_api as ab
from abstract_api import nn
from abstract_api.errors import IndexingError

SHAPE = (16, 24, 32)


def numbered(shape=SHAPE, dtype="float32"):
    """A tensor that owns its memory, and an array of the same values."""
    array = (np.arange(np.prod(shape)).reshape(shape) % 101).astype(dtype)
    return copy.deepcopy(ab.asarray(array)), array


def assert_equal(x, expected):
    np.testing.assert_array_equal(np.asarray(x), expected, strict=True)


KEYS = [
    np.s_[3, 4, 5],
    np.s_[-1],
    np.s_[::-3, None, 2:5],
    np.s_[[1, -1, 1]],
    np.s_[np.array(2, np.int8)],
    np.s_[[1, 2, 1], [[0], [-24]]],
    np.s_[:, [5, 0, 5]],
    np.s_[..., [7, 7]],
    np.s_[2:9:3, [1, 1], ::-2],
    np.s_[[0, 3], :, [4, 4]],
    np.s_[None, :, None, [[1], [2]], None],
    np.s_[1, 5:5, [0]],
]


def written(array, key, method, value):
    result = array.copy()
    if method == "set":
        result[key] = value
    else:
        places = np.arange(array.size).reshape(array.shape)[key]
        flat = np.broadcast_to(value, np.shape(places)).ravel()
        {"add": np.add, "max": np.maximum}[method].at(result.reshape(-1), np.ravel(places), flat)
    return result


def values_for(array, key, rng):
    return rng.integers(0, 100, np.shape(array[key])).astype(array.dtype)


@pytest.mark.parametrize("method", ["set", "add", "max"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_write_keeps_the_buffer_and_the_old_value(device, method, transposed):
    for key in KEYS:
        x, array = numbered(SHAPE[::-1] if transposed else SHAPE)
        if transposed:
            x, array = ab.permute_dims(x, (2, 1, 0)), array.T
        value, before = values_for(array, key, np.random.default_rng(0)), address(x)
        y = getattr(x.at[key], method)(value)
        assert address(y) == before, key
        assert_equal(x, array)
        assert_equal(y, written(array, key, method, value))


@pytest.mark.parametrize("dtype", ["bool", "uint32", "int8", "float16", "complex64"])
def test_other_dtypes_are_written_in_place(device, dtype):
    x, array = numbered((200, 100), dtype)
    before, one = address(x), np.ones((), dtype)
    for key in np.s_[3, 4], np.s_[:, [1, 1]]:
        x[key] = array[key] = one
    assert address(x) == before
    assert_equal(x, array)


def test_loops_of_writes_stay_in_one_buffer(device):
    x, array = numbered((300, 40))
    before = address(x)
    for target in x, array:
        for i in range(1, 20):
            previous = target[i - 1, 0]
            target[i] = target[i - 1]
            target[i, 0] = previous + 1
            target[i, 1:] += 2
            target[:, [i]] *= 2
            assert float(np.asarray(target)[i, 0]) == float(target[i, 0])
            assert address(x) == before
    assert_equal(x, array)


def test_a_cache_is_not_copied_for_each_token(device):
    cache = nn.KeyValueCache.empty(2, 3, 64, 16)
    before = address(cache.keys), address(cache.values)
    tokens = np.random.default_rng(0).normal(size=(2, 3, 9, 16)).astype(np.float32)
    for part in np.split(tokens, [5, 6, 7], axis=2):
        cache = cache.append(part, -part)
        assert (address(cache.keys), address(cache.values)) == before
    assert_equal(cache.values[:, :, :9], -tokens)


@pytest.mark.parametrize("key", [np.s_[5, 1], np.s_[[9, 2, 9]], np.s_[[9, 2, 9], [1, 0, 1]]])
def test_a_write_allocates_for_the_update_alone(key):
    x, y = (ab.zeros((200_000, 2), device=name) for name in ("numpy", "torch:cpu"))
    before, made = address(y), []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() != before:
                made.append(result.nbytes)
            return result

    with Watch():
        y[key] = 1
    assert 0 < max(made) < 1000
    tracemalloc.start()
    try:
        x[key] = 1
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()


HOLDERS = {
    "transpose": lambda x: x.mT.mT,
    "reshape": lambda x: x.reshape(-1).reshape(SHAPE),
    "same array": ab.stop_gradient,
    "numpy": np.asarray,
    "memoryview": lambda x: memoryview(np.asarray(x)),
    "native": ab.to_native,
    "dlpack": np.from_dlpack,
    "torch": lambda x: torch.from_dlpack(x),
    "other backend": lambda x: x.to_device("numpy")[...],
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_shares_the_buffer_never_changes_and_lets_go_when_it_dies(device, holder):
    x, array = numbered()
    held = HOLDERS[holder](x)
    x[0, 0, 0] = -1
    assert_equal(held, array)
    held, before = HOLDERS[holder](x), address(x)
    del held
    x[0, 0, 1] = -2
    assert address(x) == before


def test_borrowed_memory_is_never_written(device, tmp_path):
    array = numbered()[1]
    np.save(tmp_path / "x.npy", array)
    owners = [array.copy(), torch.tensor(array), np.load(tmp_path / "x.npy", mmap_mode="r+")]
    for owner in owners:
        for x in ab.asarray(owner), ab.asarray(owner[1:]), ab.from_dlpack(owner):
            x[1, 1, 1] = -1
        assert_equal(owner, array)
    storage = (alone := torch.tensor(array)).untyped_storage()
    x = ab.asarray(alone)
    del alone
    x[1, 1, 1] = -1
    assert_equal(torch.empty(0).set_(storage).view(SHAPE), array)


def test_a_write_to_repeated_memory_changes_one_element(device):
    windows = ab.asarray(torch.zeros(5000).unfold(0, 4, 1))
    for x in ab.broadcast_to(ab.zeros(100), (100, 100)), windows:
        x[2, 2] = 1
        assert float(ab.sum(x)) == 1


def test_a_tensor_made_for_inference_can_be_written_afterwards():
    with torch.inference_mode():
        x = ab.zeros(SHAPE, device="torch:cpu")
    x[0, 0, 0] = 1
    assert float(ab.sum(x)) == 1


def test_tapes_and_compiled_constants_keep_their_values(device):
    x, array = numbered()
    constant = copy.copy(x)
    scaled = ab.jit(lambda s: constant * s)
    scaled(ab.ones(()))
    x[0] = -1
    assert_equal(scaled(ab.ones(())), array)

    def loss(w):
        y = w + 0
        total = ab.sum(y * y)
        y[0] = 0
        y[:, [1]] = 0
        return total + ab.sum(y)

    expected = 2 * array
    expected[1:, [0, *range(2, 24)]] += 1
    assert_equal(ab.grad(loss)(numbered()[0]), expected)


def test_the_old_value_does_not_follow_a_borrowed_index(device):
    x, array = numbered()
    index = np.array([1, 2])
    y = x.at[ab.asarray(index)].set(-1)
    index[:] = 5
    assert_equal(x, array)
    assert_equal(y, written(array, [1, 2], "set", -1))


def test_trying_a_write_and_dropping_it_copies_nothing(device):
    x, array = numbered()
    before, kind = address(x), x.handle.kind
    for i in range(3):
        assert float(x.at[i, 0, 0].set(-1)[i, 0, 0]) == -1
        assert x.handle.kind is kind
    assert address(x) == before
    assert_equal(x, array)


@pytest.mark.parametrize("method", ["set", "add", "max"])
def test_a_failed_write_changes_nothing(device, method):
    x, array = numbered()
    with pytest.raises(IndexingError, match="index 24 is out of range for an axis of size 24"):
        getattr(x.at[:, [0, 24]], method)(1000)
    assert_equal(x, array)


def test_the_paths_for_a_gpu_write_in_place():
    from abstract_torch._context import TorchContext

    context = TorchContext(torch.device("cpu"))
    context.on_host = False
    with context:
        for method in "set", "add", "max":
            for key in KEYS:
                x, array = numbered(SHAPE[::-1])
                x, array = ab.permute_dims(x, (2, 1, 0)), array.T
                value, before = values_for(array, key, np.random.default_rng(0)), address(x)
                x = getattr(x.at[key], method)(value)
                assert address(x) == before
                assert_equal(x, written(array, key, method, value))


def test_a_traced_write_beside_slices_is_one_scatter(device):
    def write(x, index):
        return x.at[:, index].set(1)

    for batch in 16, None:
        specs = [ab.TensorSpec((batch, 24, 32)), ab.TensorSpec((2,), ab.int64)]
        function = ab.trace(write, *specs)
        assert "scatter" in function.op_types
        assert not {"permute_dims", "update_slice"} & set(function.op_types)
        x, array = numbered()
        assert_equal(function(x, ab.asarray([3, -1])), written(array, np.s_[:, [3, -1]], "set", 1))


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_have_value_semantics(device, seed):
    rng = np.random.default_rng(seed)
    tensors, exports = [numbered()], []
    aliases = [
        (copy.copy, lambda a: a),
        (ab.stop_gradient, lambda a: a),
        (lambda x: pickle.loads(pickle.dumps(x)), lambda a: a),
        (lambda x: x[::-1], lambda a: a[::-1]),
        (lambda x: x.reshape(32, 24, 16).mT.reshape(SHAPE),) * 2,
        (
            lambda x: ab.permute_dims(x.reshape(32, 24, 16), (2, 1, 0)),
            lambda a: a.reshape(32, 24, 16).T,
        ),
        (lambda x: ab.broadcast_to(x[:1], SHAPE), lambda a: np.broadcast_to(a[:1], SHAPE)),
    ]
    in_place = 0
    for _ in range(250):
        at, action = rng.integers(len(tensors)), rng.integers(10)
        x, array = tensors[at]
        key = KEYS[rng.integers(len(KEYS))]
        if action < 3:
            source, model = tensors[rng.integers(len(tensors))]
            x[key] = source[key] if action else source[key] + 1
            tensors[at] = x, written(array, key, "set", model[key] + (not action))
            del source
        elif action < 6:
            method, value = ["set", "add", "max"][action - 3], values_for(array, key, rng)
            before = address(x)
            tensors.append((getattr(x.at[key], method)(value), written(array, key, method, value)))
            in_place += address(tensors[-1][0]) == before
        elif action < 8:
            ours, numpys = aliases[rng.integers(len(aliases))]
            # The copy still shares the memory, but an assignment to it does not reach `x`.
            tensors.append((copy.copy(ours(x)), numpys(array)))
        elif action == 8:
            exports.append(([np.asarray, ab.to_native, np.from_dlpack][rng.integers(3)](x), array))
        else:
            assert_equal(x, array)
        while len(tensors) > rng.integers(1, 6):
            tensors.pop(rng.integers(len(tensors)))
        if exports and rng.random() < 0.3:
            assert_equal(*exports.pop(0))
    for pair in tensors + exports:
        assert_equal(*pair)
    assert in_place > 10


def test_threads_that_read_and_write_one_tensor_see_only_their_own_writes(device):
    shared = [ab.zeros(8192) for _ in range(80)]
    totals, barrier = [[] for _ in range(4)], threading.Barrier(4)

    def work(number):
        for x in shared:
            barrier.wait(30)
            for _ in range(3):
                y = x.at[number].set(number) if number else x
                totals[number].append(float(ab.sum(y)))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert totals == [[number] * 240 for number in range(4)]
