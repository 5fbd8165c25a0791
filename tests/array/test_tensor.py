import copy
import itertools
import pickle
import random

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab

pytestmark = pytest.mark.usefixtures("device")


def assert_is(x, values, dtype):
    assert (x.tolist(), x.dtype) == (values, dtype)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (True, ab.bool),
        ([1, True], ab.int64),
        ([[1, 0.5]], ab.float32),
        ([], ab.float32),
        (range(3), ab.int64),
        (np.float64(0.1), ab.float64),
        ([np.float64(0.1), 2], ab.float64),
        ([np.zeros(2, np.int8)] * 2, ab.int8),
        (np.arange(2, dtype=">i4"), ab.int32),
        (np.arange(3)[::-1], ab.int64),
        (np.arange(3)[::-1][:1], ab.int64),
        (np.broadcast_to(np.uint16(7), (2, 2)), ab.uint16),
        (np.zeros(2, [("a", "u1"), ("b", "f4")])["b"], ab.float32),
        (np.arange(2, dtype=np.longlong), ab.int64),
    ],
)
def test_asarray_keeps_the_value_and_picks_the_dtype(data, dtype, device):
    x = ab.asarray(data)
    assert_is(x, np.asarray(data).tolist(), dtype)
    assert x.device is device


@pytest.mark.parametrize(
    ("data", "error"),
    [
        ("12", ab.errors.DTypeError),
        ([1, None], ab.errors.DTypeError),
        ({"a": 1}, ab.errors.DTypeError),
        (np.array(["a"]), ab.errors.DTypeError),
        (np.ma.masked_array([1], [True]), ab.errors.DTypeError),
        ([np.ma.masked_array([1], [True])], ab.errors.DTypeError),
        ([[1], [2, 3]], ab.errors.ShapeError),
        ([2**63], ab.errors.RangeError),
    ],
)
def test_asarray_refuses_what_it_would_have_to_guess(data, error):
    with pytest.raises(error):
        ab.asarray(data)


def test_asarray_takes_a_torch_tensor_unless_it_requires_grad(device):
    x = ab.asarray(torch.arange(3, dtype=torch.int16))
    assert_is(x, [0, 1, 2], ab.int16)
    assert x.device is device
    with pytest.raises(ab.errors.ArgumentError):
        ab.asarray(torch.ones(1, requires_grad=True))


def test_asarray_stacks_tensors_differentiably():
    gradient = ab.grad(lambda x: ab.sum(ab.asarray([[x, 1], [2 * x, x]])))(ab.asarray(1.0))
    assert gradient.item() == 4


def test_memory_is_borrowed_and_never_written():
    data = np.zeros(2, np.float32)
    x, own = ab.asarray(data, copy=False), ab.asarray(data, copy=True)
    data[0] = 1
    x[1] = 5
    assert (x.tolist(), own.tolist(), data.tolist()) == ([1, 5], [0, 0], [1, 0])
    assert not np.asarray(x).flags.writeable
    assert np.array(x).flags.writeable
    with pytest.raises(ValueError, match="copy=False"):
        ab.asarray(data, dtype=ab.float64, copy=False)


def test_every_result_is_a_fresh_tensor(mode):
    x = ab.ones((1, 2))
    same = [
        lambda x: +x,
        lambda x: x[...],
        lambda x: x.to_device(x.device),
        lambda x: ab.moveaxis(x, 0, 0),
        lambda x: x.astype(x.dtype),
    ]
    assert all(mode(f)(x) is not x for f in same)
    assert ab.asarray(x) is ab.astype(x, x.dtype, copy=False) is x


def test_scalars_take_the_dtype_of_the_tensor(mode):
    def f(floats, ints):
        return (
            floats * np.float64(2),
            np.sqrt(4) * floats,
            ints + 1,
            ints * 0.5,
            ints / 512,
            ints == -1,
        )

    results = mode(f)(ab.ones(1, dtype=ab.float16), ab.asarray([128], dtype=ab.uint8))
    assert [(y.item(), y.dtype) for y in results] == [
        (2, ab.float16),
        (2, ab.float16),
        (129, ab.uint8),
        (64, ab.float32),
        (0.25, ab.float32),
        (False, ab.bool),
    ]
    with pytest.raises(ab.errors.RangeError, match="300"):
        mode(lambda x: x + 300)(results[2])


def test_cached_scalars_and_attributes_compare_exactly():
    x = ab.asarray([1])
    assert [(x * s).dtype for s in (1, 1.0, True, 1)] == [ab.int64, ab.float32, ab.int64, ab.int64]
    assert [str((x * s).item()) for s in (0.0, -0.0, 0.0)] == ["0.0", "-0.0", "0.0"]
    assert [str(ab.full((), s).item()) for s in (0.0, -0.0, 0, False)] == [
        "0.0",
        "-0.0",
        "0",
        "False",
    ]
    x[0], x[0:1], x.reshape(1, 1)
    assert x[True].shape == (1, 1)
    for mistyped in (lambda: x[0.0], lambda: x[0:1.0], lambda: x.reshape(1.0, 1)):
        with pytest.raises(ab.errors.Error):
            mistyped()
    for good, bad in [(0, False), ((0,), (0.0,))]:
        ab.sum(x, axis=good)
        with pytest.raises(ab.errors.ArgumentError):
            ab.sum(x, axis=bad)


