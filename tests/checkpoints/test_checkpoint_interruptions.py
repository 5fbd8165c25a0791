"""Signal handlers, Ctrl-C, forks and a shortage of descriptors, in saves and loads."""

import contextlib
import itertools
import json
import os
import sys

import numpy as np
import pytest
from optional_packages import safetensors

import abstract_api as ab

CALLS = {"open", "flock", "listdir", "close", "replace", "unlink", "preadv"}
LIMITS = [None, 1]

FORKS = """
import os, signal, sys, threading, warnings
import numpy as np
import abstract_api as ab

warnings.simplefilter("ignore", DeprecationWarning)  # For a fork beside a thread.
signal.alarm(100)
arrays = {str(n): np.full(3000, n) for n in range(8)}

def fork(work):
    if not (pid := os.fork()):
        signal.alarm(100)
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return pid

def paused_at(call, work):
    there, go = threading.Event(), threading.Event()
    def watch(frame, event, function):
        if event == "c_call" and function.__name__ == call:
            there.set()
            go.wait()
    def run():
        sys.setprofile(watch)
        work()
    (thread := threading.Thread(target=run)).start()
    there.wait()
    return lambda: (go.set(), thread.join())

def read_all(reader):
    for name in list(arrays) * 10:
        assert (np.asarray(reader.read(name)) == int(name)).all()

ab.save("x.safetensors", arrays)
np.savez("x.npz", **arrays)
for path in ("x.safetensors", "x.npz"):
    with ab.CheckpointReader(path) as reader:
        read_all(reader)
        resume = paused_at("preadv", lambda: read_all(reader))
        assert os.waitpid(fork(lambda: read_all(reader)), 0)[1] == 0
        child = fork(lambda: read_all(reader))
        resume()
        assert os.waitpid(child, 0)[1] == 0

def dies_in_a_save():
    paused_at("replace", lambda: ab.save("run", [1]))
    fork(lambda: (ab.save("run", [2]), os.write(done, b"saved")))

waiting, done = os.pipe()
fork(dies_in_a_save)
os.close(done)
print(os.read(waiting, 5).decode(), ab.load("run", [0]))
"""


def save(path, version, limit):
    ab.save(path, [version, version], max_shard_bytes=limit)


def version_in(path):
    (version,) = set(ab.load(path, [0, 0]))
    return version


@contextlib.contextmanager
def interrupted(step, handler):
    """Calls `handler` in this thread, as a signal would, after one call that touches a file."""
    steps, called = itertools.count(), []

    def watch(frame, event, function):
        if event == "c_return" and function.__name__ in CALLS and next(steps) == step:
            called.append(True)
            handler()

    sys.setprofile(watch)
    try:
        yield called
    finally:
        sys.setprofile(None)


@pytest.fixture(autouse=True)
def _quick_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("exits", [False, True])
@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(LIMITS, repeat=2)))
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # An exit can come before `with` has a file.
def test_a_handler_saves_at_each_step_of_a_save(tmp_path, outer, inner, exits):
    other = tmp_path / "last.safetensors"

    def handler():
        save(other, step, inner)
        save(f"{tmp_path}/.", 3, inner)
        assert version_in(tmp_path) == 3
        if exits:
            sys.exit()

    for step in itertools.count():
        save(tmp_path, 1, inner)
        with interrupted(step, handler) as called, contextlib.suppress(SystemExit):
            save(tmp_path, 2, outer)
        if not called:
            break
        assert version_in(tmp_path) in ({3} if exits else {2, 3})
        assert version_in(other) == step
    assert step > 10
    assert len(os.listdir(tmp_path)) == (3 if outer else 1) + (3 if inner else 1)


@pytest.mark.parametrize(("before", "after"), list(itertools.product(LIMITS, repeat=2)))
def test_a_handler_saves_at_each_step_of_a_load(tmp_path, before, after):
    for step in itertools.count():
        save(tmp_path, 1, before)
        with interrupted(step, lambda: save(tmp_path, 2, after)) as called:
            assert version_in(tmp_path) in (1, 2)
        if not called:
            break
    assert step > 3


@pytest.mark.parametrize("name", ["x.safetensors", "x.npz"])
def test_a_handler_reads_during_a_read(tmp_path, name):
    arrays = {"a": np.arange(2), "b": np.arange(3)}
    np.savez(tmp_path / "x.npz", **arrays)
    ab.save(tmp_path / "x.safetensors", arrays)
    with ab.CheckpointReader(tmp_path / name) as reader:
        found = [reader.read("a").tolist()]
        with interrupted(0, lambda: found.append(reader.read("b").tolist())):
            found.append(reader.read("a").tolist())
    assert found == [[0, 1], [0, 1, 2], [0, 1]]


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_ctrl_c_at_each_line_of_a_commit(tmp_path, limit):
    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("committing.py", "folder_lock.py", "atomic.py")):
            return None
        place = frame.f_code, frame.f_lineno
        if event == "line" and frame.f_code.co_name != "close" and place not in done:
            done.add(place)
            raise KeyboardInterrupt
        return trace

    done, tracer = set(), sys.gettrace()
    while True:
        save(tmp_path, 1, None if limit else 1)
        sys.settrace(trace)
        try:
            save(tmp_path, 2, limit)
            break
        except KeyboardInterrupt:
            assert version_in(tmp_path) in (1, 2)
            save(tmp_path, 3, limit)  # The traceback still holds all that the save held.
            assert version_in(tmp_path) == 3
        finally:
            sys.settrace(tracer)
    assert len(done) > 40
    assert len(os.listdir(tmp_path)) == (3 if limit else 1)


def test_a_forked_child_shares_no_lock_and_no_offset(python):
    assert python("-c", FORKS, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1") == "saved [2]\n"


@pytest.fixture
def few_descriptors():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_more_shards_than_descriptors(tmp_path, few_descriptors):
    ab.save(tmp_path, list(range(300)), max_shard_bytes=1)
    with ab.CheckpointReader(tmp_path) as reader:
        assert ab.load(tmp_path, [0] * 300) == list(range(300))
        assert reader.read("299").item() == 299
        ab.save(tmp_path, [-1])
        assert reader.read("1").item() == 1
        with pytest.raises(OSError, match="replaced after it was opened"):
            reader.read("299")


def test_a_shard_without_a_descriptor_is_not_read_from_its_successor(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 0)
    safetensors.numpy.save_file({"a": np.int8([1])}, tmp_path / "one")
    safetensors.numpy.save_file({"a": np.int8([2])}, tmp_path / "two")
    (tmp_path / "x.json").write_text(json.dumps({"weight_map": {"a": "one"}}))
    monkeypatch.chdir(tmp_path)
    with ab.CheckpointReader("x.json") as reader:
        os.chdir("..")
        assert reader.read("a").tolist() == [1]
        os.replace(tmp_path / "two", tmp_path / "one")
        with pytest.raises(OSError, match="replaced after it was opened"):
            reader.read("a")


def test_a_file_without_checksums_that_is_overwritten_in_place(tmp_path):
    file = tmp_path / "x.safetensors"
    old, new = (safetensors.numpy.save({k: np.int8([n]) for k in "ab"}) for n in (1, 2))
    file.write_bytes(old)
    os.utime(file, (0, 0))
    with ab.CheckpointReader(file) as reader:
        assert reader.read("a").tolist() == [1]
        file.write_bytes(new)
        with pytest.raises(OSError, match="replaced after it was opened"):
            reader.read("b")
