"""`ab.prefetch`. The threads are ordered by events, and no test depends on how long they take."""

import contextlib
import gc
import itertools
import threading
import traceback
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab
from abstract_api._data import prefetch as prefetch_module
from abstract_api.backend import dtypes

PATIENCE = 30


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "ab.prefetch"]


def join_threads():
    for thread in threads():
        thread.join(PATIENCE)


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    yield
    assert not threads()


class Source:
    """An endless generator's progress."""

    def __init__(self):
        self.asked, self.closed, self.begun = 0, False, threading.Semaphore(0)

    def __iter__(self):
        try:
            for i in itertools.count():
                self.asked += 1
                self.begun.release()
                yield np.asarray(i)
        finally:
            self.closed = True

    def wait_for(self, count):
        assert all(self.begun.acquire(timeout=PATIENCE) for _ in range(count))


def after(gate):
    yield 0
    assert gate.wait(PATIENCE)
    yield from (1, 2)


def test_trees_come_in_order_on_the_placement_with_other_leaves_kept(device):
    Pair, token = namedtuple("Pair", "x y"), object()
    kept = ["text", 3, np.float32(1), None, token, np.float32]
    batches = [{"z": Pair(np.arange(i), torch.tensor(i)), "a": kept} for i in range(5)]
    found = list(ab.prefetch(batches))
    assert [b["z"].x.tolist() for b in found] == [list(range(i)) for i in range(5)]
    assert [b["z"].y.item() for b in found] == list(range(5))
    assert all(x.device is device for b in found for x in b["z"])
    assert list(found[0]) == ["z", "a"]
    assert all(a is b for a, b in zip(found[0]["a"], kept, strict=True))


@pytest.mark.parametrize("batches", [[], [None, (), 0]])
def test_empty_sources_and_batches_are_no_end_markers(batches):
    assert list(ab.prefetch(batches)) == batches


@pytest.mark.parametrize(
    "borrow",
    [
        lambda x: x,
        lambda x: x[::-1],
        lambda x: torch.from_numpy(x),
        lambda x: ab.asarray(x, device="numpy"),
        lambda x: ab.asarray(x, device="torch:cpu"),
    ],
)
def test_the_source_may_reuse_its_buffer(borrow, device):
    def batches():
        buffer = np.empty(2, np.float32)
        for i in range(4):
            buffer[:] = i
            yield borrow(buffer)

    assert [x.tolist() for x in list(ab.prefetch(batches()))] == [[i, i] for i in range(4)]


def test_a_tensor_on_the_device_is_not_read():
    from abstract_torch._context import TorchContext

    meta = TorchContext(torch.device("meta"))
    (batch,) = ab.prefetch([ab.ones(3, device=meta)], device=meta)
    assert (batch.device, batch.shape) == (meta, (3,))


def test_a_parallel_context_replicates_arrays_and_keeps_the_parts_of_packed_tensors():
    devices, buffer = ab.parallel(["numpy", "torch:cpu"]), np.empty(3, np.int64)

    def batches():
        for i in range(3):
            buffer[:] = i
            yield buffer, devices.pack([buffer[:1], buffer[1:]])

    for i, batch in enumerate(list(ab.prefetch(batches(), device=devices))):
        parts = [[x.tolist() for x in part] for part in devices.unpack(batch)]
        assert parts == [[[i] * 3, [i]], [[i] * 3, [i, i]]]
    with pytest.raises(ab.errors.PackedError, match="Give its own as `device`"):
        next(ab.prefetch(batches()))


@pytest.mark.parametrize("size", [1, 3])
def test_it_reads_exactly_size_batches_ahead(size):
    source = Source()
    with ab.prefetch(source, size=size) as batches:
        source.wait_for(size)
        for i in range(5):
            assert next(batches).item() == i
            source.wait_for(1)
        assert not source.begun.acquire(timeout=0.05)
    assert source.asked == 5 + size


def test_the_source_has_the_placement_of_the_call():
    with ab.context("torch:cpu"):
        batches = ab.prefetch((ab.ones(1).device.name for _ in range(4)), device="numpy", size=1)
    assert list(batches) == ["torch:cpu"] * 4


@pytest.mark.parametrize("transform", [ab.jit, ab.grad])
def test_the_source_never_sees_a_running_transform(transform):
    class Batches:
        def __iter__(self):
            first = ab.ones(()).item()
            return (ab.full((), first + ab.ones(()).item()) for _ in range(3))

    result = transform(lambda w: sum(w * x for x in ab.prefetch(Batches())))(ab.ones(()))
    assert result.item() == 6