def test_in_place_operators_keep_the_dtype_and_the_shape():
    x = alias = ab.ones(2)
    x += ab.ones(2, dtype=ab.float64)
    x **= 2
    assert_is(alias, [4, 4], ab.float32)
    with pytest.raises(ab.errors.ShapeError):
        x += ab.ones((1, 2))
    counts = ab.arange(2)
    with pytest.raises(ab.errors.DTypeError):
        counts /= 2
    with pytest.raises(ab.errors.DTypeError):
        counts[0] = 0.5
    assert_is(counts, [0, 1], ab.int64)


def test_assigning_through_two_indexings_reaches_the_tensor():
    x = ab.zeros((2, 2))
    x[0][0] = 1
    x[1, 1] += 2
    assert x.tolist() == [[1, 0], [0, 2]]


def test_random_keys_select_and_assign_as_in_numpy():
    source = random.Random(0)
    data = np.arange(60).reshape(3, 4, 5)
    entries = [
        0,
        -1,
        None,
        ...,
        slice(None),
        slice(1, None),
        slice(None, None, -2),
        [2, 0],
        [[1], [-1]],
        np.array(1),
        True,
        [True, False, True],
        np.arange(20).reshape(4, 5) % 7 == 0,
    ]
    outcomes = set()
    for _ in range(500):
        key = tuple(source.choices(entries, k=source.randrange(5)))
        x = ab.asarray(data)
        try:
            expected = data[key]
        except IndexError:
            with pytest.raises(ab.errors.IndexingError):
                x[key]
            outcomes.add("refused")
            continue
        assert x[key].tolist() == expected.tolist(), key
        changed = data.copy()
        changed[key] = x[key] = -expected
        assert x.tolist() == changed.tolist(), key
        outcomes.add("done")
    assert outcomes == {"refused", "done"}


def test_python_numbers_are_read_from_one_element():
    x = ab.asarray([[2.5]])
    assert (float(x), int(x), bool(x), x.item(), f"{x:.2f}") == (2.5, 2, True, 2.5, "2.50")
    assert [y.item() for y in (round(x), *divmod(x, 2))] == [2, 1, 0.5]
    assert [10, 20][ab.asarray(1)] == 20
    with pytest.raises(ab.errors.ShapeError, match=r"float32\[2\]"):
        bool(ab.ones(2))


def test_a_tensor_is_a_sequence_of_its_rows():
    x = ab.arange(4).reshape(2, 2)
    assert (len(x), [row.tolist() for row in x]) == (2, [[0, 1], [2, 3]])
    with pytest.raises(TypeError):
        iter(ab.asarray(1))


def test_comparing_with_other_things_is_plainly_false():
    assert ab.ones(1) not in (None, "x")
    with pytest.raises(ab.errors.DTypeError, match="str"):
        ab.ones(1) + "x"


def test_copies_and_pickles_are_independent(device):
    x = ab.asarray([1.5], dtype=ab.bfloat16)
    for duplicate in (copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        duplicate += 1
        assert (duplicate.item(), duplicate.dtype, duplicate.device) == (2.5, ab.bfloat16, device)
    assert x.item() == 1.5


def test_the_repr_shows_values_dtype_and_device(device):
    assert repr(ab.arange(2)) == f"Tensor([0, 1], dtype=int64, device={device.name!r})"
    assert "shape=(0, 2)" in repr(ab.zeros((0, 2)))


def test_trees_move_between_backends():
    for source, target in itertools.permutations(["numpy", "torch:cpu"]):
        tree = {
            "x": ab.ones(2, dtype=ab.bfloat16, device=source),
            "rest": [np.arange(2), None, "a", np.float32],
        }
        moved = ab.to_device(tree, target)
        assert moved["x"].device is moved["rest"][0].device is ab.context(target)
        assert (moved["x"].tolist(), moved["rest"][1:]) == ([1, 1], [None, "a", np.float32])


def test_to_native_gives_the_frameworks_own_array(device):
    native = ab.to_native(ab.sum(ab.ones(2)))
    assert type(native) is (np.ndarray if device.name == "numpy" else torch.Tensor)
    assert ab.asarray(native).item() == 2


def test_the_users_numpy_error_settings_are_neither_used_nor_changed(mode):
    with np.errstate(all="raise"):
        assert mode(lambda x: 1 / x)(ab.zeros(1)).item() == ab.inf
        assert set(np.geterr().values()) == {"raise"}


def test_plausible_mistakes_are_refused_and_not_misread():
    x = ab.zeros((2, 2), dtype=ab.uint8)
    with pytest.raises(ab.errors.IndexingError, match="once"):
        x.at[0][1]
    with pytest.raises(ab.errors.RangeError):
        x[0] = np.int64(300)
    with pytest.raises(ab.errors.ArgumentError, match="`k`"):
        ab.eye(2, k="a")
    with pytest.raises(ab.errors.UnsupportedError, match="one device"):
        ab.zeros(1, device="graph").to_device("numpy")
