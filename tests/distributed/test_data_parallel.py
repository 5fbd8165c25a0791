"""The helpers of data-parallel training, on a parallel context and in a process on its own."""

import dataclasses
import os
import threading
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import abstract_api as ab
from abstract_api import distributed as d, errors, nn
from abstract_torch._distributed import process_groups
from abstract_torch._distributed.store import TimedStore


@pytest.fixture
def devices():
    return ab.parallel(["numpy", "torch:cpu"])


def lists(devices, tree):
    return [ab.tree.map(ab.Tensor.tolist, part) for part in devices.unpack(tree)]


def test_a_step_on_shards_is_the_step_on_the_whole_batch(devices, mode):
    def loss(model, x, y):
        return ab.mean((model(x) - y) ** 2)

    def slopes(model, batch):
        d.barrier()
        return d.average_gradients(ab.value_and_grad(loss)(model, *d.shard(batch)))

    model, source = nn.Linear(3, 2, key=ab.random.key(0)), np.random.default_rng(0)
    batch = source.random((8, 3), np.float32), source.random((8, 2), np.float32)
    expected = ab.tree.leaves(ab.value_and_grad(loss)(model, *map(ab.asarray, batch)))
    for part in devices.unpack(mode(slopes)(*ab.to_device((model, batch), devices))):
        for found, wanted in zip(ab.tree.leaves(part), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.mark.parametrize(("limit", "count"), [(0, 5), (32, 4), (48, 3), (1000, 2)])
def test_buckets_hold_one_dtype_up_to_their_size(devices, limit, count):
    def tree(value):
        floats = [np.full(shape, value, np.float32) for shape in [(2, 2), (4,), (1, 4), (100,)]]
        return [floats[0], np.full((), value, np.float16), None, *floats[1:]]

    average = ab.trace(lambda tree: d.average_gradients(tree, bucket_bytes=limit), tree(0))
    assert [op.type for op in average.operations].count("all_reduce") == count
    expected = ab.tree.map(np.ndarray.tolist, tree(2))
    assert lists(devices, average(devices.pack([tree(1), tree(3)]))) == [expected] * 2


def test_frozen_leaves_integers_and_text_are_not_averaged(devices):
    def part(value):
        model = nn.freeze(nn.Linear(1, 1, key=ab.random.key(0)), "bias")
        return ab.tree.map(lambda p: ab.full_like(p, value), model), ab.asarray(value)

    packed = devices.pack([part(1), part(3)])
    model, count, text = d.average_gradients((*packed, "text"))
    assert text == "text"
    found = lists(devices, [model.weight, model.bias, count])
    assert found == [[[[2]], [1], 1], [[[2]], [3], 3]]
    assert lists(devices, ab.tree.leaves(d.broadcast(packed, 1))) == [[[[3]], [3], 3]] * 2


def test_averaging_and_sharding_take_open_sizes(devices):
    specs = [ab.TensorSpec((None,), ab.float32), ab.TensorSpec((2,), ab.float32)]
    f = ab.jit(lambda x, y: d.average_gradients([d.shard(x), y]), specs=specs)
    x, y = ab.arange(4.0, device=devices), devices.pack([[0.0, 2], [2.0, 4]])
    assert lists(devices, f(x, y)) == [[[1, 2], [1, 3]]] * 2
    with pytest.raises(errors.ShapeError):
        f(x[:3], y)


def test_a_plain_batch_is_packed(devices):
    batch = {"x": np.arange(8).reshape(2, 4)}
    expected = [{"x": [[0, 1], [4, 5]]}, {"x": [[2, 3], [6, 7]]}]
    assert lists(devices, d.shard(batch, axis=1, group=devices)) == expected
    tensors = ab.to_device(batch, "numpy")
    assert lists(devices, d.shard(tensors, axis=-1, group=devices)) == expected
    with devices:
        assert lists(devices, d.shard(batch, axis=-1)) == expected
        assert d.shard(tensors)["x"].tolist() == batch["x"].tolist()  # A tensor stays where it is.
        with pytest.raises(errors.ShapeError, match="5 rows do not divide evenly among 2 ranks"):
            d.shard(np.ones(5))


def test_each_rank_has_its_own_key(devices, mode):
    key = ab.random.key(3)
    expected = [ab.random.fold_in(key, rank).tolist() for rank in range(2)]
    assert lists(devices, mode(d.rank_key)(key.to_device(devices))) == expected
    assert lists(devices, d.rank_key(key, group=devices)) == expected
    assert mode(d.rank_key)(key).tolist() == expected[0]


def test_a_packed_tree_is_saved_once_and_resumes_on_more_parts(devices, tmp_path):
    x = devices.pack([[1.0], [2.0]])
    d.save(tmp_path, {"x": x, "tied": x, "step": 4})
    more = ab.parallel(["numpy"] * 3)
    like = ab.zeros(1, device=more)
    loaded = ab.load(tmp_path, like={"x": like, "tied": like, "step": 0})
    assert lists(more, loaded["x"]) == [[1]] * 3
    assert loaded["step"] == 4


def test_collectives_among_parts_count_their_bytes(devices):
    x = devices.pack([np.ones(5, np.float32)] * 2)
    before = ab.monitoring.read("bytes_moved")
    d.all_reduce(x)
    assert ab.monitoring.read("bytes_moved") - before == 2 * 20


def test_state_is_a_copy_and_is_waited_for():
    value = {"a": [1]}
    setter = threading.Timer(0.01, d.set_state, ["late", value])
    setter.start()
    assert d.get_state("late", timeout=60) == {"a": [1]}
    setter.join()
    value["a"].append(2)
    assert d.get_state("late") == {"a": [1]}
    with pytest.raises(errors.WaitError, match="no rank has set 'never'"):
        d.get_state("never", timeout=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: d.set_state("x", ab.ones(1)), "bytes or fit in JSON"),
        (lambda: d.set_state("x", b"0" * (5 << 20)), "the limit is 4,194,304"),
        (lambda: d.set_state(1, 1), "`name` is a string"),
        (lambda: d.get_state("x", timeout=float("nan")), "number of seconds"),
        (lambda: d.init(timeout=0), "number of seconds"),
        (lambda: d.shard([1, 2]), "takes an array"),
        (lambda: d.shard([np.ones(2), {"y": [0, 1]}]), "has an item for each row"),
        (lambda: d.barrier("all"), "`group` is a parallel context or a process group"),
        (lambda: d.average_gradients([], bucket_bytes=1.5), "`bucket_bytes` is an int"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(errors.ArgumentError, match=message):
        call()


def test_what_is_not_an_op_refuses_to_be_traced(tmp_path):
    for call in (lambda x: d.set_state("x", 1)), lambda x: d.save(tmp_path, {}):
        with pytest.raises(errors.TracingError, match="outside the traced function"):
            ab.jit(call)(ab.ones(1))


def test_a_process_on_its_own_does_not_import_torch(python):
    script = """if True:
        import sys, abstract_api as ab
        d = ab.distributed
        d.init(timeout=5), d.barrier(), d.set_state("a", 1), d.save("run", [1]), d.shutdown()
        print(d.average_gradients(d.shard(ab.ones(2))).tolist(), "torch" in sys.modules)
    """
    assert python("-c", script) == "[1.0, 1.0] False\n"


def test_half_of_torchruns_variables_are_an_error(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(errors.BackendError, match=r"cannot start the process group.*MASTER_ADDR"):
        d.barrier()
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(errors.BackendError, match=r"\$RANK is '2', which is not a rank among"):
        d.rank()


def test_a_data_worker_takes_its_share_without_joining(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)  # So that joining would be an error.
    assert (d.rank(), d.world_size()) == (1, 2)
    x, names, size = d.shard((np.arange(4), np.array(list("abcd")), (1, 2, 3, 4)))
    assert (x.tolist(), names.tolist(), size) == ([2, 3], ["c", "d"], (1, 2, 3, 4))
    key = ab.random.key(0)
    assert d.rank_key(key).tolist() == ab.random.fold_in(key, 1).tolist()


@dataclasses.dataclass
class Box:
    content: object


@pytest.mark.parametrize("wrap", [Box, lambda x: Box([Box(x)]), lambda x: UserDict(x=x)])
@pytest.mark.parametrize(
    "call", [d.shard, d.average_gradients, d.all_reduce, lambda x: next(ab.prefetch([x]))]
)
def test_arrays_in_a_container_that_is_no_tree_are_not_passed_over(wrap, call):
    with pytest.raises(errors.ArgumentError, match="holds arrays, but is not a tree"):
        call({"x": np.ones(2), "y": wrap(np.ones(2))})
    assert call({"x": np.ones(2), "y": wrap("text")})["y"] == wrap("text")


def test_parts_of_different_shapes_are_not_saved_as_one(devices, tmp_path):
    with pytest.raises(errors.PackedError, match="the parts of 'x' differ in shape"):
        d.save(tmp_path, {"x": devices.pack([[1.0], [2.0, 3.0]])})
    assert not list(tmp_path.iterdir())


def test_a_tuple_of_numbers_is_a_tree_and_a_list_of_them_one_tensor(devices):
    packed = devices.pack([(20_000_001, 0.5, None), (2, 0.25, None)])
    assert lists(devices, d.all_reduce(packed)) == [(20_000_003, 0.75, None)] * 2
    for collective in d.all_reduce, d.broadcast:
        count, loss, name = collective((20_000_001, 0.5, "name"))
        assert (count.item(), loss.item(), name) == (20_000_001, 0.5, "name")
        assert collective([[1, 2], [3, 4]]).shape == (2, 2)
        assert collective([3, None])[0].item() == 3
    assert lists(devices, devices.pack([[{"a": 1}], [{"a": 2}]])) == [[{"a": 1}], [{"a": 2}]]
    assert lists(devices, devices.pack([[], [1.0]])) == [[], [1]]


def test_shard_names_a_leaf_that_has_no_rows():
    with pytest.raises(errors.AxisError, match="the leaf 'weight'"):
        d.shard({"x": np.ones(2), "weight": ab.ones(())})


def test_pack_keeps_the_text_that_unpack_gave_each_part(devices):
    tree = {"w": devices.pack([1, 2]), "activation": "relu"}
    again = devices.pack(devices.unpack(tree))
    assert (lists(devices, again["w"]), again["activation"]) == ([1, 2], "relu")
    with pytest.raises(errors.ArgumentError, match="must be the same in all parts"):
        devices.pack([{"w": 1, "name": "a"}, {"w": 1, "name": "b"}])
    with pytest.raises(errors.ArgumentError, match="holds arrays, but is not a tree"):
        devices.pack([{"box": Box(np.ones(2))}] * 2)


NCCL = "cpu:gloo,cuda:nccl"


@pytest.mark.parametrize(
    ("visible", "local_rank", "selected", "backends"),
    [
        (["abcd"] * 3, "3", 3, NCCL),
        (["abcd"] * 3, None, 2, NCCL),
        (["ab", "cd", "cd"], None, 1, NCCL),
        (["a", "b", "c"], "2", 0, NCCL),
        (["ab"] * 3, None, 0, "gloo"),
        (["", "b", "c"], None, 0, "gloo"),
    ],
)
def test_nccl_is_chosen_if_each_rank_has_a_gpu(
    monkeypatch, caplog, visible, local_rank, selected, backends
):
    """This is rank 2. Each letter is a GPU that a rank can see."""
    chosen, own, store = [], visible[2], TimedStore(torch.distributed.HashStore(), 5)
    for rank, gpus in enumerate(visible[:2]):
        store.set(f"abstract_api/visible/{rank}", " ".join(gpus))
        store.set(f"abstract_api/taken/{rank}", gpus[visible[:rank].count(gpus) :][:1])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(own))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=own[i]))
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": local_rank} if local_rank else {})
    assert (process_groups._backends(store, 2, 3, 5), chosen) == (backends, [selected])
    assert ("by way of the host" in caplog.text) == (backends == "gloo")


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), torch.OutOfMemoryError),
        (torch.distributed.DistBackendError("Cuda failure 2 'out of memory'"), RuntimeError),
        (RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer"), errors.WaitError),
        (torch.distributed.DistBackendError("ncclRemoteError: A call failed"), errors.WaitError),
    ],
)
def test_only_a_lost_rank_is_reported_as_one(error, raised, monkeypatch):
    def fail(*arguments, **options):
        raise error

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        monkeypatch.setattr(torch.distributed, "all_reduce", fail)
        transport = process_groups.world()
        with pytest.raises(raised), transport.using("all_reduce"):
            transport.all_reduce(ab.ones(1), 1)
    finally:
        process_groups.stop()