@pytest.mark.parametrize("transform", [ab.jit, ab.grad, ab.vmap])
def test_a_traced_tensor_is_refused(transform):
    with pytest.raises(ab.errors.TracingError, match="prefetch"):
        transform(lambda w: ab.sum(next(ab.prefetch([w]))))(ab.ones(2))


@pytest.mark.parametrize("error", [OSError("disk"), KeyboardInterrupt(), SystemExit(3)], ids=repr)
def test_the_original_error_follows_the_batches_before_it(error):
    def failing_source():
        yield from range(3)
        raise error

    batches = ab.prefetch(failing_source(), size=8)
    join_threads()
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(type(error)) as raised:
        next(batches)
    assert raised.value is error
    assert "failing_source" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    assert list(batches) == []


def test_a_batch_that_cannot_be_moved_raises_and_closes_the_source():
    source = (x for x in [np.array(1), np.ma.array([1]), np.array(2)])
    batches = ab.prefetch(source)
    assert next(batches).item() == 1
    with pytest.raises(ab.errors.DTypeError):
        next(batches)
    assert list(source) == []


def test_a_timeout_loses_nothing():
    gate, found = threading.Event(), []
    batches = ab.prefetch(itertools.islice(after(gate), 1, None), timeout=0.01)
    with pytest.raises(TimeoutError, match=r"within 0\.01 seconds") as raised:
        next(batches)
    assert isinstance(raised.value, ab.errors.WaitError)
    gate.set()
    while len(found) < 2:
        with contextlib.suppress(TimeoutError):
            found.append(next(batches))
    batches.close()
    assert found == [1, 2]


def by_break(start):
    for _ in start():
        break


def by_close(start):
    batches = start()
    batches.close()
    batches.close()
    assert list(batches) == []
    return batches


def by_with(start):
    with start() as batches:
        next(batches)
    return batches


def by_raising(start):
    with contextlib.suppress(ZeroDivisionError):
        for batch in start():
            1 / batch.item()


def by_collection(start):
    cycle = [start()]
    cycle.append(cycle)
    del cycle
    gc.collect()


def by_never_starting(start):
    start()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "stop", [by_break, by_close, by_with, by_raising, by_collection, by_never_starting]
)
def test_stopping_early_ends_the_thread_and_closes_the_generator(stop, nested):
    source = Source()
    generator = iter(source)

    def start():
        batches = ab.prefetch(ab.prefetch(generator) if nested else generator)
        source.wait_for(1)
        return batches

    _still_alive = stop(start)
    assert not threads()
    assert source.closed


def test_a_source_that_is_no_generator_stays_open(tmp_path):
    (tmp_path / "lines").write_text("a\n" * 9)
    with open(tmp_path / "lines") as file:
        ab.prefetch(file).close()
        assert file.readline() == "a\n"


def test_closing_frees_the_waiting_batches():
    leaf = Source()
    batches, seen = ab.prefetch([leaf]), weakref.ref(leaf)
    join_threads()
    del leaf
    assert seen() is not None
    batches.close()
    assert seen() is None


def test_close_raises_what_the_generator_raises_on_closing():
    def source():
        try:
            yield from itertools.count()
        finally:
            raise OSError("cannot flush")

    batches = ab.prefetch(source())
    next(batches)
    with pytest.raises(OSError, match="cannot flush"):
        batches.close()


def test_the_source_may_drop_the_iterator():
    gate, holder = threading.Event(), []

    def source():
        assert gate.wait(PATIENCE)
        holder.clear()
        yield from itertools.count()

    holder.append(ab.prefetch(source()))
    gate.set()
    join_threads()
    assert not holder


def test_a_stuck_source_holds_up_neither_close_nor_a_waiting_consumer(monkeypatch, caplog):
    monkeypatch.setattr(prefetch_module, "_SECONDS_TO_STOP", 0.01)
    gate, stuck = threading.Event(), threading.Event()

    def source():
        stuck.set()
        assert gate.wait(PATIENCE)
        yield from itertools.count()

    generator = source()
    batches = ab.prefetch(generator, timeout=None)
    assert stuck.wait(PATIENCE)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(list, batches)
        batches.close()
        assert waiting.result(PATIENCE) == []
    assert "still busy" in caplog.text
    gate.set()
    join_threads()
    assert generator.gi_frame is None


