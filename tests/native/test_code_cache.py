"""The cache of object code on disk: it saves compiling, and nothing that befalls it does harm."""

import os
import tracemalloc

import pytest

from abstract_native._runtime import disk_cache

KEY, OTHER = "0" * 64, "1" * 64
PROGRAM = """if True:
    import abstract_api as ab
    from abstract_native._runtime import linker
    texts, compile = [], linker.object_code
    linker.object_code = lambda *arguments: texts.append(1) or compile(*arguments)
    print(ab.jit(lambda x: ab.sum(x * 2))(ab.ones(100_000)).item(), bool(texts))"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ABSTRACT_API_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "native"


def test_a_second_process_compiles_nothing_unless_the_files_are_damaged(folder, python):
    assert [python("-c", PROGRAM) for _ in "12"] == ["200000.0 True\n", "200000.0 False\n"]
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9] + bytes(range(9)))
    assert python("-c", PROGRAM) == "200000.0 True\n"


def test_only_its_user_can_read_it(folder):
    disk_cache.write(KEY, b"code")
    assert disk_cache.read(KEY) == b"code"
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.with_stem(OTHER).replace(path),
        lambda path: path.chmod(0o666),
        lambda path: path.parent.chmod(0o777),
        lambda path: (path.unlink(), path.mkdir()),
        lambda path: (path.unlink(), os.mkfifo(path)),
        lambda path: (path.rename(path.with_name("real")), path.symlink_to("real")),
    ],
)
def test_what_is_damaged_or_open_to_others_is_not_used(folder, spoil):
    disk_cache.write(KEY, b"code")
    disk_cache.write(OTHER, b"other")
    spoil(folder / f"{KEY}.object")
    assert disk_cache.read(KEY) is None
    disk_cache.write(KEY, b"code")


def test_another_users_folder_is_not_used(folder, monkeypatch):
    disk_cache.write(KEY, b"code")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert disk_cache.read(KEY) is None


@pytest.mark.parametrize("place", ["", "/dev/null/cache", "/proc/cache"])
def test_a_cache_that_is_off_or_cannot_be_written_holds_nothing(place, monkeypatch):
    monkeypatch.setenv("ABSTRACT_API_CACHE", place)
    disk_cache.write(KEY, b"code")
    assert disk_cache.read(KEY) is None


def test_the_files_used_longest_ago_go_first_and_no_other_is_touched(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", 3500)
    keys = [f"{i:064}" for i in range(4)]
    for age, key in enumerate(keys[:3]):
        disk_cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.object", (age, age))
    (folder / "notes.txt").write_text("mine")
    os.utime(folder / "notes.txt", (0, 0))
    disk_cache.read(keys[0])
    disk_cache.write(keys[3], bytes(1000))
    assert [disk_cache.read(key) is not None for key in keys] == [True, False, True, True]
    assert (folder / "notes.txt").exists()


def test_reading_an_entry_takes_memory_by_its_own_size():
    from abstract_native._runtime import disk_cache

    disk_cache.write("a" * 64, b"code")
    tracemalloc.start()
    found, peak = disk_cache.read("a" * 64), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == b"code"
    assert peak < 1 << 20
