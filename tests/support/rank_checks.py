"""What test_process_groups.py runs on each of three ranks, in this order and in one launch."""

import contextlib
import gc
import ipaddress
import itertools
import json
import os
import signal
import socket
import sys
import threading
import traceback
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import abstract_api as ab
from abstract_api import distributed as d, errors
from abstract_api.backend import dtypes
from abstract_api.distributed import _background, _groups, _world
from abstract_api.distributed._processes import ProcessGroup
from abstract_torch._distributed.transport import Transport

SIZE, RANK = 3, int(os.environ.get("RANK", 0))
# The ranks of one job need not share a backend.
MIXES = [["numpy"] * 3, ["torch:cpu"] * 3, ["torch:cpu", "numpy", "numpy"]]
OPS = "sum", "mean", "prod", "min", "max"
LONG = 11_000
"""Three times this many bytes are too many to travel with the description of a call."""
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def values(rank, dtype, shape):
    """Integers that wrap around, and floats whose sums are exact in float32 but not in 16 bits."""
    source = np.random.default_rng(rank)
    if dtype in dtypes.INTEGRAL:
        limits = np.iinfo(dtype.numpy)
        return np.asarray(source.integers(limits.min, limits.max, shape, dtype.numpy))
    array = np.asarray(source.integers(-2000, 2000, shape) / 8)
    if dtype is ab.bool:
        return np.asarray(array > 0)
    if array.size > 3 and dtype not in dtypes.COMPLEX:
        array.flat[rank], array.flat[3] = np.nan, np.inf
    return np.asarray(array % 4 * (1 + 2j) if dtype in dtypes.COMPLEX else array).astype(
        dtype.numpy
    )


def same_as_parts(f, arrays, mix):
    devices = ab.parallel(mix)
    x = ab.asarray(arrays[RANK], device=mix[RANK])
    before = np.array(x)
    try:
        with pytest.MonkeyPatch.context() as patch:  # The parts are those of a process on its own.
            patch.setattr(_groups, "rank_info", lambda group: _world.RankInfo(0, 1))
            expected = devices.unpack(f(devices.pack(arrays)))[RANK]
    except errors.DTypeError:
        with pytest.raises(errors.DTypeError):
            f(x)
        return
    found = f(x)
    assert (found.shape, found.dtype, found.device) == (expected.shape, expected.dtype, x.device)
    wide = np.float32 if found.dtype in dtypes.HALF else None
    np.testing.assert_array_equal(np.asarray(found, wide), np.asarray(expected, wide))
    assert np.array(x).tobytes() == before.tobytes()
    assert not np.shares_memory(np.asarray(found), np.asarray(x))


@check
def the_first_use_starts_the_group(folder):
    assert not dist.is_initialized()
    assert d.all_gather(d.rank()).tolist() == [0, 1, 2]
    world = dist.group.WORLD
    d.init(timeout=120)
    assert dist.group.WORLD is world
    assert (d.rank(), d.world_size()) == (RANK, SIZE)


@check
def every_dtype_gives_what_parts_give(folder):
    calls = [lambda x, op=op: d.all_reduce(x, op) for op in OPS]
    calls += [lambda x: d.broadcast(x, 1), lambda x: d.all_gather(x, axis=-1)]
    scatters = [lambda x, op=op: d.reduce_scatter(x, op, axis=1) for op in ("sum", "mean", "max")]
    scatters += [lambda x: d.all_to_all(x, split_axis=1)]
    for dtype in sorted(dtypes.ALL_DTYPES, key=str):
        for shape in [(2, 3), (), (0, 3), (LONG, 3)]:
            arrays = [values(rank, dtype, shape) for rank in range(SIZE)]
            for f in calls + scatters * bool(shape):
                if f not in (calls[1], scatters[1]) or dtype in dtypes.FLOATING:
                    same_as_parts(f, arrays, MIXES[2])
    assert d.all_reduce(RANK * RANK + 1, "mean").item() == np.float32(8 / 3)