def test_threads_that_share_it_get_each_batch_once():
    batches = ab.prefetch(range(500), timeout=PATIENCE)
    with ThreadPoolExecutor(3) as pool:
        assert sorted(itertools.chain(*pool.map(list, [batches] * 3))) == list(range(500))


def test_exit_closes_a_generator_and_leaves_a_stuck_one(python):
    program = """if True:
        import threading, abstract_api as ab
        from abstract_api._data import prefetch
        prefetch._SECONDS_TO_STOP, is_stuck = 0.5, threading.Event()
        def endless():
            try:
                while True:
                    yield 1
            finally:
                print("closed in", threading.current_thread().name)
        def stuck():
            is_stuck.set()
            yield threading.Event().wait()
        a, b = ab.prefetch(endless()), ab.prefetch(stuck())
        next(a), is_stuck.wait()"""
    output = python("-c", program)
    assert "closed in ab.prefetch" in output
    assert "still busy" in output


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *[({"size": size}, "`size`") for size in (0, -1, 1.5, True, None)],
        *[({"timeout": timeout}, "`timeout`") for timeout in (-1, float("nan"), "1", True)],
        ({"device": "graph"}, "holds no values"),
        ({"device": "nowhere"}, "nowhere"),
    ],
)
def test_a_bad_option_is_refused_before_the_source_is_touched(options, cause):
    source = iter([1])
    with pytest.raises(ab.errors.Error, match=cause):
        ab.prefetch(source, **options)
    assert list(source) == [1]


def test_a_generator_function_is_refused_with_the_remedy():
    with pytest.raises(ab.errors.ArgumentError, match="Call it"):
        ab.prefetch(after)


@pytest.mark.parametrize("timeout", [None, float("inf"), 10**400, np.float32(30)], ids=range(4))
def test_a_timeout_may_be_any_length(timeout):
    assert list(ab.prefetch([1], timeout=timeout, size=10**12)) == [1]


@pytest.fixture
def cuda(monkeypatch):
    """A CUDA context whose tensors are on the CPU, and the calls that order its streams."""
    from abstract_torch._context import TorchContext

    calls, pinned, here = [], set(), threading.local()
    real_empty = torch.empty

    class Stream:
        def __init__(self, device, name="side"):
            self.name = name

        def synchronize(self):
            calls.append(f"wait for {self.name}")

    @contextlib.contextmanager
    def use(stream):
        before, here.stream = current(), stream
        yield
        here.stream = before

    def current(device=None):
        return getattr(here, "stream", Stream(device, "default"))

    def empty(*args, pin_memory=False, **options):
        tensor = real_empty(*args, **options)
        if pin_memory:
            pinned.add(id(tensor))
        return tensor

    def to(tensor, device, non_blocking=False):
        assert id(tensor) in pinned
        assert non_blocking
        calls.append(f"copy to {device} on {current().name}")
        return tensor.clone()

    context = TorchContext(torch.device("cuda", 1))
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, s: calls.append(f"for {s.name}"))
    for name, fake in {"Stream": Stream, "stream": use, "current_stream": current}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    with use(Stream(None, "caller")):
        yield context, calls


def test_on_cuda_a_pinned_copy_ends_on_its_own_stream_before_the_batch_is_given(cuda):
    context, calls = cuda
    source = ((np.ones(2), torch.cuda.current_stream().name) for _ in range(1))
    ((batch, stream),) = ab.prefetch(source, device=context)
    assert calls == ["copy to cuda:1 on side", "wait for side", "for caller"]
    assert (batch.device, stream) == (context, "caller")


@pytest.mark.parametrize("dtype", dtypes.in_order(dtypes.ALL_DTYPES), ids=str)
def test_on_cuda_any_dtype_and_layout_reaches_pinned_memory(dtype, cuda):
    whole = np.arange(6).reshape(2, 3).astype(dtype.numpy)
    arrays = [whole, whole.T[::-1], whole[:0], whole[1, 1, ...], np.broadcast_to(whole, (2, 2, 3))]
    for found, array in zip(ab.prefetch(arrays, device=cuda[0]), arrays, strict=True):
        assert (found.dtype, found.shape) == (dtype, array.shape)
        assert np.array_equal(np.asarray(found), array)


def test_an_array_of_text_is_copied_and_stays_an_array():
    def batches():
        names = np.array(["a"])
        for name in "xy":
            names[0] = name
            yield {"names": names}

    assert [batch["names"].tolist() for batch in list(ab.prefetch(batches()))] == [["x"], ["y"]]
