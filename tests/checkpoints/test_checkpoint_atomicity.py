"""Whatever happens to a save, the old checkpoint or the new one is there, whole."""

import itertools
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from optional_packages import safetensors

import abstract_api as ab

LIMITS = {"single": None, "sharded": 1}
CHANGES = list(itertools.product(LIMITS, repeat=2))

# Each writer is a process of its own that is killed just before, or interrupted just after, one
# call that opens, writes, syncs, renames or removes a file. Forking saves starting Python for each.
WRITERS = """
import itertools, json, os, shutil, signal, sys
import numpy as np
import abstract_api as ab

CALLS = {"open", "write", "flush", "fsync", "replace", "unlink"}
fate, limit = sys.argv[1], json.loads(sys.argv[2])
moment = "c_call" if fate == "killed" else "c_return"
tree = {name: np.full(3000, 2, np.int32) for name in "ab"}
ab.save("warm", tree, max_shard_bytes=limit)

def write(folder, step):
    steps = itertools.count()
    def watch(frame, event, function):
        if event == moment and function.__name__ in CALLS and next(steps) == step:
            if fate == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyboardInterrupt
    sys.setprofile(watch)
    try:
        ab.save(folder, tree, max_shard_bytes=limit)
    except KeyboardInterrupt:
        os._exit(1)
    os._exit(0)

statuses = []
while 0 not in statuses:
    folder = shutil.copytree("before", f"after{len(statuses)}")
    child = os.fork() or write(folder, len(statuses))
    statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
with open("statuses", "w") as file:
    json.dump(statuses, file)
"""

# A limit on the size of files fails a write as a full disk does: part of it goes through.
FULL_DISK = """
import errno, resource, signal
import numpy as np
import abstract_api as ab

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
small = {f"{n:02}": np.int8([2]) for n in range(40)}
cases = {
    "single": ({"a": np.full(3000, 2)}, None),
    "last shard": ({"a": np.int8([2]), "b": np.full(3000, 2)}, 1),
    "index": (small, 1),
}
ab.save("warm", small, max_shard_bytes=1)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
for case, (tree, limit) in cases.items():
    for folder in ("single", "sharded"):
        try:
            ab.save(folder, tree, max_shard_bytes=limit)
        except OSError as error:
            print(errno.errorcode[error.errno])
"""


def save(path, version, kind):
    tree = {name: np.full(3000, version, np.int32) for name in "ab"}
    ab.save(path, tree, max_shard_bytes=LIMITS[kind])


def version_in(path):
    loaded = ab.load(path, like=dict.fromkeys("ab", ab.TensorSpec((3000,), ab.int32)))
    (version,) = np.unique([np.asarray(x) for x in loaded.values()])
    return version


def assert_tidy(folder, kind, others=()):
    expected = {"model.safetensors"}
    if kind == "sharded":
        index = folder / "model.safetensors.index.json"
        expected = {index.name, *json.loads(index.read_text())["weight_map"].values()}
    assert set(os.listdir(folder)) == expected | set(others)


@pytest.mark.parametrize(
    ("fate", "before", "after"),
    [*(("killed", *change) for change in CHANGES), ("interrupted", "sharded", "sharded")],
)
def test_a_writer_that_dies_at_each_step(tmp_path, python, fate, before, after):
    save(tmp_path / "before", 1, before)
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # They do not mix with fork.
    python("-c", WRITERS, fate, json.dumps(LIMITS[after]), **threads)
    *deaths, _ = json.loads((tmp_path / "statuses").read_text())
    assert set(deaths) == {-signal.SIGKILL if fate == "killed" else 1}

    folders = [tmp_path / f"after{step}" for step in range(len(deaths) + 1)]
    versions = [version_in(folder) for folder in folders]
    assert versions == sorted(versions)
    assert set(versions[:-1]) == {1, 2}
    assert_tidy(folders[-1], after)
    for folder, kind in zip(folders, itertools.cycle(LIMITS)):
        save(folder, 3, kind)
        assert version_in(folder) == 3
        assert_tidy(folder, kind)


def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, python):
    def snapshot():
        return {file: file.read_bytes() for kind in LIMITS for file in (tmp_path / kind).iterdir()}

    for kind in LIMITS:
        save(tmp_path / kind, 1, kind)
    before = snapshot()
    assert python("-B", "-c", FULL_DISK).split() == ["EFBIG"] * 6
    assert snapshot() == before


@pytest.mark.parametrize(("before", "after"), CHANGES)
def test_a_save_removes_only_its_own_files(tmp_path, before, after):
    safetensors.numpy.save_file({"a": np.int8([9])}, tmp_path / "model-00001-of-00001.safetensors")
    (tmp_path / ".0123456789abcdef.tmp").write_text("")
    (tmp_path / "config.json").write_text("{}")
    save(tmp_path / "model-best.safetensors", 7, "sharded")
    others = os.listdir(tmp_path)
    save(tmp_path, 1, before)
    save(tmp_path, 2, after)
    assert_tidy(tmp_path, after, others)
    assert (version_in(tmp_path), version_in(tmp_path / "model-best.safetensors")) == (2, 7)


@pytest.mark.parametrize("kind", LIMITS)
def test_a_save_replaces_a_foreign_or_damaged_index(tmp_path, kind):
    (tmp_path / "theirs.safetensors").write_text("")
    for text in ('{"weight_map": {"a": "theirs.safetensors"}}', "{"):
        (tmp_path / "model.safetensors.index.json").write_text(text)
        save(tmp_path, 1, kind)
        assert_tidy(tmp_path, kind, ["theirs.safetensors"])


@pytest.mark.parametrize(("before", "after"), CHANGES)
def test_a_reader_and_its_tensors_outlive_their_files(tmp_path, before, after):
    save(tmp_path / "run", 1, before)
    with ab.CheckpointReader(tmp_path / "run") as reader:
        a = reader.read("a")
        save(tmp_path / "run", 2, after)
        shutil.rmtree(tmp_path / "run")
        assert set(a.tolist()) == set(reader.read("b").tolist()) == {1}


def test_writers_take_turns(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda version: save(tmp_path, version, "sharded"), range(24)))
    assert version_in(tmp_path) in range(24)
    assert_tidy(tmp_path, "sharded")


@pytest.mark.parametrize(("before", "after"), CHANGES)
def test_a_save_replaces_links_and_leaves_their_targets(tmp_path, before, after):
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    ab.save(base, {"a": 1, "b": 2}, max_shard_bytes=LIMITS[before])
    stored = {file: file.read_bytes() for file in base.iterdir()}
    shutil.copytree(base, tuned, copy_function=os.symlink)
    ab.save(tuned, {"a": 3, "b": 4}, max_shard_bytes=LIMITS[after])
    assert {file: file.read_bytes() for file in base.iterdir()} == stored
    assert ab.load(tuned, like={"a": 0, "b": 0}) == {"a": 3, "b": 4}
    assert not any(file.is_symlink() for file in tuned.iterdir())