@check
def any_layout_is_read_and_none_is_written(folder):
    def frozen(array):
        array.flags.writeable = False
        return array

    views = [lambda x: x.T, lambda x: x[::-2], lambda x: ab.broadcast_to(x[-1], x.shape)]
    calls = [d.all_reduce, d.all_gather, d.reduce_scatter, lambda x: d.broadcast(x, 2)]
    calls += [d.all_to_all, lambda x: d.all_to_all(x, concat_axis=1)]
    for side, view, f in itertools.product([6, 120], views, calls):
        arrays = [frozen(values(rank, ab.float64, (side, side))) for rank in range(SIZE)]
        same_as_parts(lambda x, view=view, f=f: f(view(x)), arrays, MIXES[2])
    for f in d.all_gather, d.broadcast:
        same_as_parts(lambda x, f=f: f(ab.conj(x * 1j)), arrays, MIXES[2])
    large = [np.arange(1 << 18, dtype=np.float32) * rank for rank in range(SIZE)]
    same_as_parts(d.all_gather, large, MIXES[2])
    with torch.inference_mode():
        gathered = d.all_gather(ab.full(LONG, RANK, device="torch:cpu"))
        assert gathered[::LONG].tolist() == [0, 1, 2]


@check
def transforms_give_what_they_give_on_parts(folder):
    def loss(x):
        y = d.reduce_scatter(d.all_gather(x * x) * 2) + d.broadcast(x, 1) * d.all_reduce(x, "max")
        return ab.sum(d.all_to_all(y) * d.all_reduce(x))

    arrays = [np.array([1.0, 5, -2]) * (rank - 1) + rank for rank in range(SIZE)]
    for mix in MIXES[:2]:
        for f in ab.grad(loss), ab.jit(ab.grad(loss)), ab.vmap(d.all_gather):
            same_as_parts(f, arrays, mix)


@check
def compiled_code_may_write_over_a_result(folder):
    collectives = d.all_reduce, d.all_gather, d.reduce_scatter, lambda x: d.broadcast(x, 1)
    for f, count, mix in itertools.product((*collectives, d.all_to_all), [3, 3 * LONG], MIXES[::2]):
        arrays = [np.arange(count, dtype=np.float32) + rank for rank in range(SIZE)]
        same_as_parts(ab.jit(lambda x, f=f: f(x) * 2), arrays, mix)


@check
def the_lanes_of_a_vmap_must_go_the_same_way_on_all(folder):
    lanes = ab.vmap(lambda x: ab.cond(x > 0, d.all_reduce, lambda x: x, x))
    for f, count in itertools.product([lanes, ab.jit(lanes)], [1, 3 * LONG]):
        x = ab.asarray([1.0, -1.0] * count) * (RANK + 1)
        with pytest.raises(errors.BackendError, match="in lane 0, ranks 0 and 1 go different"):
            f(ab.concat([x[RANK % 2][None], x]))
        assert f(x).tolist() == [6, -RANK - 1] * count


@check
def eager_gathers_may_differ_in_length(folder):
    arrays = [np.arange(2.0 * rank).reshape(2, rank) + rank for rank in range(SIZE)]

    def gather(x):
        return d.all_gather(x, axis=1)

    np.testing.assert_array_equal(gather(arrays[RANK]), np.concatenate(arrays, axis=1))
    slope = ab.grad(lambda x: ab.sum(gather(x) ** 2))(ab.asarray(arrays[RANK]))
    np.testing.assert_array_equal(slope, SIZE * 2 * arrays[RANK])
    with pytest.raises(errors.ShapeError, match=r"rank 1 has float64\[2, 1\].*outside a trace"):
        ab.jit(gather)(arrays[RANK])


@check
def ranks_that_disagree_all_hear_of_it(folder):
    odd, x = RANK == 2, ab.ones(6)
    with pytest.raises(errors.ShapeError, match=r"0 has float32\[6\], but rank 2 has .*\[2, 3\]"):
        d.all_reduce(x.reshape(2, 3) if odd else x)
    with pytest.raises(errors.ShapeError, match=r"all_gather: .* same shape"):
        d.all_gather(ab.ones((2,) + (2,) * odd))
    with pytest.raises(errors.ShapeError, match=f"rank 2 has float32.{LONG + 1}"):
        d.all_reduce(ab.ones(LONG + odd))
    with pytest.raises(errors.DTypeError, match=r"broadcast: .* rank 2 has int32"):
        d.broadcast(x.astype(ab.int32) if odd else x)
    others = d.all_gather, lambda x: d.all_reduce(x, "max"), lambda x: d.barrier()
    for other in (*others, lambda x: d.save(folder / "never", x), lambda x: d.broadcast(x, 7)):
        with pytest.raises(errors.BackendError, match=r"rank 0 is in all_reduce\(op='sum'\), but"):
            (other if odd else d.all_reduce)(x)
    with pytest.raises(errors.BackendError, match="rank 2 is in average_gradients"):
        d.average_gradients({"a": None, "b": x} if odd else {"a": x, "b": None})
    with pytest.raises(errors.BackendError, match=r"rank 2 is in all_to_all.*concat_axis=1"):
        d.all_to_all(ab.ones((3, 3)), concat_axis=int(odd))
    with pytest.raises(errors.ArgumentError, match="from 0 to 2, not 3"):
        d.broadcast(x, 3)
    assert d.all_reduce(x).tolist() == [3] * 6


@check
def a_derivative_is_not_taken_for_the_next_collective(folder):
    x = ab.ones(3)
    pairs = [
        (d.broadcast, d.all_reduce),
        (d.all_reduce, d.all_reduce),
        (d.all_gather, lambda x: d.reduce_scatter(ab.tile(x, 3))),
        (d.reduce_scatter, lambda x: d.all_gather(x[:1])),
    ]
    for (forward, transpose), mode in itertools.product(pairs, [lambda f: f, ab.jit]):

        def loss(w, forward=forward):
            return ab.sum(forward(w if RANK == 0 else ab.zeros(3))) * ab.sum(w)

        def step(x, loss=loss, transpose=transpose):
            return ab.grad(loss)(x), transpose(x)

        with pytest.raises(errors.BackendError, match="rank 0 is in the derivative of"):
            mode(step)(x)
    with pytest.raises(errors.BackendError, match="rank 0 is in the derivative of all_reduce"):
        ab.jvp(d.all_reduce, (x,), (x,)) if RANK == 0 else d.all_reduce(d.all_reduce(x))


@check
def a_subgroup_counts_its_own_ranks(folder):
    pair = dist.new_group([1, 2])
    if RANK == 0:
        with pytest.raises(errors.ArgumentError, match="not a member"):
            d.all_reduce(1, group=pair)
        return
    assert (d.rank(pair), d.world_size(pair)) == (RANK - 1, 2)
    for length in 1, LONG:
        assert d.broadcast(ab.full(length, RANK), 1, group=pair).tolist() == [2] * length
    assert d.shard(np.arange(4), group=pair).tolist() == [[0, 1], [2, 3]][RANK - 1]
    total = ab.trace(lambda x: d.all_reduce(x, group=pair), ab.asarray(0))
    assert total(ab.asarray(RANK)).item() == 3
    with pytest.raises(errors.FormatError, match="ProcessGroup"):
        total.save(folder / f"pair{RANK}.abf")
    devices = ab.parallel(["numpy", "torch:cpu"])
    packed = devices.pack([RANK, 10 * RANK])
    for ambiguous in d.all_reduce, lambda x: d.average_gradients(x / 2):
        with pytest.raises(errors.BackendError, match=r"could be the parts of .* or the 3 proc"):
            ambiguous(packed)
    both = d.all_reduce(d.all_reduce(packed, group=devices), group=pair)
    assert [part.item() for part in devices.unpack(both)] == [33, 33]


@check
def a_graph_from_one_rank_runs_on_all(folder):
    def share_and_total(x):
        d.barrier()
        return d.shard(x), d.all_reduce(d.shard(x)), d.rank_key(ab.random.key(1))

    if RANK == 0:
        ab.trace(share_and_total, ab.arange(6)).save(folder / "graph.abf")
    d.barrier()
    share, total, key = ab.load_function(folder / "graph.abf")(ab.arange(6))
    assert (share.tolist(), total.tolist()) == ([2 * RANK, 2 * RANK + 1], [6, 9])
    assert key.tolist() == ab.random.fold_in(ab.random.key(1), RANK).tolist()


@check
def trees_are_averaged_and_broadcast(folder):
    def tree(scale):
        half = ab.full(2, scale, dtype=ab.bfloat16)
        return [ab.ones((2, 3)).T * scale, None, half, ab.asarray(1.0 * scale), ab.asarray(scale)]

    def lists(tree):
        return ab.tree.map(ab.Tensor.tolist, tree)

    with ab.context(MIXES[2][RANK]):
        for mode in (lambda f: f), ab.jit:
            averaged = mode(d.average_gradients)(tree(RANK))
            assert lists(averaged) == lists([*tree(1)[:-1], ab.asarray(RANK)])
            assert lists(mode(d.broadcast)(tree(RANK), 2)) == lists(tree(2))


@check
def trees_with_other_keys_are_refused(folder):
    tree = {"a": np.ones(3), "c" if RANK else "b": np.ones(3)}
    for collective in d.all_reduce, d.all_gather, d.reduce_scatter, d.all_to_all, d.broadcast:
        with pytest.raises(errors.BackendError, match=r"rank 0 is in .*tree.*, but rank 1"):
            collective(tree)
    assert d.all_gather({"a": np.full(RANK, RANK)})["a"].tolist() == [1, 2, 2]


WIDTH = 96
"""A float32 matrix of this side is large enough to be sent in the background."""


def layers(device, count=3):
    weights = np.random.default_rng(0).normal(size=(count, WIDTH, WIDTH)).astype(np.float32)
    return [ab.asarray(w / 10, device=device) for w in weights]


def rows(device):
    """Each rank has a batch of another size."""
    return ab.asarray(np.random.default_rng(RANK).random((RANK + 1, WIDTH), "f4"), device=device)


def averaged_gradients(weights, x, hook=None, order=(0, 1, 2)):
    """Each layer is a bucket. The backward pass calls `hook` just before it reaches the first."""

    def backward(_, g):
        return (ab.pure_callback(lambda g: (hook(), g)[1], g, g),)

    watched = ab.custom_vjp(lambda h: h)
    watched.defvjp(lambda h: (h, None), backward)

    def loss(weights):
        h = x @ weights[order[0]]
        h = watched(h) if hook else h
        for i in order[1:]:
            h = ab.maximum(h, 0) @ weights[i]
        return ab.sum(h)

    grads = ab.grad(loss)(weights)
    return grads, d.average_gradients(grads, bucket_bytes=4 * WIDTH * WIDTH)


def assert_averaged(grads, averaged):
    for found, expected in zip(averaged, d.average_gradients(grads, bucket_bytes=0), strict=True):
        assert found.device is expected.device
        np.testing.assert_array_equal(found, expected)


@contextlib.contextmanager
def before_each(method, action):
    """Call `action` whenever the transport is about to send a large tensor by `method`."""
    send = getattr(Transport, method)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Transport, method, lambda *args: (action(), send(*args))[1])
        yield


@check
def a_bucket_travels_while_the_backward_pass_goes_on(folder):
    sending, computing, events = threading.Event(), threading.Event(), []

    # Each waits for the other, so neither can have run wholly before the other.
    def send():
        events.append("send")
        sending.set()
        assert computing.wait(60)

    def compute():
        assert sending.wait(60)
        events.append("compute")
        computing.set()

    step = ab.jit(averaged_gradients)
    for mix in MIXES[2], MIXES[1]:
        sending.clear(), computing.clear(), events.clear()
        with before_each("all_reduce", send):
            found = step(layers(mix[RANK]), rows(mix[RANK]), compute)
        assert events == ["send", "compute", "send", "send"]
        assert_averaged(*found)


@check
def an_input_in_flight_is_not_written(folder):
    written = threading.Event()

    def f(x):
        y = x * 2
        piece = d.reduce_scatter(y)
        z = ab.pure_callback(lambda z: (written.set(), z)[1], y, y + 1)
        return piece, z

    for device in "numpy", "torch:cpu":
        written.clear()
        with before_each("all_to_all", lambda: written.wait(60) or 1 / 0):
            piece, z = ab.jit(f, donate_argnums=0)(ab.ones(30 * LONG, device=device) + 0)
        assert (set(piece.tolist()), set(z.tolist())) == ({6}, {3})


@check
def ranks_that_start_in_different_orders_still_agree(folder):
    device = MIXES[2][RANK]
    modes = [ab.jit, lambda f: f, lambda f: ab.jit(f, executor="python")]
    for mode, order in (modes[RANK], (2, 1, 0)), (ab.jit, [(0, 1, 2), (2, 1, 0), (1, 0, 2)][RANK]):
        step = mode(lambda w, x, order=order: averaged_gradients(w, x, None, order))
        for _ in range(2):
            assert_averaged(*step(layers(device), rows(device)))


@check
def a_rank_that_is_a_bucket_behind_is_refused(folder):
    send = ProcessGroup.run
    calls = itertools.count()

    def skipping(group, signature, x):
        return x if RANK == 1 and next(calls) == 0 else send(group, signature, x)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ProcessGroup, "run", skipping)
        with pytest.raises(errors.BackendError, match=r"bucket 0.* but rank 1 .*bucket 1"):
            d.average_gradients([ab.ones(2), ab.ones(2)], bucket_bytes=0)


@check
def errors_in_the_background_are_as_clear(folder):
    weights, x, step = layers("numpy"), rows("numpy"), ab.jit(averaged_gradients)
    with pytest.raises(errors.BackendError, match=r"rank 2 is in average_gradients \(tree"):
        step(layers("numpy", 3 + (RANK == 2)), x)
    assert_averaged(*step(weights, x))

    def hook():
        if RANK in failing:
            raise ZeroDivisionError

    failing = [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        step(weights, x, hook)
    assert_averaged(*step(weights, x))

    # If one rank alone tried again, its new buckets would meet the others' old ones.
    failing[:] = [1]
    if RANK == 1:
        with pytest.raises(ZeroDivisionError):
            step(weights, x, hook)
        failing.clear()
    with pytest.raises(errors.BackendError, match=r"rank 1 raised an error .* out of step"):
        step(weights, x, hook)
    assert_averaged(*step(weights, x))


@check
def an_interrupt_does_not_wait_for_what_is_in_flight(folder):
    group, sending, interrupted = dist.new_group(), threading.Event(), threading.Event()

    def interrupt(x):
        assert sending.wait(60)
        raise KeyboardInterrupt

    f = ab.jit(lambda x: (d.all_reduce(x, group=group), ab.pure_callback(interrupt, x, x)))
    with before_each("all_reduce", lambda: (sending.set(), interrupted.wait(60))):
        with pytest.raises(KeyboardInterrupt):
            f(ab.ones(LONG))
        with pytest.raises(errors.WaitError, match=r"failed earlier, in .* KeyboardInterrupt"):
            d.barrier(group)
        interrupted.set()
    _background.worker_of(_world.processes(group).transport).drain()


@check
def bytes_are_counted(folder):
    def counts():
        ways = ("numpy", "ranks"), ("ranks", "numpy"), ("host", "numpy")
        return np.array([ab.monitoring.read("bytes_moved", source=a, target=b) for a, b in ways])

    x = ab.ones(5)
    before = counts()
    d.all_gather(x)
    assert (counts() - before).tolist() == [20, 60, 0]


@check
def state_reaches_the_other_ranks(folder):
    if RANK == 1:
        d.set_state("best/loss é", {"step": 3, "names": ["a", None]})
        d.set_state("raw", b"\0" * (4 << 20))
    assert d.get_state("best/loss é") == {"step": 3, "names": ["a", None]}
    assert d.get_state("raw") == b"\0" * (4 << 20)
    d.barrier()
    if RANK == 2:
        d.set_state("raw", b"")
    d.barrier()
    assert d.get_state("raw", timeout=0) == b""
    with pytest.raises(errors.WaitError, match=r"no rank has set 'unset' within 0\.05 s"):
        d.get_state("unset", timeout=0.05)


@check
def one_rank_writes_the_checkpoint_and_all_hear_of_failure(folder):
    d.save(folder / f"from{RANK}", {"x": ab.asarray(RANK)})
    assert [path.name for path in folder.glob("from*")] == ["from0"]
    assert ab.load(folder / "from0")["x"].item() == 0
    with pytest.raises(errors.ArgumentError, match="'x' is a object"):
        d.save(folder / "from0", {"x": object()})
    with pytest.raises(OSError, match=r"model\.safetensors"):
        d.save(folder / "from0" / "model.safetensors" / "a" / "b", {"x": 1})
    assert ab.load(folder / "from0")["x"].item() == 0
    # In a large group, an error can be too long for the message that opens a call.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("abstract_api.distributed._processes._OPENING_BYTES", 0)
        with pytest.raises(errors.ArgumentError, match=r"x{400}' is a object"):
            d.save(folder / "from0", {"x" * 400: object()})


@check
def a_new_group_takes_the_place_of_a_destroyed_one(folder):
    anywhere, share = ab.jit(d.all_reduce), ab.jit(d.shard)
    there = ab.trace(lambda x: d.all_reduce(x, group=dist.group.WORLD), ab.ones(()))
    assert anywhere(ab.ones(())).item() == there(ab.ones(())).item() == 3
    share(ab.arange(6))
    old = weakref.ref(dist.group.WORLD)
    d.shutdown()
    gc.collect()
    assert old() is None
    with pytest.raises(errors.BackendError, match="has been destroyed"):
        there(ab.ones(()))

    # One that the user starts is used as it is: here, of two ranks or of one.
    size = 2 if RANK < 2 else 1
    store = dist.FileStore(str(folder / f"store{size}"), size)
    dist.init_process_group("gloo", store=store, rank=RANK % 2, world_size=size)
    assert anywhere(ab.ones(())).item() == d.world_size() == size
    with pytest.raises(errors.ShapeError, match="traced for 3 ranks"):
        share(ab.arange(6))
    d.barrier()
    dist.destroy_process_group()

    # torchrun's store is still the same one, as it is after a restart.
    assert anywhere(ab.ones(())).item() == 3
    with pytest.raises(errors.WaitError):
        d.get_state("raw", timeout=0)


def listening():
    """The address and port of each of this process's sockets that accept connections."""
    own = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            own.add(descriptor.readlink().name)
    for table in Path("/proc/self/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in own:
                address, port = row[1].split(":")
                words = np.frombuffer(bytes.fromhex(address), ">u4").astype("=u4")
                yield ipaddress.ip_address(words.tobytes()), int(port, 16)


@check
def a_store_of_ours_listens_on_loopback_alone(folder):
    for name, address in ("localhost", "127.0.0.1"), ("127.0.0.1", "127.0.0.1"), ("::1", "::1"):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            with socket.create_server((address, 0), family=family) as probe:
                port = probe.getsockname()[1]
        except OSError:  # This machine has no IPv6.
            assert family == socket.AF_INET6
            continue
        port = d.broadcast(port).item()
        d.shutdown()
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TORCHELASTIC_USE_AGENT_STORE")
            patch.delenv("GLOO_SOCKET_IFNAME")
            patch.setenv("MASTER_ADDR", name)
            patch.setenv("MASTER_PORT", str(port))
            assert d.all_reduce(1, group=(d.init(timeout=120), dist.new_group())[1]).item() == 3
            assert os.environ["GLOO_SOCKET_IFNAME"] == socket.if_indextoname(1)
            if sys.platform == "linux":
                found = list(listening())
                assert found
                assert all(address.is_loopback for address, _ in found), found
                assert ((ipaddress.ip_address(address), port) in found) == (RANK == 0)
            d.barrier()
            d.shutdown()
            assert "GLOO_SOCKET_IFNAME" not in os.environ


@check
def a_hung_rank_is_an_error_for_the_rest(folder):
    d.save(folder / "last", {"step": 1})
    d.init(timeout=2)
    if RANK == 1:
        return  # It stops once it has reported.
    with pytest.raises(errors.WaitError, match=f"^save: rank {RANK} of 3 gave up after .* hangs"):
        d.save(folder / "last", {"step": 2})
    with pytest.raises(errors.WaitError, match=r"^all_gather: the group failed earlier, in save"):
        d.all_gather(1)
    assert ab.load(folder / "last")["step"].item() == 1
    d.shutdown()
    with pytest.raises(errors.WaitError, match="the process group did not start"):
        d.init(timeout=1)


def main(folder):
    outcomes = {}
    for function in CHECKS:
        try:
            function(folder)
            outcomes[function.__name__] = "passed"
        except BaseException:
            outcomes[function.__name__] = traceback.format_exc()
            break  # The ranks may be out of step from here on.
    (folder / f"outcomes{RANK}.json").write_text(json.dumps(outcomes))
    if RANK == 1 and set(outcomes.values()) == {"passed"}:
        os.kill(os.getpid(), signal.SIGSTOP)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
